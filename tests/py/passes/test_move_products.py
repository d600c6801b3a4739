"""A moved product gives float64 eager's values and derivatives."""

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, derivatives, floats, watch_rewrite
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc
from idxc.passes import move_products

N, E, K = 6, 60, 16


def add(i, updates):
    return updates.new_zeros(N, *updates.shape[1:]).index_add(0, i, updates)


# Of a table, a row for each entry, weights, a bias and two indices.
GATHERS = {
    "plain": lambda x, e, w, b, i, j: F.linear(x[i], w, b),
    "negative": lambda x, e, w, b, i, j: x[i - N] @ w,
    "on the right": lambda x, e, w, b, i, j: w @ x.t()[:, i],
    "index of rank 2": lambda x, e, w, b, i, j: x[i.view(5, -1)] @ w,
    "two indices": lambda x, e, w, b, i, j: x.view(N, 2, -1)[i, j % 2] @ w[:8],
    "outer axis": lambda x, e, w, b, i, j: x.view(N, 2, -1).transpose(0, 1)[:, i] @ w[:8],
    "heads": lambda x, e, w, b, i, j: torch.einsum(
        "ehk,hkn->ehn", x[i].view(E, 2, -1), w.view(2, -1, K)
    ),
    "joined": lambda x, e, w, b, i, j: (
        torch.cat([x[i], e, x[j] - x[i], x[j]], 1) @ torch.cat([w, w.t(), w * 2, w.sin()])
    ),
    "two layers": lambda x, e, w, b, i, j: F.softplus(F.linear(x[i], w, b)) @ w,
    "singular at 0": lambda x, e, w, b, i, j: (b / x[i].abs().sqrt()).tanh() @ w,
    "windows": lambda x, e, w, b, i, j: torch.mul(
        *(x.repeat(1, 3)[i] * F.linear(e[:, :5], w.repeat(3, 1)[:, :5], b.repeat(3)).sin())
        .unsqueeze(1)
        .split(K, -1)[::2]
    ),
    "rows used twice": lambda x, e, w, b, i, j: (x[i] @ w) * x[i] * e,
}
SCATTERS = {
    "plain": lambda x, e, w, b, i, j: add(i, e @ w),
    "bias and base": lambda x, e, w, b, i, j: x.index_add(0, i, F.linear(e.sin(), w, b) + e),
    "scaled": lambda x, e, w, b, i, j: add(i, F.linear(e, w, b) * e[:, :1].cos()),
    "expanded": lambda x, e, w, b, i, j: x.scatter_add(0, i[:, None].expand(E, K), e @ w),
    "columns": lambda x, e, w, b, i, j: x.t().index_add(1, i, w @ e.t()),
    "own matrix": lambda x, e, w, b, i, j: add(
        i,
        x[j][:, None] @ F.linear(e, w.repeat(32, 1).cumsum(0) / 32, b.repeat(32)).view(E, K, 32),
    ),
}


def equivariant(x, e, w, b, i, j):
    """Scalars and vectors, mixed by a direction for each edge."""
    rows, direction = torch.cat([x, x.sin(), x.cos(), x * x], 1)[j], e[:, :3]
    scalars, vectors = rows[:, :K], rows[:, K:].view(E, K, 3) * (e @ w)[..., None]
    mixing = (direction @ w[:3, :15]).view(E, 3, 5)
    pieces = [
        torch.einsum("euc,ec->eu", vectors, direction) * b,
        (scalars[..., None] * direction[:, None]).flatten(1),
        torch.einsum("ecd,euc->eud", mixing, vectors).flatten(1),
        (vectors @ w[:3, :2]).tanh().flatten(1),
        (x.repeat(1, 2).view(N, K, 2)[j] - vectors[..., 1:]).flatten(1),
    ]
    return add(i, torch.cat(pieces, 1))


SCATTERS["equivariant"] = equivariant
CASES = {
    f"{kind}: {name}": function
    for kind, cases in (("gather", GATHERS), ("scatter", SCATTERS))
    for name, function in cases.items()
}


@pytest.fixture
def moves(monkeypatch):
    return watch_rewrite(monkeypatch, move_products, "with_moved_products")


def arguments():
    """No index selects the last row."""
    torch.manual_seed(0)
    return [*floats((N, K), (E, K), (K, K), (K,)), *torch.randint(N - 1, (2, E))]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", CASES)
def test_values_and_derivatives(name, moves):
    check_orders(idxc.compile(CASES[name]), CASES[name], arguments())
    assert any(moves)


@pytest.mark.parametrize(
    "name",
    [
        "gather: joined",
        "scatter: own matrix",
        pytest.param("scatter: equivariant", marks=pytest.mark.ci),
    ],
)
def test_in_real_kernels(name, moves):
    check_orders(torch.compile(CASES[name], backend="idxc"), CASES[name], arguments(), orders=1)
    assert any(moves)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", GATHERS)
def test_a_row_that_is_never_read_may_be_nan(name):
    given = arguments()
    given[0].data[-1] = torch.nan
    check_orders(idxc.compile(GATHERS[name]), GATHERS[name], given)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("function", [GATHERS["plain"], SCATTERS["plain"]])
def test_a_nan_weight_reaches_no_unused_row(function):
    given = arguments()
    given[2].data[0, 0] = torch.nan
    found, wanted = (derivatives(f, given, 1) for f in (idxc.compile(function), function))
    torch.testing.assert_close(found, wanted, equal_nan=True)


