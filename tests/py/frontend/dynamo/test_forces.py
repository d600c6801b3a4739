"""`requires_grad_()` and `autograd.grad` stay in a model's graph, and act as in eager."""

import pytest
import torch
from any_order import floats
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch import nn
from torch.autograd import grad

import idxc

pytestmark = pytest.mark.usefixtures("interpreted")
PAIRS = torch.tensor([0, 1, 2, 3, 1]), torch.tensor([1, 2, 3, 0, 3])


def energy(x, scale, i, j):
    return (scale * (x[i] - x[j]).norm(dim=1).sin()).sum()


def by_method(x, scale, i, j):
    return grad(energy(x.requires_grad_(), scale, i, j), x, create_graph=True)[0] * scale


def by_attribute(x, scale, i, j):
    x.requires_grad = True
    (force,) = grad([energy(x, scale, i, j)], [x], create_graph=True)
    x.requires_grad = False
    return force * (x[:1] * 2).requires_grad + force


def with_stress(x, scale, i, j):
    strain = x.new_zeros(3, 3).requires_grad_()
    total = energy(x.requires_grad_() + x @ strain, scale, i, j)
    found = grad(total, (x, strain), torch.ones_like(total), create_graph=True, allow_unused=True)
    return found[0].sum(0) + found[1] * total


def in_dynamics(x, scale, i, j):
    with torch.enable_grad():
        x = x.detach().requires_grad_()
        return grad(energy(x, scale, i, j), x)[0] * scale


def checked(x, scale, i, j):
    y = x * 2  # It has no history, unless a wrong guess has left the flag set.
    total = energy(x.requires_grad_(), scale, i, j)
    if torch.isnan(total).any():
        return y.nan_to_num(7.0) * scale + y.requires_grad
    return grad(total, x, create_graph=True)[0]


def unused(x, scale, i, j):
    other = x.clone().requires_grad_()
    found = grad(energy(x.requires_grad_(), scale, i, j), (x, other), allow_unused=True)
    return found[0] * scale + (found[1] is None)


def linear(x, scale, i, j):
    (slope,) = grad(x.requires_grad_()[i].sum(), x, create_graph=True)
    return slope * scale + slope.requires_grad


def sparse(x, scale, i, j):
    rows = nn.functional.embedding(i, x.requires_grad_(), sparse=True)
    (slope,) = grad(rows.sin().sum(), x)
    return slope.to_dense() * scale + slope.is_sparse


def twice(x, scale, i, j):
    force = by_method(x, scale, i, j)
    return grad(force.square().sum(), x, create_graph=True)[0]


WHOLE = [by_method, by_attribute, with_stress, in_dynamics, checked]


def outcome(function, x, scale):
    x, scale = x.detach().clone(), scale.detach().clone().requires_grad_()
    result = function(x, scale, *PAIRS)
    return result, result.requires_grad, x.requires_grad, grad(result.square().sum(), scale)


@pytest.mark.parametrize("function", [*WHOLE, unused, linear, sparse, twice])
def test_values_flags_and_gradients_are_eagers(function):
    ours = torch.compile(function, backend="idxc")
    for _ in range(2):
        given = floats((4, 3), (1,))
        torch.testing.assert_close(outcome(ours, *given), outcome(function, *given))


@pytest.mark.parametrize("function", WHOLE)
def test_a_force_field_is_one_graph(function):
    x, scale = floats((4, 3), (1,))
    assert not idxc.explain(function, x.detach(), scale, *PAIRS).breaks


def test_a_value_that_is_not_finite_takes_its_own_branch_and_finds_the_flag_as_it_was():
    ours, (x, scale) = torch.compile(checked, backend="idxc"), floats((4, 3), (1,))
    for given in (x, x.index_fill(0, torch.tensor(0), torch.nan)):
        found, wanted = (f(given.detach().clone(), scale, *PAIRS) for f in (ours, checked))
        torch.testing.assert_close(found, wanted)


def test_errors_are_eagers():
    def on_a_result(x, scale, i, j):
        return (x * scale)[i].requires_grad_(False)

    def freed(x, scale, i, j):
        total = energy(x.requires_grad_(), scale, i, j)
        return grad(total, x)[0] + grad(total, x)[0]

    for function, words in ((on_a_result, "leaf variables"), (freed, "a second time")):
        x, scale = floats((4, 3), (1,))
        with pytest.raises(RuntimeError, match=words):
            torch.compile(function, backend="idxc")(x.detach(), scale, *PAIRS)
