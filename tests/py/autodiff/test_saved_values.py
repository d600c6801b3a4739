"""Second derivatives that start from the forward's saved products, against float64 eager."""

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from backend_triton import DEVICE, session
from derivative_cases import interpreted  # noqa: F401

import idxc
from idxc.jit import compiled as api


def spread(i):
    return i[:, None].expand(-1, 3)


# What follows a dense layer on the edges. Many of these have derivatives of their own.
ENDINGS = {
    "add": lambda x, h, i: x.index_add(0, i, h.tanh() * x[i]),
    "softplus": lambda x, h, i: x.index_add(0, i, F.softplus(h)),
    "relu": lambda x, h, i: x.index_add(0, i, h.relu()),
    "angles": lambda x, h, i: x.index_add(0, i, torch.atan2(h, x[i]) * F.gelu(h)),
    "detached": lambda x, h, i: x.index_add(0, i, h.detach().sin() * h),
    "max": lambda x, h, i: x.scatter_reduce(0, spread(i), h.sin(), "amax", include_self=False),
    "product": lambda x, h, i: x.scatter_reduce(0, spread(i), h.sin(), "prod"),
    "two indices": lambda x, h, i: x.index_put((i, i % 3), h[:, 0] * x[i, i % 3], accumulate=True),
    "typed": lambda x, h, i: x.index_add(0, i, (h[:, None] @ (x[:, None] * x[..., None])[i])[:, 0]),
    "stack": lambda x, h, i: x.index_add(0, i, torch.stack([h.cos(), x[i]], 2).exp().norm(dim=2)),
    "softmax": lambda x, h, i: x.index_add(0, i, F.layer_norm(h, (3,)).softmax(0)),
}


def model(ending):
    def function(x, w, i, j):
        nodes = ending(x, (x[j] - x[i]).sin() @ w, i)
        return (nodes @ w).sin().sum(1), nodes.square().sum()

    return function


def arguments(device="cpu"):
    torch.manual_seed(0)
    i = torch.arange(9) % 4
    given = [*floats((4, 3), (3, 3)), i, (i + 1 + torch.arange(9) // 4) % 4]
    return [t.detach().to(device).requires_grad_(t.requires_grad) for t in given]


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("name", ENDINGS)
def test_second_derivatives(name):
    function = model(ENDINGS[name])
    check_orders(idxc.compile(function), function, arguments())


@pytest.mark.usefixtures("interpreted")
def test_third_derivatives():
    function = model(ENDINGS["softplus"])
    check_orders(idxc.compile(function), function, arguments(), orders=3)


@pytest.mark.ci
@pytest.mark.parametrize("target", ["cpu", "triton"])
def test_in_real_kernels_with_a_batch_of_cotangents(target):
    function, (x, *rest) = model(ENDINGS["add"]), arguments("cpu" if target == "cpu" else DEVICE)

    def hessian(f, vectorize):
        return torch.autograd.functional.hessian(
            lambda x: f(x, *rest)[0].sum(), x, vectorize=vectorize
        )

    with session():
        compiled = idxc.compile(function, target=target, atomics=False)
        check_orders(compiled, function, [x, *rest])
        torch.testing.assert_close(hessian(compiled, True), hessian(function, False))


def test_training_on_forces_makes_as_many_products_as_eager(monkeypatch):
    products, load = [], api.load_function

    def counting(function, target):
        count = str(function).count("idx.bmm")
        run = load(function, target)
        return lambda *given, **named: products.append(count) or run(*given, **named)

    def energy(x, w, i, j):
        return ((x[j] - x[i]) @ w).sin().sum()

    monkeypatch.setattr(api, "load_function", counting)
    monkeypatch.setattr("idxc.runtime.autograd.WORTH_ASKING", 0)
    x, w, i, j = arguments()
    total = idxc.compile(energy)(x, w, i, j)
    [force] = torch.autograd.grad(total, x, create_graph=True)
    (total + force.square().sum()).backward()
    assert sum(products) == 1 + 1 + 2 + 2
