"""What needs a look inside the driver, or a machine that is not at hand."""

import ctypes
import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import prod

import pytest
import stand_in
import torch
from gpu_device_cases import run_failure
from stand_in import drivers
from test_gpu_training import normalised, pool, pool_inputs
from test_triton_runtime import GCN, graph, propagate
from triton_programs import group_module

import idxc
from idxc.frontend.dynamo import compile_graph
from idxc.pipeline import compile_module
from idxc.runtime.gpu import GpuDriver
from idxc.runtime.gpu.plan_cache import PLANS
from idxc.runtime.hip import modules
from idxc.runtime.host import load_functions
from idxc.runtime.triton import native
from idxc.targets import find_target

IS_AMD = stand_in.ARCHITECTURE.startswith("gfx")
nvidia_only = pytest.mark.skipif(IS_AMD, reason="it is about NVIDIA's driver")
amd_only = pytest.mark.skipif(not IS_AMD, reason="it is about AMD's driver")


@pytest.fixture
def machine():
    machine = stand_in.machine()
    machine.driver.launches.clear()
    machine.driver.refusals.clear()
    return machine


def gather(x, index):
    return x[index]


def test_launches_go_to_the_tensors_device_and_its_current_stream(machine, target):
    compiled, (x, index) = idxc.compile(pool, target=target), pool_inputs()
    with machine.side_stream() as stream, machine.switch_to(0):
        compiled(x, index)
        assert machine.current_device() == 0
    assert {(run.stream, run.context.device) for run in machine.driver.launches} == {(stream, 1)}
    assert not machine.driver.refusals


def test_a_function_is_prepared_once_for_each_device(machine, target, monkeypatch):
    prepared, prepare = [], GpuDriver.prepare
    monkeypatch.setattr(GpuDriver, "prepare", lambda *a: (prepared.append(a), prepare(*a)))
    compiled, (x, index) = idxc.compile(lambda x, i: x[i] + 29, target=target), pool_inputs()
    for ordinal in (0, 1, 0, 1):
        monkeypatch.setattr(machine, "device", torch.device("cuda", ordinal))
        assert torch.equal(compiled(x, index), x[index] + 29)
        assert machine.driver.launches[-1].context.device == ordinal
    assert len(prepared) == 2


def test_a_newer_triton_is_launched_through_its_public_interface(machine, monkeypatch):
    from triton import knobs

    monkeypatch.setattr(native, "NEWEST_KNOWN", (3, 5))
    seen, (x, index) = [], pool_inputs()
    monkeypatch.setattr(knobs.runtime, "launch_enter_hook", seen.append)
    assert torch.equal(
        idxc.compile(lambda x, i: x[i] + 37, target="triton")(x, index), x[index] + 37
    )
    assert seen[0].get()["name"] == "idxc_fused"


def test_only_amd_needs_a_launch_to_stop_the_device(machine, target):
    idxc.compile(gather, target=target)(*pool_inputs())
    guards = ["guard" in run.function.name for run in machine.driver.launches]
    assert not guards[0]
    assert set(guards[1:]) == ({True} if IS_AMD else set())


@nvidia_only
def test_a_green_context_stays_current(machine, target):
    def work():
        machine.driver.make_current(green)
        assert torch.equal(compiled(x, index), x[index] + 31)
        assert machine.driver.current is green

    green = drivers.Context(1, machine.driver.primaries[1])
    compiled, (x, index) = idxc.compile(lambda x, i: x[i] + 31, target=target), pool_inputs()
    ThreadPoolExecutor(1).submit(work).result()
    assert {run.context for run in machine.driver.launches} == {green}


@nvidia_only
def test_hip_kernels_follow_the_thread_into_another_context(machine):
    def work(context):
        machine.driver.make_current(context)
        assert torch.equal(compiled(x, index), x[index])
        assert machine.driver.launches[-1].context is context

    compiled, (x, index) = idxc.compile(gather, target="hip"), pool_inputs()
    for context in [machine.driver.primaries[1], drivers.Context(1)] * 2:
        ThreadPoolExecutor(1).submit(work, context).result()


