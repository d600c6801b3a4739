"""What the host code asks of a target's runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from typing import Any, Protocol, TypeAlias, runtime_checkable

import torch
from torch import Tensor

from idxc.program.artifact import Argsort, Function, Kernel, Launch, MakePlans, PlanRequest, Program

Plan: TypeAlias = Any  # each driver has its own
# Takes each member's tensors (the buffer of each view), numbers and plan, member after member.
# Members without a plan add nothing to the third tuple.
Launcher: TypeAlias = Callable[[tuple[Tensor, ...], tuple[int, ...], tuple[Plan, ...]], None]
# Takes each request's index and then all their payload, with any shape and strides, and each
# request's count of segments.
Planner: TypeAlias = Callable[[tuple[Tensor, ...], tuple[int, ...]], Sequence[Plan]]
HostFunction: TypeAlias = Callable[..., tuple[Any, ...]]
# Takes the arguments, the sizes and strides that they bind, the device, `out` and `scratch`.
AllSteps: TypeAlias = Callable[..., tuple[Any, ...]]
# Given a step once, it gives what makes a context around each run of that step.
Watch: TypeAlias = Callable[[Launch | MakePlans], Callable[[], AbstractContextManager[Any]]]


class Driver(Protocol):
    """It is also either a `StepDriver` or a `ProgramDriver`."""

    def prepare(self, kernels: Sequence[Kernel], device: torch.device) -> None:
        """Called before a function first runs on a device: build what can be built together."""

    def supervise(self, function: Function, run: HostFunction) -> HostFunction:
        """What callers get in place of a function's host code."""

    def planner(self, requests: Sequence[PlanRequest]) -> Planner:
        """Called once for each step."""

    def segment_ids(self, offsets: Tensor, count: int, origin: str) -> Tensor:
        """A contiguous int64 tensor, as `idx.segment_ids` defines it."""

    def argsort(self, source: Tensor, kept: int, step: Argsort) -> Tensor:
        """The same, for `idx.argsort`."""

    def check_device(self, device: torch.device) -> None:
        """Raise an error that says what to do, unless the program can run on this device."""


class StepDriver(Driver, Protocol):
    """The host code runs the steps, in Python."""

    def launcher(self, kernel: Kernel, launch: Launch) -> Launcher:
        """Called once for each step."""


@runtime_checkable
class ProgramDriver(Driver, Protocol):
    """The host code only checks the arguments."""

    def host_program(self, signature: Any, names: Sequence[str], watch: Watch | None) -> AllSteps:
        """`names` are those of the sizes and strides, in the order in which they are passed."""


def driver_for(program: Program) -> Driver:
    """Each target has a package under `idxc.runtime`, with a `make_driver`."""
    driver: Driver = import_module(f"idxc.runtime.{program.target}").make_driver(program)
    return driver
