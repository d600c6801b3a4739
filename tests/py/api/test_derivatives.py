"""What `idxc.compile` returns, under autograd, forward mode and `torch.func`, on real kernels."""

import pytest
import torch
from derivative_cases import COMPOSITIONS, interpreted  # noqa: F401
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vjp, vmap
from torch.testing import assert_close

import idxc

INDEX = torch.tensor([0, 0, 2])
on_interpreter = pytest.mark.usefixtures("interpreted")


def f64(*values):
    return torch.tensor(values, dtype=torch.float64)


def cubes(x):
    return (x[INDEX] ** 3).sum()


def waves(x):
    return torch.sin(x[INDEX]) * x


compiled_cubes, compiled_waves = idxc.compile(cubes), idxc.compile(waves)


@pytest.mark.parametrize("rule", COMPOSITIONS, ids=repr)
@pytest.mark.ci
def test_fused_compositions(rule):
    compiled, inputs = rule.module(), rule.inputs()
    assert_close(compiled(*inputs), rule.reference(*inputs))
    assert gradcheck(compiled, inputs, check_forward_ad=True)
    assert gradgradcheck(compiled, inputs)


def test_three_derivatives_against_a_closed_form():
    x = f64(1, 2, 3).requires_grad_()
    counts, value = f64(2, 0, 1), compiled_cubes(x)
    for expected in (3 * counts * x**2, f64(12, 0, 18), 6 * counts):
        (value,) = torch.autograd.grad(value.sum(), x, create_graph=True)
        assert_close(value, expected)


def test_second_derivative_of_squared_segment_sums():
    segments, x = torch.tensor([0, 0, 1]), f64(1, 2, 3).requires_grad_()
    total = idxc.compile(lambda x: x.new_zeros(2).index_add(0, segments, x).square().sum())(x)
    (first,) = torch.autograd.grad(total, x, create_graph=True)
    assert_close(torch.autograd.grad(first.sum(), x)[0], f64(4, 4, 2))