def test_a_grid_of_more_than_2_to_the_32_threads(machine, target, monkeypatch):
    monkeypatch.setattr(machine.driver, "runs_kernels", False)
    rows = torch.zeros(1, dtype=torch.int64).expand(2**31)
    gcn = idxc.compile(GCN, target=target, atomics=True)
    gcn(torch.randn(3, 64), rows, rows, torch.ones(1).expand(2**31))
    assert max(prod(run.grid) * run.threads for run in machine.driver.launches) >= 2**32


@amd_only
@pytest.mark.parametrize("atomics", [False, True])
def test_triton_kernels_on_a_folded_grid(machine, atomics, monkeypatch):
    def program(x, w, index):
        products = torch.bmm(x.unsqueeze(1), w[index]).squeeze(1)
        return products, x.new_zeros(900, 24).index_add(0, index, x)

    from idxc.runtime.triton import driver

    monkeypatch.setattr(native, "AMD_MAX_THREADS", 1024)
    monkeypatch.setattr(driver, "_build", native.Kernel)
    x, w, index = torch.randn(2100, 24), torch.randn(50, 24, 5), torch.randint(50, (2100,))
    found = idxc.compile(program, target="triton", atomics=atomics)(x, w, index)
    torch.testing.assert_close(found, program(x, w, index), rtol=1e-4, atol=1e-4)
    folded = {run.function.name for run in machine.driver.launches if run.grid[1] > 1}
    assert folded >= {"gemm_tiles", "idxc_fused"}


@amd_only
def test_a_stored_folder_refuses_a_grid_that_it_cannot_fold(machine, monkeypatch):
    from test_stored_gpu_folders import FOLDERS

    monkeypatch.setattr(native, "AMD_MAX_THREADS", 1024)
    with pytest.raises(idxc.UnsupportedError, match="compile the module again"):
        idxc.load(FOLDERS / "2-triton").scores(*torch.randn(2, 9, 20, 4, 16))


@amd_only
def test_a_group_compiled_for_nvidia_that_is_too_large_says_so(machine, target):
    program = compile_module(group_module([8] * 100), find_target(target, "sm_90"))
    # Strided, since Triton is passed no size or stride of 1.
    tables, indices = torch.randn(100, 3, 16)[..., ::2], torch.zeros(100, 6).long()[:, ::2]
    with pytest.raises(idxc.ArtifactError, match="compile it with --arch gfx942"):
        load_functions(program)["main"](*tables, *indices)


@amd_only
@pytest.mark.ci
def test_the_report_is_printed_before_rocm_aborts(machine, target):
    done, reports = run_failure("is_aborted_by_rocm", target)
    assert (done.returncode, reports) == (-signal.SIGABRT, 1), done.stderr


@pytest.mark.ci
def test_a_process_ends_though_its_gpu_is_stuck():
    done, reports = run_failure("is_stuck", "hip")
    assert (done.returncode, done.stdout, reports) == (3, "finished\n", 0), done.stderr
    assert "idxc: cuda:1 is still busy" in done.stderr


def test_tf32_is_used_where_triton_has_it(machine, request):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = "tf32"
    x, w = torch.randn(2, 20, 16), torch.randn(2, 16, 20)
    torch.testing.assert_close(idxc.compile(torch.bmm, target="triton")(x, w), x @ w)
    variant = machine.driver.launches[-1].function.module.code.args[0]
    has_tf32 = not IS_AMD or stand_in.ARCHITECTURE == "gfx942"
    assert variant.parameters[-3].value == ("tf32" if has_tf32 else "ieee")


def test_a_worker_builds_what_this_process_then_finds(machine, tmp_path, monkeypatch):
    import triton

    from idxc.runtime.triton import workers
    from idxc.runtime.triton.variants import Variant

    def build(body):
        source = f"import triton\n\n\n@triton.jit\ndef kernel():\n    {body}\n"
        with workers._here:  # as when another thread is building
            native.Kernel(Variant(source, "kernel", ()), machine.device).builder()()

    hits = []
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    listen = lambda cache_hit, **rest: hits.append(cache_hit)  # noqa: E731
    monkeypatch.setattr(triton.knobs.compilation, "listener", listen)
    build("pass")
    assert hits == [True]
    with pytest.raises(triton.CompilationError, match="no_such_name"):
        build("no_such_name")
    monkeypatch.setattr(workers, "_ask", None)
    build("pass")
    assert hits == [True, True]


