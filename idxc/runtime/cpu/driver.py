"""Builds C kernels and launches them on CPU tensors."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from idxc.errors import ArgumentError, IndexRangeError, failed_check
from idxc.program.artifact import (
    Argsort,
    Function,
    Kernel,
    Launch,
    MakePlans,
    PlanRequest,
    Program,
)
from idxc.runtime.cpu import gemm, plans, sort
from idxc.runtime.cpu.details import expected_defines, layout_defines, optional_sorts
from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import load_library
from idxc.runtime.cpu.units import Variant, load_unit, units_of
from idxc.runtime.driver import HostFunction, Launcher, Plan, Planner

_BAD_INDEX, _OTHER_LAYOUT, _NO_MEMORY = 1, 2, 3
_address = Tensor.data_ptr
_ROUTINES: dict[type, Callable[[], object]] = {MakePlans: plans.library, Argsort: sort.routine}


class CpuDriver:
    def __init__(self, program: Program) -> None:
        kernels = {kernel.name: kernel for kernel in program.kernels}
        self._optional = {id(r): r for f in program.functions for r in optional_sorts(f, kernels)}
        steps = [step for function in program.functions for step in function.steps]
        self._launches = [step for step in steps if isinstance(step, Launch)]
        self._expected = {
            id(step): defines
            for function in program.functions
            for step, defines in expected_defines(function, kernels)
        }
        kinds = set(map(type, steps))
        self._routines = [build for kind, build in _ROUTINES.items() if kind in kinds]

    def check_device(self, device: torch.device) -> None:
        if device.type != "cpu":
            raise ArgumentError(
                f"this was compiled for the cpu target, but its tensors are on {device}: "
                "compile it with --target triton or --target hip, or move them with .cpu()"
            )

    def prepare(self, kernels: Sequence[Kernel], device: torch.device) -> None:
        """The longest builds go first. Each kernel is built for the strides that it will meet."""
        products = dict.fromkeys(kernel.code for kernel in kernels if kernel.kind == "gemm")
        builds: list[Callable[[], object]] = [partial(load_library, code) for code in products]
        builds += self._routines
        fused = {kernel.name: kernel for kernel in kernels if kernel.kind != "gemm"}
        variants = dict.fromkeys(
            (step.kernel, self._expected[id(step)])
            for step in self._launches
            if step.kernel in fused
        )
        units = units_of((Variant(fused[name], own) for name, own in variants), thread_count())
        builds += [partial(load_unit, unit) for unit in units]
        with ThreadPoolExecutor(thread_count()) as pool:
            for build in [pool.submit(build) for build in builds]:
                build.result()

    def supervise(self, function: Function, run: HostFunction) -> HostFunction:
        return run

    def launcher(self, kernel: Kernel, launch: Launch) -> Launcher:
        if kernel.kind == "gemm":
            return gemm.make_launcher(self, kernel, launch)
        return _FusedLauncher(kernel, launch, self._expected[id(launch)]).launch

    def planner(self, requests: Sequence[PlanRequest]) -> Planner:
        return plans.Planner(requests, [id(request) in self._optional for request in requests]).plan

    def segment_ids(self, offsets: Tensor, count: int, origin: str) -> Tensor:
        return plans.segment_ids(offsets, count, origin)

    def argsort(self, source: Tensor, kept: int, step: Argsort) -> Tensor:
        return sort.argsort(source, kept, step.descending, step.unstable)


class _FusedLauncher:
    def __init__(self, kernel: Kernel, launch: Launch, expected: tuple[str, ...]) -> None:
        self.kernel, self.members, self.expected = kernel, launch.members, expected
        words = 1 + sum(len(member.views) + len(member.numbers) for member in self.members)
        self.pack = struct.Struct(f"{words}q").pack
        self.usual: Callable[[bytes], int] = self._first_call
        self.variants: dict[tuple[str, ...], tuple[Any, Any]] = {}

    def _first_call(self, arguments: bytes) -> int:
        self.usual = self._variant(self.expected)[0]
        return int(self.usual(arguments))

    def launch(
        self, tensors: tuple[Tensor, ...], numbers: tuple[int, ...], used: tuple[Plan, ...]
    ) -> None:
        arguments = self.pack(thread_count(), *map(_address, tensors), *numbers)
        for plan in used:
            arguments += plan.words
        if status := self.usual(arguments):
            self._recover(status, tensors, numbers, used)

    def _recover(
        self, status: int, tensors: Sequence[Tensor], numbers: Sequence[int], used: Sequence[Plan]
    ) -> None:
        defines = [*self.expected]
        if status == _OTHER_LAYOUT:
            defines = layout_defines(self.kernel.details["assumptions"], numbers)
            if any(plan.wide for plan in used):
                defines.append(plans.WIDE)
                used = [plan.widened() for plan in used]
            arguments = self.pack(thread_count(), *map(_address, tensors), *numbers)
            arguments += b"".join(plan.words for plan in used)
            status = self._variant(tuple(defines))[0](arguments)
        if status == _BAD_INDEX:
            last_error = self._variant(tuple(defines))[1]
            last_error.restype = ctypes.POINTER(ctypes.c_int64)
            member, origin, value, bound = last_error()[1:5]
            if origin < 0:  # the index of a plan that was left unsorted
                planned = sum(other.plan is not None for other in self.members[:member])
                raise IndexRangeError.of(used[planned].origin, value, bound)
            raise failed_check(self.members[member].origins[origin], value, bound)
        if status == _NO_MEMORY:
            raise MemoryError("idxc could not allocate room for partial sums")
        assert status == 0, f"a kernel built with {defines} refused its layout"

    def _variant(self, defines: tuple[str, ...]) -> tuple[Any, Any]:
        """Its launch, and the function that gives its last error."""
        if defines not in self.variants:
            library = (variant := Variant(self.kernel, defines)).load()
            self.variants[defines] = library[variant.symbol], library.idx_last_error
        return self.variants[defines]
