"""What only a driver can show. `make gpu-check` runs it on a GPU, and `test_stand_ins.py` on a
stand-in for each vendor's. Each failure of a device has a process to itself.
"""

import gc
import os
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest
import stand_in
import torch
from backend_triton import DEVICE, HAS_GPU, load_waiting
from cases import CASES
from gemm_cases import check, gpu_cases
from harness import Backend, Runner, check_runner, compile_case
from test_gpu_training import dense, normalised, pool, pool_inputs
from test_gpu_tuning import contests, tuned  # noqa: F401
from test_triton_runtime import assert_propagates, graph, propagate

import idxc
from idxc.runtime.gpu import target_for

each_schedule = pytest.mark.parametrize("atomics", [False, True], ids=["sorted", "atomic"])
needs_driver = pytest.mark.skipif(
    not (HAS_GPU or stand_in.ARCHITECTURE), reason="needs a GPU, or a stand-in for its driver"
)
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")

# Each kind of kernel, and a case that has it forward or backward.
KINDS = {
    "gather_and_scatter": "rows",
    "fused_scatter": "gcn",
    "feature_reduction": "edge_dot",
    "maximum": "neighbour_max",
    "overwrite": "overwrite",
    "dense_reduction": "dense_sums",
    "offsets": "bag_mean",
    "group": "unequal_tables",
    "indexed_gemm": "weights_by_kind",
}


def runner_for(case, target, atomics, grad):
    chosen = target_for(torch.device(DEVICE), target, atomics)
    backend = Backend(target, chosen, DEVICE, load_waiting, guard_zones=False)
    return Runner.running(compile_case(case, chosen, grad), backend)


@pytest.mark.ci
@each_schedule
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_kernel(target, kind, atomics):
    def is_wanted(inputs):
        return inputs.label in ("ordinary", "runs that cross chunks")

    case = next(case for case in CASES if case.name == KINDS[kind])
    runner = runner_for(case, target, atomics, grad=True)
    check_runner(runner, case, True, atomic=atomics, is_wanted=is_wanted)


@pytest.mark.ci
@pytest.mark.parametrize("layout", ["bqhd,bkhd->bhqk", "bmk,bkn->bmn", "lmk,kln->mn"])
def test_each_kind_of_gemm(target, layout):
    check(next(case for case in gpu_cases("f32") if case.layout == layout), target, DEVICE)


@each_schedule
def test_kernels_stay_loaded(target, atomics):
    compiled = idxc.compile(propagate, target=target, atomics=atomics)
    for _ in range(2):
        assert_propagates(compiled)
        gc.collect()


def test_a_repair(target, kept_plans):
    compiled, (x, index) = idxc.compile(pool, target=target), pool_inputs()
    for _ in range(3):
        index.data.random_(5)
        torch.testing.assert_close(compiled(x, index), pool(x, index))


def test_a_new_thread_loads_and_launches(target):
    """As autograd's do, it starts with no context."""
    compiled, (x, index) = idxc.compile(lambda x, i: x[i] + 17, target=target), pool_inputs()
    for _ in range(2):
        with ThreadPoolExecutor(1) as thread:
            assert torch.equal(thread.submit(compiled, x, index).result(), x[index] + 17)


@needs_driver
@each_schedule
def test_a_graph_replays_a_step_on_new_indices(target, atomics):
    def step(function):
        result = function(x, *rest)
        return result.detach(), *torch.autograd.grad(result.square().sum(), x)

    compiled, (x, *rest) = idxc.compile(propagate, target=target, atomics=atomics), graph()
    step(compiled)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        found = step(compiled)
    for _ in range(2):
        for index in rest[:2]:
            index.random_(9)
        recorded.replay()
        torch.testing.assert_close(found, step(propagate), rtol=1e-4, atol=1e-4)


@needs_driver
def test_a_capture_may_load_a_kernel_and_open_a_page_of_errors(target, monkeypatch):
    from idxc.runtime.gpu import errors

    compiled = idxc.compile(lambda x, i: x[i] + 23, target=target)
    x, index = torch.randn(9, 12, device=DEVICE), torch.randint(9, (5,), device=DEVICE)
    compiled(x, index)
    misaligned = torch.randn(x.numel() + 1, device=DEVICE)[1:].view_as(x)
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        result = compiled(misaligned, index)  # which is another variant
        device = stand_in.machine().device if stand_in.ARCHITECTURE else x.device
        errors.index_sites([f"{target} {n}" for n in range(20_000)]).on(device)
    recorded.replay()
    assert torch.equal(result, misaligned[index] + 23)


