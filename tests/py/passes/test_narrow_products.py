"""Contractions that are found, and small matrices that are transposed, against float64 eager."""

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

import idxc

E, N = 600, 40


def fired(name, function, *arguments):
    remarks = idxc.explain(function, *arguments).remarks
    return any(f"{name} applied" in str(remark) for remark in remarks)


def tensor_product(a, b, w, i):
    outer = a.unsqueeze(-1) * b[i].unsqueeze(-2)
    return (outer.unsqueeze(-1) * w).sum((2, 3))


# Of rows for edges and for nodes, weights and an index.
CONTRACTIONS = {
    "tensor product": tensor_product,
    "one matrix": lambda a, b, w, i: (a.unsqueeze(-1) * w[:, 0]).sum(2, keepdim=True),
    "scaled": lambda a, b, w, i: (2 * a[..., None] * a[:, :, :1, None] * w[:, 1]).mean(2),
    "all pairs": lambda a, b, w, i: (a[:, None] * b).flatten(2).sum(2),
    "over the rows": lambda a, b, w, i: (a[..., None] * b[i][:, :, None]).sum(0),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", CONTRACTIONS)
def test_contractions(name):
    given = [*floats((E, 2, 8), (N, 2, 8), (2, 8, 8, 8)), torch.randint(N, (E,))]
    function = CONTRACTIONS[name]
    check_orders(idxc.compile(function), function, given)
    assert fired("find-contractions", idxc.compile(function), *given)


def stiffness(u, m, i):
    grad = torch.einsum("eai,eaj->eij", u[i], m)
    stress = grad + grad.mT + grad.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] * torch.eye(3)
    return u.index_add(0, i.flatten(), (m @ stress).flatten(0, 1))


def to_grid(u, m, i):
    cell = ((m[..., 0] > 0) + i) % N
    pushed = torch.cat([m[:, :2].sin(), m[:, 2:] @ m[:, 1:].mT], 1) * m.amax(1, keepdim=True)
    return u.index_add(0, cell.flatten(), pushed.flatten(0, 1))[cell].prod(2).sum(1)


def overwritten(u, m, i):
    square = m.mT @ m
    square[:, 1] = m[:, 0].cumsum(1)
    return square.flatten(1)[:, ::2] * torch.arange(E)[:, None] / E, square.sum(0) @ u.T


# Of vectors at nodes, a 4 x 3 matrix for each entry, and four nodes for each.
SMALL = {"stiffness": stiffness, "to a grid": to_grid, "overwritten": overwritten}


@pytest.mark.parametrize("name", SMALL)
def test_small_matrices(name):
    function, compiled = SMALL[name], idxc.compile(SMALL[name])
    given = [*floats((N, 3), (E, 4, 3)), torch.randint(N, (E, 4))]
    check_orders(compiled, function, given, orders=1 + (name == "stiffness"))
    assert fired("transpose-narrow", compiled, *given)


def test_a_module_for_many_entries_takes_few():
    given = [*floats((N, 3), (E, 4, 3)), torch.randint(N, (E, 4))]
    run = idxc.compile(idxc.import_fx(stiffness, given))
    for count in (0, 1, 5):
        few = given[0], given[1][:count], given[2][:count]
        torch.testing.assert_close(run(*few), stiffness(*few))
    with pytest.raises(IndexError, match=str(N)):
        run(*given[:2], given[2] + 1)
