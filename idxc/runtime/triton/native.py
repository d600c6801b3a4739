"""Launches a compiled variant on torch's current stream, past Triton's argument inspection."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from idxc import torch_private as private
from idxc.errors import ToolchainError, UnsupportedError
from idxc.runtime.gpu.launcher import Run, check_parameters, fold_grid
from idxc.runtime.gpu.vendor import vendor_api
from idxc.runtime.triton.variants import Variant, compile_variant, triton_version

# `kernel[grid](...)` is Triton's public way to launch, but it takes more than twice the host's time
# of the launcher behind it. That is called directly in the versions in which it has been tested.
NEWEST_KNOWN = (3, 9)
_MAX_PROGRAMS = 2**31 - 1  # Triton's launcher counts them in an int
AMD_MAX_THREADS = 2**32 - 1  # along one dimension of a grid


def build(variant: Variant, device: torch.device) -> Run:
    passed = sum(parameter.type != "constexpr" for parameter in variant.parameters)
    check_parameters(passed + 2, device)  # Triton adds two
    with torch.cuda.device(device):
        kernel = _load(variant)
    index, current_device = device.index, private.current_gpu
    current_stream = private.raw_stream
    launch, function, metadata = kernel.run, kernel.function, kernel.packed_metadata
    is_known = triton_version() <= NEWEST_KNOWN
    target = kernel.metadata.target
    threads = kernel.metadata.num_warps * target.warp_size
    widest = AMD_MAX_THREADS // threads if target.backend == "hip" else _MAX_PROGRAMS

    def run(programs: int, arguments: Sequence[int]) -> None:
        if current_device() != index:
            with torch.cuda.device(device):
                return run(programs, arguments)
        if programs:
            width, height = (
                (programs, 1) if programs <= widest else _fold(variant, programs, widest)
            )
            stream = current_stream(index)
            if is_known:
                launch(width, height, 1, stream, function, metadata, None, None, None, *arguments)
            else:
                kernel[width, height, 1](*arguments, stream=stream)
        return None

    return run


def active_target() -> Any:
    """Triton's `GPUTarget` for the current device."""
    import triton

    try:
        return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # its first use builds Triton's own C module
        raise ToolchainError(
            f"Triton {triton.__version__} could not start its driver: {error}\n"
            'It needs a C compiler (CC) and Python\'s headers; the target "hip" needs neither.'
        ) from error


def _load(variant: Variant) -> Any:
    import triton

    target = active_target()
    try:
        kernel = compile_variant(variant, target)
        with vendor_api().outside_capture():
            kernel[1, 1, 1]  # which loads it onto the current device
    except Exception as error:
        raise ToolchainError(
            f"Triton {triton.__version__} could not build {variant.function} for "
            f'{target.backend} {target.arch}: {error}\nThe target "hip" does not use Triton.'
        ) from error
    # Triton unloads a kernel that is collected, even at exit, but a CUDA graph may hold it.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel))
    return kernel


def _fold(variant: Variant, programs: int, widest: int) -> tuple[int, int]:
    width, height = fold_grid(programs, widest)
    if width * height > _MAX_PROGRAMS:
        raise UnsupportedError(f"{programs} programs are more than one launch can hold")
    if "program_id(1)" not in variant.source:
        raise UnsupportedError(
            f"this folder's kernels cannot run more than {widest} programs on this GPU, and this "
            f"call needs {programs}: compile the module again"
        )
    return width, height
