"""Skipped rows and joined types give float64 eager's values, derivatives and errors."""

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc

N, K, TYPES = 48, 5, 6


def fired(name, function, *arguments):
    remarks = idxc.explain(function, *arguments).remarks
    return any(f"{name} applied" in str(remark) for remark in remarks)


# Of rows, weights, a bias and a few indices.
UNREAD = {
    "window": lambda x, w, b, i: F.linear(x, w, b).tanh()[3:11] * b,
    "two layers": lambda x, w, b, i: F.layer_norm(F.gelu(x @ w) @ w + x, [K], b)[:8] * b,
    "nested windows": lambda x, w, b, i: (y := (x @ w).sin())[:16].sum(0) + (y[:16] @ w)[:4],
    "gather": lambda x, w, b, i: (x @ w + b).softmax(1)[i],
    "negative": lambda x, w, b, i: (x @ w)[i - N],
    "columns": lambda x, w, b, i: (w @ x.t()).exp()[:, i],
    "padded": lambda x, w, b, i: F.linear(x.view(6, 8, K), w, b).sin()[i // 8, i % 8],
    "mask": lambda x, w, b, i: (x.view(6, 8, K) @ w)[torch.arange(N).view(6, 8) < i[0]],
    "after a scatter": lambda x, w, b, i: (x.index_add(0, i, x[i + 1]) @ w)[:8] * b,
}


def unread_arguments():
    return [*floats((N, K), (K, K), (K,)), torch.tensor([7, 46, 0, 7, 20])]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", UNREAD)
def test_unread_rows(name):
    function, given = UNREAD[name], unread_arguments()
    check_orders(idxc.compile(function), function, given)
    assert fired("skip-unread-rows", idxc.compile(function), *given)


def test_an_index_does_not_spill_into_the_next_axis():
    compiled = idxc.compile(lambda x, w, i, j: (x.view(6, 8, K) @ w)[i, j])
    x, w = floats((N, K), (K, K))
    with pytest.raises(IndexError, match="8"):
        compiled(x, w, torch.tensor([0, 1]), torch.tensor([2, 8]))


def test_a_bad_index_raises_in_a_row_that_is_not_read():
    compiled = idxc.compile(lambda x, w, i: (x[i] @ w)[:4] + 1)
    i = torch.arange(40)
    i[-1] = N
    with pytest.raises(IndexError, match=str(N)):
        compiled(*floats((N, K), (K, K)), i)


def by_windows(x, w, b, kinds, edges):
    ends = F.pad(kinds.bincount(minlength=TYPES).cumsum(0), (1, 0))
    rows, out = x[edges[0]], x.new_empty(len(kinds), K)
    for k in range(TYPES):
        start, end = ends[k], ends[k + 1]
        out[start:end] = rows[start:end] @ w[k] + b[k]
    return out


def by_masks(x, w, b, kinds, edges, is_mean=False):
    out = x * b[0]
    for k in range(TYPES):
        source, target = edges[:, kinds == k]
        summed = torch.zeros_like(x).index_add(0, target, x[source])
        if is_mean:
            count = x.new_zeros(N).index_add(0, target, x.new_ones(len(target)))
            summed = summed / count.clamp(min=1)[:, None]
        out = out + summed @ w[k]
    return out


def by_masks_with_means(*arguments):
    return by_masks(*arguments, is_mean=True)


def own_features(x, w, b, kinds, edges):
    return sum(F.linear(x, w[k], b[k]) for k in range(3)).tanh()[edges[0]]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("function", [by_windows, by_masks, by_masks_with_means, own_features])
def test_a_loop_over_types(function):
    compiled, weights = idxc.compile(function), floats((N, K), (TYPES, K, K), (TYPES, K))
    usual = torch.arange(60) // 10
    for kinds in (usual, usual.clamp(min=2), torch.tensor([0, 1, 1, 5])):
        given = [*weights, kinds, torch.randint(N, (2, len(kinds)))]
        check_orders(compiled, function, given, orders=2 if kinds is usual else 1)
    assert fired("join-types", compiled, *weights, usual, torch.randint(N, (2, 60)))


def test_a_bad_index_raises_in_any_type():
    compiled, edges = idxc.compile(by_masks_with_means), torch.randint(N, (2, 60))
    given = [*floats((N, K), (TYPES, K, K), (TYPES, K)), torch.arange(60) % TYPES, edges]
    check_orders(compiled, by_masks_with_means, given, orders=1)
    edges[1, 0] = N
    with pytest.raises(IndexError, match=str(N)):
        compiled(*given)
