"""An op on no elements is part of autograd's graph, to any order."""

import pytest
import torch
from backend_checks import compiled, fresh_dynamo, parameter  # noqa: F401

import idxc


@pytest.mark.parametrize(
    "energy",
    [
        lambda x, i: x[i].sin().sum(),
        lambda x, i: x.gather(0, i[:, None].expand(-1, 3)).sqrt().sum(),
        lambda x, i: torch.ones_like(x).index_add(0, i, x[i]).square().sum(),
    ],
)
def test_forces_can_be_trained_on_with_no_edges(energy):
    x, i = parameter(4, 3), torch.zeros(0, dtype=torch.long)
    (force,) = torch.autograd.grad(compiled(energy)(x, i), x, create_graph=True)
    force.sum().backward()
    assert not force.any() and not x.grad.any()


def test_sparse_lookups_of_no_ids_have_a_sparse_gradient():
    table, i = torch.nn.Embedding(8, 3, sparse=True), torch.zeros(0, dtype=torch.long)
    compiled(lambda i: table(i) * table(i + 1))(i).sum().backward()
    assert table.weight.grad.is_sparse


def test_an_infinite_slope_that_no_row_has_gives_no_nan():
    rows, s = parameter(0, 3), torch.zeros(3, requires_grad=True)
    fn = idxc.compile(lambda rows, s: (rows * s.expand(0, 3).sqrt()).sum(), pure=True)
    assert not torch.autograd.grad(fn(rows, s), s)[0].any()
