"""What the host code calls for the hip target."""

from __future__ import annotations

from importlib.resources import files

import torch
from torch import Tensor

from idxc.errors import ArgumentError, ToolchainError
from idxc.program.artifact import Kernel
from idxc.runtime.gpu import GpuDriver
from idxc.runtime.gpu.driver import GUARD_SLEEPS
from idxc.runtime.gpu.kernels import check_parameters
from idxc.runtime.gpu.launcher import Steps
from idxc.runtime.gpu.slots import CHECK_BLOCK, CHECK_WORDS, MAX_SLOTS, REPAIR_WORDS, SlotKernel
from idxc.runtime.hip import gemm, modules
from idxc.runtime.hip.modules import entry
from idxc.runtime.hip.steps import HipSteps
from idxc.targets import HIP_THREADS


def _checks_source() -> str:
    """The kernels of `checks.h`, after the headers that they share with generated kernels."""
    constants = {"MAX_SLOTS": MAX_SLOTS, "CHECK_BLOCK": CHECK_BLOCK}
    for prefix, words in (("CHECK", CHECK_WORDS), ("REPAIR", REPAIR_WORDS)):
        constants |= {f"{prefix}_{word.upper()}": place for place, word in enumerate(words)}
        constants[f"{prefix}_WORDS"] = len(words)
    paths = [f"codegen/hip/{name}.h" for name in ("platform", "device", "report")]
    *headers, kernels = (
        files("idxc").joinpath(path).read_text(encoding="utf-8")
        for path in (*paths, "runtime/hip/checks.h")
    )
    enum = ", ".join(f"{name} = {value}" for name, value in constants.items())
    return "\n".join([*headers, f"enum {{ {enum} }};", kernels])


CHECKS = _checks_source()


def _slot_kernel(name: str, device: torch.device, head: list[int], slot_words: int) -> SlotKernel:
    kernel = entry(CHECKS, name, device, HIP_THREADS, len(head) + slot_words * MAX_SLOTS)
    return lambda blocks, words: kernel(blocks, head + words)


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
        return gemm.gemm_steps(kernel) if kernel.kind == "gemm" else HipSteps(kernel)

    def checker(
        self, device: torch.device, verify: bool, slots: int, index: torch.dtype, keys: torch.dtype
    ) -> SlotKernel:
        head = [0 if index is torch.uint8 else index.itemsize, keys.itemsize, verify]
        return _slot_kernel("idx_check_keys", device, head, len(CHECK_WORDS))

    def repairer(self, device: torch.device, slots: int, keys: torch.dtype) -> SlotKernel:
        return _slot_kernel("idx_repair", device, [keys.itemsize], len(REPAIR_WORDS))

    def guard(self, device: torch.device, errors: int) -> None:
        entry(CHECKS, "idx_guard", device, 1, 2)(1, (errors, GUARD_SLEEPS))

    def check_offsets(self, offsets: Tensor, count: int, errors: int, site: int) -> None:
        length = offsets.shape[0]
        words = (errors, site, length, count, offsets.data_ptr())
        kernel = entry(CHECKS, "idx_check_offsets", offsets.device, HIP_THREADS, len(words))
        kernel(-(-length // HIP_THREADS), words)
