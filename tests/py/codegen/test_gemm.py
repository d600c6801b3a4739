"""GEMMs from end to end: right in every layout, with gradients, and with nothing copied."""

import itertools

import pytest
import torch
from xdsl.dialects.builtin import ModuleOp

import idxc
from idxc.bench.harness import peak_bytes
from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F32
from idxc.dialects.types import tensor_type
from idxc.pipeline import compile_module
from idxc.program.artifact import Allocate, Launch
from idxc.runtime.host import load_functions
from idxc.targets import find_target

ORDERS = list(itertools.permutations(range(3)))
BATCH, ROWS, DEPTH, COLUMNS = 5, 19, 7, 34


def stored(shape, order):
    """A tensor that has `shape` once it is permuted by `order`."""
    return torch.randn([shape[order.index(axis)] for axis in range(3)], requires_grad=True)


def step(function, arguments, cotangent):
    result = function(*arguments)
    inputs = [argument for argument in arguments if argument.requires_grad]
    return [result, *torch.autograd.grad(result, inputs, cotangent)]


def assert_agrees_with_float64(found, function, arguments, cotangent, tolerance=1e-5):
    wide = [a.detach().double().requires_grad_() if a.requires_grad else a for a in arguments]
    for got, wanted in zip(found, step(function, wide, cotangent.double()), strict=True):
        assert got.shape == wanted.shape
        assert (got - wanted).abs().max() <= tolerance * wanted.abs().max()


def permuted_product(left, right, result):
    def function(a, b):
        return torch.bmm(a.permute(left), b.permute(right)).permute(result)

    arguments = stored((BATCH, ROWS, DEPTH), left), stored((BATCH, DEPTH, COLUMNS), right)
    return function, arguments, torch.randn(function(*arguments).shape)


@pytest.mark.parametrize("left", ORDERS, ids=str)
def test_every_order_of_operands_and_result(left):
    for right, result in itertools.product(ORDERS, ORDERS):
        function, arguments, cotangent = permuted_product(left, right, result)

        def body(build, a, b, right=right, result=result):
            product = build.bmm(build.permute(a, left), build.permute(b, right), "bmk,bkn->bmn")
            return [build.permute(product, result)]

        types = [tensor_type(argument.shape, F32) for argument in arguments]
        module = ModuleOp([build_function("main", types, body)])
        program = compile_module(module, find_target(), grad=True)
        [gradient], loaded = program.gradients, load_functions(program)
        for compiled in program.functions:
            kinds = sorted(type(step).__name__ for step in compiled.steps)
            count = 2 if compiled.name == gradient.backward else 1
            assert kinds == [Allocate.__name__] * count + [Launch.__name__] * count
        assert all(kernel.kind == "gemm" for kernel in program.kernels)
        outputs = loaded[gradient.forward](*arguments)
        saved = [[*arguments, *outputs][position] for position in gradient.saved]
        found = [outputs[0], *loaded[gradient.backward](*saved, cotangent)]
        assert_agrees_with_float64(found, function, arguments, cotangent)


def through_torch(function):
    torch._dynamo.reset()
    options = {"strict": True, "rest": "eager"}
    return torch.compile(function, backend="idxc", fullgraph=True, options=options)


WAYS_IN = pytest.mark.parametrize("way_in", [idxc.compile, through_torch], ids=["idxc", "torch"])


def bytes_free_to_change(function, arguments):
    """Of the float arguments that eager's backward does not hold, since it has copied them."""
    held = set()

    def pack(tensor):
        held.add(tensor.untyped_storage().data_ptr())

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda _: None):
        function(*arguments)
    floats = (argument for argument in arguments if argument.is_floating_point())
    return sum(a.nbytes for a in floats if a.untyped_storage().data_ptr() not in held)


def check_without_copies(way_in, function, arguments, cotangent=None, spare_bytes=0):
    """A copy would show as memory beyond that of the result, the gradients and the snapshots."""
    if cotangent is None:
        cotangent = torch.randn(function(*arguments).shape)
    compiled = way_in(function)
    found = step(compiled, arguments, cotangent)
    assert_agrees_with_float64(found, function, arguments, cotangent)
    with torch.no_grad():
        compiled(*arguments)
        assert peak_bytes(lambda: compiled(*arguments)) <= found[0].nbytes + spare_bytes
    peak = peak_bytes(lambda: step(compiled, arguments, cotangent))
    spare_bytes += bytes_free_to_change(function, arguments)
    assert peak <= sum(tensor.nbytes for tensor in found) + spare_bytes
    return peak


