"""Plans on the device, on both targets: making them, keeping them and repairing them."""

import gc
import warnings

import numpy as np
import pytest
import torch
from backend_triton import DEVICE, HAS_GPU

from idxc.errors import ArgumentError, IndexRangeError
from idxc.program.artifact import PlanRequest, Program, View
from idxc.runtime import gpu
from idxc.runtime.driver import driver_for
from idxc.runtime.gpu import errors, offsets, plan_cache, planner, plans, slots, small_sorts
from idxc.runtime.gpu.plan_cache import PLANS
from idxc.runtime.gpu.small_sorts import AT_ONCE
from idxc.runtime.occupied import last_row, occupied, segments_of

goes_on_after_an_error = pytest.mark.skipif(HAS_GPU, reason="an error stops a GPU")
drivers = []  # the last is the current test's


@pytest.fixture(autouse=True)
def _driver(target, kept_plans, monkeypatch):
    PLANS.clear()
    monkeypatch.setattr(PLANS, "_has_warned", False)
    drivers[:] = [driver_for(Program(target, "", False, (), ()))]


@pytest.fixture(params=["at once", "in runs", "by torch"])
def each_sort(request, monkeypatch):
    if request.param == "at once":
        monkeypatch.setattr(small_sorts, "AT_ONCE", AT_ONCE)
    elif request.param == "by torch":
        monkeypatch.setattr(small_sorts, "SMALL", -1)


@pytest.fixture
def launches(monkeypatch):
    """The name and the count of slots of each. The bounds are those that users get."""
    found, kernels = [], drivers[-1].slot_kernels
    monkeypatch.setattr(small_sorts, "AT_ONCE", AT_ONCE)
    drivers[-1].slot_kernels = lambda *a: found.append((a[0].name, a[2])) or kernels(*a)
    return found


def on_device(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def make_plans(indices, segments, wrap=False, cached=True):
    view = View(0, 0, (), ())
    requests = [PlanRequest(n, view, 0, wrap, cached, False, f"op{n}") for n in range(len(indices))]
    plans = drivers[-1].planner(requests)(tuple(indices), tuple(segments))
    gpu.synchronize()
    return plans


def plan_of(index, segments=4, **options):
    return make_plans([index], [segments], **options)[0]


def assert_is_plan_of(plan, index, segments):
    keys = index.cpu().numpy().ravel().astype(np.int64) % max(segments, 1)
    order = np.argsort(keys, kind="stable")
    assert plan.order.tolist() == order.tolist()
    assert plan.keys.tolist() == keys[order].tolist()
    assert plan.offsets.tolist() == [0, *np.bincount(keys, minlength=segments).cumsum()]
    assert {part.dtype for part in (plan.order, plan.keys, plan.offsets)} == {torch.int32}
    assert (plan.entries, plan.segments) == (len(keys), segments)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])
def test_a_plan_is_a_stable_sort(dtype, each_sort):
    index = torch.randint(-100 * dtype.is_signed, 100, (30, 90), device=DEVICE).to(dtype)
    for view in (index, index.T, index[:, 3], index[0, :1].expand(5), index[:0]):
        assert_is_plan_of(plan_of(view, 300, wrap=True), view, 300)


def assert_are_made(indices, segments):
    for plan, index, bound in zip(make_plans(indices, segments), indices, segments, strict=True):
        assert_is_plan_of(plan, index, bound)


def test_tiny_plans_share_one_launch_and_are_not_kept(launches):
    sizes = [(40, 9), (0, 15), (1, 1), (50, 1200), (1100, 2), (0, 0)]
    indices = [torch.randint(bound or 1, [count], device=DEVICE) for count, bound in sizes]
    for _ in range(2):
        assert_are_made(indices, [bound for _, bound in sizes])
    assert (launches, PLANS.nbytes) == ([("rank", 8)] * 2, 0)


