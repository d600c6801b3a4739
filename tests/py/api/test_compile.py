"""`idxc.compile` and `idxc.load`: when they trace and build, and what they refuse."""

import copy
import subprocess
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from derivative_cases import interpreted  # noqa: F401
from torch.autograd import forward_ad
from torch.testing import assert_close

import idxc
from idxc.jit import compiled as api
from idxc.pipeline import compile_module
from idxc.program.folder import write_program
from idxc.source import parse_module
from idxc.targets import find_target

on_interpreter = pytest.mark.usefixtures("interpreted")
INDEX = torch.tensor([2, 0, 2])
SOURCE = """
func.func @doubled(%x: tensor<?x4xf32>) -> tensor<?x4xf32> {
  %y = idx.add %x, %x : tensor<?x4xf32>
  return %y : tensor<?x4xf32>
}
func.func @main(%x: tensor<?x4xf32>, %i: tensor<?xi64>, %w: tensor<?x4xf32>)
    -> (tensor<?x4xf32>, tensor<?x4xf32>) {
  %rows = idx.gather %x[%i] axis 0 : tensor<?x4xf32>
  %y = idx.mul %rows, %w : tensor<?x4xf32>
  return %y, %rows : tensor<?x4xf32>, tensor<?x4xf32>
}
"""


def source_in_torch(x, i, w):
    return x[i] * w, x[i]


def source_inputs():
    return torch.randn(5, 4, requires_grad=True), INDEX, torch.randn(3, 4, requires_grad=True)


@on_interpreter
@pytest.mark.parametrize("pure, wanted", [(False, [1, 2, 3, 3, 3, 3]), (True, [1, 1, 2, 3, 3, 3])])
def test_sizes_that_keep_changing_stop_rebuilding(built, pure, wanted):
    compiled = idxc.compile(lambda x, i: x[i].exp(), pure=pure)
    counts = []
    for rows, width in ((5, 4), (9, 4), (7, 6), (7, 8), (3, 10), (8, 12)):
        x, i = torch.randn(rows, width), torch.randint(rows, (2 * rows,))
        assert_close(compiled(x, i), x[i].exp())
        counts.append(len(built))
    assert counts == wanted


@on_interpreter
def test_dtypes_ranks_and_python_arguments_trace_again(built):
    def f(x, *, scale=1):
        return {"rows": x[INDEX] * scale, "scale": scale}

    compiled, x = idxc.compile(f), torch.randn(3, 2)
    for _ in range(2):
        for args, kwargs in ((x, {}), (x, {"scale": 3}), (x.double(), {}), (x[:, 0], {})):
            assert_close(compiled(args, **kwargs), f(args, **kwargs))
    assert len(built) == 4


@on_interpreter
def test_the_backward_is_built_only_when_it_runs(built):
    x, compiled = torch.randn(3, requires_grad=True), idxc.compile(lambda x: x[INDEX])
    result = compiled(x)
    assert built == ["main_forward"]
    for total in (result.sum(), compiled(x).sum()):
        total.backward()
    assert built == ["main_forward", "main_backward"]


@on_interpreter
def test_a_model_trains_and_its_parameters_are_read_afresh():
    model = torch.nn.Sequential(torch.nn.Embedding(3, 2), torch.nn.Linear(2, 1))
    twin, compiled = copy.deepcopy(model), idxc.compile(model)
    for candidate in (compiled, twin):
        optimizer = torch.optim.SGD(candidate.parameters(), lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            candidate(INDEX).square().sum().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    model[1].bias = torch.nn.Parameter(torch.ones(1))
    assert_close(compiled(INDEX), model(INDEX))
    assert_close(copy.deepcopy(compiled)(INDEX), model(INDEX))


@on_interpreter
def test_a_compiled_model_stands_in_for_the_model():
    model = torch.nn.BatchNorm1d(2)
    twin, x = copy.deepcopy(model), torch.randn(5, 2, dtype=torch.float64)
    parents = [torch.nn.Sequential(child).double() for child in (idxc.compile(model), twin)]
    for mode in (True, False):
        assert_close(*(parent.train(mode)(x) for parent in parents))
    assert_close(*(parent.state_dict() for parent in parents))
    assert not model.training and parents[0][0].num_features == 2


@on_interpreter
def test_as_a_decorator_of_a_method():
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.randn(3))

        @idxc.compile(atomics=False)
        def forward(self, i):
            return self.weight[i]

    for table in (Table(), Table()):
        assert_close(table(INDEX), table.weight[INDEX])


