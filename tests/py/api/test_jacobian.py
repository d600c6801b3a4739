"""`idxc.jacobian`."""

import pytest
import torch
from derivative_cases import interpreted  # noqa: F401
from torch.func import jacfwd
from torch.testing import assert_close

import idxc
from idxc.bench.harness import peak_bytes

SOURCE, TARGET = torch.tensor([0, 4, 4, 2, 6, 1]), torch.tensor([1, 1, 0, 3, 6, 6])
on_interpreter = pytest.mark.usefixtures("interpreted")


def coupled(x):
    return torch.zeros_like(x).index_add(0, TARGET, torch.sin(x[SOURCE]) * x[TARGET]) / x.sum()


def point(*shape):
    return torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def test_known_values():
    def f(t):
        return torch.stack([(t[0] + 3) * (t[1] ** 3 - 7) + 18, torch.sin(t[1] * t[0].exp() - 1)])

    t = torch.tensor([0.1, 1.2])
    found, value = idxc.jacobian(f, t, return_value=True)
    assert_close(found, torch.tensor([[-5.272, 13.392], [1.25627, 1.04689]]), rtol=1e-5, atol=0)
    assert_close(value, f(t))


@pytest.mark.parametrize("chunk", [3, None], ids=["ragged", "whole"])
def test_a_repeated_call_allocates_nothing(chunk):
    x, out = point(7), torch.full((7, 7), torch.nan, dtype=torch.float64)
    assert peak_bytes(lambda: idxc.jacobian(coupled, x, chunk)) >= out.nbytes
    assert idxc.jacobian(coupled, x, chunk, out) is out
    x.add_(1)
    assert peak_bytes(lambda: idxc.jacobian(coupled, x, chunk, out)) == 0
    assert_close(out, jacfwd(coupled)(x))


def test_out_with_any_strides():
    x = point(7, 2)
    out = torch.empty(2, 7, 2, 7, dtype=torch.float64).permute(3, 2, 1, 0)
    assert_close(idxc.jacobian(coupled, x, 1, out), jacfwd(coupled)(x))


@pytest.mark.parametrize("shape", [(), (0,)])
def test_a_scalar_and_an_empty_input(shape):
    assert_close(idxc.jacobian(torch.sin, point(*shape)), jacfwd(torch.sin)(point(*shape)))


@on_interpreter
def test_it_is_differentiable():
    def run(jacobian):
        x = point(7).requires_grad_()
        return torch.autograd.grad(jacobian(x).square().sum(), x)

    assert_close(run(lambda x: idxc.jacobian(idxc.compile(coupled), x, 3)), run(jacfwd(coupled)))


def test_several_results_keep_their_structure():
    def f(x):
        return {"rows": x[SOURCE], "constant": torch.ones(2, dtype=x.dtype)}

    assert_close(idxc.jacobian(f, point(7)), jacfwd(f)(point(7)))


@pytest.mark.parametrize(
    "keywords, complaint",
    [
        ({"chunk": 0}, "chunk must be an integer of at least 1, but is 0"),
        ({"chunk": -2}, "chunk must"),
        ({"chunk": 2.5}, "chunk must"),
        ({"out": torch.empty(7, 6).double()}, r"shape \[7, 7\].*but has \[7, 6\]"),
        ({"out": torch.empty(7, 7)}, "dtype torch.float64.*but has.*float32"),
        ({"out": torch.empty(7, 7, dtype=torch.float64, device="meta")}, "on cpu.*on meta"),
        ({"out": [0]}, "not a list"),
        ({"out": torch.empty(7).double().expand(7, 7)}, "share memory"),
        ({"out": torch.empty(7, 7).double().requires_grad_()}, "autograd"),
        ({"x": torch.arange(7)}, "floating-point tensor, not torch.int64"),
        ({"fn": lambda x: x.long()}, "must return floating-point"),
        ({"fn": lambda x: x.mul_(2)}, "in place"),
        ({"fn": 3}, "must be a function"),
    ],
)
def test_bad_arguments(keywords, complaint):
    with pytest.raises(idxc.IdxcError, match=complaint):
        idxc.jacobian(**{"fn": coupled, "x": point(7), **keywords})


def test_out_must_not_overlap_x():
    out = point(7, 7)
    with pytest.raises(idxc.ArgumentError, match="overlaps"):
        idxc.jacobian(coupled, out[2], out=out)


def test_permuted_inputs_and_results_and_a_captured_x():
    x = point(2, 3).T

    def f(t):
        return (t * x).T

    assert_close(idxc.jacobian(f, x), jacfwd(f)(x))


def test_a_new_lambda_reuses_the_trace_and_reads_its_own_closure():
    def of_scaled(scale):
        return idxc.jacobian(lambda t: t * scale, point(3))

    assert_close(of_scaled(point(3)), point(3).diag())
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_close(of_scaled(-point(3)), -point(3).diag())


class Counted(torch.nn.Module):
    calls = 0

    def forward(self, x):
        self.last, self.calls = x[SOURCE] * 2, self.calls + 1
        return self.last * self.calls


@pytest.mark.parametrize(
    "fn", [lambda x: x[SOURCE].sort().values.exp(), lambda x: x[x > 0.2].sum() * x[SOURCE]]
)
def test_a_function_of_which_torch_runs_a_part(fn):
    x, wanted = point(7), torch.autograd.functional.jacobian(fn, point(7))
    assert_close(idxc.jacobian(fn, x, chunk=3), wanted)
    assert_close(
        idxc.jacobian(fn, x, out=torch.empty_like(wanted), return_value=True), (wanted, fn(x))
    )


def test_python_state_is_read_and_written_as_in_eager():
    model, x = Counted(), point(7)
    for calls in (1, 2):
        assert_close(idxc.jacobian(model, x), jacfwd(lambda t: t[SOURCE] * 2)(x) * calls)
        assert_close(model.last, x[SOURCE] * 2)