@needs_driver
@pytest.mark.ci
def test_tuning_waits_for_a_call_that_is_not_captured(target, contests):  # noqa: F811
    compiled, (x, index) = tuned(lambda x, i: x[i] + 43, target), pool_inputs()
    with patch("idxc.runtime.gpu.host_program.is_capturing", lambda device: True):
        compiled(x, index)  # torch cannot compile during a capture
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        result = compiled(x, index)
    recorded.replay()
    assert not contests
    assert torch.equal(compiled(x, index), result) and torch.equal(result, x[index] + 43)
    assert len(contests[0].seconds) > 1


@needs_gpu
@pytest.mark.parametrize("function", [propagate, normalised, dense], ids=lambda f: f.__name__)
@each_schedule
def test_reduce_overhead_captures_the_whole_step(target, function, atomics):
    from torch._dynamo.utils import counters
    from torch._inductor.cudagraph_trees import get_manager

    def step(run):
        result = run(x, *rest)
        return result.detach().clone(), torch.autograd.grad(result.square().sum(), x)[0].clone()

    torch._dynamo.reset()
    counters.clear()
    options = {"target": target, "atomics": atomics, "triton.cudagraphs": True}
    compiled, (x, *rest) = torch.compile(function, backend="idxc", options=options), graph()
    # With this torch checks that the warm-up run leaves nothing of ours in the graph's pool.
    with torch._inductor.config.patch({"triton.slow_path_cudagraph_asserts": True}):
        for _ in range(5):
            rest[0].random_(9)
            torch.testing.assert_close(step(compiled), step(function), rtol=1e-3, atol=1e-3)
    assert not counters["inductor"]["cudagraph_skips"]
    assert get_manager(x.device.index).new_graph_id().id == 2  # one forward, and one backward


@needs_driver
def test_an_index_that_a_graph_writes(target):
    compiled, (x, index) = idxc.compile(pool, target=target), pool_inputs()
    with torch.cuda.graph(recorded := torch.cuda.CUDAGraph()):
        written = (index + 1) % 5
    for _ in range(4):
        index.random_(5)
        recorded.replay()
        torch.testing.assert_close(compiled(x, written), pool(x, written))


def run_failure(program, target, **environment):
    script = Path(__file__).with_name("gpu_failures.py")
    done = subprocess.run(
        [sys.executable, script, program, target],
        capture_output=True,
        text=True,
        env=os.environ | environment,
        timeout=300,
    )
    report = r"idxc: a kernel failed: .*(index|index_add|gather)\b.*: index 41 .* of size 7\n"
    return done, len(re.findall(report, done.stderr))


def was_aborted(done):
    """As older versions of ROCm do when a kernel stops the GPU."""
    return HAS_GPU and torch.version.hip and done.returncode == -signal.SIGABRT


FAILURES = ["replays", "never_reads", "reads_after_a_plan", "reads_from_a_stored_folder"]
FAILURES += ["never_reads_in_a_forked_worker"]


@needs_driver
@pytest.mark.parametrize(
    "program", ["reads", *(pytest.param(name, marks=pytest.mark.ci) for name in FAILURES)]
)
def test_a_bad_index_is_seen(target, program):
    # On ROCm this gives torch's pinned memory another address on the GPU.
    allocator = {"PYTORCH_ALLOC_CONF": "pinned_use_cuda_host_register:True"}
    done, reports = run_failure(program, target, **allocator)
    assert reports == 1, done.stderr
    if not was_aborted(done):
        assert (done.returncode, done.stdout) == (1, "finished\n"), done.stderr
        assert "Traceback" not in done.stderr and "Exception ignored" not in done.stderr


@needs_driver
@pytest.mark.ci
def test_a_bad_index_is_raised_by_every_later_call(target):
    done, _ = run_failure("handles_it", target)
    if not was_aborted(done):
        assert (done.returncode, done.stdout) == (0, "finished\n"), done.stderr
        assert "Exception ignored" not in done.stderr
