"""What only a GPU's passes do: norms in one kernel, merged products, and pieces in place."""

import pytest
import torch
import torch.nn.functional as F
from cases import Case, into_rows, torch_sum
from harness import Runner, check_backend, check_runner, find_backends

from idxc.dialects.builder import functions
from idxc.dialects.gemm import BmmOp
from idxc.dialects.kernels import FusedOp, GroupOp
from idxc.dialects.types import shape_of
from idxc.errors import UnsupportedError
from idxc.pipeline import KERNEL_PASSES, LOWERING, TENSOR_PASSES, run_passes
from idxc.targets import find_target

GPU = find_target("triton")
EPS = 0.25  # which keeps a row of equal values well conditioned


def along_rows(b, kind, x):
    return b.broadcast(b.reduce(kind, x, [1]), shape_of(x), [1])


def normalised(b, x, scale):
    width = shape_of(x)[1]
    centred = b.apply("sub", x, b.apply("div", along_rows(b, "add", x), width))
    variance = b.apply("div", along_rows(b, "add", b.apply("mul", centred, centred)), width)
    rows = b.apply("div", centred, b.apply("sqrt", b.apply("add", variance, EPS)))
    return b.apply("mul", rows, b.broadcast(scale, shape_of(x), [0]))


def norm(width):
    return Case(
        f"norm_{width}",
        f"f64[E,{width}] f64[{width}]",
        lambda b, x, scale: [normalised(b, x, scale)],
        lambda x, scale: [F.layer_norm(x, [width], scale, eps=EPS)],
        sizes=({"E": 70}, {"E": 0}),
    )


def softmax(b, x):
    weights = b.apply("exp", b.apply("sub", x, b.apply("stop_gradient", along_rows(b, "max", x))))
    return [b.apply("div", weights, along_rows(b, "add", weights))]


def gate(b, x, u, v, i):
    left, right = (b.gather(b.bmm(x, w, "nk,mk->nm"), [i], 0) for w in (u, v))
    return [b.apply("mul", left, b.apply("tanh", right))]


def joined(b, x, w, i):
    product, sums = b.bmm(x, w, "nk,km->nm"), into_rows(b, "add", i, b.gather(x, [i], 0))
    both = b.concat([product, sums], 1)
    return [b.bmm(both, both, "nk,nm->km"), b.apply("mul", product, product)]


def layers(b, x, w, first, second):
    for bias in (first, second):
        x = b.bmm(x, w, "nk,km->nm")
        x = normalised(b, b.apply("add", x, b.broadcast(bias, shape_of(x), [0])), bias)
    return [x]


def torch_layers(x, w, first, second):
    for bias in (first, second):
        x = F.layer_norm(x @ w + bias, [32], bias, eps=EPS)
    return [x]


def torch_joined(x, w, i):
    both = torch.cat([x @ w, torch_sum(i, x[i], len(x))], 1)
    return [both.T @ both, (x @ w).square()]


NORM, GATE = (
    norm(24),
    Case(
        "gate",
        "f32[N,12] f32[20,12] f32[20,12] i64[E]<N",
        gate,
        lambda x, u, v, i: [(x @ u.T)[i] * (x @ v.T)[i].tanh()],
    ),
)
LAYERS = Case(
    "layers",
    "f64[E,32] f64[32,32] f64[32] f64[32]",
    layers,
    torch_layers,
    sizes=({"E": 37}, {"E": 32}, {"E": 0}),
)
CASES = [
    LAYERS,
    NORM,
    norm(70),  # too wide for a wave to sum its columns too
    Case("softmax", "f32[E,300]", softmax, lambda x: [x.softmax(1)]),
    Case(
        "norm_then_scatter",
        "f32[E,32] f32[32] i64[E]<N size[N]",
        lambda b, x, scale, i, n: [into_rows(b, "add", i, normalised(b, x, scale))],
        lambda x, scale, i, n: [torch_sum(i, F.layer_norm(x, [32], scale, eps=EPS), n)],
        sizes=({}, {"E": 200, "N": 1}),
    ),
    GATE,
    Case("joined", "f32[N,8] f32[8,12] i64[E]<N", joined, torch_joined),
]


def lowered(case):
    module = case.module()
    run_passes(module, ["differentiate", *TENSOR_PASSES, *KERNEL_PASSES], GPU)
    return {function.sym_name.data: function for function in functions(module)}


def count(function, kind):
    return sum(isinstance(op, kind) for op in function.body.block.ops)


def test_a_norm_is_one_launch_each_way():
    halves = lowered(NORM)
    assert count(halves["main_forward"], FusedOp | GroupOp) == 1
    kernels = [op for op in halves["main_backward"].walk() if isinstance(op, FusedOp)]
    assert sum(len(op.roles) > 1 for op in kernels) == 1


def test_siblings_and_their_gradients_share_products():
    halves = lowered(GATE)
    assert [count(halves[name], BmmOp) for name in ("main_forward", "main_backward")] == [1, 2]


def test_the_biases_of_all_layers_share_their_second_sum():
    backward = lowered(LAYERS)["main_backward"]
    long_sums = [op for op in backward.walk() if isinstance(op, FusedOp) and op.roles[0] == "entry"]
    assert len(long_sums) > 1
    assert {op.parent_op() for op in long_sums} == {long_sums[0].parent_op()} != {backward}


def test_the_cpu_refuses_a_kernel_that_revisits_its_rows():
    module = NORM.module()
    run_passes(module, ["fuse"], GPU)
    with pytest.raises(UnsupportedError, match="only a GPU's kernel can use a reduction"):
        run_passes(module, ["schedule"], find_target("cpu"))


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_the_kernels_and_their_schedules_keep_the_meaning(case):
    module = case.module()
    run_passes(module, ["differentiate", *TENSOR_PASSES, *KERNEL_PASSES], GPU)
    check_runner(Runner.interpreting(module), case, True)
    run_passes(module, LOWERING, GPU)
    check_runner(Runner.interpreting(module), case, True)


@pytest.mark.ci
@pytest.mark.parametrize("backend", [b for b in find_backends() if "cpu" not in b.name], ids=repr)
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_on_each_gpu_target(backend, case):
    check_backend(backend, case, True)