@WAYS_IN
@pytest.mark.parametrize(
    "orders",
    [
        pytest.param(orders, marks=[] if number % 43 == 0 else pytest.mark.long)
        for number, orders in enumerate(itertools.product(ORDERS, repeat=3))
    ],
    ids=str,
)
def test_orders_from_torch(way_in, orders):
    function, arguments, _ = permuted_product(*orders)
    # In the result's own layout, since AOTAutograd copies any other cotangent into that.
    check_without_copies(way_in, function, arguments, torch.randn_like(function(*arguments)))


def attention_values(weights, values):
    return (weights @ values.transpose(1, 2)).transpose(1, 2).reshape(2, 5, 21)


LAYOUTS = {
    "scores": (lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k), (2, 5, 3, 7), (2, 4, 3, 7)),
    "values": (attention_values, (2, 3, 5, 4), (2, 4, 3, 7)),
    "broadcast": (lambda a, b: a @ b.mT, (2, 3, 5, 4), (3, 7, 4)),
    "expanded": (lambda a, w: torch.bmm(a, w.expand(3, 4, 7)), (3, 5, 4), (4, 7)),
    "two-sums": (lambda a, b: torch.einsum("bimj,jbni->bnm", a, b), (2, 3, 5, 4), (4, 2, 7, 3)),
}


@WAYS_IN
@pytest.mark.parametrize("name", LAYOUTS)
def test_layouts_that_torch_copies(way_in, name):
    function, *shapes = LAYOUTS[name]
    check_without_copies(way_in, function, [torch.randn(s, requires_grad=True) for s in shapes])


@WAYS_IN
def test_arguments_with_gaps(way_in):
    a, b = torch.randn(6, 9, 10)[::2, 1:, ::3], torch.randn(4, 3, 11).transpose(0, 1)[..., 2:9]
    check_without_copies(way_in, lambda a, b: a.bmm(b), [a.requires_grad_(), b.requires_grad_()])


def typed_linear(x, w, kind):
    return torch.bmm(x.unsqueeze(1), w[kind]).squeeze(1)


def typed_arguments(entries=4096, dtype=torch.float32):
    x, w = (torch.randn(s, dtype=dtype, requires_grad=True) for s in [(entries, 32), (46, 32, 24)])
    return x, w, torch.randint(-46, 46, (entries,))


@WAYS_IN
def test_typed_linear_never_gathers_its_weights(way_in):
    arguments, cotangent = typed_arguments(), torch.randn(4096, 24)
    plan_bytes = 4 * arguments[2].nbytes
    peak = check_without_copies(way_in, typed_linear, arguments, cotangent, plan_bytes)
    assert peak < peak_bytes(lambda: step(typed_linear, arguments, cotangent)) / 4


@WAYS_IN
def test_a_bad_kind_is_an_index_error(way_in):
    x, w, kind = typed_arguments(50)
    kind[17] = 46
    with pytest.raises(IndexError, match="index 46 is out of range"):
        way_in(typed_linear)(x, w, kind)


def test_second_derivatives_of_typed_linear():
    x, w = (torch.randn(s, dtype=torch.float64, requires_grad=True) for s in [(5, 2), (3, 2, 3)])
    assert torch.autograd.gradgradcheck(
        idxc.compile(typed_linear), (x, w, torch.tensor([2, 0, 2, 2, 0]))
    )


def test_mismatched_arguments_are_named(tmp_path):
    path = tmp_path / "product.mlir"
    path.write_text("""
        func.func @main(%a: tensor<?x?xf32>, %b: tensor<?x?xf32>) -> tensor<?x?xf32> {
          %r = idx.bmm %a, %b "mk,kn->mn" : tensor<?x?xf32>
          return %r : tensor<?x?xf32>
        }""")
    compiled = idxc.compile(path)
    with pytest.raises(idxc.IdxcError, match=r"argument 1.*\b4\b"):
        compiled(torch.ones(2, 3), torch.ones(4, 5))
    with pytest.raises(idxc.IdxcError, match=r"argument 1.*(f64|float64)"):
        compiled(torch.ones(2, 3), torch.ones(3, 5, dtype=torch.float64))