def test_small_plans_share_two_launches_and_are_then_found_with_no_other(launches):
    sizes = [(6200, 3), (2048, 900), (1025, 1), (7, 20_000)]
    indices = [zipf(bound, count) for count, bound in sizes]
    with torch.profiler.profile() as profile:
        for _ in range(2):
            make_plans(indices, [bound for _, bound in sizes])
    assert launches == [(name, 4) for name in ("rank", "merge", "check_keys", "repair")]
    assert {event.name for event in profile.events() if "aten" in event.name} <= {"aten::empty"}
    assert_are_made(indices, [bound for _, bound in sizes])


def test_large_indices_and_tables_are_left_to_torch(launches):
    assert_are_made([zipf(9, 70_000), zipf(3_000_000, 9), zipf(9, 9)], [9, 3_000_000, 9])
    assert launches == [("rank", 1), ("check_keys", 2)]


@pytest.mark.parametrize("segments", [254, 255, 256, 2**12 - 1])
def test_plans_of_the_last_segment_made_together_and_alone(segments, each_sort):
    indices = [on_device([segments - 1, 0, -1, segments // 2, 1][:count]) for count in (4, 5)]
    for _ in range(2):
        together = make_plans(indices, [segments] * 2, wrap=True)
        for index, plan in zip(indices, together, strict=True):
            assert_is_plan_of(plan, index, segments)
            assert_is_plan_of(plan_of(index, segments, wrap=True, cached=False), index, segments)


def test_many_indices_share_launches_and_keep_their_own_errors():
    dtypes = [torch.int64] * 35 + [torch.int32] * 3
    indices = [torch.randint(9, [1 + 60 * n], device=DEVICE).to(t) for n, t in enumerate(dtypes)]
    for plan, index in zip(make_plans(indices, [9] * 38), indices, strict=True):
        assert_is_plan_of(plan, index, 9)
    indices[34].data[2000] = (indices[34][2000] + 1) % 9
    indices[36].data.copy_(indices[36].flip(0))
    for plan, index in zip(make_plans(indices, [9] * 38), indices, strict=True):
        assert_is_plan_of(plan, index, 9)
    indices[33].data[1] = 9
    with pytest.raises(IndexRangeError, match="op33: index 9"):
        make_plans(indices, [9] * 38)


@goes_on_after_an_error
def test_a_plan_is_safe_to_use_before_its_error_arrives(each_sort, monkeypatch):
    monkeypatch.setattr(errors._Reports, "raise_reported", lambda self: None)
    plan = plan_of(on_device([2, 2**40, 0, -1]), 3)
    assert plan.keys.tolist() == [0, 2, 3, 3]
    assert plan.offsets.tolist() == [0, 1, 1, 2]
    monkeypatch.undo()
    with pytest.raises(IndexRangeError, match=rf"op0: index ({2**40}|-1) .* of size 3"):
        gpu.synchronize()
    gpu.synchronize()  # it is raised once


@pytest.mark.parametrize("bad", [-1, 7, 2**62])
def test_listing_distinct_ids_names_a_bad_one_and_stops_no_gpu(bad, target, each_sort):
    with pytest.raises(IndexRangeError, match=f"here: index {bad} is out of range .* size 7"):
        occupied(target, [on_device([1]), on_device([3, bad, 6])], [9, 7], "here")
    gpu.synchronize()


@pytest.mark.parametrize(
    "sizes",
    [[(0, 5)], [(0, 5), (1, 1), (9, 1), (0, 0), (40, 7), (1500, 2**30)], [(50, 2**40), (9, 3)]],
)
def test_plans_of_the_occupied_segments(sizes, target, each_sort):
    indices = [zipf(bound, 2 * count)[::2] for count, bound in sizes]
    listed = occupied(target, indices, [bound for _, bound in sizes], "here")
    for index, found in zip(indices, listed, strict=True):
        rows, segments = index.unique(return_inverse=True)
        assert torch.equal(found.rows, rows)
        assert max(last_row(target, found), -1) == max(rows.tolist(), default=-1)
        assert torch.equal(segments_of(target, found.plan).long(), segments)
        assert_is_plan_of(found.plan, segments, len(rows))


def test_fresh_views_share_a_plan_until_the_tensor_is_written():
    edges = on_device([[0, 1, 1], [3, 2, 0]])
    first = plan_of(edges[1])
    assert plan_of(edges[1]) is first
    assert plan_of(edges.detach().view(6)[3:]) is first
    assert plan_of(edges[0]) is not first
    assert plan_of(edges[1], 5) is not first
    assert plan_of(edges[1], cached=False) is not first
    edges[1, 0] = 1
    assert_is_plan_of(plan_of(edges[1]), edges[1], 4)


def test_callers_can_save_a_repair_by_telling_of_a_write():
    index = on_device([0, 1, 1])
    first = plan_of(index)
    gpu.forget_plans(index)
    assert plan_of(index) is not first
    gpu.track_version(index)
    first = plan_of(index.data)  # an alias with a counter of its own
    gpu.track_version(index)
    assert plan_of(index.data) is first
    index[0] = 2
    gpu.track_version(index)
    assert plan_of(index.data) is not first


def test_plans_go_when_their_index_does():
    for step in range(20):  # the allocator gives these the same address
        index = on_device([step % 4, 1, 2])
        assert_is_plan_of(plan_of(index), index, 4)
    assert PLANS.nbytes > 0
    del index
    gc.collect()
    assert PLANS.nbytes == 0


@pytest.mark.filterwarnings("ignore:idxc is sorting")
def test_the_cache_keeps_the_latest_plans_that_fit(torch_sorts, monkeypatch):
    monkeypatch.setenv("IDXC_PLAN_CACHE_MB", "1")
    indices = [on_device([n]) for n in range(3)]
    plans = [plan_of(index, 100_000) for index in indices]
    assert 0 < PLANS.nbytes <= 1 << 20
    assert plan_of(indices[2], 100_000) is plans[2]
    assert plan_of(indices[0], 100_000) is not plans[0]
    assert plan_of(indices[0], 300_000) is not plan_of(indices[0], 300_000)


def test_a_graph_capture_and_another_stream_sort_for_themselves(monkeypatch):
    index = on_device([0, 1, 1])
    first = plan_of(index)
    with monkeypatch.context() as patch:
        patch.setattr(planner, "is_capturing", lambda device: True)
        assert plan_of(index) is not first
    with monkeypatch.context() as patch:
        patch.setattr(planner, "current_stream", lambda device: 7)
        assert plan_of(index) is not first
    assert plan_of(index) is first


def segment_ids(offsets, count):
    found = drivers[-1].segment_ids(on_device(offsets, torch.int16), count, "op")
    gpu.synchronize()
    return found.tolist()


def test_segment_ids():
    assert segment_ids([0, 0, 2, 2, 3, 3], 3) == [1, 1, 3]
    assert segment_ids([0], 0) == []


@pytest.mark.parametrize("offsets", [[], [0], [1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -1, 3]])
def test_bad_offsets(offsets):
    with pytest.raises(ArgumentError, match="op: offsets must start at 0, never decrease"):
        segment_ids(offsets, 3)


def expand(vectors, counts, segments):
    origins = [f"op{n}" for n in range(len(counts))]
    return offsets.expand_offsets(vectors, counts, segments, origins, drivers[-1].slot_kernels)


def test_ids_from_offsets_and_their_plans_share_a_launch(launches):
    lengths = [torch.randint(5, [bags], device=DEVICE) for bags in (0, 1, 2, 7, 8, 300)]
    given = [torch.cat([n.new_zeros(1), n.cumsum(0)]).repeat_interleave(2)[::2] for n in lengths]
    segments = [0, 1, 900, -1, 8, 300]
    found, made = expand(given, [int(n.sum()) for n in lengths], segments)
    assert launches == [("expand_offsets", 8)]
    for ids, n, bound in zip(found, lengths, segments, strict=True):
        assert torch.equal(ids, torch.repeat_interleave(n))
        if bound >= 0:
            assert_is_plan_of(made.pop(0), ids, bound)


@goes_on_after_an_error
def test_any_offsets_give_ids_in_range_and_the_plan_of_those(monkeypatch):
    monkeypatch.setattr(errors._Reports, "raise_reported", lambda self: None)
    given = [torch.randint(-20, 60, [length]) for length in (2, 3, 9, 30)]
    given.append(on_device([2**62, -(2**63), 2**63 - 1, 5]))
    segments = [len(vector) - 1 for vector in given]
    found, made = expand(given, [40] * 5, segments)
    monkeypatch.undo()
    with pytest.raises(ArgumentError, match="offsets must start at 0"):
        gpu.synchronize()
    for ids, plan, bound in zip(found, made, segments, strict=True):
        assert 0 <= ids.min() <= ids.max() < bound
        assert_is_plan_of(plan, ids, bound)


def test_checks_beyond_one_page_keep_their_own_names():
    gpu.index_sites([f"filler {n}" for n in range(20_000)]).on(on_device([]).device)
    with pytest.raises(IndexRangeError, match="op2: index 9"):
        make_plans([on_device([0]), on_device([1]), on_device([9])], [4, 4, 4])


def zipf(segments, count):
    return (torch.rand(count, device=DEVICE) ** 6 * segments).long()


@pytest.mark.parametrize(
    ("count", "segments", "share"),
    [
        *[(1, 1, 9), (7, 1, 9), (9, 2, 9), (40, 3, 99), (5, 5000, 9999), (5, 5000, 700)],
        *[(2048, 7, 999), (2049, 8, 9999), (4500, 300, 999), (300, 17, 1)],
    ],
)
@pytest.mark.parametrize("wide", [False, True])
def test_a_repair_gives_the_plan_that_a_sort_would(count, segments, share, wide, monkeypatch):
    monkeypatch.setattr(slots, "REPAIR_SHARE", share)
    monkeypatch.setattr(plan_cache, "RARE_USES", 0)
    if wide:
        monkeypatch.setattr(small_sorts, "SMALL", -1)
        monkeypatch.setattr(planner, "key_type", lambda entries, segments: torch.int64)
    index = torch.zeros(2 * count, dtype=torch.int32, device=DEVICE)[::2]
    plan = plan_of(index, segments, wrap=True)
    uniform = torch.randint(-segments, segments, [count])
    for contents in (uniform, zipf(segments, count), torch.full([count], segments - 1)):
        index.data.copy_(contents)
        assert plan_of(index, segments, wrap=True) is plan
        fresh = plan_of(index, segments, wrap=True, cached=False)
        for part in ("order", "keys", "offsets"):
            assert torch.equal(getattr(plan, part), getattr(fresh, part)), part


def test_an_unchanged_index_is_not_repaired():
    index = on_device([2, 0, 1])
    plan = plan_of(index)
    index.data[0] = 3
    plan_of(index)
    plan.order.fill_(7)
    assert plan_of(index).order.tolist() == [7, 7, 7]


def test_two_requests_for_one_index_share_one_repair(monkeypatch):
    """Two at once would race."""
    launched, launch = [], planner.launch_slots
    monkeypatch.setattr(planner, "launch_slots", lambda *a: (launched.append(a[1]), launch(*a)))
    index = on_device([2, 0, 1])
    plan_of(index)
    index.data[0] = 0
    for plan in make_plans([index, index[:]], [4, 4]):
        assert_is_plan_of(plan, index, 4)
    assert list(map(len, launched)) == [2, 1]


def test_a_call_that_is_interrupted_after_its_check_leaves_the_repair_owed(monkeypatch):
    def interrupt(routine, *arguments, kernels=drivers[-1].slot_kernels):
        if routine is slots.REPAIR:
            raise KeyboardInterrupt
        return kernels(routine, *arguments)

    index = on_device([2, 0, 1])
    plan_of(index)
    index.data[0] = 0
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(drivers[-1], "slot_kernels", interrupt)
        plan_of(index)
    assert_is_plan_of(plan_of(index), index, 4)


@goes_on_after_an_error
def test_a_cached_index_can_go_bad_and_be_put_right():
    index = on_device([2, 0, 1])
    plan_of(index)
    index.data[1] = 4
    with pytest.raises(IndexRangeError, match="op0: index 4"):
        plan_of(index)
    index.data[1] = 3
    assert_is_plan_of(plan_of(index), index, 4)


def test_repeated_repairs_pause_the_caching_of_that_index_alone(monkeypatch):
    monkeypatch.setattr(plan_cache, "FIRST_PAUSE", 6)
    index, steady = on_device([0, 1, 1]), on_device([3, 1])
    made, first = [], plan_of(steady)
    for step in range(28):
        index.data[0] = step % 4
        made.append(plan_of(index))
        assert_is_plan_of(made[-1], index, 4)
    repaired = [step for step in range(1, 28) if made[step] is made[step - 1]]
    assert repaired == [1, 2, 9, 22]  # with pauses of 6 and 12 uses
    assert plan_of(steady) is first


def test_rare_repairs_leave_an_index_cached(monkeypatch):
    monkeypatch.setattr(plan_cache, "RARE_USES", 4)
    index = on_device([0, 1, 1])
    first = plan_of(index)
    for step in range(16):
        index.data[0] = step // 4
        assert plan_of(index) is first


def test_inference_tensors_keep_their_plans_and_may_be_written():
    with torch.inference_mode():
        index = on_device([0, 1, 1])
        gpu.track_version(index)
        first = plan_of(index)
        gpu.track_version(index)
        assert plan_of(index) is first
        index[0] = 3
        assert_is_plan_of(plan_of(index), index, 4)


@pytest.mark.parametrize(("count", "segments"), [(3, 100_000), (1, 300_000)])
def test_a_cache_that_thrashes_says_so_once(count, segments, torch_sorts, monkeypatch):
    monkeypatch.setenv("IDXC_PLAN_CACHE_MB", "1")
    indices = [on_device([n]) for n in range(count)]
    with warnings.catch_warnings(record=True, action="always") as caught:
        for index in indices:
            plan_of(index, segments)
        assert not caught
        for index in indices * 3:
            plan_of(index, segments)
    [warning] = caught
    assert "may take 1 MiB in all" in str(warning.message)


@pytest.mark.filterwarnings("error")
def test_a_changing_index_or_a_cache_that_is_off_is_not_thrashing(torch_sorts, monkeypatch):
    monkeypatch.setenv("IDXC_PLAN_CACHE_MB", "1")
    index = on_device([0])
    for _ in range(3):
        plan_of(index.add_(1), 300_000)
    monkeypatch.setenv("IDXC_PLAN_CACHE_MB", "0")
    assert plan_of(index) is not plan_of(index)


@pytest.mark.parametrize("deterministic", [False, True])
def test_more_entries_than_torch_sorts_at_once(deterministic, torch_sorts, monkeypatch, request):
    def sort(keys, **options):
        assert keys.shape[-1] <= 99, "torch would refuse this"
        return real_sort(keys, **options)

    real_sort = torch.sort
    monkeypatch.setattr(torch, "sort", sort)
    monkeypatch.setattr(plans, "LONGEST_SORT", 99)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(deterministic)
    for count in (99, 100, 250):
        index = zipf(30, count)
        assert_is_plan_of(plan_of(index, 30), index, 30)