def test_a_kernel_that_does_not_compile_is_not_blamed_on_the_c_compiler(machine):
    from idxc.runtime.triton.variants import Variant

    source = "import triton\n\n\n@triton.jit\ndef broken():\n    no_such_name\n"
    with pytest.raises(idxc.ToolchainError, match="no_such_name") as caught:
        native.Kernel(Variant(source, "broken", ()), machine.device)(1, ())
    assert "C compiler" not in str(caught.value)


@pytest.mark.ci
@pytest.mark.parametrize("function", [propagate, normalised])
def test_every_launch_is_in_what_inductor_would_capture(machine, function, monkeypatch):
    """Inductor is kept from noticing that the tensors are on the CPU."""
    from torch._inductor import compile_fx, cudagraph_utils, output_code
    from torch._inductor.scheduler import Scheduler

    def should_partition(*arguments, original=Scheduler.should_partition):
        reason = original(*arguments)
        return None if reason == "cpu ops" else reason

    def on_a_gpu(inputs, graph, *rest, original=output_code.cudagraph_partition_post_compile):
        graph.device_idxs = {machine.device.index}
        original(inputs, graph, *rest)

    def cudagraphify(model, is_backward, **options):
        def run(inputs):
            before, results = len(machine.driver.launches), model(inputs)
            captured.append((is_backward, len(machine.driver.launches) - before))
            return results

        return run

    monkeypatch.setattr(Scheduler, "should_partition", should_partition)
    monkeypatch.setattr(cudagraph_utils, "check_lowering_disable_cudagraph", lambda devices: None)
    monkeypatch.setattr(output_code, "cudagraph_partition_post_compile", on_a_gpu)
    monkeypatch.setattr(compile_fx, "cudagraphify", cudagraphify)
    captured, backend = [], partial(compile_graph, options={"target": "triton"})
    with torch._inductor.config.patch(fx_graph_cache=False):
        torch.compile(function, backend=backend, mode="reduce-overhead")(*graph()).sum().backward()
    [(_, forward), (is_backward, backward)] = captured
    assert is_backward and forward and backward
    assert forward + backward == len(machine.driver.launches)


def test_the_warm_up_run_of_a_cuda_graph_keeps_no_plan(machine, target, kept_plans, monkeypatch):
    from torch._inductor import cudagraph_trees as trees

    compiled, (x, index) = idxc.compile(pool, target=target), pool_inputs()
    manager = object.__new__(trees.CUDAGraphTreeManager)
    monkeypatch.setattr(trees.get_container(machine.device.index), "tree_manager", manager)
    PLANS.clear()
    with machine.side_stream() as stream:
        manager.stream = type("Stream", (), {"cuda_stream": stream})
        manager.path_state = trees.ExecutionState.WARMUP
        torch.testing.assert_close(compiled(x, index), pool(x, index))
        assert PLANS.nbytes == 0
    compiled(x, index)  # between two graphs, on the user's stream
    assert PLANS.nbytes > 0


@pytest.mark.parametrize(("peak_gb", "kept"), [(60, 2), (75, 0)])
def test_120_million_edges_keep_their_plans_on_80_gb_unless_it_is_full(
    machine, peak_gb, kept, monkeypatch
):
    from idxc.runtime.gpu.plan_cache import key_of
    from idxc.runtime.gpu.plans import Plan

    @machine.on_gpu
    def keep_both():
        # Pages that are never touched take no memory.
        edges = torch.empty(2, 120_000_000, dtype=torch.int64)
        keys = [key_of(index, 2_500_000, False, 0) for index in edges]
        for key, index in zip(keys, edges, strict=True):
            order, in_order, unsorted = torch.empty(3, len(index), dtype=torch.int32)
            plan = Plan(order, in_order, torch.empty(2_500_001, dtype=torch.int32))
            PLANS.keep(key, index, plan, unsorted)
        return PLANS.nbytes

    PLANS.clear()
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: peak_gb << 30)
    assert keep_both() // (12 * 120_000_000) == kept


