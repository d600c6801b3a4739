"""Each patch does its job for idxc alone, and one that no longer fits torch is all that is lost."""

import re
import subprocess
import sys
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from torch.autograd import forward_ad

import idxc
from idxc import torch_private as private
from idxc.frontend.dynamo import backend
from idxc.torch_private import dynamo as patches
from idxc.torch_private.dynamo import backends, names, patch, table

TABLE = table.patches(backend.watch_strictly)
FITTING = {key: row for key, row in TABLE.items() if torch.__version__ >= row.since}


def as_ours(function):
    function.__module__ = "idxc.test"
    return function


@as_ours
def ours(graph, inputs):
    return graph.forward


def is_compiled(name="idxc"):
    function = torch.compile(lambda x: x + torch.compiler.is_dynamo_compiling(), backend=name)
    return bool(function(torch.zeros(())))


@pytest.fixture
def uninstalled():
    backend.installed.close()
    yield
    backend.installed = patches.install(backend.watch_strictly)


# --- The table ---


def test_every_patch_fits_this_torch():
    assert set(FITTING) <= set(patch.in_force)


def test_every_name_is_declared_and_none_is_replaced_twice():
    replaced = [name for row in TABLE.values() for name in row.replaces]
    assert len(replaced) == len(set(replaced))
    text = "".join(path.read_text() for path in Path(table.__file__).parent.glob("*.py"))
    used = set(re.findall(r"\bnames\.(\w+)", text)) - {"PATHS", "place_of"}
    assert used <= {name for row in TABLE.values() for name in row.needs} == set(names.PATHS)


def test_a_missing_name_loses_only_the_patches_that_need_it(uninstalled):
    for name in {name for row in FITTING.values() for name in row.needs}:
        owner, attribute = names.place_of(name)
        with pytest.MonkeyPatch.context() as removal, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            removal.setitem(names.PATHS, name, f"{names.PATHS[name]}_was_renamed")
            with patch.adopt(FITTING):
                lost = [key for key in FITTING if key not in patch.in_force]
        assert lost == [key for key, row in FITTING.items() if name in row.needs], name
        for key, warning in zip(lost, said, strict=True):
            assert FITTING[key].feature in str(warning.message)
            assert f"{attribute}_was_renamed" in str(warning.message)
        assert hasattr(owner, attribute)


@pytest.mark.parametrize("key", FITTING)
def test_the_backend_works_without_any_one_patch(key, uninstalled, monkeypatch):
    others = {name for other, row in FITTING.items() if other != key for name in row.needs}
    for name in set(FITTING[key].needs) - others:
        monkeypatch.delitem(names.PATHS, name)
    broken = FITTING | {key: replace(FITTING[key], probe=lambda: False, uses="", replaces={})}
    with pytest.warns(UserWarning, match="Dynamo has changed") as said:
        undo = patch.adopt(broken)
    with undo:
        assert len(said) == 1 and is_compiled("eager") and is_compiled()
        idxc.explain(lambda x: x + 1, torch.ones(()))
    monkeypatch.undo()


def test_another_backend_sees_dynamos_own_code():
    def look(graph, inputs):
        seen.append([getattr(names, name) for name in passing])
        return graph.forward

    @as_ours
    def look_as_ours(graph, inputs):
        look(graph, inputs)
        return graph.forward

    passing = [n for row in FITTING.values() if not row.is_lasting for n in row.replaces]
    passing.remove("make_fake")  # which is replaced only under a transform
    seen, stock = [], [getattr(names, name) for name in passing]
    assert all(function.__module__.startswith("torch.") for function in stock)
    assert is_compiled(look_as_ours) and is_compiled(look)
    assert not set(seen[0]) & set(stock) and seen[1] == stock


