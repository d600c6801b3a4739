"""A moved product gives float64 eager's values and derivatives."""

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, derivatives, floats, watch_rewrite
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc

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
    return watch_rewrite(monkeypatch, "with_moved_products")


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
def test_a_calls_own_sizes_decide(pure, moves):
    compiled = idxc.compile(lambda x, i, w: x[i] @ w, pure=pure)
    for nodes, edges, is_moved in ((5, 40, True), (7, 50, True), (90, 11, False)):
        x, w, i = *floats((nodes, K), (K, K)), torch.randint(nodes, (edges,))
        torch.testing.assert_close(compiled(x, i, w), x[i] @ w)
        assert moves[-1] is is_moved
