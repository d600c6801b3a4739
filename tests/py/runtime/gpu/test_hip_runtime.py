"""The HIP runtime: launches, on the emulator or a GPU, and the errors of a machine with none."""

import ctypes
import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace
from itertools import chain
from unittest import mock

import emulator
import pytest
import torch
from backend_triton import DEVICE, HAS_GPU
from cases import CASES, into_rows
from cases_inputs import parse_signature
from emulator import sanitized
from harness import compile_case, load_functions
from hip_assembly import LIBRARIES, compiler_for, installed
from hip_forms import SEGMENT_LENGTHS, index_of
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.errors import ArgumentError, ToolchainError
from idxc.pipeline import compile_module
from idxc.runtime.gpu import planner, target_for
from idxc.runtime.gpu.vendor import VendorApi
from idxc.runtime.hip import compilers, modules
from idxc.targets import find_target

pytestmark = pytest.mark.skipif(not HAS_GPU and not shutil.which("g++"), reason="needs g++")
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="`make gpu-check` runs it on a GPU")
needs_no_gpu = pytest.mark.skipif(HAS_GPU, reason="it is about a machine with no GPU")
SORTED = (
    target_for(torch.device("cuda"), "hip", False)
    if HAS_GPU
    else find_target("hip", "sm_90", False)
)


@pytest.fixture
def device():
    with nullcontext() if HAS_GPU else emulator.emulate():
        yield DEVICE


def compile_function(signature, body, target=SORTED):
    types = [parameter.type for parameter in parse_signature(signature)]
    return compile_module(ModuleOp([build_function("main", types, body)]), target)


def scatter_and_inputs(device):
    case = next(case for case in CASES if case.name == "add_width_100")
    index = index_of(SEGMENT_LENGTHS).int().to(device)
    base = torch.ones(len(SEGMENT_LENGTHS), 100, device=device)
    updates = torch.randint(9, (len(index), 100), device=device).float()
    return load_functions(compile_case(case, SORTED, False))["main"], (base, index, updates)


def assert_scatters(scatter, arguments):
    base, index, updates = arguments
    assert torch.equal(scatter(*arguments)[0], base.index_add(0, index, updates))


@pytest.mark.parametrize(("architecture", "expected"), [("sm_90", 1), ("gfx942", 2)])
def test_a_group_of_64_takes_as_few_launches_as_hold_its_arguments(device, architecture, expected):
    if HAS_GPU and architecture == "sm_90" and torch.version.hip:
        pytest.skip("AMD's launches are smaller")
    kinds = [("f32", torch.float32, 8), ("f64", torch.float64, 3), ("i16", torch.int16, 40)]
    kinds = [kinds[n % 3] for n in range(64)]

    def body(b, rows, *pairs):
        return [into_rows(b, "add", *pairs[n : n + 2]) for n in range(0, len(pairs), 2)]

    signature = "size[N] " + " ".join(f"i64[E]<N {name}[E,{width}]" for name, _, width in kinds)
    program = compile_function(signature, body, find_target("hip", architecture, False))
    indices = [index_of([n % 9, 43 - n % 9, 0]).to(device) for n in range(64)]
    tables = [torch.randint(9, (43, width), device=device).to(dtype) for _, dtype, width in kinds]
    names, grid = [], modules.Entry.grid

    def record(entry, blocks):
        names.append(entry.name)
        return grid(entry, blocks)

    with mock.patch.object(modules.Entry, "grid", record):
        results = load_functions(program)["main"](3, *chain(*zip(indices, tables, strict=True)))
    assert names.count("idx_main") == expected
    for result, index, table in zip(results, indices, tables, strict=True):
        wanted = torch.zeros_like(result).double().index_add(0, index, table.double())
        assert torch.equal(result.double(), wanted)


def test_plans_of_64_bit_integers(device, monkeypatch):
    monkeypatch.setattr(planner, "key_type", lambda entries, segments: torch.int64)
    assert_scatters(*scatter_and_inputs(device))


def test_a_grid_of_two_dimensions(device, monkeypatch):
    monkeypatch.setattr(modules, "MAX_GRID_WIDTH", 3)
    assert_scatters(*scatter_and_inputs(device))


def test_a_thread_that_has_not_touched_the_device(device):
    scatter, arguments = scatter_and_inputs(device)
    for _ in range(2):  # the first loads the kernels, and the second only launches them
        with ThreadPoolExecutor(1) as pool:
            pool.submit(assert_scatters, scatter, arguments).result()


@pytest.mark.parametrize("stride", [2**31 + 16, 2**32 + 16])
def test_addresses_past_32_bits(device, stride):
    rows = 2**32 // stride + 2
    # On the CPU, pages that are never touched take no memory.
    memory = torch.empty((rows - 1) * stride + 16, dtype=torch.uint8, device=device)
    table = memory.as_strided((rows, 16), (stride, 1))
    values = torch.arange(rows * 16, dtype=torch.uint8, device=device).view(rows, 16)
    table.copy_(values)
    program = compile_function("ui8[N,16] i64[E]<N", lambda b, x, i: [b.gather(x, [i], 0)])
    index = torch.arange(rows, device=device).flip(0)
    assert torch.equal(load_functions(program)["main"](table, index)[0], values.flip(0))


