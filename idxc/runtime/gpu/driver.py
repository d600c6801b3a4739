"""The part of a GPU driver that does not depend on the language of its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from idxc.errors import IndexRangeError, ToolchainError
from idxc.program.artifact import (
    Argsort,
    Function,
    Kernel,
    Launch,
    MakePlans,
    PlanRequest,
    Program,
    SegmentIds,
)
from idxc.runtime.arguments import Signature
from idxc.runtime.driver import AllSteps, HostFunction, Planner, Watch
from idxc.runtime.gpu.errors import page_addresses, raise_reported
from idxc.runtime.gpu.executor import executor
from idxc.runtime.gpu.host_program import HostProgram
from idxc.runtime.gpu.launcher import Steps
from idxc.runtime.gpu.offsets import expand_offsets
from idxc.runtime.gpu.plan_cache import PLANS
from idxc.runtime.gpu.planner import GpuPlanner
from idxc.runtime.gpu.slots import Kernels, Routine, SlotKernel

# AMD's longest sleep is about 8,000 cycles, so this many take about a second.
GUARD_SLEEPS = 1 << 18


class GpuDriver(ABC):
    def __init__(self, program: Program) -> None:
        self.program = program
        self.slot_kernels: Kernels = cache(self.slot_kernel)

    @abstractmethod
    def slot_kernel(
        self, routine: Routine, device: torch.device, slots: int, dtypes: tuple[torch.dtype, ...]
    ) -> SlotKernel: ...

    @abstractmethod
    def guard(self, device: torch.device, errors: int) -> None:
        """Launch a kernel that stops the GPU if this page holds an error. On AMD's it first gives
        the host time to print that, because older versions of ROCm then abort the process.
        """

    @abstractmethod
    def steps(self, kernel: Kernel) -> Steps: ...

    def prepare(self, kernels: Sequence[Kernel], device: torch.device) -> None:
        """What to build depends on the strides, which only the first launch knows."""
        executor()

    def host_program(
        self, signature: Signature, names: Sequence[str], watch: Watch | None
    ) -> AllSteps:
        return HostProgram(signature, names, self, watch)

    def segment_ids(self, offsets: Tensor, count: int, origin: str) -> Tensor:
        return expand_offsets([offsets], [count], [-1], [origin], self.slot_kernels)[0][0]

    def argsort(self, source: Tensor, kept: int, step: Argsort) -> Tensor:
        """By torch, and so by the vendor's own sort."""
        if step.unstable:
            return source.detach().topk(kept, largest=step.descending).indices.contiguous()
        order = torch.argsort(source.detach(), stable=True, dim=-1, descending=step.descending)
        return order[..., :kept].contiguous()

    def planner(self, requests: Sequence[PlanRequest]) -> Planner:
        return GpuPlanner(requests, self.slot_kernels)

    def supervise(self, function: Function, run: HostFunction) -> HostFunction:
        needs_guard = self._needs_guard(function)

        def supervised(*given: Any, donated: Sequence[Any] = (), **options: Any) -> tuple[Any, ...]:
            arguments = given or donated  # which are kept, for a second attempt
            try:
                results = None
                try:
                    results = run(*arguments, **options)
                except torch.OutOfMemoryError:
                    if not PLANS.release_memory():
                        raise
                # Outside the handler, whose traceback holds the first attempt's buffers. No kernel
                # writes over an argument, so starting again is safe.
                if results is None:
                    results = run(*arguments, **options)
                if needs_guard:
                    self._guard_pages((*results, *arguments))
                return results
            except IndexRangeError:
                raise
            except (RuntimeError, ToolchainError):
                raise_reported()  # every call fails on a GPU that a kernel has stopped
                raise

        return supervised

    def _needs_guard(self, function: Function) -> bool:
        """Whether it has a check that only reports. On NVIDIA's GPUs checks also stop the device,
        except in folders from before the kernels had `stop_device`.
        """
        checking = {
            step.kernel
            for step in function.steps
            if isinstance(step, Launch) and any(member.origins for member in step.members)
        }
        if torch.version.hip:
            plans = any(isinstance(step, MakePlans | SegmentIds) for step in function.steps)
            return plans or bool(checking)
        kernels = (kernel for kernel in self.program.kernels if kernel.name in checking)
        return any("stop_device" not in kernel.code for kernel in kernels)

    def _guard_pages(self, values: Sequence[Any]) -> None:
        device = next((value.device for value in values if isinstance(value, Tensor)), None)
        if device is not None and device.type == "cuda":
            for errors in page_addresses(device):
                self.guard(device, errors)
