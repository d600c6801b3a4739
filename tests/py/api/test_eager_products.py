"""A half product is rounded once, after its bias is added, however the passes rewrite it.

The values are small integers, so every sum is exact in f32. Each product is near 3,200, where both
half types lack some integers, and its bias leaves a result that both hold exactly.
"""

import pytest
import torch
import torch.nn.functional as F
from backend_checks import step, widened

import idxc

pytestmark = pytest.mark.ci
ci, long = pytest.mark.ci, pytest.mark.long
NODES, EDGES, DEPTH, WIDTH = 10, 200, 32, 16
GENERATOR = torch.Generator().manual_seed(0)
I, J = torch.randint(NODES, (2, EDGES), generator=GENERATOR)  # noqa: E741
KIND, PAIRS = I % 3, torch.stack([I, J], 1) % 3


def operands(dtype):
    def near(value, *shape):
        values = torch.full(shape, float(value))
        values[..., 0] += torch.randint(2, shape[:-1], generator=GENERATOR)
        return values.to(dtype).requires_grad_()

    bias = (torch.arange(WIDTH) % 2 * 16.0 - 3200).to(dtype).requires_grad_()
    return near(10, NODES, DEPTH), near(10, EDGES, DEPTH), near(10, 3, WIDTH, DEPTH), bias


def scattered(rows):
    """Most rows are zeroed, so that the sums stay small enough to be exact."""
    kept = (torch.arange(EDGES) < 3)[:, None]
    return rows.new_zeros(NODES, WIDTH).index_add(0, J, rows * kept)


PROGRAMS = {
    "linear": lambda x, e, w, b: F.linear(e, w[0], b).relu() + F.linear(x, w[1], b)[I],
    "vector": lambda x, e, w, b: torch.addmv(b[0], e, w[0, 0]),
    "dot": lambda x, e, w, b: F.linear(x[I], w[0, :1], b[:1]),
    "batched": lambda x, e, w, b: torch.baddbmm(b, x.expand(3, -1, -1), w.mT),
    "summed": lambda x, e, w, b: torch.addbmm(
        b, x.view(-1, 2, 16).transpose(0, 1), w[0].T.view(2, 16, -1)
    ),
    "scaled": lambda x, e, w, b: torch.addmm(b, x, w[0].T, beta=2, alpha=2),
    "repeated": lambda x, e, w, b: torch.addmm(b, x, w[0, :1].T.expand(-1, WIDTH)),
    "thin": lambda x, e, w, b: F.linear(e[:, :8] * 2, w[0, :, :8] * 2, b).relu(),
    "indexed": lambda x, e, w, b: torch.baddbmm(b, e[:, None], w[KIND].mT),
    "indexed bias": lambda x, e, w, b: torch.baddbmm(
        torch.stack([b, b + 16, b - 16])[KIND, None], e[:, None], w[KIND].mT
    ),
    "two matrices for each entry": lambda x, e, w, b: torch.baddbmm(
        b, e[:, None], w[:, :, :16].mT[PAIRS].flatten(1, 2)
    ),
    "gathered": lambda x, e, w, b: F.linear(x[I], w[0], b),
    "pieces": lambda x, e, w, b: F.linear(torch.cat([x[:, :16][I], x[:, 16:][J]], 1), w[0], b),
    "scattered": lambda x, e, w, b: scattered(F.linear(e, w[0], b)),
    "siblings": lambda x, e, w, b: (
        F.linear(e, w[0], b) * 2 - F.linear(e, w[1], b + 16) + F.linear(e, w[2]).clamp(max=1)
    ),
    "terms": lambda x, e, w, b: (
        F.linear(e, w[0], b) + F.linear(e.flip(0), w[1], b) + F.linear(e - 10, w[2])
    ),
}


def check(compiled, program, dtype, inputs=None):
    arguments = operands(inputs or dtype)
    with torch.autocast("cpu", dtype, enabled=inputs is not None):
        found = step(compiled, *arguments)
    wanted = step(program, *widened(arguments))
    assert found[0].dtype == dtype
    assert torch.equal(found[0].double(), wanted[0])
    for ours, true in zip(found[1:], wanted[1:], strict=True):
        assert (ours - true).abs().max() <= 0.03 * true.abs().max()


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=long)], ids=str
)
def test_a_bias_cancels_its_product(dtype):
    program = PROGRAMS["linear"]
    check(torch.compile(program, backend="idxc", fullgraph=True), program, dtype)


IN_CI = "vector", "thin", "indexed", "two matrices for each entry", "pieces", "scattered"


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=long)], ids=str
)
@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=ci if n in IN_CI else long) for n in PROGRAMS]
)
def test_a_bias_cancels_a_rewritten_product(name, dtype):
    check(idxc.compile(PROGRAMS[name], pure=True), PROGRAMS[name], dtype)


@pytest.mark.parametrize(
    "name", [pytest.param("linear", marks=long), pytest.param("gathered", marks=ci)]
)
def test_a_bias_cancels_its_product_under_autocast(name):
    program = PROGRAMS[name]
    compiled = torch.compile(program, backend="idxc", fullgraph=True)
    check(compiled, program, torch.bfloat16, torch.float32)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=long) for n in ("siblings", "terms", "indexed")]
)
def test_a_bias_cancels_its_product_on_a_gpu(target, name):
    check(idxc.compile(PROGRAMS[name], pure=True, target=target), PROGRAMS[name], torch.bfloat16)


@ci
def test_a_bias_has_tangents_and_batches():
    x, _, w, b = (operand.detach() for operand in operands(torch.bfloat16))
    compiled, biases = idxc.compile(F.linear, pure=True), torch.stack([b, b + 16])
    wanted = torch.stack([F.linear(x.double(), w[0].double(), each.double()) for each in biases])
    assert torch.equal(torch.vmap(compiled, (None, None, 0))(x, w[0], biases).double(), wanted)
    _, tangent = torch.func.jvp(lambda bias: compiled(x, w[0], bias), (b,), (b,))
    assert torch.equal(tangent, b.expand_as(tangent))
