"""Attention that divides after its sum gives float64 eager's values and derivatives."""

import pytest
import torch
from any_order import check_orders, floats, watch_rewrite
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch_geometric.utils import softmax as pyg_softmax

import idxc
from idxc.passes.before_derivatives import defer_softmax
from idxc.scatter import scatter_softmax

N, E, H, F = 6, 40, 2, 3


def add(i, updates):
    return updates.new_zeros(N, *updates.shape[1:]).index_add(0, i, updates)


def softmax(score, i, start=-torch.inf):
    peak = score.new_full((N, H), start).scatter_reduce(0, i[:, None].expand(E, H), score, "amax")
    weights = (score - peak[i]).exp()
    return weights / add(i, weights).index_select(0, i)


def by_pyg(score, i):
    return pyg_softmax(score, i, num_nodes=N)


# Of a table of values, scores, and two indices.
DEFERRED = {
    "pyg": lambda x, s, i, j: add(i, by_pyg(s, i)[..., None] * x[j]),
    "by hand": lambda x, s, i, j: add(i, x[j] * softmax(s, i).view(E, H, 1)),
    "library": lambda x, s, i, j: add(i, scatter_softmax(s, i, 0, N)[..., None] * x[j]),
    "no heads": lambda x, s, i, j: add(i, by_pyg(s[:, 0], i)[:, None] * x[j].flatten(1)),
    "flattened": lambda x, s, i, j: add(i, (by_pyg(s, i)[..., None] * x[j]).flatten(1)),
    "heads last": lambda x, s, i, j: add(i, by_pyg(s, i)[:, None] * x[j].mT),
    "dropped": lambda x, s, i, j: add(i, (by_pyg(s, i) * (s > 0) / 0.5)[..., None] * x[j]),
    "onto a base": lambda x, s, i, j: x.index_add(0, i, by_pyg(s, i)[..., None] * x[j]),
    "dot products": lambda x, s, i, j: add(i, by_pyg((x[i] * x[j]).sum(2), i)[..., None] * x[j]),
    "large scores": lambda x, s, i, j: add(i, by_pyg(s * 1e3, i)[..., None] * x[j]),
}
KEPT = {
    "other index": lambda x, s, i, j: add(j, by_pyg(s, i)[..., None] * x[j]),
    "not the peak": lambda x, s, i, j: add(i, softmax(s, i, start=5)[..., None] * x[j]),
    "not a factor": lambda x, s, i, j: add(i, by_pyg(s, i)[..., None].sin() * x[j]),
    "returned": lambda x, s, i, j: ((a := by_pyg(s, i)), add(i, a[..., None] * x[j])),
}


@pytest.fixture
def deferred(monkeypatch):
    return watch_rewrite(monkeypatch, defer_softmax, "with_deferred_softmax")


def arguments():
    """The last segment is empty."""
    torch.manual_seed(0)
    return [*floats((N, H, F), (E, H)), *torch.randint(N - 1, (2, E))]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", [*DEFERRED, *KEPT])
def test_values_and_derivatives(name, deferred):
    function = (DEFERRED | KEPT)[name]
    check_orders(idxc.compile(function), function, arguments())
    assert any(deferred) == (name in DEFERRED)


def test_in_real_kernels_with_a_nan_that_is_never_read(deferred):
    function, given = DEFERRED["dot products"], arguments()
    given[0].data[-1] = torch.nan
    check_orders(torch.compile(function, backend="idxc"), function, given, orders=1)
    assert any(deferred)
