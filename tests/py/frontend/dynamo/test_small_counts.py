"""A graph that was traced for any count gives what eager gives at 0, at 1 and at more."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from backend_checks import fresh_dynamo, parameter, step  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch._dynamo.utils import counters
from torch_geometric.utils import remove_self_loops, scatter, softmax

pytestmark = pytest.mark.usefixtures("interpreted")


def add(x, e, rows):
    return x.index_add(0, e[1], rows)


def written(x, e, w):
    rows = x[e[0]]
    rows[:, 1:] *= w
    return rows.t().contiguous(), rows.reshape(-1)


# Each takes nodes, edges and a weight for each edge. One graph serves all counts of these.
GENERAL = {
    "mean": lambda x, e, w: scatter(x[e[0]] * w, e[1], 0, len(x), "mean"),
    "max": lambda x, e, w: scatter(x[e[0]] * w, e[1], 0, len(x), "max"),
    "softmax": lambda x, e, w: add(x, e, softmax(w, e[1], num_nodes=len(x)) * x[e[0]]),
    "product": lambda x, e, w: add(x, e, (x[e[0]] * w).relu() @ x[:3]),
    "reductions": lambda x, e, w: (w.sum(), w.mean(), w.prod(), w.softmax(0)),
    "along rows": lambda x, e, w: (x[e[0]].max(1).values * w.squeeze(-1), w.cumsum(0), w.flip(0)),
    "joined": lambda x, e, w: torch.cat([w, x[:, :1], w]).square(),
    "norm": lambda x, e, w: F.layer_norm(x[e[0]] * w, [3]),
    "pairs": lambda x, e, w: w * w.t() + torch.arange(len(w)) * len(w),
}
# These differ at some count, and have to be guarded on it.
SPECIAL = {
    "branch": lambda x, e, w: x * 2 if e.numel() == 0 else x * 3 if len(w) == 1 else x + w.sum(),
    "written": written,
    "logsumexp": lambda x, e, w: w.logsumexp(0),
    "squeeze": lambda x, e, w: (w.squeeze() * 2, x * w.squeeze(0).dim()),
    "extreme": lambda x, e, w: x * w.max(),
    "first": lambda x, e, w: x * w[0],
    "slices": lambda x, e, w: (w[1:] - w[:-1], w[:1] * x[0], w[-2:], w.roll(1, 0)),
    "broadcast": lambda x, e, w: x[:2] * w,
    "inferred size": lambda x, e, w: x[e[0]].view(len(w), -1) * w,
    "variance": lambda x, e, w: w.var(0) + w.std(),
    "batch norm": lambda x, e, w: F.batch_norm(x[e[0]] * w, None, None, training=True),
    "repeated": lambda x, e, w: (x[e[0]] * (x.sum() * 0).expand(len(w), 3).sqrt()).sum(),
    "filled": lambda x, e, w: (w * (torch.zeros_like(w) + x.sum() * 0).sqrt()).sum(),
    "mask": lambda x, e, w: add(x, *remove_self_loops(e, x[e[0]] * w)),
}


def outcome(fn, *args):
    try:
        return step(fn, *args)
    except (RuntimeError, IndexError, ValueError) as error:
        return type(error)


def compilations(fn, first, monkeypatch):
    monkeypatch.setattr("idxc.torch_private.dynamo.any_size.CHOICES_APART", 0)
    monkeypatch.setattr("idxc.torch_private.dynamo.any_size._was_small", lambda *_: True)
    ours, x = torch.compile(fn, backend="idxc", options={"rest": "eager"}), parameter(5, 3)
    before = counters["stats"]["unique_graphs"]
    for count in (first, 0, 1, 2, 3, 0, 1):
        edges, weights = torch.randint(5, (2, count)), parameter(count, 1)
        torch._dynamo.maybe_mark_dynamic(edges, 1)
        torch._dynamo.maybe_mark_dynamic(weights, 0)
        found, wanted = (outcome(each, x, edges, weights) for each in (ours, fn))
        if isinstance(wanted, type):
            assert found is wanted, count
        else:
            torch.testing.assert_close(found, wanted, equal_nan=True, atol=1e-4, rtol=1e-3)
    return counters["stats"]["unique_graphs"] - before


def cases(table, quick):
    for name, first in itertools.product(table, (4, 1, 0)):
        yield pytest.param(name, first, marks=() if (name, first) in quick else pytest.mark.long)


@pytest.mark.parametrize("name, first", [*cases(GENERAL, [("mean", 0)])])
def test_one_graph_serves_every_count(name, first, monkeypatch):
    assert compilations(GENERAL[name], first, monkeypatch) == 1


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    "name, first", [*cases(SPECIAL, [("branch", 4), ("squeeze", 4), ("repeated", 4)])]
)
def test_a_count_that_matters_is_guarded(name, first, monkeypatch):
    assert compilations(SPECIAL[name], first, monkeypatch) >= 1