def test_a_file_gives_its_functions(tmp_path):
    (path := tmp_path / "rows.mlir").write_text(SOURCE)
    compiled, inputs = idxc.compile(path), source_inputs()
    with torch.no_grad():
        assert_close(compiled(*inputs), source_in_torch(*inputs))
        assert_close(compiled.doubled(inputs[0]), 2 * inputs[0])
    for arguments, complaint in (
        (inputs[:2], "takes 3 arguments, but got 2"),
        ((1.0, *inputs[1:]), "argument 0 of main must be a tensor, not float"),
        ((inputs[0].double(), *inputs[1:]), "must have dtype torch.float32"),
    ):
        with pytest.raises(idxc.ArgumentError, match=complaint):
            compiled(*arguments)
    with pytest.raises(AttributeError, match="no function named 'tripled'"):
        compiled.tripled(inputs[0])


def test_bad_things_to_compile():
    with pytest.raises(idxc.ArgumentError, match="not a int"):
        idxc.compile(3)
    with pytest.raises(idxc.UnsupportedError, match="unknown target 'tpu'"):
        idxc.compile(torch.sin, target="tpu")
    with pytest.raises(idxc.IdxcError, match=r"missing\.mlir"):
        idxc.compile("missing.mlir")


def test_a_gpu_target_follows_deterministic_mode(monkeypatch):
    targets = []
    monkeypatch.setattr(api, "load_function", lambda f, target: targets.append(target) or tuple)
    compiled = idxc.compile(parse_module(SOURCE), target="triton").doubled
    compiled(torch.ones(1, 4))
    torch.use_deterministic_algorithms(True)
    try:
        compiled(torch.ones(1, 4))
    finally:
        torch.use_deterministic_algorithms(False)
    idxc.compile(parse_module(SOURCE), target="triton", atomics=False).doubled(torch.ones(1, 4))
    assert [(t.name, t.atomics) for t in targets] == [("triton", a) for a in (True, False, False)]


def write_folder(path, **derivatives):
    write_program(compile_module(parse_module(SOURCE), find_target(), **derivatives), path)
    return path


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("loaded") / "out", grad=True, jvp=True)


@pytest.mark.parametrize("used", [[0, 1], [0], [1]])
def test_a_loaded_gradient(folder, used):
    inputs = source_inputs()
    found, expected = (
        torch.autograd.grad(sum(f(*inputs)[k].square().sum() for k in used), inputs[0])
        for f in (idxc.load(folder), source_in_torch)
    )
    assert_close(found, expected)


def test_a_loaded_tangent(folder):
    x, i, w = source_inputs()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.randn(5, 4))
        found, expected = (
            [tuple(forward_ad.unpack_dual(result)) for result in f(dual, i, w)]
            for f in (idxc.load(folder), source_in_torch)
        )
    assert_close(found, expected)


def test_what_was_not_compiled_is_an_error_and_never_zeros(folder, tmp_path):
    x, plain = torch.randn(5, 4, requires_grad=True), idxc.load(write_folder(tmp_path / "plain"))
    full = idxc.load(folder).doubled
    for derive, complaint in (
        (lambda: plain.doubled(x).sum().backward(), "--grad"),
        (lambda: torch.func.jvp(plain.doubled, (x,), (x,)), "--jvp"),
        (lambda: torch.autograd.grad(full(x).sum(), x, create_graph=True), "higher derivatives"),
        (lambda: torch.func.jvp(full, (x,), (x,))[1].sum().backward(), "higher derivatives"),
        (lambda: torch.vmap(full)(x[None]), "vmap"),
    ):
        with pytest.raises(idxc.UnsupportedError, match=complaint):
            derive()


