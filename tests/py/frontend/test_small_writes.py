"""A write to a few rows of a large input is made in place, and has eager's effects."""

from functools import partial

import pytest
import torch
from backend_checks import compiled, fresh_dynamo, indexing_ops, parameter  # noqa: F401
from backend_triton import DEVICE

import idxc
from idxc.bench.harness import peak_bytes

HEIGHT, WIDTH = 80_000, 4


def assign(w, i, v):
    w[i - HEIGHT] = v


def increment(w, i, v):
    w[i] += v


def elements(w, i, v):
    w[i, i % WIDTH] = v[:, 0]


def read_before_and_after(w, i, v):
    before = w[i.flip(0)]
    w.index_add_(0, i, v)
    between = w[i].sin()
    w[5] *= 3
    w.index_add_(0, i, before)
    return before * between + w[i] + w[5]


def spread(i):
    return i[:, None].expand(-1, WIDTH)


CASES = {
    "index_add_": lambda w, i, v: w.index_add_(0, i, v, alpha=-2),
    "assign": assign,
    "read before and after": read_before_and_after,
    "increment": increment,
    "elements": elements,
    "accumulate": lambda w, i, v: w.index_put_((i.view(2, -1),), v[0], accumulate=True),
    "index_copy_": lambda w, i, v: w.index_copy_(0, i, v),
    "index_fill_": lambda w, i, v: w.index_fill_(0, i - HEIGHT, 7),
    "mean": lambda w, i, v: w.index_reduce_(0, i.int(), v, "mean", include_self=False),
    "scatter_add_": lambda w, i, v: w.scatter_add_(0, spread(i), v),
    "amax by element": lambda w, i, v: w.scatter_reduce_(0, spread(i) + (v > 0), v, "amax"),
    "through a view": lambda w, i, v: w.t()[1:].index_add_(1, i, v.t()[1:]),
    "one column": lambda w, i, v: w[:, 2:3].index_add_(0, i, v[:, :1]),
    "a vector": lambda w, i, v: w.view(-1).index_add_(0, i, v[:, 0]),
}
QUICK = list(CASES)[:3]


def arguments(device="cpu"):
    torch.manual_seed(0)
    i = torch.tensor([5, 70_000, 5, 0, 31, 5], device=device)
    return torch.randn(HEIGHT, WIDTH, device=device), i, torch.randn(len(i), WIDTH, device=device)


def outcome(function, device="cpu"):
    w, i, v = arguments(device)
    result = function(w, i, v)
    return w, result, result is w, w._version > 0


@pytest.mark.parametrize(
    "way", [compiled, partial(idxc.compile, pure=True)], ids=["backend", "pure"]
)
@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.ci) for name in CASES]
)
def test_it_has_eagers_effect_and_touches_only_its_rows(name, way):
    ours = way(CASES[name])
    torch.testing.assert_close(outcome(ours), outcome(CASES[name]))
    call = partial(ours, *arguments())
    assert peak_bytes(call) < 20_000 and indexing_ops(call) == []


@pytest.mark.ci
@pytest.mark.parametrize(
    "name", ["index_add_", "read before and after", "through a view", "a vector"]
)
def test_on_a_gpu_target(name, target):
    found = outcome(compiled(CASES[name], target=target), DEVICE)
    torch.testing.assert_close(found, outcome(CASES[name], DEVICE))


def test_a_bad_index_changes_nothing():
    w, i, v = arguments()
    i[-1], before = HEIGHT, w.clone()
    with pytest.raises(IndexError, match=f"index_add.*index {HEIGHT} is out of range"):
        compiled(CASES["index_add_"])(w, i, v)
    assert torch.equal(w, before)


@pytest.mark.parametrize("name", ["read before and after", "amax by element"])
def test_gradients_pass_through_it(name):
    def gradients(function):
        table, i, v = arguments()
        w = table.requires_grad_() * 2
        result = function(w, i, v.requires_grad_())
        return torch.autograd.grad(result.sin().sum() + w.cos().sum(), (table, v))

    found, wanted = gradients(compiled(CASES[name])), gradients(CASES[name])
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_what_was_read_before_a_write_still_gives_the_gradient():
    def function(w, i, v):
        result = (w[i] * v).sin() + ((w[5] + 1) * v).sin()
        w.index_fill_(0, i, 9)
        return result

    def gradient(f):
        w, i, v = arguments()
        return torch.autograd.grad(f(w, i, v.requires_grad_()).sum(), v), w

    torch.testing.assert_close(gradient(compiled(function)), gradient(function))


def test_a_parameter_is_updated_only_under_no_grad():
    w, i, v = arguments()
    w, before = torch.nn.Parameter(w), w.clone()
    ours = idxc.compile(CASES["index_add_"], pure=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        ours(w, i, v)
    assert torch.equal(w, before)
    with torch.no_grad():
        ours(w, i, v)
    torch.testing.assert_close(w.detach(), before.index_add(0, i, v, alpha=-2))
