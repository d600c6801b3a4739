"""Sizes that only a large GPU can show, one at a time. A rehearsal runs them on tiny inputs."""

import pytest
import torch
from backend_triton import DEVICE, HAS_GPU
from test_triton_runtime import propagate

import idxc
from idxc.runtime.gpu.plan_cache import PLANS


def scaled(count, gigabytes):
    if not HAS_GPU:
        return 300
    PLANS.clear()
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < gigabytes * 10**9:
        pytest.skip(f"needs {gigabytes} GB")
    return count


def test_120_million_edges_are_sorted_once_each_way(target, torch_sorts, monkeypatch):
    edges, sorts, sort = scaled(120_000_000, 70), [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda *a, **k: sorts.append(1) or sort(*a, **k))
    x = torch.ones(edges // 50, 4, device=DEVICE, requires_grad=True)
    ends, weight = torch.randint(len(x), (2, edges), device=DEVICE), x.new_ones(edges)
    compiled = idxc.compile(propagate, target=target, atomics=False)
    for step in range(4):
        if step == 3:  # a repair, at this size too
            ends.data[:, 0] = (ends[:, 0] + 1) % len(x)
        result = compiled(x, *ends, weight)
        [gradient] = torch.autograd.grad(result.sum(), x)
        for found, index in ((gradient, ends[0]), (result, ends[1])):
            assert torch.equal(found[:, 3], index.bincount(minlength=len(x)).float())
    assert len(sorts) == 2


def test_more_than_2_to_the_31_entries(target):
    count = scaled(2**31 + 8192, 75)
    pattern = torch.arange(100, dtype=torch.int16, device=DEVICE).to(torch.uint8)
    index = pattern.repeat(count // 100)
    counts = idxc.compile(
        lambda base, index: base.index_add(0, index.long(), base.new_ones(index.shape)),
        target=target,
        atomics=False,
    )(torch.zeros(100, dtype=torch.int64, device=DEVICE), index)
    assert counts.tolist() == [count // 100] * 100


def test_a_grid_of_more_than_2_to_the_32_threads(target):
    """A thread takes a whole row."""
    rows = scaled(2**32 + 8192, 75)
    table = torch.arange(7 * 16, dtype=torch.uint8, device=DEVICE).view(7, 16)
    index = torch.tensor([5], device=DEVICE).expand(rows)
    result = idxc.compile(lambda x, i: x[i], target=target)(table, index)
    for start in (0, rows // 2, rows - 100):
        assert torch.equal(result[start : start + 100], table[index[:100]])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_plans_make_way_when_memory_is_full(target):
    count = scaled(2**26, 16)
    scatter = idxc.compile(lambda x, i: x.index_add(0, i, x), target=target, atomics=False)
    gather = idxc.compile(lambda x, i: x[i], target=target)
    x, index = torch.ones(count, device=DEVICE), torch.randint(count, (count,), device=DEVICE)
    gather(x, index), scatter(x, index)
    torch.cuda.empty_cache()
    # Room for a quarter of a result, while the plan holds four times one.
    room = torch.cuda.memory_reserved() + count
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        results = [gather(x, index) for _ in range(3)]
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert PLANS.nbytes == 0
    assert all(torch.equal(result, x) for result in results)
