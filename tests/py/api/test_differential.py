"""Random torch programs, by each way in, against eager. `support/torch_programs` writes them."""

import pytest
import torch
from torch_programs.compare import find_mismatch
from torch_programs.generate import builds_kernels, write_program


def seeds(short, in_ci, long):
    marks = [()] * short + [pytest.mark.ci] * in_ci + [pytest.mark.long] * long
    return [pytest.param(seed, marks=mark) for seed, mark in enumerate(marks, 1)]


def check(source, builds):
    mismatch = find_mismatch(source, builds)
    is_view = "ApplyTemplateBackward is a view" in str(mismatch)
    if is_view and "register_hook" in source and torch.__version__ < "2.13":
        pytest.xfail("there Dynamo makes a hook an autograd.Function, whose result is a view")
    assert not mismatch, f"{mismatch}\n\n{source}\n`python -m torch_programs --help` can shrink it."


@pytest.mark.parametrize("seed", seeds(6, 34, 960))
def test_a_random_program(seed, record_property):
    check(write_program(seed), builds_kernels(seed))
    record_property("random programs", 1)


@pytest.mark.parametrize("seed", seeds(0, 1, 19))
def test_beside_inductor(seed, record_property):
    check(write_program(seed, "inductor"), True)
    record_property("random programs", 1)


@pytest.mark.parametrize(
    ("wrong", "what"),
    [
        ("lambda x, i: x[i] * 1.000001", "r"),
        ("lambda x, i: x[i].t().contiguous().t()", "the strides of r"),
        ("lambda x, i: x[i].detach()", "r.requires_grad"),
        ("lambda x, i: Lookup.apply(x, i)", "x.grad"),
        ("lambda x, i: F.embedding(i, x, sparse=True)", "the kind of x.grad"),
        ("lambda x, i: x[torch.add(i, 1, out=i) - 1]", "i"),
        ("lambda x, i: x[i + 4]", "raises IndexError:"),
        ("lambda x, i: x[i + 0 * ids(2, 1)]", "after"),
    ],
)
def test_a_difference_is_seen(wrong, what):
    source = f"""from torch_programs.prelude import *
seed(0)
model, x, i = lambda x, i: x[i], leaf(4), ids(4, 6)
call = {wrong}
r = call(x, i)
backward(r)
after = torch.rand(1)
"""
    assert find_mismatch(source).what == what
