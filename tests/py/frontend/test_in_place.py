"""A compiled function changes its inputs as eager does, where it can with no copy."""

import pytest
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import idxc
from idxc.runtime.cpu.driver import _FusedLauncher


def assign(x, v):
    x[1, :] = v
    return x


def accumulate(x, v):
    x[:, 10:61] += v[:51]
    return x


def scale(x, v):
    return x.mul_(3).add_(v)


def shift(x, v):
    x[:, 1:] = x[:, :-1].clone() + v[1:]
    return x.sum(0)


def square_first(x, v):
    before = x.clone().square()
    x[0] = v
    return before


COMPILED = {f: idxc.compile(f) for f in (assign, accumulate, scale, shift, square_first)}


def inputs(needs_gradient=False):
    torch.manual_seed(0)
    return [torch.randn(shape, requires_grad=needs_gradient) for shape in ((2, 100), (100,))]


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("f", COMPILED, ids=lambda f: f.__name__)
def test_values_and_gradients(f, needs_gradient):
    def run(f):
        leaves = inputs(needs_gradient)
        x = leaves[0] * 1
        result = f(x, leaves[1])
        total = (result * torch.randn(2, 100) + x.square()).sum()
        gradients = torch.autograd.grad(total, leaves) if needs_gradient else ()
        return x, result, result is x, x._version > 0, gradients

    assert_close(run(COMPILED[f]), run(f))


def test_through_a_view_and_under_torch_func():
    def run(f):
        x, v = inputs()
        whole = torch.stack([x, x])
        f(whole[1], v)
        return whole, torch.func.grad(lambda x, v: f(x * 1, v).square().sum(), (0, 1))(x, v)

    assert_close(run(COMPILED[accumulate]), run(accumulate))


def test_a_leaf_is_refused_and_left_as_it_was():
    x, v = inputs(needs_gradient=True)
    with pytest.raises(RuntimeError, match="leaf"):
        COMPILED[assign](x, v)
    assert_close(x, inputs()[0])
    with torch.no_grad():
        assert_close(COMPILED[assign](x, v)[1], v)


def test_overwriting_with_a_constant_cuts_the_gradient():
    leaf = torch.ones(3, requires_grad=True)
    x = leaf * 1
    idxc.compile(torch.Tensor.zero_)(x)
    (x + leaf).sum().backward()
    assert_close(leaf.grad, torch.ones(3))


def test_a_bad_index_leaves_the_input_as_it_was():
    x, v = inputs()
    with pytest.raises(IndexError, match="index 2"):
        idxc.compile(torch.Tensor.index_put_)(x, (torch.tensor([2]),), v)
    assert_close(x, inputs()[0])


def add_window(x, v):
    x[:, 10:61] += v
    return x


def read(x, v):
    return x[1, :] * 2


@pytest.mark.parametrize("f", [read, assign, add_window], ids=lambda f: f.__name__)
def test_one_kernel_in_each_direction(f, monkeypatch):
    work, launch = [], _FusedLauncher.launch
    monkeypatch.setattr(_FusedLauncher, "launch", lambda *a: work.append("kernel") or launch(*a))

    class Watch(TorchDispatchMode):
        ignore_compile_internals = classmethod(lambda cls: True)

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view and "empty" not in op.name():
                work.append(op.name())
            return op(*args, **(kwargs or {}))

    leaf, v = inputs(needs_gradient=True)
    v = v[:51] if f is add_window else v
    x, cotangent, compiled = leaf + 0, torch.ones(100 if f is read else (2, 100)), idxc.compile(f)
    with Watch():
        result = compiled(x, v)
        assert work == ["kernel"]
        torch.autograd.grad(result, (leaf, v), cotangent, allow_unused=True)
    assert work == ["kernel", "kernel"]
