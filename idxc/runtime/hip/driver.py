"""What the host code calls for the hip target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import torch
from torch import Tensor

from idxc.errors import ArgumentError, ArtifactError, ToolchainError
from idxc.program.artifact import Kernel, Launch, Program
from idxc.runtime.driver import Launcher
from idxc.runtime.gpu import GpuDriver, nearest_architecture
from idxc.runtime.gpu.driver import GUARD_SLEEPS
from idxc.runtime.gpu.slots import CHECK_BLOCK, CHECK_WORDS, MAX_SLOTS, REPAIR_WORDS, SlotKernel
from idxc.runtime.hip import gemm, modules
from idxc.runtime.hip.geometry import THREADS
from idxc.runtime.hip.launcher import FusedLauncher
from idxc.runtime.hip.modules import Entry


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


def _slot_kernel(
    name: str, device: torch.device, head: list[int], slots: int, slot_words: int
) -> SlotKernel:
    used, capacity = (len(head) + slot_words * count for count in (slots, MAX_SLOTS))
    entry = Entry(CHECKS, name, THREADS, used, capacity=capacity)
    return lambda blocks, words: entry(device, blocks, head + words)


class HipDriver(GpuDriver):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        self._check_offsets = Entry(CHECKS, "idx_check_offsets", THREADS, words=5)
        self._guard = Entry(CHECKS, "idx_guard", threads=1, words=2)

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
        if device.type == "cuda":
            actual = nearest_architecture(device)
            for kernel in self.program.kernels:
                if (
                    8 * max(kernel.details.get("capacities", {0: 0}).values())
                    > actual.parameter_bytes
                ):
                    raise ArtifactError(
                        f"this program was compiled for {self.program.architecture}, and its "
                        f"launches are too large for {device}: compile it with --arch {actual.name}"
                    )

    def prepare(self, kernels: Sequence[Kernel], device: torch.device) -> None:
        """Fill the disk cache. The compilers run outside the GIL."""
        sources = {kernel.code for kernel in kernels if kernel.kind == "fused"}
        platform = modules.find_platform()
        if len(sources) > 1 and platform.device_type == "cuda":
            architecture = platform.architecture(device)
            with ThreadPoolExecutor() as pool:
                list(
                    pool.map(lambda text: platform.compiler.build(text, architecture, {}), sources)
                )

    def launcher(self, kernel: Kernel, launch: Launch) -> Launcher:
        if kernel.kind == "gemm":
            return gemm.make_launcher(self, kernel, launch)
        return FusedLauncher(kernel, launch)

    def entry(
        self,
        kernel: Kernel,
        name: str,
        threads: int,
        words: int,
        defines: Mapping[str, int] | None = None,
    ) -> Entry:
        return Entry(kernel.code, name, threads, words, defines)

    def checker(
        self, device: torch.device, verify: bool, slots: int, index: torch.dtype, keys: torch.dtype
    ) -> SlotKernel:
        head = [0 if index is torch.uint8 else index.itemsize, keys.itemsize, verify]
        return _slot_kernel("idx_check_keys", device, head, slots, len(CHECK_WORDS))

    def repairer(self, device: torch.device, slots: int, keys: torch.dtype) -> SlotKernel:
        return _slot_kernel("idx_repair", device, [keys.itemsize], slots, len(REPAIR_WORDS))

    def guard(self, device: torch.device, errors: int) -> None:
        self._guard(device, 1, (errors, GUARD_SLEEPS))

    def check_offsets(self, offsets: Tensor, count: int, errors: int, site: int) -> None:
        length = offsets.shape[0]
        words = (errors, site, length, count, offsets.data_ptr())
        self._check_offsets(offsets.device, -(-length // THREADS), words)
