"""A later process runs no pass, and never gets a program that was lowered for something else."""

import shutil
import subprocess
import sys

import pytest
import torch
from any_order import derivatives
from backend_checks import fresh_dynamo  # noqa: F401
from torch import nn

import idxc
from idxc.frontend.partition import regions
from idxc.jit import lowered
from idxc.passes.base import IdxPass
from idxc.runtime.cache import PROGRAM, cache_directory


@pytest.fixture
def run(monkeypatch, lowering_afresh_if_patched):
    """Runs as a new process would. It gives the values, and whether any pass ran."""
    monkeypatch.setenv("IDXC_CACHE_PROGRAMS", "1")
    monkeypatch.setattr(lowered, "_fingerprint", lambda: lowered._LOADED)
    monkeypatch.setattr(lowered, "_LOADED", str(torch.seed()))
    passes, apply = [], IdxPass.apply_for
    monkeypatch.setattr(IdxPass, "apply_for", lambda *given: passes.append(1) or apply(*given))

    def run(function, arguments, orders=1, step=derivatives, **options):
        torch._dynamo.reset()
        monkeypatch.setattr(regions, "_remembered", {})
        passes.clear()
        compiled = torch.compile(function, backend="idxc", options=options or None)
        found = step(compiled, arguments, orders)
        torch.testing.assert_close(found, step(function, arguments, orders))
        return found, bool(passes)

    return run


def layer(x, w, i, scale=2.0):
    return torch.zeros_like(x).index_add(0, i.flip(0), (x[i] @ w).sin() * scale)


def arguments(width=3, dtype=torch.float64, learns=True):
    torch.manual_seed(0)
    x, w = torch.randn(5, width, dtype=dtype), torch.randn(width, width, dtype=dtype)
    return x.requires_grad_(), w.requires_grad_(learns), torch.tensor([0, 4, 4, 1])


@pytest.mark.parametrize("orders", [0, 1, 2])
def test_a_hit_runs_no_pass_and_gives_the_same_bits(run, orders):
    with torch.set_grad_enabled(orders > 0):
        (first, has_lowered), (second, has_again) = (run(layer, arguments(), orders) for _ in "12")
    assert has_lowered and not has_again
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_sparse_gradients_and_writes_in_place_are_kept_too(run):
    def function(table, counts, i):
        counts.mul_(2).add_(i)
        return nn.functional.embedding(i, table, 0, sparse=True).sin() * counts[:, None]

    def step(call, given, orders):
        table, counts = given[0].detach().requires_grad_(), given[1].clone()
        call(table, counts, given[2]).sum().backward()
        return table.grad.is_sparse, table.grad.to_dense(), counts

    table, _, i = arguments()
    assert [run(function, [table, torch.ones(4), i], step=step)[1] for _ in "12"] == [True, False]


def test_a_change_gets_its_own_program(run, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    run(layer, arguments())
    assert run(lambda *given: layer(*given, scale=3.0), arguments())[1]
    for changed in (arguments(4), arguments(dtype=torch.float32), arguments(learns=False)):
        assert run(layer, changed)[1]
    assert run(layer, arguments(), target="triton", atomics=False)[1]
    assert run(layer, arguments(), target="triton")[1]
    torch.use_deterministic_algorithms(True)
    try:
        assert not run(layer, arguments(), target="triton")[1]  # It is the sorted one.
    finally:
        torch.use_deterministic_algorithms(False)
    assert not run(layer, arguments())[1]
    monkeypatch.setattr(lowered, "_LOADED", f"another release, {torch.seed()}")
    assert run(layer, arguments())[1]


def test_a_corrupt_entry_is_made_again(run):
    before = set(cache_directory().glob(f"*{PROGRAM}"))
    run(layer, arguments())
    for entry in set(cache_directory().glob(f"*{PROGRAM}")) - before:
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [run(layer, arguments())[1] for _ in "12"] == [True, False]


def test_an_edit_of_the_compiler_changes_the_key_and_stops_this_process_keeping_any(
    tmp_path, monkeypatch, lowering_afresh_if_patched
):
    monkeypatch.setenv("IDXC_CACHE_PROGRAMS", "1")
    shutil.copytree(lowered.PACKAGE / "codegen", tmp_path / "codegen")
    monkeypatch.setattr(lowered, "PACKAGE", tmp_path)
    monkeypatch.setattr(lowered, "_LOADED", lowered._fingerprint())
    lowered.keep((str(tmp_path), 1), "kept")
    (tmp_path / "codegen/scalars.h").write_text("")
    lowered.keep((str(tmp_path), 2), "of two compilers")
    assert [lowered.recall((str(tmp_path), n)) for n in (1, 2)] == ["kept", None]


@pytest.mark.ci
def test_keys_are_the_same_in_another_process():
    code = """if True:
        import sys, torch, idxc, idxc.passes.base as base
        if sys.argv[1] == "again":
            base.IdxPass.apply_for = None
        w, i = torch.ones(9, 3, requires_grad=True), torch.arange(50) % 9
        idxc.compile(lambda: (w[i] @ w[:3]).cos().sum())().backward()
        print(idxc.targets.find_target("triton").key)
    """
    first, again = (
        subprocess.check_output([sys.executable, "-c", code, n]) for n in ("1", "again")
    )
    assert first == again


def test_one_trace_serves_a_few_molecules_of_any_count():
    def pooled(x, batch, charges):
        return x.new_zeros(len(charges), 4).index_add(0, batch, x) * charges[:, None]

    torch._dynamo.reset()
    counter = torch._dynamo.utils.counters["stats"]
    before, ours = counter["unique_graphs"], torch.compile(pooled, backend="idxc")
    for atoms, count in ((40, 6), (51, 9)):
        given = torch.randn(atoms, 4), torch.randint(count, (atoms,)), torch.arange(count)
        torch.testing.assert_close(ours(*given), pooled(*given))
    assert counter["unique_graphs"] - before == 1


def test_one_trace_serves_every_count_of_rows():
    def traces(**settings):
        torch._dynamo.reset()
        counter = torch._dynamo.utils.counters["stats"]
        before, ours = counter["unique_graphs"], torch.compile(layer, backend="idxc", **settings)
        for nodes, edges in ((40, 90), (51, 77), (35, 130)):
            given = torch.randn(nodes, 4), torch.randn(4, 4), torch.randint(nodes, (edges,))
            torch.testing.assert_close(ours(*given), layer(*given))
        return counter["unique_graphs"] - before

    assert (traces(), traces(dynamic=False)) == (1, 3)
    assert "f32[40, 4]" in str(
        idxc.explain(layer, torch.ones(40, 4), torch.eye(4), torch.arange(40))
    )
