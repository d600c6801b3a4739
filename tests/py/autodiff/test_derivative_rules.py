"""Each op's derivatives and batching rule, against finite differences and float64 torch.

These run the IR on the interpreter. `test_derivatives.py` runs kernels, and so do the long tests.
"""

import itertools

import pytest
import torch
from derivative_cases import RULES, interpreted, module_of  # noqa: F401
from harness import call_interpreter
from torch.autograd import gradcheck, gradgradcheck
from torch.func import grad, jacfwd, jacrev, vmap
from torch.testing import assert_close
from xdsl.dialects.builtin import ModuleOp

from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import results_of
from idxc.dialects.builder import functions
from idxc.dialects.types import dtype_of, shape_of
from idxc.errors import UnsupportedError
from idxc.pipeline import run_passes
from idxc.source import parse_module
from idxc.targets import find_target

on_interpreter = pytest.mark.usefixtures("interpreted")


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def check_rule(rule):
    compiled, inputs = rule.module(), rule.inputs()
    result, expected = compiled(*inputs), rule.reference(*inputs)
    assert_close(result, expected)
    floats, cotangent = [x for x in inputs if x.requires_grad], torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(y, floats, cotangent) for y in (result, expected)))
    assert gradcheck(compiled, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(compiled, inputs, check_fwd_over_rev=True, fast_mode=True)


def check_batching(rule, axis):
    compiled, inputs = rule.module(), [x.detach() for x in rule.inputs()]
    can_vary = [
        x.is_floating_point() or ("segment" not in rule.name and "plan" not in rule.name)
        for x in inputs
    ]
    choices = [{k} for k in range(len(inputs)) if can_vary[k]]
    choices += [set().union(*choices)] * (len(choices) > 1)
    for mapped in choices:
        others = [x.flip(-1) if k in mapped else x for k, x in enumerate(inputs)]
        pairs = enumerate(zip(inputs, others, strict=True))
        stacked = [torch.stack(pair, axis) if k in mapped else pair[0] for k, pair in pairs]
        axes = tuple(axis if k in mapped else None for k in range(len(inputs)))
        expected = torch.stack([rule.reference(*inputs), rule.reference(*others)])
        assert_close(vmap(compiled, axes)(*stacked), expected)


@on_interpreter
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_first_and_second_derivatives(rule):
    check_rule(rule)


@on_interpreter
@pytest.mark.parametrize("axis", [0, -1], ids=["first", "last"])
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_batching(rule, axis):
    check_batching(rule, axis)


@pytest.mark.long
@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_on_kernels(rule):
    check_rule(rule)
    check_batching(rule, 0)
    check_batching(rule, -1)


@on_interpreter
@pytest.mark.parametrize("kind, sign", [("max", 1), ("min", -1)])
def test_ties_share_the_gradient_with_the_base(kind, sign):
    base, index = sign * f64(2, 0, 9, 1), torch.tensor([0, 0, 1, 1, 1, 2])
    updates = sign * f64(2, 2, 5, 5, 1, 3)
    scatter = module_of(lambda b, x, i, v: [b.scatter(kind, x, [i], v, 0)], base, index, updates)
    for derive in (jacrev, jacfwd):
        by_base, by_updates = derive(lambda x, v: scatter(x, index, v).sum(), (0, 1))(base, updates)
        assert_close(by_base, f64(1 / 3, 0, 1, 1))
        assert_close(by_updates, f64(1 / 3, 1 / 3, 0.5, 0.5, 0, 0))


@on_interpreter
def test_nan_takes_the_gradient_of_max():
    x = f64(1, torch.nan, 3)
    assert_close(grad(module_of(lambda b, x: [b.reduce("max", x, [0])], x))(x), f64(0, 1, 0))


@on_interpreter
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_count_of_ties_does_not_saturate(dtype):
    x = torch.ones(1 << 17, dtype=dtype)  # more than f16 can hold
    largest = module_of(lambda b, x: [b.reduce("max", x, [0])], x)
    assert (torch.func.vjp(largest, x)[1](x[0] * 1024)[0] == 2.0**-7).all()
    assert torch.func.jvp(largest, (x,), (x,))[1] == 1


@on_interpreter
@pytest.mark.parametrize("scattered", [False, True], ids=["dense", "scattered"])
def test_products_with_zeros_to_the_third_order(scattered):
    def body(b, x):
        if not scattered:
            return [b.reduce("mul", x, [0])]
        index = b.constant(0, [3], dtype_of(b.iota([1], 0)))
        return [
            b.reshape(b.scatter("mul", b.slice(x, 0, 0, 1), [index], b.slice(x, 0, 1, 3), 0), [])
        ]

    ours, plain = module_of(body, f64(0, 0, 0, 0)), lambda x: x[0] * x[1] * x[2] * x[3]
    points = f64(*itertools.product((0, 2), (0, 3), (0, 5), (0, 7)))
    for derive in (jacrev, jacfwd, jacrev):
        ours, plain = derive(ours), derive(plain)
        assert_close(vmap(ours)(points), vmap(plain)(points))


PRODUCTS = {
    "dense": "%y = idx.prod %x axes [0] : tensor<3xf64>\n%z = idx.sum %y axes [0] : tensor<f64>",
    "scattered": """
        %base = idx.slice %x axis 0 start 0 : tensor<1x3xf64>
        %rest = idx.slice %x axis 0 start 1 : tensor<4x3xf64>
        %index = idx.constant 0 : tensor<4xi64>
        %y = idx.scatter_mul %base[%index], %rest axis 0 : tensor<1x3xf64>
        %z = idx.sum %y axes [0, 1] : tensor<f64>""",
}


@pytest.mark.parametrize("kind", PRODUCTS)
@pytest.mark.parametrize("modes", ["rrr", "ffr", "rfrf"])
def test_a_printed_derivative_of_a_product_can_be_differentiated(kind, modes):
    header = "func.func @f(%x: tensor<5x3xf64>) -> tensor<f64>"
    text = f"{header} {{\n{PRODUCTS[kind]}\nreturn %z : tensor<f64>\n}}"
    x = f64([0, 2, 0], [0, 0, 0], [3, 0, 0], [5, 7, 2], [4, 0, 0])  # two, three and four zeros
    arguments, plain = [x], lambda x: (x[0] * x[1] * x[2] * x[3] * x[4]).sum()

    def derived(f, mode, seed):
        if mode == "r":
            return lambda x: torch.func.vjp(f, x)[1](seed)[0]
        return lambda x: torch.func.jvp(f, (x,), (seed,))[1]

    for mode in modes:
        (function,) = functions(parse_module(text))
        derive = vjp_function if mode == "r" else jvp_function
        module = ModuleOp([derive(function, "f", [0], [len(results_of(function)) - 1])])
        run_passes(module, ["simplify", "scatter-to-segments"], find_target("cpu"))
        text = str(module)
        arguments.append(torch.randn_like(plain(x) if mode == "r" else x))
        plain = derived(plain, mode, arguments[-1])
        assert_close(call_interpreter(next(functions(module)), *arguments)[-1], plain(x))


@on_interpreter
def test_powers_of_zero():
    x, y = f64(0, 0, 0, 2), f64(0, 1, 2, 0)
    power = module_of(lambda b, x, y: [b.reduce("add", b.apply("pow", x, y), [0])], x, y)
    assert_close(grad(power, (0, 1))(x, y), grad(lambda x, y: (x**y).sum(), (0, 1))(x, y))


@on_interpreter
def test_only_floats_before_a_stop_have_gradients():
    def body(b, x, y):
        narrow = b.cast(x, dtype_of(y))
        stopped = b.apply("stop_gradient", y)
        return [b.apply("mul", narrow, stopped), stopped, b.iota(shape_of(x), 0)]

    x, y = f64(1, 2).requires_grad_(), torch.tensor([3.0, 4.0], requires_grad=True)
    product, stopped, positions = module_of(body, x, y)(x, y)
    assert not stopped.requires_grad and positions.tolist() == [0, 1]
    product.sum().backward()
    assert_close(x.grad, f64(3, 4))
    assert y.grad is None


@on_interpreter
def test_a_planned_index_cannot_be_batched():
    rule = next(rule for rule in RULES if rule.name == "bmm_by_plan")
    x, w, kind = rule.inputs()
    with pytest.raises(UnsupportedError, match=r"cannot batch idx\.plan"):
        vmap(rule.module(), (None, None, 0))(x, w, torch.stack([kind, kind]))
