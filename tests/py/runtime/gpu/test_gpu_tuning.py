"""`mode="max-autotune"`: every choice is right, timing disturbs nothing, and winners are kept."""

import itertools

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from backend_triton import DEVICE, HAS_GPU
from test_triton_runtime import propagate

from idxc.runtime import cache
from idxc.runtime.gpu import tuning
from idxc.runtime.triton.rounding import order_of


@pytest.fixture
def contests(monkeypatch, tmp_path):
    """Those that are held. Winners go to the test's own cache, and kernels to the usual one."""

    def apart(function):
        def call(*arguments):
            with monkeypatch.context() as patch:
                patch.setenv("IDXC_CACHE_DIR", str(tmp_path))
                return function(*arguments)

        return call

    monkeypatch.setattr(tuning, "cached_file", apart(cache.cached_file))
    monkeypatch.setattr(tuning, "found_file", apart(cache.found_file))
    monkeypatch.setattr(tuning, "OUTCOMES", [])
    monkeypatch.setattr(tuning, "_RUNS", 1)
    return tuning.OUTCOMES


def tuned(function, target, mode="max-autotune-no-cudagraphs", **options):
    """As a new process would compile it."""
    from idxc.frontend.dynamo import compile_graph
    from idxc.frontend.partition import regions

    torch._dynamo.reset()
    regions._remembered.clear()
    options = {"target": target, "rest": "eager", "strict": True, **options}
    return torch.compile(function, backend=lambda *a: compile_graph(*a, options=options, mode=mode))


def favour(monkeypatch, place):
    """Every choice is still run, but the clock says that the one at this place is quickest."""
    time_all = tuning.Contest._time_all

    def rigged(*arguments):
        choices = list(time_all(*arguments))
        return {c: 1.0 if c is choices[place % len(choices)] else 2.0 for c in choices}

    monkeypatch.setattr(tuning.Contest, "_time_all", rigged)


def graph():
    x = torch.randn(70, 24, device=DEVICE, requires_grad=True)
    return x, *torch.randint(70, (2, 300), device=DEVICE), torch.rand(300, device=DEVICE)


def by_kind(x, w, kind):
    return torch.bmm(x.unsqueeze(1), w[kind]).squeeze(1)


def kinds():
    x, w = (torch.randn(shape, device=DEVICE) for shape in [(90, 20), (3, 20, 24)])
    return x, w.requires_grad_(), torch.randint(3, (90,), device=DEVICE)


@pytest.mark.parametrize(
    ("function", "inputs"), [(propagate, graph), pytest.param(by_kind, kinds, marks=pytest.mark.ci)]
)
def test_no_choice_changes_a_bit(target, function, inputs, contests, monkeypatch):
    def run_each(contest, layouts, run, written):
        results = []
        for layout in layouts.values():
            before = [tensor.clone() for tensor in written]
            run(layout)
            results.append([tensor.clone() for tensor in written])
            for tensor, copy in zip(written, before, strict=True):
                tensor.data.copy_(copy)
        for others in results[1:]:
            torch.testing.assert_close(others, results[0], rtol=0, atol=0, equal_nan=True)
        return dict(zip(layouts, itertools.count(len(layouts), -1)))

    def both(compiled):
        result = compiled(*arguments)
        sources = [argument for argument in arguments if argument.requires_grad]
        return result, torch.autograd.grad(result, sources, result.detach())

    arguments = inputs()
    if (target, function) == ("triton", by_kind) and not HAS_GPU:
        # The interpreter's products follow the tile's shape, except on whole numbers.
        monkeypatch.setattr("idxc.runtime.triton.interpreter.Kernel.rounds_as", lambda *a: True)
        arguments = [(4 * a).round() if a.is_floating_point() else a for a in arguments]
    monkeypatch.setattr(tuning.Contest, "_time_all", run_each)
    usual = both(tuned(function, target, None, atomics=False))
    assert not contests
    torch.testing.assert_close(both(tuned(function, target, atomics=False)), usual, rtol=0, atol=0)
    torch.testing.assert_close(usual, both(function), rtol=1e-3, atol=1e-3)
    assert len(contests) >= 2 and any(contest.winner for contest in contests)
    assert HAS_GPU or all(len(contest.seconds) >= 3 for contest in contests)