TRANSFORMS = {
    "grad": lambda f: grad(lambda x: f(x).square().sum()),
    "jvp": lambda f: lambda x: jvp(f, (x,), (x.cos(),)),
    "vjp_called_later": lambda f: lambda x: vjp(f, x)[1](x.cos()),
    "vmap": lambda f: lambda x: vmap(f)(torch.stack([x, -x])),
    "vmap_last_axis": lambda f: lambda x: vmap(f, 1, 1)(torch.stack([x, -x], 1)),
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": lambda f: hessian(lambda x: f(x).sum()),
}
NESTED = {
    "jacfwd_of_jacfwd": lambda f: jacfwd(jacfwd(f)),
    "jacrev_of_jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacrev_of_jacrev": lambda f: jacrev(jacrev(f)),
    "vmap_of_vmap": lambda f: lambda x: vmap(vmap(f))(x * x[:, None] * x[:2, None, None]),
    "vmap_of_grad": lambda f: lambda x: vmap(grad(lambda x: f(x).sum()))(x * x[:, None]),
    "grad_of_vmap": lambda f: grad(lambda x: vmap(f)(x * x[:, None]).sum()),
    "vectorized_reverse": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True)
    ),
    "vectorized_forward": lambda f: (
        lambda x: torch.autograd.functional.jacobian(f, x, vectorize=True, strategy="forward-mode")
    ),
    "vectorized_hessian": lambda f: (
        lambda x: torch.autograd.functional.hessian(lambda x: f(x).sum(), x, vectorize=True)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    x = f64(0.3, -1.2, 2)
    assert_close(TRANSFORMS[name](compiled_waves)(x), TRANSFORMS[name](waves)(x))


@on_interpreter
@pytest.mark.parametrize("name", NESTED)
def test_nested_transforms(name):
    x = f64(0.3, -1.2, 2)
    assert_close(NESTED[name](idxc.compile(waves))(x), NESTED[name](waves)(x))


def test_forward_ad_and_a_gradient_through_its_tangent():
    def run(f):
        x = f64(0.3, -1.2, 2).requires_grad_()
        with forward_ad.dual_level():
            value, tangent = forward_ad.unpack_dual(f(forward_ad.make_dual(x, f64(1, 2, 3))))
        return value, tangent, torch.autograd.grad((value * tangent).sum(), x)

    assert_close(run(compiled_waves), run(waves))


@on_interpreter
def test_a_recorded_graph_under_vmap():
    def run(f):
        x = f64(0.3, -1.2, 2).requires_grad_()
        y = f(x)
        return vmap(lambda g: torch.autograd.grad(y, x, g, retain_graph=True))(
            torch.eye(3).double()
        )

    assert_close(run(idxc.compile(waves)), run(waves))


@on_interpreter
@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("used", [0, 1])
def test_an_absent_cotangent_is_skipped(used, create_graph):
    def pair(x, y, i):
        return x[i].exp(), torch.log(y[i])  # 0 / 0 if a zero cotangent stood in

    def run(f):
        x, y = f64(1, 2, 3).requires_grad_(), f64(used, 1).requires_grad_()
        total = f(x, y, torch.tensor([0, 1, 0, 0]))[used].sum()
        return torch.autograd.grad(total, (x, y), allow_unused=True, create_graph=create_graph)

    assert_close(run(idxc.compile(pair)), run(pair))


@on_interpreter
def test_each_set_of_arguments_that_require_a_gradient():
    def f(x, w):
        return x[INDEX] * w, w * 2

    compiled = idxc.compile(f)
    for needs in ((True, False), (False, True), (True, True), (False, False)):
        found = []
        for g in (compiled, f):
            args = [
                t.requires_grad_(n)
                for t, n in zip((f64(1, 2, 3), f64(4, 5, 6)), needs, strict=True)
            ]
            results = g(*args)
            if any(needs):
                results[0].sum().backward()
            found.append(([r.requires_grad for r in results], [a.grad for a in args]))
        assert_close(*found)


@on_interpreter
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_gradient_for_only_one_of_two_large_arguments(create_graph):
    x, w = (torch.randn(70_000, dtype=torch.float64, requires_grad=True) for _ in range(2))
    compiled = idxc.compile(lambda x, n, w: (x * w).sum() * n)
    for scaled in (False, True):  # a leaf is asked for, and then what lies behind a node
        total = compiled(x * 1 if scaled else x, 2, w)
        for asked, other in ((x, w), (w, x)):
            found = torch.autograd.grad(total, asked, retain_graph=True, create_graph=create_graph)
            assert_close(found[0], 2 * other)


def test_a_cotangent_with_no_memory():
    x = f64(0.3, -1.2, 2).requires_grad_()
    (compiled_waves(x).sgn() + x).sum().backward()  # sgn's gradient is such a tensor
    assert_close(x.grad, f64(1, 1, 1))
    assert_close(grad(lambda x: compiled_waves(x).sgn().sum())(x), f64(0, 0, 0))


def test_lazy_negations_and_zeros():
    x = f64(0.3, -1.2, 2).requires_grad_()
    negated = torch.complex(x, x).detach().conj().imag
    assert negated.is_neg()
    assert_close(*(torch.autograd.grad(f(x), x, negated) for f in (compiled_waves, waves)))
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert_close(compiled_waves(zeros), f64(0, 0, 0))


@on_interpreter
def test_what_the_gradient_does_not_read_may_change():
    x = f64(1, 2, 3).requires_grad_()
    table = x * 1
    rows = idxc.compile(lambda table: table[INDEX])(table)
    table.zero_()
    rows.mul_(2).sum().backward()
    assert_close(x.grad, f64(4, 0, 2))


def test_what_the_gradient_reads_must_not_change():
    x = f64(0.3, -1.2, 2).requires_grad_() * 1
    y = compiled_waves(x)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@on_interpreter
def test_a_custom_function_has_only_its_own_derivatives():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, g: 2 * g)

    def eager(x):
        return Doubled.apply(x)[INDEX]

    x, compiled = f64(1, 2, 3).requires_grad_(), idxc.compile(eager)
    for create_graph in (False, True):
        found, wanted = (
            torch.autograd.grad(f(x).sum(), x, create_graph=create_graph) for f in (compiled, eager)
        )
        assert_close(found, wanted)
    for f in (eager, compiled):
        with pytest.raises(RuntimeError, match="setup_context"):
            jvp(f, (x,), (x,))
