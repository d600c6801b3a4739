"""Inputs on which other systems have gone wrong, through `idxc.compile` and `torch.compile`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import tensor
from torch.autograd import grad

import idxc
import idxc.scatter
from idxc.bench.harness import peak_bytes

WAYS_IN = {
    "idxc.compile": idxc.compile,
    "backend": partial(
        torch.compile, backend="idxc", fullgraph=True, options={"strict": True, "rest": "eager"}
    ),
}


@pytest.fixture(params=WAYS_IN)
def compile_(request):
    torch.compiler.reset()
    return WAYS_IN[request.param]


def test_gradient_of_one_column_taken_many_times(compile_):
    x = torch.zeros(2, 4, requires_grad=True)
    compile_(lambda x, i: x[:, i].sum())(x, torch.full([5000], 2)).backward()
    assert x.grad.tolist() == [[0, 0, 5000, 0]] * 2


def test_bf16_embedding_gradient_does_not_stall(compile_):
    table = torch.zeros(3, 8, dtype=torch.bfloat16, requires_grad=True)
    rows = compile_(lambda i, w: F.embedding(i, w))(torch.ones(1024, dtype=torch.int64), table)
    rows.backward(torch.ones_like(rows))
    assert table.grad.tolist() == [[0] * 8, [1024] * 8, [0] * 8]


def test_accumulation_gives_one_result(compile_):
    accumulate = compile_(lambda i, v: torch.zeros(4).index_put([i], v, accumulate=True))
    torch.manual_seed(0)
    i, v = torch.randint(4, [100_000]), torch.randn(100_000)
    results = {tuple(accumulate(i.clone(), v).tolist()) for _ in range(10)}
    exact = torch.zeros(4, dtype=torch.float64).index_add(0, i, v.double())
    assert len(results) == 1
    assert results.pop() == pytest.approx(exact.tolist(), abs=1e-3)


def test_f32_sum_passes_two_to_the_24(compile_):
    count = 20_000_000
    add = compile_(lambda i, v: torch.zeros(1).index_add(0, i, v))
    assert add(torch.zeros(count, dtype=torch.int32), torch.ones(count)).item() == count


def test_int32_index_into_more_than_two_to_the_31_elements(compile_):
    table = torch.empty(2**21 + 1, 1024, dtype=torch.uint8)  # only its last page is ever touched
    table[-1] = torch.arange(1024) % 251
    row = compile_(lambda x, i: x[i])(table, tensor([2**21], dtype=torch.int32))
    assert torch.equal(row[0], table[-1])


def test_augmented_assignment_with_duplicates_adds_once(compile_):
    def double(x, i):
        x[i] += x[i]
        return x

    x = tensor([[1.0], [3.0]])
    assert compile_(double)(x, tensor([1, 1])).tolist() == x.tolist() == [[1], [6]]


def test_normalising_by_a_single_segment(compile_):
    share = compile_(lambda v, i: v / torch.zeros(1, 1).index_add(0, i, v)[i])
    assert share(tensor([[1.0], [3.0]]), tensor([0, 0])).tolist() == [[0.25], [0.75]]


def test_gradient_of_a_mean_with_an_empty_segment(compile_):
    mean = compile_(lambda v, at: torch.segment_reduce(v, "mean", offsets=at, initial=0))
    for function in (mean, idxc.scatter.segment_mean_csr):
        v = tensor([1.0, 2.0, 3.0], requires_grad=True)
        assert grad(function(v, tensor([0, 2, 2, 3])).sum(), v)[0].tolist() == [0.5, 0.5, 1]


def test_matmul_does_not_copy_a_broadcast_operand(compile_):
    multiply = partial(
        compile_(lambda a, b: a @ b), torch.ones(8, 2, 1, 16), torch.ones(1, 2, 16, 32)
    )
    assert torch.equal(multiply(), torch.full([8, 2, 1, 32], 16.0))
    assert peak_bytes(multiply) < 4 * 8 * 2 * 16 * 32 // 2


def test_gradient_of_a_scatter_whose_source_is_longer_than_its_index():
    v = torch.ones(3, requires_grad=True)
    add = idxc.compile(lambda i, v: torch.zeros(2).scatter_add(0, i, v).sum())
    assert grad(add(tensor([1, 1]), v), v)[0].tolist() == [1, 1, 0]


def summed_second_derivative(function, *constants):
    x = tensor([1.0, 2.0, 3.0], requires_grad=True)
    [slope] = grad(idxc.compile(function)(x, *constants), x, create_graph=True)
    return grad(slope.sum(), x)[0].tolist()


def test_second_derivative_of_a_gather():
    assert summed_second_derivative(lambda x: (x[[0, 0, 2]] ** 3).sum()) == [12, 0, 18]


def test_second_derivative_of_segment_sums():
    def squared_sums(x, lengths):
        return (torch.segment_reduce(x, "sum", lengths=lengths) ** 2).sum()

    assert summed_second_derivative(squared_sums, tensor([2, 1])) == [4, 4, 2]