@needs_gpu
def test_it_runs_on_the_current_stream_without_waiting(device):
    scatter, (base, index, updates) = scatter_and_inputs(device)
    expected, stream = base.index_add(0, index, updates + 1), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(2):  # loading a kernel, or allocating, may wait
            scatter(base, index, updates + 1)
        torch.cuda._sleep(500_000_000)
        updates += 1
        [result] = scatter(base, index, updates)
        assert not stream.query()
    stream.synchronize()
    assert torch.equal(result, expected)


def test_tensors_on_different_devices(device):
    scatter, (base, index, updates) = scatter_and_inputs(device)
    with pytest.raises(ArgumentError, match="meta"):
        scatter(base, index.to("meta"), updates)


def test_tensors_on_the_cpu():
    scatter, arguments = scatter_and_inputs("cpu")
    with pytest.raises(ArgumentError, match=r"compiled for the hip target.*--target cpu"):
        scatter(*arguments)


@pytest.fixture
def torch_build(monkeypatch):
    """Makes torch seem built for a vendor, and keeps what that finds from other tests."""

    def pretend(**versions):
        for name in ("hip", "cuda"):
            monkeypatch.setattr(torch.version, name, versions.get(name))
        return compilers.find_compiler.__wrapped__

    return pretend


@needs_no_gpu
def test_a_missing_toolchain_says_what_to_install(torch_build, monkeypatch):
    with pytest.raises(ToolchainError, match="install torch for ROCm or for CUDA"):
        torch_build()()
    with pytest.raises(ToolchainError, match=r"libnvrtc\.so\.99.*install NVRTC for CUDA 99"):
        torch_build(cuda="99.0")()
    monkeypatch.setattr("idxc.runtime.gpu.libraries._candidates", lambda name: ["/absent/" + name])
    with pytest.raises(ToolchainError, match=r"libhiprtc\.so.*install ROCm"):
        torch_build(hip="6.3")()


@needs_no_gpu
def test_nvrtc_is_found_where_torchs_wheels_put_it(tmp_path):
    installed("libnvrtc.so.13")
    (folder := tmp_path / "nvidia/cu13/lib").mkdir(parents=True)
    for name in ("libnvrtc.so.13", "libnvrtc-builtins.so.13.0"):
        (folder / name).symlink_to(LIBRARIES / name)
    with (
        mock.patch("builtins.open", side_effect=OSError),
        mock.patch.object(sys, "path", [str(tmp_path)]),
    ):
        library = compilers.open_library("libnvrtc.so.13", "")
    assert os.path.dirname(library._name) == str(folder)


@needs_no_gpu
def test_rocms_own_library_has_every_call_and_explains_a_failure():
    # In a namespace of its own, since it needs a newer C++ library than torch has loaded.
    path, dlmopen = installed("libamdhip64.so"), ctypes.CDLL(None).dlmopen
    dlmopen.restype = ctypes.c_void_p
    library = ctypes.CDLL(path, handle=dlmopen(ctypes.c_long(-1), path.encode(), os.RTLD_LAZY))
    platform = modules.Platform(compiler_for("amd"), VendorApi(library, is_amd=True))
    assert library.hipModuleLoadData and library.hipModuleGetFunction
    assert library.hipHostMalloc and library.hipHostGetDevicePointer
    assert library.hipThreadExchangeStreamCaptureMode
    assert "invalid" in str(platform.api.error("launching", 1))


_PLANTED = {
    "heap-buffer-overflow": ("if (thread >= size0) return;", "if (thread > size0) return;"),
    "changed the bits": ("= idx_read(in", "= IDX_WAVE / 64 + idx_read(in"),
}


@needs_no_gpu
@pytest.mark.parametrize("complaint", _PLANTED)
def test_the_emulator_finds_a_planted_fault(complaint):
    program = compile_function("f32[N,8] i64[E]<N", lambda b, x, i: [b.gather(x, [i], 0)])
    [kernel] = program.kernels
    assert _PLANTED[complaint][0] in kernel.code
    broken = replace(kernel, anonymous=kernel.code.replace(*_PLANTED[complaint]))
    gather = sanitized.load(replace(program, kernels=(broken,)))["main"]
    with pytest.raises(AssertionError, match=complaint):
        gather(torch.randn(4, 8), torch.tensor([0, 2, 1]))


@needs_no_gpu
def test_a_missing_barrier_shows_in_one_of_the_warp_orders():
    source = """template <int N> struct Words { long long at[N]; };
    IDX_KERNEL(128) kernel(IDX_WORDS(2) words) {
        __shared__ int value;
        if (threadIdx.x == 0) value = 7;
        if (words.at[1]) __syncthreads();
        ((int*)words.at[0])[threadIdx.x] = value;
        __syncthreads();
        value = 0;
    }"""
    entry, outcomes = modules.Entry(source, "kernel", torch.device("cpu"), 128, 2), {}
    for has_barrier in (True, False):
        for is_reversed in (False, True):
            with emulator.emulate(64, is_reversed):
                out = torch.zeros(128, dtype=torch.int32)
                entry(1, (out.data_ptr(), has_barrier))
            outcomes[has_barrier, is_reversed] = bool((out == 7).all())
    assert [key for key, is_right in outcomes.items() if not is_right] == [(False, True)]