def test_timing_adds_nothing_twice_and_the_winner_is_kept(target, contests, monkeypatch):
    def add(x, index, rows):
        return x.index_add(0, index, rows)

    favour(monkeypatch, 1)
    x, rows = torch.ones(9, 8, device=DEVICE), torch.ones(50, 8, device=DEVICE)
    index = torch.randint(9, (50,), device=DEVICE)
    compiled = tuned(add, target)
    for _ in range(2):
        assert torch.equal(compiled(x, index, rows), add(x, index, rows))
    held = len(contests)
    assert held and all(contest.winner for contest in contests)

    asked, winner = [], tuning.Contest.winner
    monkeypatch.setattr(tuning.Contest, "winner", lambda c: asked.append(winner(c)) or asked[-1])
    assert torch.equal(tuned(add, target)(x, index, rows), add(x, index, rows))
    assert len(contests) == held
    assert set(asked) == {contest.winner for contest in contests}


def test_timing_leaves_a_table_that_is_updated_in_place(target, contests):
    def bump(table, index):
        table[index] += 1

    table, index = torch.zeros(40, 8, device=DEVICE), torch.randperm(40, device=DEVICE)[:9]
    wanted = table.clone()
    tuned(bump, target)(table, index), bump(wanted, index)
    assert contests
    assert torch.equal(table, wanted)


def test_with_no_room_to_tune_the_usual_kernel_runs(target, contests, monkeypatch):
    def full(*arguments):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(tuning.Contest, "_time_all", full)
    x, index = torch.randn(9, 8, device=DEVICE), torch.randint(9, (50,), device=DEVICE)
    with pytest.warns(UserWarning, match="no room to tune"):
        assert torch.equal(tuned(lambda x, i: x[i], target)(x, index), x[index])
    assert not contests


def reduction(shape, threads, warps, element="f32", encoding="#blocked"):
    return f"""
#blocked = #ttg.blocked<{{sizePerThread = [1, 1, 4], threadsPerWarp = {threads}, \
warpsPerCTA = {warps}, order = [2, 1, 0]}}>
      %1 = "tt.reduce"(%0) <{{axis = 0 : i32}}> ({{
        tt.reduce.return %2 : {element}
      }}) : (tensor<{shape}x{element}, {encoding}>) -> tensor<8x64x{element}>"""


def test_the_order_of_a_sum_follows_its_own_axis_alone():
    usual = order_of(reduction("4x4x64", [1, 2, 16], [1, 2, 1]))
    assert usual == order_of(reduction("4x8x64", [1, 2, 16], [1, 4, 1])) == [(1, 1, 1, 4)]
    assert usual != order_of(reduction("4x2x64", [1, 2, 16], [2, 1, 1]))
    assert order_of(reduction("4x2x64", [1, 2, 16], [2, 1, 1], "i32")) == []
    rows = "#ttg.slice<{dim = 0, parent = #blocked}>"
    assert order_of(reduction("8x64", [1, 2, 16], [1, 2, 1], encoding=rows)) == [(1, 2, 2, 2)]
    assert order_of(reduction("4x4x64", [1, 2, 16], [1, 2, 1], encoding="#linear")) is None
    assert order_of('%1 = "tt.scan"(%0)') is None


def test_the_order_of_a_product_follows_its_instruction():
    def product(version, warps, shape):
        return order_of(
            f"#mma = #ttg.nvidia_mma<{{versionMajor = {version}, warpsPerCTA = {warps}, "
            f"instrShape = {shape}}}>\n  %1 = tt.dot %a, %b, %c : ... -> tensor<64x64xf32, #mma>"
        )

    usual = product(3, [4, 2], [16, 32, 16])
    assert usual and usual == product(3, [8, 1], [16, 64, 16])
    assert usual not in (product(3, [4, 2], [16, 32, 8]), product(2, [4, 2], [16, 8]))
