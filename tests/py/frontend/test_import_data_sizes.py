"""Sizes from data stay in one module, which then serves data that gives other sizes."""

import pytest
import torch

import idxc
from idxc.errors import ArgumentError


def two_masks(x, i):
    rows = x[i > 1]
    return rows[rows.sum(1) > 0].tanh()


def written_through_a_mask(x, i):
    y = x.clone()
    y[i > 2] = x[i > 2].exp()
    return y


def pooled(x, i):
    return x.new_zeros(int(i.max()) + 1, 3).index_add(0, i, x.sin())


def split_by_counts(x, i):
    first, second = x.split([(i > 2).sum().item(), (i <= 2).sum().item()])
    return torch.cat([second * 2, first])


def forces(x, i):
    x = x if x.requires_grad else x.detach().requires_grad_()
    near = x[x.norm(dim=1) < 1.5]
    return torch.autograd.grad(near.pow(3).sum(), x, create_graph=True)[0]


FUNCTIONS = {
    "a mask": lambda x, i: x[i > 2].sin(),
    "a mask of elements": lambda x, i: x[x > 0] * 2,
    "a mask of columns": lambda x, i: x.t()[:, i > 2].sum(0),
    "a mask and an index": lambda x, i: x[i > 2, i[i > 2] % 3],
    "a mean": lambda x, i: x[i > 0].mean(0),
    "two masks": two_masks,
    "a join": lambda x, i: torch.cat([x[i > 2], x]).cos(),
    "a write": written_through_a_mask,
    "nonzero": lambda x, i: (x.nonzero(), (x > 0).nonzero(), torch.where(i > 1)[0]),
    "masked_select": lambda x, i: x.masked_select(i[:, None] > 1),
    "masked_scatter": lambda x, i: x.masked_scatter(x > 0, x.sin()),
    "unique": lambda x, i: torch.unique(i, return_inverse=True, return_counts=True),
    "unique floats": lambda x, i: x.detach().round().unique(),
    "unique pairs": lambda x, i: torch.stack([i % 2, i // 3]).unique(dim=1, return_inverse=True),
    "runs": lambda x, i: torch.unique_consecutive(i // 2, return_counts=True),
    "bincount": lambda x, i: (i.bincount(), i.bincount(x[:, 0].detach(), minlength=4)),
    "repeat_interleave": lambda x, i: x.repeat_interleave(i, 0),
    "pooling": pooled,
    "one_hot": lambda x, i: torch.nn.functional.one_hot(i).double().t() @ x,
    "arange": lambda x, i: torch.arange(i.sum().item()) * x.sum(),
    "a slice": lambda x, i: x[i[0] : i[1] + 4] * 2,
    "a slice from the end": lambda x, i: x[-i[0] - 1 :].exp(),
    "a slice of a selection": lambda x, i: x[i > 1][1:] * 2,
    "a split": split_by_counts,
    "sorted rows": lambda x, i: x[i > 1][x[i > 1, 0].argsort(descending=True)],
    "forces": forces,
}


def data(rows, kinds):
    generator = torch.Generator().manual_seed(rows)
    x = torch.randn(rows, 3, dtype=torch.float64, generator=generator)
    return x.requires_grad_(), torch.randint(kinds, (rows,), generator=generator)


def derivatives(function, x, i):
    """Its results, and their first two derivatives."""
    results = function(x, i)
    results = results if isinstance(results, tuple) else (results,)
    if not (varying := [result for result in results if result.requires_grad]):
        return results
    [first] = torch.autograd.grad(sum(r.pow(3).sum() for r in varying), x, create_graph=True)
    return *results, first, torch.autograd.grad(first.square().sum(), x)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_an_import_serves_other_data(name):
    function = FUNCTIONS[name]
    run = idxc.compile(idxc.import_fx(function, data(12, 5)))
    for given in (data(40, 9), data(7, 2)):
        torch.testing.assert_close(derivatives(run, *given), derivatives(function, *given))


@pytest.mark.parametrize("name", ["a mask", "two masks", "a join", "unique", "repeat_interleave"])
def test_a_pure_function_is_one_region(name):
    run = idxc.compile(function := FUNCTIONS[name], pure=True)
    for given in (data(12, 5), data(7, 2)):
        torch.testing.assert_close(derivatives(run, *given), derivatives(function, *given))
    [trace] = run.traces
    assert len(trace.carved.steps) == len(trace.carved.regions) == 1


def test_counts_that_torch_took_to_be_equal_are_tested():
    def function(x, i):
        return x[i == 0] + x[i == 1]

    x, even, odd = torch.randn(4, 3), torch.tensor([0, 1, 1, 0]), torch.tensor([0, 1, 1, 1])
    run, pure = idxc.compile(idxc.import_fx(function, (x, even))), idxc.compile(function, pure=True)
    torch.testing.assert_close((run(x, even), pure(x, even)), (function(x, even),) * 2)
    with pytest.raises(ArgumentError, match=r"cannot broadcast|the data gives"):
        run(x, odd)
    torch.testing.assert_close(pure(x, odd), function(x, odd))  # which broadcasts one row


def test_a_negative_count_is_an_error():
    run = idxc.compile(idxc.import_fx(lambda n: torch.ones(n.item()), torch.tensor(3)))
    assert run(torch.tensor(0)).shape == (0,)
    with pytest.raises(ArgumentError, match="size -2, which must be at least 0"):
        run(torch.tensor(-2))


def test_a_changed_argument_does_not_change_the_size_in_a_backward_pass():
    def function(x, n):
        return (x.exp() * torch.ones(n.item(), 1)).sum()

    x, n = torch.randn(5, dtype=torch.float64, requires_grad=True), torch.tensor(3)
    result = idxc.compile(idxc.import_fx(function, (x, n)))(x, n)
    n.data.fill_(7)
    torch.testing.assert_close(torch.autograd.grad(result, x, create_graph=True)[0], 3 * x.exp())
