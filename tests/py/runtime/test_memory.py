"""What a training step holds in memory at once."""

import pytest
import torch
from backend_checks import check, compiled, fresh_dynamo, parameter, saved_shapes  # noqa: F401

from idxc.bench.harness import peak_bytes

ROWS, WIDTH = 4096, 32
ONE = 4 * ROWS * WIDTH


def layers(x, w, i):
    x = x[i]
    for _ in range(6):
        x = (x @ w).abs()
    return x.sum()


def test_the_backward_frees_each_saved_tensor_after_its_last_use():
    x, w, i = parameter(ROWS, WIDTH), parameter(WIDTH, WIDTH), torch.randperm(ROWS)
    ours = compiled(layers)
    ours(x, w, i).backward()
    # The rows and six products are saved. Holding them to the end takes ten such tensors or more.
    assert peak_bytes(lambda: ours(x, w, i).backward()) < 9.5 * ONE


def test_a_retained_graph_keeps_them():
    x, w, i = parameter(9, 4), parameter(4, 4), torch.randperm(9)
    loss = compiled(layers)(x, w, i)
    first = torch.autograd.grad(loss, (x, w), retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), first, rtol=0, atol=0)
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_a_long_sum_of_products_holds_few_of_them():
    def relations(x, w, i):
        return sum((x @ own for own in w), start=x[i])

    arguments = torch.randn(ROWS, WIDTH), torch.randn(10, WIDTH, WIDTH), torch.randperm(ROWS)
    check(ours := compiled(relations), relations, *arguments)
    assert peak_bytes(lambda: ours(*arguments)) < 5.5 * ONE


def test_a_thin_layer_is_not_saved_and_its_maximum_finds_its_winner():
    def function(e, w, i):
        rows, index = e @ w, i[:, None].expand(-1, WIDTH)
        return rows.new_zeros(5, WIDTH).scatter_reduce(0, index, rows, "amax", include_self=False)

    arguments = parameter(50, 7), parameter(7, WIDTH), torch.randint(5, (50,))
    check(ours := compiled(function), function, *arguments)
    assert (50, WIDTH) not in saved_shapes(ours, *arguments)
