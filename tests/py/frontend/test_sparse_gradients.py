"""`sparse=True` gives eager's gradient, with one row for each distinct id, by every way in."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from backend_checks import (
    compiled,
    fresh_dynamo,  # noqa: F401
    indexing_ops,
    parameter,
    profiled,
    smoothed,
)
from backend_triton import DEVICE

import idxc
from idxc.bench.harness import peak_bytes

rows, bags = partial(F.embedding, sparse=True), partial(F.embedding_bag, sparse=True)
STARTS = [0, 0, 5, 9]
# Of a table, other weights, and two matrices of ids.
CASES = {
    "padded rows": lambda w, p, i, j: rows(i, w, padding_idx=3).sin(),
    "weighted bags": lambda w, p, i, j: bags(
        i.flatten(), w, i.new_tensor(STARTS), mode="sum", per_sample_weights=p.flatten()
    ),
    "padded means": lambda w, p, i, j: bags(i, w, mode="mean", padding_idx=3),
    "max_norm": lambda w, p, i, j: bags(i, w, max_norm=1.0).sin() * rows(j, w, max_norm=0.5)[:, 0],
    "several lookups": lambda w, p, i, j: (
        (rows(i, w) * rows(j.t().int(), w, padding_idx=3).transpose(0, 1) * rows(i, w)).sum(1)
        + bags(j, w, mode="sum")
    ),
    "ids from a lookup": lambda w, p, i, j: rows(rows(i, w).argmax(-1), w) * rows(j, w),
    "only a sum": lambda w, p, i, j: rows(i, w).sum(),
    "no ids": lambda w, p, i, j: rows(i[:0], w),
    "one result unused": lambda w, p, i, j: (rows(i, w), rows(j, w), w.square().sum()),
    "also used densely": lambda w, p, i, j: rows(i, w) @ w.t(),
}
WAYS = {"backend": compiled, "guarded": idxc.compile, "pure": partial(idxc.compile, pure=True)}


def arguments(width=6, dtype=torch.float64, device="cpu", height=23):
    torch.manual_seed(0)
    i, j = torch.randint(height, (2, 3, 4), device=device)
    i[0, :2], j[1, 1] = 3, 3
    tables = (torch.randn(s, dtype=dtype, device=device) for s in ((height, width), (3, 4)))
    return *(table.requires_grad_() for table in tables), i, j


def gradients(function, w, p, i, j):
    result = function(w, p, i, j)
    result = result[0] if isinstance(result, tuple) else result
    return result, *torch.autograd.grad(result.cos().sum(), (w, p), allow_unused=True), w


def assert_eagers(ours, function, tolerance=None, **options):
    found, wanted = (list(gradients(f, *arguments(**options))) for f in (ours, function))
    assert found[1].layout == wanted[1].layout
    if wanted[1].is_sparse:
        wanted[1] = wanted[1].coalesce()
        assert torch.equal(found[1]._indices(), wanted[1].indices())
    torch.testing.assert_close(found, wanted, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("name", CASES)
def test_through_the_backend(name):
    assert_eagers(compiled(CASES[name]), CASES[name])


@pytest.mark.ci
@pytest.mark.parametrize("way", ["guarded", "pure"])
@pytest.mark.parametrize("name", ["padded rows", "weighted bags", "max_norm"])
def test_by_the_other_ways_in(name, way):
    ours = WAYS[way](CASES[name])
    assert_eagers(ours, CASES[name])
    assert indexing_ops(lambda: gradients(ours, *arguments())) == []


@pytest.mark.ci
@pytest.mark.parametrize("options", [{"width": 1}, {"dtype": torch.bfloat16, "tolerance": 0.06}])
@pytest.mark.parametrize("name", ["padded rows", "padded means"])
def test_narrow_and_half_tables(name, options):
    assert_eagers(compiled(CASES[name]), CASES[name], **options)


@pytest.mark.ci
@pytest.mark.parametrize("name", ["weighted bags", "several lookups", "max_norm"])
def test_on_a_gpu_target(name, target):
    assert_eagers(compiled(CASES[name], target=target), CASES[name], device=DEVICE)


def test_changing_sizes_build_nothing_more(built):
    def function(w, i):
        return rows(i, w, padding_idx=0).sin().sum()

    ours = compiled(function, dynamic=True)
    for height, count in ((9, 5), (300, 2000), (17, 3)):
        w, i = parameter(height, 4), torch.randint(height, (count,))
        found, wanted = (torch.autograd.grad(f(w, i), w)[0] for f in (ours, function))
        torch.testing.assert_close(found, wanted.coalesce(), atol=1e-4, rtol=1e-4)
    assert len(built) <= 3


def test_a_second_derivative_is_sparse_too():
    def penalty(function):
        w, p, i, j = arguments()
        for_p, for_w = torch.autograd.grad(function(w, p, i, j), (p, w), create_graph=True)
        (found,) = torch.autograd.grad(for_p.square().sum(), w)
        return for_w.detach().coalesce(), found.coalesce()

    def energy(w, p, i, j):
        return (rows(i, w, padding_idx=3) * p[..., None] + rows(j, w)).sin().sum()

    torch.testing.assert_close(penalty(compiled(energy)), penalty(energy))


def test_two_calls_with_max_norm_may_share_a_backward_pass():
    def function(w, i):
        return rows(i, w, max_norm=1.0).sin()

    def twice(f):
        w, _, i, j = arguments()
        return torch.autograd.grad((f(w, i) * f(w, j)).sum(), w)[0].coalesce(), w

    torch.testing.assert_close(twice(compiled(function)), twice(function))


def test_many_tables_share_one_sort_and_their_launches():
    def function(tables, ids):
        return [bags(i, w, mode="sum") for w, i in zip(tables, ids, strict=True)]

    tables, ids = [parameter(50, 8) for _ in range(5)], [*torch.randint(50, (5, 6, 3))]
    ours = compiled(function)

    def step():
        torch.autograd.backward(ours(tables, ids), [torch.ones(6, 8)] * 5)

    step()
    names = [event.name for event in profiled(step) if event.name.startswith("idxc::")]
    assert names.count("idxc::sort") == 1 and len(names) <= 4
    assert not idxc.explain(function, tables, ids).left


def test_memory_follows_the_batch():
    ours, w, i = compiled(CASES["padded rows"]), parameter(500_000, 4), torch.randint(99, (64,))
    step = partial(gradients, ours, w, parameter(1), i, i)
    step()
    assert peak_bytes(step) < 50_000


def test_a_computed_table_is_left_to_torch_in_the_open():
    def function(w, p, i, j):
        return rows(i, w * 2)

    [left] = idxc.explain(function, *arguments()).left
    assert "its gradient is sparse" in left.reason
    assert gradients(idxc.compile(function), *arguments())[1].to_dense().any()


@pytest.mark.ci
def test_the_rest_still_goes_to_inductor():
    def function(w, p, i, j):
        x = smoothed(p @ p.t()).sin().exp()
        return ((rows(i, w) + rows(j, w)).sum(1).t() @ x).tanh().exp()

    ours = compiled(function, rest="inductor")
    assert_eagers(ours, function)
    names = [event.name for event in profiled(lambda: gradients(ours, *arguments()))]
    assert names.count("CompiledFunction") == 2 and names.count("idxc::sort") == 1


def test_dense_lookups_in_a_large_table_make_one_scatter():
    def function(w, i, j):
        return w[i].sin() * w[j.t()].transpose(0, 1) + w[i - 9]

    w, (i, j) = parameter(40_000, 2), torch.randint(9, (2, 3, 4))
    found, wanted = (
        torch.autograd.grad(f(w, i, j).sum(), w) for f in (compiled(function), function)
    )
    torch.testing.assert_close(found, wanted)
    loops = [loop for kernel in idxc.explain(function, w, i, j).kernels for loop in kernel.loops]
    assert sum("scatter add" in loop.fused for loop in loops) == 1


def test_the_gradient_stays_sparse_beside_a_write_to_a_buffer():
    model = torch.nn.Sequential(torch.nn.Embedding(20, 4, sparse=True), torch.nn.BatchNorm1d(4))
    ids, weight = torch.tensor([1, 7, 7, 3]), model[0].weight
    found, wanted = (
        torch.autograd.grad(f(ids).sin().sum(), weight)[0] for f in (compiled(model), model)
    )
    assert found.is_sparse
    torch.testing.assert_close(found.to_dense(), wanted.to_dense())
