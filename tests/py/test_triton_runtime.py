"""Plans, errors and targets on the device, through the Triton driver; and every way in to it."""

import gc
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from backend_triton import DEVICE, HAS_CARD, backends, session

import idxc
from idxc.artifact import PlanRequest, View
from idxc.cli import main as command_line
from idxc.errors import ArgumentError, IndexRangeError, ToolchainError, UnsupportedError
from idxc.runtime import gpu
from idxc.runtime.gpu import devices, errors
from idxc.runtime.gpu import driver as gpu_driver
from idxc.runtime.gpu.plan_cache import PLANS
from idxc.runtime.triton import make_driver

SKIP = backends()[0].skip
pytestmark = pytest.mark.skipif(bool(SKIP), reason=SKIP)
needs_card = pytest.mark.skipif(not HAS_CARD, reason="needs a GPU: run `make gpu-check`")
GCN = Path(__file__).parents[2] / "examples" / "gcn.mlir"
CPU, CARD = torch.device("cpu"), torch.device("cuda", 0)


@pytest.fixture(autouse=True)
def _session():
    PLANS.clear()
    with session():
        yield


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def on_device(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def make_plans(indices, segments, wrap=False, cached=True):
    view = View(0, 0, (), ())
    requests = [PlanRequest(n, view, 0, wrap, cached, False, f"op{n}") for n in range(len(indices))]
    plans = make_driver(None).planner(requests)(tuple(indices), tuple(segments))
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
def test_a_plan_is_a_stable_sort(dtype):
    index = torch.randint(-100 * dtype.is_signed, 100, (30, 90), device=DEVICE).to(dtype)
    for view in (index, index.T, index[:, 3], index[0, :1].expand(5), index[:0]):
        assert_is_plan_of(plan_of(view, 300, wrap=True), view, 300)


def test_small_plans_share_a_sort(monkeypatch):
    sorts, sort = [], torch.sort
    monkeypatch.setattr(torch, "sort", lambda *a, **k: sorts.append(1) or sort(*a, **k))
    sizes = [(40, 9), (63, 15), (33, 8), (50, 12), (500, 9)]
    indices = [torch.randint(bound, [count], device=DEVICE) for count, bound in sizes]
    segments = [bound for _, bound in sizes]
    for _ in range(2):
        for plan, index, bound in zip(
            make_plans(indices, segments), indices, segments, strict=True
        ):
            assert_is_plan_of(plan, index, bound)
    assert len(sorts) == 2


@pytest.mark.parametrize("segments", [254, 255, 256, 2**15 - 2, 2**15 - 1, 2**15])
def test_plans_of_the_last_segment_made_together_and_alone(segments):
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
    with pytest.raises(ArgumentError, match="op34: the cached plan is stale, since entry 2000"):
        make_plans(indices, [9] * 38)


def test_a_plan_is_safe_to_use_before_its_error_arrives(monkeypatch):
    monkeypatch.setattr(errors, "_raise_reported", lambda device: None)
    plan = plan_of(on_device([2, 2**40, 0, -1]), 3)
    assert plan.keys.tolist() == [0, 2, 3, 3]
    assert plan.offsets.tolist() == [0, 1, 1, 2]
    monkeypatch.undo()
    with pytest.raises(IndexRangeError, match=rf"op0: index ({2**40}|-1) .* of size 3"):
        gpu.synchronize()
    gpu.synchronize()  # it is raised once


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


def test_a_write_that_the_version_misses_is_an_error_and_the_next_call_is_right():
    index = on_device([0, 1, 1])
    plan_of(index)
    index.data[2] = 3
    with pytest.raises(ArgumentError, match="op0: the cached plan is stale, since entry 2"):
        plan_of(index)
    assert_is_plan_of(plan_of(index), index, 4)


def test_a_whole_call_finds_a_stale_plan_but_may_change_its_own_index():
    def add_and_advance(x, index):
        total = torch.zeros_like(x).index_add(0, index, x)
        index.copy_((index + 1) % 3)
        return total

    x, index = on_device([1, 2, 4], torch.float32), on_device([0, 1, 1])
    add = idxc.compile(lambda x, i: x.index_add(0, i, x), target="triton", atomics=False)
    assert add(x, index).tolist() == [2, 8, 4]
    advance = idxc.compile(add_and_advance, target="triton", atomics=False)
    assert [advance(x, index).tolist() for _ in range(2)] == [[1, 6, 0], [0, 1, 6]]
    assert add(x, index).tolist() == [7, 2, 5]
    index.data[0] = 1
    with pytest.raises(ArgumentError, match="the cached plan is stale"):
        add(x, index)
        gpu.synchronize()
    assert add(x, index).tolist() == [7, 3, 4]


def test_callers_can_tell_of_writes_that_the_version_misses():
    index = on_device([0, 1, 1])
    plan_of(index)
    index.data[2] = 3
    gpu.forget_plans(index)
    assert_is_plan_of(plan_of(index), index, 4)
    gpu.track_version(index)
    first = plan_of(index.data)  # an alias with a counter of its own
    gpu.track_version(index)
    assert plan_of(index.data) is first
    index[0] = 2
    gpu.track_version(index)
    assert_is_plan_of(plan_of(index.data), index, 4)


def test_inference_tensors_may_be_written_between_calls():
    with torch.inference_mode():
        index = on_device([0, 1, 1])
        plan_of(index)
        index[0] = 3
        assert_is_plan_of(plan_of(index), index, 4)


def test_plans_go_when_their_index_does():
    for step in range(20):  # the allocator gives these the same address
        index = on_device([step % 4, 1, 2])
        assert_is_plan_of(plan_of(index), index, 4)
    assert PLANS.nbytes > 0
    del index
    gc.collect()
    assert PLANS.nbytes == 0


def test_the_cache_keeps_the_latest_plans_that_fit(monkeypatch):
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
        patch.setattr(gpu_driver, "is_capturing", lambda device: True)
        assert plan_of(index) is not first
    with monkeypatch.context() as patch:
        patch.setattr(gpu_driver, "current_stream", lambda device: 7)
        assert plan_of(index) is not first
    assert plan_of(index) is first


def test_segment_ids():
    def ids(offsets, count):
        found = make_driver(None).segment_ids(on_device(offsets, torch.int16), count, "op")
        gpu.synchronize()
        return found.tolist()

    assert ids([0, 0, 2, 2, 3, 3], 3) == [1, 1, 3]
    assert ids([0], 0) == []
    for offsets in ([], [0], [1, 3], [0, 2], [0, 4], [0, 2, 1, 3], [0, -1, 3]):
        with pytest.raises(ArgumentError, match="op: offsets must start at 0, never decrease"):
            ids(offsets, 3)


def test_checks_beyond_one_page_keep_their_own_names():
    gpu.index_sites([f"filler {n}" for n in range(5000)]).on(on_device([]).device)
    with pytest.raises(IndexRangeError, match="op2: index 9"):
        make_plans([on_device([0]), on_device([1]), on_device([9])], [4, 4, 4])


@pytest.mark.parametrize(
    ("hip", "card", "nearest"),
    [
        (None, SimpleNamespace(major=8), "sm_80"),
        (None, SimpleNamespace(major=9), "sm_90"),
        (None, SimpleNamespace(major=12), "sm_90"),
        ("6.3", SimpleNamespace(gcnArchName="gfx908"), "gfx90a"),
        ("6.3", SimpleNamespace(gcnArchName="gfx90a:sramecc+:xnack-"), "gfx90a"),
        ("6.3", SimpleNamespace(gcnArchName="gfx950"), "gfx942"),
        ("6.3", SimpleNamespace(gcnArchName="gfx1201"), "gfx1100"),
    ],
)
def test_any_card_gets_the_nearest_record(hip, card, nearest, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    target = devices._target_for.__wrapped__(CARD, None, True)
    assert (target.name, target.architecture.name) == ("triton", nearest)


def test_targets_follow_the_device_and_the_options():
    assert gpu.target_for(CPU).name == "cpu"
    assert gpu.target_for(CPU, "triton").atomics
    assert not gpu.target_for(CPU, "triton", atomics=False).atomics
    with pytest.raises(ArgumentError, match="cpu target cannot run on tensors on cuda"):
        gpu.target_for(CARD, "cpu")
    with pytest.raises(UnsupportedError, match="not on mps"):
        gpu.target_for(torch.device("mps"))
    with pytest.raises(UnsupportedError, match="choose from cpu, triton, hip"):
        gpu.target_for(CPU, "metal")


def propagate(x, source, target, weight):
    return torch.zeros_like(x).index_add(0, target, x[source] * weight[:, None])


def graph():
    x = torch.randn(9, 64, device=DEVICE, requires_grad=True)
    return x, *torch.randint(9, (2, 40), device=DEVICE), torch.rand(40, device=DEVICE)


def assert_propagates(function):
    x, *rest = graph()
    wide = x.detach().double().requires_grad_()
    result, expected = function(x, *rest), propagate(wide, *rest)
    result.square().sum().backward()
    expected.square().sum().backward()
    torch.testing.assert_close(result, expected.float(), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(x.grad, wide.grad.float(), rtol=1e-4, atol=1e-4)


def compiled_folder(directory, *flags):
    assert not command_line(["compile", str(GCN), "--grad", "-o", str(directory), *flags])
    return directory


@pytest.mark.parametrize("atomics", [False, True])
def test_every_way_in(atomics, tmp_path):
    choice = {"target": "triton", "atomics": atomics}
    flags = ["--target", "triton", *["--no-atomics"] * (not atomics)]
    options = {**choice, "strict": True, "rest": "eager"}
    assert_propagates(idxc.compile(propagate, **choice))
    assert_propagates(idxc.compile(GCN, **choice))
    assert_propagates(torch.compile(propagate, backend="idxc", options=options))
    assert_propagates(idxc.load(compiled_folder(tmp_path / "folder", *flags)))
    arguments = [argument.detach().cpu() for argument in graph()]
    np.savez(tmp_path / "in.npz", **{f"arg{n}": a.numpy() for n, a in enumerate(arguments)})
    files = ["--inputs", str(tmp_path / "in.npz"), "-o", str(tmp_path / "out.npz")]
    assert not command_line(["run", str(GCN), *flags, *files])
    np.testing.assert_allclose(
        np.load(tmp_path / "out.npz")["out0"], propagate(*arguments), rtol=1e-4, atol=1e-4
    )


def test_deterministic_mode_takes_the_sorted_schedule_and_refuses_atomics(tmp_path, deterministic):
    assert not gpu.target_for(CPU, "triton", atomics=True).atomics
    assert_propagates(idxc.compile(propagate, target="triton"))
    loaded = idxc.load(compiled_folder(tmp_path, "--target", "triton"))
    with pytest.raises(UnsupportedError, match="compile with --no-atomics"):
        loaded(*graph())


def test_missing_or_old_triton_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(ToolchainError, match=r"needs Triton .*pip install"):
        make_driver(None)
    monkeypatch.setitem(sys.modules, "triton", SimpleNamespace(__version__="3.2.0"))
    with pytest.raises(ToolchainError, match=r"3\.2\.0 is too old .*pip install"):
        make_driver(None)


def test_a_folder_and_tensors_that_do_not_go_together(tmp_path, monkeypatch):
    loaded = idxc.load(compiled_folder(tmp_path, "--target", "triton"))
    x, *rest = (argument.detach().cpu() for argument in graph())
    with pytest.raises(ArgumentError, match="move them to one device"):
        loaded(x.to("meta"), *rest)
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    with pytest.raises(ArgumentError, match="TRITON_INTERPRET is set"):
        make_driver(None).check_device(CARD)
    monkeypatch.delenv("TRITON_INTERPRET")
    with pytest.raises(ArgumentError, match=r"compiled for the target triton.*TRITON_INTERPRET=1"):
        loaded(x, *rest)


@pytest.mark.skipif(HAS_CARD, reason="the card itself is there")
def test_the_launch_path_of_a_card_against_a_stand_in_driver(tmp_path):
    script = Path(__file__).with_name("triton_stand_in.py")
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    environment["TRITON_CACHE_DIR"] = str(tmp_path / "cache")
    subprocess.run([sys.executable, script, tmp_path], env=environment, check=True)


@needs_card
@pytest.mark.parametrize("atomics", [False, True])
def test_a_cuda_graph_on_a_side_stream_replays_on_a_new_index(atomics):
    function, arguments = idxc.compile(propagate, atomics=atomics), [a.detach() for a in graph()]
    function(*arguments)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        result = function(*arguments)
    arguments[2].random_(9)
    recorded.replay()
    torch.testing.assert_close(result, propagate(*arguments), rtol=1e-4, atol=1e-4)


@needs_card
@pytest.mark.parametrize("atomics", [False, True])
def test_a_call_never_waits_for_the_card(atomics):
    function = idxc.compile(propagate, atomics=atomics)
    function(*graph()).sum().backward()
    arguments = graph()
    torch.cuda.set_sync_debug_mode("error")
    try:
        function(*arguments).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