def test_imports_are_lazy_and_loading_needs_no_compiler(folder):
    script = f"""
import sys, idxc
assert not {{"torch", "xdsl"}} & sys.modules.keys()
import torch
assert idxc.load({str(folder)!r}).doubled(torch.ones(1, 4)).sum() == 8
assert "xdsl" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_every_public_name():
    assert all(hasattr(idxc, name) and name in dir(idxc) for name in idxc.__all__)
    assert callable(idxc.explain)


@on_interpreter
def test_compiled_functions_inline_when_traced(built):
    inner, from_ir = idxc.compile(torch.sin), idxc.compile(parse_module(SOURCE))

    def outer(rows, sine, x, i, w):
        scaled = sine(rows(x, i, w)[0])
        return torch.autograd.grad(scaled.square().sum(), x, create_graph=True)[0]

    compiled = idxc.compile(partial(outer, from_ir, inner), pure=True)
    for rows in (5, 7):
        inputs = torch.randn(rows, 4, requires_grad=True), *source_inputs()[1:]
        found, expected = compiled(*inputs), outer(source_in_torch, torch.sin, *inputs)
        assert_close(found, expected)
    assert built == ["main_forward"]
    assert_close(*(torch.autograd.grad(y.sum(), inputs[2]) for y in (found, expected)))


@on_interpreter
def test_the_scatter_library_inlines(built):
    def attend(x, i):
        return idxc.scatter.scatter_softmax(x.exp(), i, 0, dim_size=x.shape[0]) * x

    x = torch.randn(3, 2, requires_grad=True)
    found = torch.autograd.grad(idxc.compile(attend)(x, INDEX).sum(), x)
    assert built == ["main_forward", "main_backward"]
    assert_close(found, torch.autograd.grad(attend(x, INDEX).sum(), x))


def test_a_traced_call_checks_its_arguments():
    doubled = idxc.compile(parse_module(SOURCE)).doubled
    for pure in (False, True):
        with pytest.raises(idxc.ArgumentError, match=r"argument 0 must have shape \[d0, 4\]"):
            idxc.compile(lambda x: doubled(x), pure=pure)(torch.ones(2, 5))


def test_under_torch_compile(folder):
    x, compiled, loaded = torch.randn(5, 4), idxc.compile(torch.add), idxc.load(folder).doubled
    both = torch.compile(lambda x: loaded(compiled(x + 1, x)) - 1, backend="eager")
    assert_close(both(x), 4 * x + 1)


SPARSE = {
    "rows": lambda w, i: F.embedding((i.t() + 1) % len(w), w, padding_idx=2, sparse=True),
    "twice": lambda w, i: (
        F.embedding(i[:, 0], w, sparse=True) * F.embedding(i[:, 1], w, sparse=True)
    ),
    "bags": lambda w, i: F.embedding_bag(i, w, mode="mean", sparse=True),
    "offsets": lambda w, i: F.embedding_bag(i.flatten(), w, torch.tensor([0, 3]), sparse=True),
}


@on_interpreter
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_embedding_has_the_gradient_that_eager_gives(name):
    def loss(w, i):
        return SPARSE[name](w, i).sin().sum()

    compiled, table = idxc.compile(loss), torch.randn(9, 4, dtype=torch.float64, requires_grad=True)
    with torch.no_grad():  # this trace must not serve the calls below
        compiled(table, torch.randint(9, (3, 2)))
    for count in (3, 5):
        ids = torch.randint(9, (count, 2))
        assert_close(compiled(table, ids), loss(table, ids))
        found, expected = (torch.autograd.grad(f(table, ids), table)[0] for f in (compiled, loss))
        assert_close(found.coalesce(), expected.coalesce())
    assert_close(idxc.jacobian(lambda w: loss(w, ids), table), expected.to_dense())
    assert_close(torch.func.grad(compiled)(table, ids), expected.to_dense())


@on_interpreter
@pytest.mark.parametrize("pure", [False, True])
def test_a_sparse_lookup_by_a_computed_index(pure):
    def look_up(w, x):
        return F.embedding(x.sin().argmax(1), w, sparse=True).sum()

    table, x = torch.randn(3, 4, requires_grad=True), torch.randn(5, 3)
    ways = idxc.compile(look_up, pure=pure), look_up
    assert_close(*(torch.autograd.grad(f(table, x), table)[0].coalesce() for f in ways))


def test_a_torchscript_function_does_not_fix_a_pure_functions_sizes():
    scripted = torch.jit.CompilationUnit("def f(x):\n  return torch.stack([x, x * x], -1)\n").f
    compiled = idxc.compile(lambda x, i: scripted(x[i]), pure=True)
    for count in (5, 6, 9):
        x, i = torch.randn(4), torch.randint(4, (count,))
        torch.testing.assert_close(compiled(x, i), scripted(x[i]))
    assert len(compiled.traces) == 1
