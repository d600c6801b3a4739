"""What the host code calls for the hip target."""

from __future__ import annotations

from functools import partial
from importlib.resources import files

import torch

from idxc.errors import ArgumentError, ToolchainError
from idxc.program.artifact import Kernel
from idxc.runtime.gpu import GpuDriver, scan, slots
from idxc.runtime.gpu.driver import GUARD_SLEEPS
from idxc.runtime.gpu.kernels import check_parameters
from idxc.runtime.gpu.launcher import Steps
from idxc.runtime.gpu.slots import MAX_DTYPES, MAX_SLOTS, Routine, SlotKernel
from idxc.runtime.hip import gemm, modules
from idxc.runtime.hip.modules import entry
from idxc.runtime.hip.steps import HipSteps
from idxc.targets import HIP_THREADS

# The items of one block.
_BLOCKS = {slots.CHECK: 4 * HIP_THREADS, slots.REPAIR: 1, slots.RANK: HIP_THREADS // 4}
_BLOCKS |= dict.fromkeys((slots.MERGE, slots.EXPAND, slots.DISTINCT), HIP_THREADS)


def _checks_source() -> str:
    """The kernels of `checks.h`, after the headers that they share with generated kernels."""
    names = ("MAX_SLOTS", "MAX_DTYPES", "RUN_BITS", "MERGE_WAYS", "RANK_COLUMNS")
    constants = {name: getattr(slots, name) for name in names}
    for routine, block in _BLOCKS.items():
        prefix, words = routine.name.partition("_")[0].upper(), routine.words
        constants |= {f"{prefix}_{word.upper()}": place for place, word in enumerate(words)}
        constants |= {f"{prefix}_WORDS": len(words), f"{prefix}_BLOCK": block}
    paths = [f"codegen/hip/{name}.h" for name in ("platform", "device", "report")]
    *headers, kernels = (
        files("idxc").joinpath(path).read_text(encoding="utf-8")
        for path in (*paths, "runtime/hip/checks.h")
    )
    enum = ", ".join(f"{name} = {value}" for name, value in constants.items())
    return "\n".join([*headers, f"enum {{ {enum} }};", kernels])


CHECKS = _checks_source()


class HipDriver(GpuDriver):
    def check_device(self, device: torch.device) -> None:
        missing = ""
        try:
            wanted = modules.find_platform().device_type
        except ToolchainError as error:
            if device.type == "cuda":
                raise
            wanted, missing = "cuda", f" ({error})"
        if device.type != wanted:
            raise ArgumentError(
                f"this program was compiled for the hip target, but the tensors are on {device}: "
                f"compile it with --target cpu, or move them to a GPU{missing}"
            )
        for kernel in self.program.kernels if device.type == "cuda" else ():
            check_parameters(max(kernel.details.get("capacities", {}).values(), default=0), device)

    def steps(self, kernel: Kernel) -> Steps:
        if kernel.kind == "scan":
            shape = {"threads": scan.THREADS, "capacity": 3 + scan.NUMBERS}
            return scan.ScanSteps(kernel, partial(entry, kernel.code, "idx_scan", **shape))
        return gemm.gemm_steps(kernel) if kernel.kind == "gemm" else HipSteps(kernel)

    def slot_kernel(
        self, routine: Routine, device: torch.device, slots: int, dtypes: tuple[torch.dtype, ...]
    ) -> SlotKernel:
        head = [0 if dtype is torch.uint8 else dtype.itemsize for dtype in dtypes]
        head += [0] * (MAX_DTYPES - len(head))
        capacity = MAX_DTYPES + MAX_SLOTS * len(routine.words)
        kernel = entry(CHECKS, f"idx_{routine.name}", device, HIP_THREADS, capacity)
        return SlotKernel(lambda blocks, words: kernel(blocks, head + words), _BLOCKS[routine])

    def guard(self, device: torch.device, errors: int) -> None:
        entry(CHECKS, "idx_guard", device, 1, 2)(1, (errors, GUARD_SLEEPS))