@pytest.mark.ci
def test_idxc_compile_patches_dynamo_before_its_first_trace():
    code = """if True:
        import idxc, torch
        ours = idxc.compile(lambda x: (x.sum(), torch.compiler.is_dynamo_compiling()))
        def outer(x):
            assert ours(x)[1]
            return x
        torch.vmap(outer)(torch.ones(2, 2))
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_idxcs_backends_are_ours():
    nameless = partial(ours)
    nameless.__module__ = None
    for name in ("idxc", "eager", nameless):
        wrapped = torch._TorchCompileWrapper(name, None, None, None)
        assert backends.is_ours(wrapped) is (name == "idxc")


def test_whose_backend_dynamo_traces_for():
    is_ours = torch.compiler.assume_constant_result(patches.is_tracing_for_us)
    for name in ("idxc", "eager"):
        found = torch.compile(lambda x: x + is_ours(), backend=name)(torch.zeros(()))
        assert found == (name == "idxc")


@pytest.mark.parametrize(
    "way", [idxc.compile, partial(torch.compile, backend="idxc"), torch.compile]
)
def test_a_function_that_is_disabled_by_itself_is_not_traced(way):
    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return x, torch.compiler.is_dynamo_compiling()

    assert way(lambda x: skipped(x))(torch.ones(2))[1] is False


# --- What each patch does. `test_eager_fallbacks.py` has the failures, limits and leftovers. ---


def test_transforms():
    fn = torch.compile(lambda x: x.mul_(3 + torch.compiler.is_dynamo_compiling()), backend=ours)
    assert torch.func.grad(lambda x: fn((x * 1)[:1]).sum())(torch.ones(2)).tolist() == [4, 0]


def test_custom_functions():
    class Steep(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        jvp = staticmethod(lambda ctx, t: 3 * t)

    for name, slope in ((ours, 3), ("eager", 1)):
        torch._dynamo.reset()
        compiled, x = torch.compile(lambda x: Steep.apply(x) + 1, backend=name), torch.ones(())
        compiled(x)
        with forward_ad.dual_level():
            assert forward_ad.unpack_dual(compiled(forward_ad.make_dual(x, x))).tangent == slope


def test_masks_are_traced_again_when_told():
    @as_ours
    def fussy(graph, inputs):
        seen.append((patches.is_trying_masks(), "getitem" in graph.code))
        if patches.is_trying_masks() and "getitem" in graph.code:
            raise patches.BreakAtMasks
        return graph.forward

    seen = []
    assert torch.compile(lambda x: x[x > 0], backend=fussy)(torch.arange(3)).tolist() == [1, 2]
    assert (seen[0], seen[-1]) == ((True, True), (False, False))


def test_attributes():
    class Model(torch.nn.Module):
        def forward(self, x):
            self.state = 1
            (x * 2).register_hook(lambda g: g * 10)
            self.state = 2

    model = Model()
    torch.compile(model, backend=ours)(torch.ones(2, requires_grad=True))
    assert model.state == 2


def looping(x, breaks):
    for _ in range(2):
        x = x + 1
        if breaks:
            torch._dynamo.graph_break()
    return x, torch.compiler.is_dynamo_compiling()


def test_marks():
    from torch._dynamo.callback import callback_handler

    x, traced = torch.ones(2), []
    other, mine = (torch.compile(looping, backend=name) for name in ("eager", ours))
    for _ in range(3):
        assert not other(x, True)[1] and not other(x, False)[1]
        assert mine(x, False)[1]
    callback_handler.register_start_callback(traced.append)
    assert not other(x, True)[1] and not traced
    assert is_compiled("eager") and traced
    torch._dynamo.reset()
    assert mine(x, False)[1] and other(x, False)[1]


def test_marks_from_before_idxc_was_loaded(uninstalled):
    assert not torch.compile(looping, backend="eager")(torch.ones(2), True)[1]
    with patches.install(backend.watch_strictly):
        assert torch.compile(looping, backend=ours)(torch.ones(2), False)[1]


def test_sparse(monkeypatch):
    def total(matrix):
        return private.coo_arrays(matrix)[1].sum() * matrix.shape[1]

    for key in (torch.neg, "abs"):
        monkeypatch.setitem(patches.sparse_spellings, key, total)
    fn = torch.compile(lambda a: torch.neg(a) + a.abs(), backend=ours, fullgraph=True)
    assert [fn(torch.eye(size).to_sparse()) for size in (2, 3, 4)] == [8, 18, 32]