class Launcher:
    """Calls the driver's library as a program would, with a real kernel."""

    SOURCE = """struct Words {{ long long at[{words}]; }};
    extern "C" __global__ void __launch_bounds__(256) kernel(Words words) {{
        __shared__ long long shared[1024];
        shared[threadIdx.x] = words.at[1];
        __syncthreads();
        *(long long*)words.at[0] = shared[1];
    }}"""

    def __init__(self, machine):
        self.driver, self.platform = machine.driver, modules.find_platform()
        self.api, self.stream = self.platform.api, 0
        self.module, self.function = ctypes.c_void_p(), ctypes.c_void_p()
        self.load()

    def load(self, architecture=stand_in.ARCHITECTURE, name=b"kernel", words=2):
        image = self.platform.compiler.build(self.SOURCE.format(words=words), architecture, {})
        self.api.call("ModuleLoadData", ctypes.byref(self.module), image)
        self.api.call("ModuleGetFunction", ctypes.byref(self.function), self.module, name)

    def launch(self, grid=(1, 1, 1), block=(256, 1, 1), shared=0, words=bytes(8192), extra=None):
        given = words and ctypes.c_char_p(words)
        launch = self.platform.launch
        if status := launch(self.function, *grid, *block, shared, self.stream, given, extra):
            raise self.api.error("launching", status)

    def capture(self):
        self.stream = self.driver.handle(drivers.Stream(self.driver.current))
        self.driver.capture = drivers.Capture(self.stream)

    def allocate(self):
        host, name = ctypes.c_void_p(), "HostMalloc" if IS_AMD else "MemHostAlloc"
        self.api.call(name, ctypes.byref(host), ctypes.c_size_t(64), 3)
        return host.value


def _on_the_legacy_stream(run):
    run.capture()
    run.stream = 0
    run.launch()


def _on_another_devices_stream(run):
    run.stream = run.driver.handle(drivers.Stream(run.driver.primaries[0]))
    run.launch()


def _with_the_hosts_address(run):
    run.launch(words=run.allocate().to_bytes(16, "little"))
    run.launch()


MISTAKES = {
    "has been unloaded": lambda run: (run.api.call("ModuleUnload", run.module), run.launch()),
    "differ in context": lambda r: (r.driver.make_current(r.driver.primaries[0]), r.launch()),
    "stream and thread differ": _on_another_devices_stream,
    "no context" if not IS_AMD else "in context": lambda r: (
        r.driver.make_current(None),
        r.launch(),
    ),
    r"grid of \(0,": lambda run: run.launch(grid=(0, 1, 1)),
    r"grid of \(1, 65537": lambda run: run.launch(grid=(1, 65537, 1)),
    r"grid of \(\d{8,}": lambda run: run.launch(grid=(2**24 if IS_AMD else 2**31, 1, 1)),
    r"blocks of \(64, 32": lambda run: run.launch(block=(64, 32, 1)),
    "512 threads are too many": lambda run: run.launch(block=(512, 1, 1)),
    "bytes are shared": lambda run: run.launch(shared=run.driver.default_shared - 8191),
    "no parameters": lambda run: run.launch(words=None),
    "given twice": lambda run: run.launch(extra=8),
    "there is no other": lambda run: run.load(name=b"other"),
    "it is for": lambda run: run.load("gfx90a" if IS_AMD else "sm_75"),
    "no image": lambda run: run.api.call("ModuleLoadData", ctypes.byref(run.module), b"text"),
    "loading a module is not": lambda run: (run.capture(), run.load()),
    "pinned memory is not": lambda run: (run.capture(), run.allocate()),
    "legacy stream": _on_the_legacy_stream,
    "a kernel has failed": _with_the_hosts_address,
}
if IS_AMD:  # NVIDIA's compiler refuses such a kernel itself
    MISTAKES["4104 bytes of parameters"] = lambda run: (run.load(words=513), run.launch())


@pytest.mark.parametrize("complaint", MISTAKES)
def test_the_stand_in_refuses(complaint, machine, monkeypatch):
    def work():
        machine.driver.make_current(machine.driver.primaries[1])
        run = Launcher(machine)
        run.launch()
        with pytest.raises(idxc.ToolchainError, match=complaint):
            MISTAKES[complaint](run)

    for name, value in {"runs_kernels": False, "capture": None, "failure": 0}.items():
        monkeypatch.setattr(machine.driver, name, value)
    ThreadPoolExecutor(1).submit(work).result()


def test_the_stand_in_refuses_to_wait_during_a_capture(machine):
    with pytest.raises(RuntimeError, match="waiting"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.cuda.synchronize()
