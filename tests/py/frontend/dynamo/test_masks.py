"""Boolean masks stay in Dynamo's graph, unless that would lose eager's answer."""

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc

pytestmark = pytest.mark.usefixtures("interpreted")
WAYS = {
    "backend": lambda f, **options: torch.compile(f, backend="idxc", options=options or None),
    "guarded": idxc.compile,
}


def layers(x, w, edges):
    for _ in range(3):
        kept = edges[:, edges[0] != edges[1]]
        x = x.index_add(0, kept[1], x[kept[0]]).tanh() @ w
    return x


@pytest.mark.parametrize("way", WAYS)
def test_a_loop_of_layers_is_one_region_with_one_mask(way):
    compiled = WAYS[way](layers)
    for kept in (7, 0, 1, 9):
        edges = torch.arange(9).repeat(2, 1) % 5
        edges[0, :kept] = (edges[0, :kept] + 1) % 5
        given = [*floats((5, 3), (3, 3)), edges]
        check_orders(compiled, layers, given)
    with torch.profiler.profile() as profile:
        compiled(*given)
    names = [event.name for event in profile.events()]
    assert (names.count("aten::nonzero"), names.count("Compiled")) == (1, 1)
    assert not idxc.explain(layers, *given).breaks


def changed_between(x, i, j):
    first = i[i > 1]
    i += 1
    return x[first].sum(0) + x[i[i > 1]].sum(0)


def changed_afterwards(x, i, j):
    first, second = i[i > 1], i[i > 1]
    first -= 1
    return x[first] * x[second]


def through_another_input(x, i, j):
    j += 1
    return x[i[i > 1]]


CORNERS = {
    "squeezed": lambda x, i, j: x[i[i > 1]].squeeze().cumsum(0),
    "broadcast": lambda x, i, j: x[i[i > 1]] + x[i[i >= 0]],
    "maximum": lambda x, i, j: x[i[i > 1]].amax(0),
    "whole maximum": lambda x, i, j: x[i[i > 1]].max(),
    "winner": lambda x, i, j: x[i[i > 1]].argmax(0),
    "mean": lambda x, i, j: x[i[i > 1]].mean(0),
    "first": lambda x, i, j: x[i[i > 1]][0],
    "some": lambda x, i, j: x[i[i > 1]][:2],
    "reshaped": lambda x, i, j: x[i[i > 1]].view(-1, 1, 3).flatten(),
    "inferred": lambda x, i, j: (rows := x[i[i > 1]]).view(len(rows), -1),
    "branch": lambda x, i, j: x[i] if len(i[i > 1]) > 1 else -x[i],
    "count": lambda x, i, j: x[i] * i[i > 1].numel(),
    "returned twice": lambda x, i, j: (x[i], i[i > 1], i[i > 1]),
    "random": lambda x, i, j: x[i[torch.rand(4) > 0.5]].sum() - x[i[torch.rand(4) > 0.5]].sum(),
    "changed between": changed_between,
    "changed afterwards": changed_afterwards,
    "changed through another input": through_another_input,
}


def outcome(function, values, is_shared):
    torch.manual_seed(0)
    x, i = torch.randn(6, 3, dtype=torch.float64), torch.tensor(values)
    try:
        found = function(x, i, i[:] if is_shared else i.clone())
    except (IndexError, RuntimeError):
        return i
    found = found if isinstance(found, tuple) else (found,)
    return *found, len({id(t.untyped_storage()) for t in found}), i


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", CORNERS)
def test_any_count_of_rows_gives_what_eager_gives(name, way):
    compiled = WAYS[way](CORNERS[name], fallback_random=True)
    for call, values in enumerate(([2, 3, 4, 2], [0, 3, 1, 1], [0, 1, 0, 1], [1, 2, 2, 3])):
        found, wanted = (outcome(f, values, call > 0) for f in (compiled, CORNERS[name]))
        torch.testing.assert_close(found, wanted, equal_nan=True)


def test_other_backends_still_break_at_a_mask():
    graphs = []
    torch.compile(lambda x: x[x > 0] + 1, backend=lambda g, _: graphs.append(g) or g)(torch.ones(3))
    assert len(graphs) == 2


def test_one_selected_row_broadcasts_inside_a_checkpoint():
    def fn(w, mask):
        return torch.utils.checkpoint.checkpoint(lambda: w - w[mask], use_reentrant=False)

    w, mask = torch.randn(19, 3), torch.arange(19) == 4
    torch.testing.assert_close(idxc.compile(fn)(w, mask), w - w[4])
