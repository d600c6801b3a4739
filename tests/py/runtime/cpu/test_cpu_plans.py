"""Plans on the CPU: the sort, and a cache that is never stale and never grows without bound."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cpu_functions import threads
from paths import EXAMPLES

import idxc
from idxc.bench.harness import peak_bytes
from idxc.program.artifact import PlanRequest, View
from idxc.runtime.cpu import plans
from idxc.runtime.cpu.plan_cache import CACHE

NODES, EDGES = 300, 5000
GCN = EXAMPLES / "gcn.mlir"


@pytest.fixture(scope="module")
def gcn():
    return idxc.compile(GCN)


@pytest.fixture
def graph():
    CACHE.clear()
    torch.manual_seed(0)
    src, dst = torch.randint(NODES, (2, EDGES))
    return torch.randn(NODES, 64), src, dst, torch.rand(EDGES)


def check(gcn, x, src, dst, weight):
    wanted = torch.zeros(x.shape, dtype=torch.float64)
    wanted.index_add_(0, dst, x.double()[src] * weight[:, None])
    torch.testing.assert_close(gcn(x, src, dst, weight), wanted.float(), atol=1e-4, rtol=1e-4)


def make_plans(indices, segments, wrap=False):
    request = PlanRequest(0, View(0, 0, (), ()), 0, wrap, True, False, "mine")
    planner = plans.Planner([request] * len(indices), [False] * len(indices))
    return planner.plan(tuple(indices), (segments,) * len(indices))


@pytest.mark.parametrize("count", [1, 2, 7])
@pytest.mark.parametrize(
    "entries, segments", [(0, 0), (9, 100_000), (200_000, 3), (200_000, 50_000)]
)
def test_the_sort_is_stable(count, entries, segments):
    CACHE.clear()
    indices = [torch.randint(-segments, max(segments, 1), (entries,)) for _ in range(2)]
    with threads(count):
        made = [
            *make_plans(indices, segments, True),
            *make_plans([indices[0].abs() // 2], segments),
        ]
    for index, plan in zip([*indices, indices[0].abs() // 2], made, strict=True):
        keys, order = (index % max(segments, 1)).sort(stable=True)
        offsets = torch.searchsorted(keys, torch.arange(segments + 1))
        assert plan.memory.dtype == torch.int32
        assert torch.equal(plan.memory[entries : 2 * entries], order.int())
        assert torch.equal(plan.memory[-segments - 1 :], offsets.int())
        assert plan.longest == max(offsets.diff().tolist(), default=0)


def test_a_cached_plan_still_refuses_what_only_its_maker_allowed():
    index = torch.tensor([0, -2, 1])
    make_plans([index], 3, wrap=True)
    with pytest.raises(IndexError, match="mine: index -2 is out of range for an axis of size 3"):
        make_plans([index], 3)


def test_a_second_step_sorts_nothing_and_holds_no_messages(gcn, graph):
    x, src, dst, weight = graph
    x.requires_grad_(), weight.requires_grad_()

    def step():
        torch.autograd.grad(gcn(x, src.clone(), dst.clone(), weight), [x, weight], x.detach())

    before = CACHE.sorts
    step()
    assert CACHE.sorts == before + 2
    assert peak_bytes(step) < EDGES * 64 * 4 / 4
    assert CACHE.sorts == before + 2


@pytest.mark.parametrize(
    "alias",
    [lambda t: t, lambda t: t.numpy(), lambda t: t.data, torch.from_dlpack],
    ids=["in_place", "numpy", "data", "dlpack"],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_changed_index_is_noticed(gcn, graph, alias, mode):
    with mode():
        x, src, dst, weight = (t.clone() for t in graph)
        for entry in (0, 1, EDGES // 2 + 1, EDGES - 2):
            check(gcn, x, src, dst, weight)
            alias(dst)[entry] = (int(dst[entry]) + 1) % NODES
        check(gcn, x, src, dst, weight)
        alias(dst)[1] += 1 << 32  # the same in its low 32 bits
        with pytest.raises(IndexError):
            gcn(x, src, dst, weight)


@pytest.fixture
def with_payload(monkeypatch):
    monkeypatch.setattr(plans, "MIN_PAYLOAD_ENTRIES", 0)
    return idxc.compile(GCN)  # afresh, since a function remembers which columns have changed


@pytest.mark.parametrize("count", [1, 3])
def test_payload_changes_no_bit(gcn, graph, request, count):
    x, src, dst, weight = graph[0], *(t.repeat(40)[::2] for t in graph[1:])
    bare, size = gcn(x, src, dst, weight), CACHE.nbytes
    CACHE.clear()
    run = request.getfixturevalue("with_payload")
    with threads(count):
        assert all(torch.equal(run(x, src, dst, weight), bare) for _ in range(2))
    assert 2.9 * size < CACHE.nbytes < 3 * size


@pytest.mark.parametrize("column", [1, 3], ids=["index", "weight"])
def test_changed_payload_is_noticed_and_then_left_out(with_payload, graph, column):
    check(with_payload, *graph)
    before = CACHE.sorts
    for entry in (0, EDGES // 2, EDGES - 1):
        graph[column].numpy()[entry] = graph[column][entry] < 0.5
        check(with_payload, *graph)
    assert CACHE.sorts == before + 1


@pytest.mark.parametrize("is_cached", [False, True])
def test_payload_is_not_cut_to_32_bits(with_payload, graph, is_cached):
    if is_cached:
        check(with_payload, *graph)
    graph[1][7] += 1 << 32
    with pytest.raises(IndexError, match=f"index {graph[1][7]} is out"):
        with_payload(*graph)


def test_fresh_indices_stay_in_bounded_memory(gcn, graph):
    x, src, dst, weight = graph
    for _ in range(100):
        dst = torch.randint(NODES, (EDGES,))  # as a rule, where the last but one was
        check(gcn, x, src, dst, weight)
    assert CACHE.nbytes < 10 * (2 * EDGES + NODES) * 4


def test_a_cycle_of_graphs_settles_in_the_cache(gcn, graph):
    x, src, _, weight = graph
    cycle = torch.randint(NODES, (20, EDGES))
    sorts = []
    for _ in range(4):
        for dst in cycle:
            gcn(x, src, dst, weight)
        sorts.append(CACHE.sorts)
    assert sorts[2] == sorts[3]


def test_the_cache_keeps_to_its_bytes(gcn, graph, monkeypatch):
    monkeypatch.setattr(CACHE, "max_bytes", 100_000)
    x, src, _, weight = graph
    for dst in torch.randint(NODES, (6, EDGES)).repeat_interleave(2, 0):
        check(gcn, x, src, dst, weight)
        assert 0 < CACHE.nbytes <= 100_000


def test_python_threads_may_call_at_once(gcn, graph):
    x, src, _, weight = graph
    indices = torch.randint(NODES, (8, EDGES))
    indices[0, 7] = NODES

    def call(number):
        if number % 8:
            check(gcn, x, src, indices[number % 8], weight)
        else:
            with pytest.raises(IndexError, match=f"index {NODES} is out"):
                gcn(x, src, indices[0], weight)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(call, range(64)))


@pytest.mark.parametrize("least_payload", [0, EDGES + 1])
def test_wide_plans_give_the_same_bits(gcn, graph, monkeypatch, least_payload):
    narrow = gcn(*graph)
    CACHE.clear()
    monkeypatch.setattr(plans, "MIN_PAYLOAD_ENTRIES", least_payload)
    monkeypatch.setattr(plans, "MAX_NARROW", 100)
    assert make_plans([graph[2]], NODES)[0].memory.dtype == torch.int64
    assert torch.equal(gcn(*graph), narrow)


def test_a_stream_of_indices_that_are_each_used_twice_keeps_few_plans(gcn, graph):
    x, src, _, weight = graph
    sizes = []
    for _ in range(20):
        dst = torch.randint(NODES, (EDGES,))
        for _ in range(2):
            check(gcn, x, src, dst, weight)
        sizes.append(CACHE.nbytes)
    assert 0 < sizes[-1] == sizes[9]
