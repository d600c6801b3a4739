"""Builds a variant with Triton, and loads it so that the executor can launch it by the driver."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from idxc.errors import ToolchainError, UnsupportedError
from idxc.runtime.gpu.kernels import Loaded, check_parameters, fold_grid, through_python
from idxc.runtime.gpu.vendor import vendor_api
from idxc.runtime.triton import workers
from idxc.runtime.triton.kernels import TritonKernel
from idxc.runtime.triton.rounding import order_of
from idxc.runtime.triton.variants import Variant, compile_variant, load_source, triton_version

# In the versions in which it has been tested, a kernel is launched as Triton's own launcher would.
# Later ones get `kernel[grid](...)`, which is public but slow.
NEWEST_KNOWN = (3, 9)
# With any of these, Triton's launcher has more to do. Only its profilers and sanitizers set them.
_EXTRAS = (
    *("global_scratch_size", "profile_scratch_size", "instrumentation_mode"),
    *("launch_cooperative_grid", "launch_pdl"),
)
_MAX_PROGRAMS = 2**31 - 1
AMD_MAX_THREADS = 2**32 - 1  # along one dimension of a grid
_WIDEST_WAVE = 64


class Kernel(TritonKernel):
    def __init__(self, variant: Variant, device: torch.device) -> None:
        super().__init__(variant, device)
        check_parameters(sum(self.is_passed) + 2, device)  # Triton adds two
        threads = max(variant.threads, _WIDEST_WAVE)
        self._widest = AMD_MAX_THREADS // threads if torch.version.hip else _MAX_PROGRAMS
        self.compiled: Any = None
        self._loaded: Loaded | None = None
        self._lock = threading.Lock()

    def builder(self) -> Callable[[], object]:
        load_source(self.variant.source, False)  # once, for all the threads that share it
        with torch.cuda.device(self.device):
            target = active_target()
        return partial(workers.build, self.variant, target, partial(self._compile, target))

    def grid(self, blocks: int) -> tuple[int, int]:
        if blocks <= self._widest:
            return blocks, 1
        width, height = fold_grid(blocks, self._widest)
        if width * height > _MAX_PROGRAMS:
            raise UnsupportedError(f"{blocks} programs are more than one launch can hold")
        if "program_id(1)" not in self.variant.source:
            raise UnsupportedError(
                f"this folder's kernels cannot run more than {self._widest} programs on this GPU, "
                f"and this call needs {blocks}: compile the module again"
            )
        return width, height

    def load(self) -> Loaded:
        vendor_api().current_context(self.device)
        with self._lock:
            self._loaded = self._loaded or self._load()
        return self._loaded

    def rounds_as(self, other: Kernel) -> bool:
        own, others = (order_of(kernel.compiled.asm["ttgir"]) for kernel in (self, other))
        return own is not None and own == others

    def _compile(self, target: Any) -> None:
        self.compiled = self.compiled or compile_variant(self.variant, target)

    def _load(self) -> Loaded:
        import triton

        api, target = vendor_api(), active_target()
        try:
            self._compile(target)
            with api.outside_capture():
                self.compiled[1, 1, 1]  # which loads it onto the current device
        except Exception as error:
            raise ToolchainError(
                f"Triton {triton.__version__} could not build {self.name} for "
                f'{target.backend} {target.arch}: {error}\nThe target "hip" does not use Triton.'
            ) from error
        kernel, metadata = self.compiled, self.compiled.metadata
        # Triton unloads a kernel that is collected, even at exit, but a CUDA graph may hold it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kernel))
        has_extras = metadata.num_ctas != 1 or any(getattr(metadata, n, 0) for n in _EXTRAS)
        if has_extras or triton_version() > NEWEST_KNOWN:
            return through_python(self._launch_publicly, sum(self.is_passed))
        threads = metadata.num_warps * target.warp_size
        return Loaded(api.launch, kernel.function, threads, metadata.shared, api)

    def _launch_publicly(self, grid: tuple[int, int], stream: int, words: list[int]) -> None:
        self.compiled[*grid, 1](*self.arguments(words), stream=stream)


def active_target() -> Any:
    """Triton's `GPUTarget` for the current device."""
    import triton

    try:
        return triton.runtime.driver.active.get_current_target()
    except Exception as error:  # its first use builds Triton's own C module
        raise ToolchainError(
            f"Triton {triton.__version__} could not start its driver: {error}\n"
            'It needs a C compiler (CC) and Python\'s headers; the target "hip" needs no headers.'
        ) from error
