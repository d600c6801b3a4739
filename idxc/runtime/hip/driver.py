"""What the host code calls for the hip target."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import torch
from torch import Tensor

from idxc.artifact import Kernel, Launch, Program
from idxc.errors import ArgumentError, ArtifactError, ToolchainError
from idxc.runtime.driver import Launcher
from idxc.runtime.gpu import GpuDriver, nearest_architecture
from idxc.runtime.gpu.driver import KEY_SLOTS, KEY_WORDS, KeyChecker
from idxc.runtime.hip import gemm, modules
from idxc.runtime.hip.geometry import THREADS
from idxc.runtime.hip.launcher import FusedLauncher
from idxc.runtime.hip.modules import Entry

CHECKS = files("idxc.runtime.hip").joinpath("checks.h").read_text(encoding="utf-8")


class HipDriver(GpuDriver):
    def __init__(self, program: Program) -> None:
        super().__init__()
        self._program = program
        self._check_offsets = Entry(CHECKS, "idx_check_offsets", THREADS, words=5)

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
            card = nearest_architecture(device)
            for kernel in self._program.kernels:
                if (
                    8 * max(kernel.details.get("capacities", {0: 0}).values())
                    > card.parameter_bytes
                ):
                    raise ArtifactError(
                        f"this program was compiled for {self._program.architecture}, and its "
                        f"launches are too large for {device}: compile it with --arch {card.name}"
                    )

    def prepare(self, kernels: Sequence[Kernel]) -> None:
        """Fill the disk cache for the current device. The compilers run outside the GIL."""
        sources = {kernel.source for kernel in kernels if kernel.kind == "fused"}
        platform = modules.find_platform()
        if len(sources) > 1 and platform.device_type == "cuda":
            architecture = platform.architecture(torch.device("cuda"))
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
        return Entry(kernel.source, name, threads, words, defines)

    def key_checker(
        self, index: torch.dtype, keys: torch.dtype, slots: int, verify: bool, device: torch.device
    ) -> KeyChecker:
        head = [0 if index is torch.uint8 else index.itemsize, keys.itemsize, verify]
        used, capacity = (len(head) + len(KEY_WORDS) * count for count in (slots, KEY_SLOTS))
        entry = Entry(CHECKS, "idx_check_keys", THREADS, used, capacity=capacity)
        return lambda blocks, words: entry(device, blocks, head + words)

    def check_offsets(self, offsets: Tensor, count: int, errors: int, site: int) -> None:
        length = offsets.shape[0]
        words = (errors, site, length, count, offsets.data_ptr())
        self._check_offsets(offsets.device, -(-length // THREADS), words)