@pytest.mark.usefixtures("interpreted")
def test_a_difference_keeps_its_digits(moves):
    def function(x, w, i, j):
        return (x[j] - x[i]) @ w

    x, w, (i, j) = 1e6 + torch.randn(N, K), torch.randn(K, K), torch.randint(N, (2, E))
    torch.testing.assert_close(idxc.compile(function)(x, w, i, j), function(x, w, i, j))
    assert not any(moves)


@pytest.mark.usefixtures("interpreted")
def test_a_bad_index_is_still_refused():
    x, e, w, b, i, j = arguments()
    with pytest.raises(IndexError, match=f"index {N} is out of range"):
        idxc.compile(GATHERS["plain"])(x, e, w, b, i.index_fill(0, i[:1], N), j)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("pure", [False, True])
@pytest.mark.parametrize(("nodes", "edges"), [(5, 40), (90, 11)])
def test_the_traced_calls_sizes_decide(nodes, edges, pure, moves):
    compiled = idxc.compile(lambda x, i, w: x[i] @ w, pure=pure)
    for n, e in ((nodes, edges), (nodes + 2, edges + 1), (edges, nodes)):
        x, w, i = *floats((n, K), (K, K)), torch.randint(n, (e,))
        torch.testing.assert_close(compiled(x, i, w), x[i] @ w)
    assert set(moves) == {edges > nodes}


def errors(function, given, dtype, is_autocast, wrap=lambda function: function):
    """Of the result and of each gradient, against float64 on the same numbers."""

    def run(*args):
        with torch.autocast("cpu", dtype, enabled=is_autocast):
            return wrap(function)(*args)

    def converted(dtype):
        return [
            t.detach().to(dtype).requires_grad_() if t.is_floating_point() else t for t in given
        ]

    def outcome(function, args):
        result = function(*args)
        seed = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        sources = [t for t in args if t.requires_grad]
        return result, *torch.autograd.grad(result, sources, seed.to(result), allow_unused=True)

    given = converted(torch.float32 if is_autocast else dtype)
    pairs = zip(outcome(run, given), outcome(function, converted(torch.float64)), strict=True)
    return [(found - exact).norm().item() for found, exact in pairs if exact is not None]


HALF_CASES = {
    **{
        name: CASES[name]
        for name in (
            *("gather: plain", "gather: index of rank 2", "gather: two layers"),
            *("scatter: plain", "scatter: scaled", "scatter: own matrix"),
        )
    },
    "joined": lambda x, e, w, b, i, j: F.linear(
        torch.cat([x[i], x[j], e[:, :2]], 1), torch.cat([w, w.t(), w[:, :2]], 1), b
    ),
    "two products": lambda x, e, w, b, i, j: add(i, F.linear(e, w, b) + e.flip(1) @ w),
    "scattered in f32": lambda x, e, w, b, i, j: x.index_add(0, i, (e @ w).to(x.dtype)),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", HALF_CASES)
@pytest.mark.parametrize(
    ("dtype", "is_autocast"),
    [
        (torch.bfloat16, True),
        (torch.float16, False),
        pytest.param(torch.bfloat16, False, marks=pytest.mark.ci),
        pytest.param(torch.float16, True, marks=pytest.mark.ci),
    ],
    ids=str,
)
def test_half_types_are_as_accurate_as_eager(name, dtype, is_autocast, moves):
    setting = HALF_CASES[name], arguments(), dtype, is_autocast
    for ours, eagers in zip(errors(*setting, idxc.compile), errors(*setting), strict=True):
        assert ours <= 2 * eagers  # a bias has only 16 numbers, so its error is noisy
    assert any(moves)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_pieces_that_cancel_are_rounded_once(dtype, moves):
    def function(x, w, i, j):
        return torch.cat([x[i], x[j]], 1) @ torch.cat([w, -w])

    x, _, w, _, i, j = arguments()
    setting = function, (x + 30, w, i, j), dtype, False
    assert errors(*setting, idxc.compile)[0] <= 1.1 * errors(*setting)[0]
    assert any(moves)


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("is_autocast", [False, True])
@pytest.mark.parametrize(
    ("function", "row", "weight", "seed"),
    [
        (lambda x, e, w, i: add(i, e @ w), 3e4, 1e-3, 1e-4),
        (lambda x, e, w, i: torch.cat([x[i], x[i]], 1) @ torch.cat([w, -w]), 3e4, 1, 0),
        (lambda x, e, w, i: (x[i].half() * 0.01) @ w, 0.01, 0.1, 3e4),
    ],
    ids=["sum", "piece", "gradient"],
)
def test_f16_overflows_no_sooner(function, row, weight, seed, is_autocast, moves):
    def outcome(function):
        with torch.autocast("cpu", torch.float16, enabled=is_autocast):
            result = function(x, e, w, arguments()[-1])
        seeds = torch.full_like(result, seed)
        return result, *torch.autograd.grad(result, (x, e, w), seeds, materialize_grads=True)

    kind = {"dtype": torch.float32 if is_autocast else torch.float16, "requires_grad": True}
    x, e = (torch.full((rows, K), row, **kind) for rows in (N, E))
    w = torch.full((K, K), weight, **kind)
    wanted = outcome(function)
    assert all(tensor.isfinite().all() for tensor in wanted)
    torch.testing.assert_close(outcome(idxc.compile(function)), wanted, rtol=1e-2, atol=1e-4)
    assert any(moves)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["joined", "two products"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_in_real_kernels(name, dtype, moves):
    setting = HALF_CASES[name], arguments(), dtype, True
    found = errors(*setting, lambda function: torch.compile(function, backend="idxc"))
    assert all(ours <= 2 * eagers for ours, eagers in zip(found, errors(*setting), strict=True))
    assert any(moves)
