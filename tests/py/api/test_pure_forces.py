"""`pure=True` keeps a force field's branches on data and its custom functions."""

import pytest
import torch
from derivative_cases import interpreted  # noqa: F401
from torch.autograd import forward_ad, grad

import idxc

pytestmark = [pytest.mark.usefixtures("interpreted"), pytest.mark.filterwarnings("error:.*as pure")]
INDEX = torch.tensor([2, 0, 2, 1, 3])


class Steep(torch.autograd.Function):
    """Its derivatives are not those of its forward."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0] * 3

    @staticmethod
    def jvp(ctx, t):
        return t * 5


def forces(x, index):
    x = x.detach().requires_grad_()
    energy = Steep.apply(x[index]).square().sum()
    return energy.detach(), grad(energy, x)[0]


def test_forces_follow_a_custom_backward():
    ours = idxc.compile(forces, pure=True)
    for rows in (4, 7):
        x = torch.randn(rows, 3)
        torch.testing.assert_close(ours(x, INDEX), forces(x, INDEX))
    assert len(ours.traces) == 1


def test_a_result_that_needs_a_custom_backward_goes_to_dynamo():
    def function(x):
        return Steep.apply(x[INDEX])

    ours, x = idxc.compile(function, pure=True), torch.randn(4, 3)
    torch.testing.assert_close(ours(x), function(x))
    with pytest.warns(UserWarning, match="backward of its own"), forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        torch.testing.assert_close(*(forward_ad.unpack_dual(f(dual))[1] for f in (ours, function)))
    ours, x = idxc.compile(function, pure=True), x.requires_grad_()
    with pytest.warns(UserWarning, match="backward of its own"):
        torch.testing.assert_close(*(grad(f(x).sum(), x) for f in (ours, function)))


BRANCHES = {
    "float": lambda x, i: x[i].sin() if x.sum() > 0 else x[i].cos(),
    "item": lambda x, i: x[i].sin() if x.sum().item() > 0 else x[i].cos(),
    "late": lambda x, i: y.exp() if ((y := x[i] * 2) > 0).all() else y,
    "nan": lambda x, i: x[i] * (2 if not x.log().isnan().any() else 3),
    "count": lambda x, i: x[i] + (1 if len(x[x[:, 0] > 0]) > 2 else 5),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_is_tested_at_each_call(name):
    ours, x = idxc.compile(function := BRANCHES[name], pure=True), torch.rand(4, 3) + 0.1
    for given in (x, -x, x * 2):
        given = given.clone().requires_grad_()
        found, wanted = ((y := f(given, INDEX), grad(y.sum(), given)) for f in (ours, function))
        torch.testing.assert_close(found, wanted)
    assert len(ours.traces) == 1 and ours.is_recordable


def test_a_write_before_a_branch_is_made_once():
    def function(x, total):
        total.add_(1)
        return x[INDEX] * total if x.sum() > 0 else x[INDEX] - total

    ours, totals, x = idxc.compile(function, pure=True), torch.zeros(2), torch.rand(4, 3)
    mine, eagers = (total.clone() for total in totals)
    for given in (x, -x, x):
        torch.testing.assert_close((ours(given, mine), mine), (function(given, eagers), eagers))


def test_a_count_of_turns_from_data_goes_to_dynamo():
    def function(x, i):
        return sum(x[i] * k for k in range(int(i.max())))

    x = torch.randn(4, 3)
    with pytest.warns(UserWarning, match="depends on the data"):
        torch.testing.assert_close(idxc.compile(function, pure=True)(x, INDEX), function(x, INDEX))
