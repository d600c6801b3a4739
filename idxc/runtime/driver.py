"""What the host code asks of a target's runtime."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from importlib import import_module
from typing import Any, Protocol, TypeAlias

import torch
from torch import Tensor

from idxc.program.artifact import Function, Kernel, Launch, PlanRequest, Program

Plan: TypeAlias = Any  # each driver has its own
# Takes each member's tensors (the buffer of each view), numbers and plan, member after member.
# Members without a plan add nothing to the third tuple.
Launcher: TypeAlias = Callable[[tuple[Tensor, ...], tuple[int, ...], tuple[Plan, ...]], None]
# Takes each request's index and then all their payload, with any shape and strides, and each
# request's count of segments.
Planner: TypeAlias = Callable[[tuple[Tensor, ...], tuple[int, ...]], Sequence[Plan]]
HostFunction: TypeAlias = Callable[..., tuple[Any, ...]]


class Driver(Protocol):
    """`launcher` and `planner` are called once for each step, when a function is loaded."""

    def prepare(self, kernels: Sequence[Kernel], device: torch.device) -> None:
        """Called before a function first runs on a device: build what can be built together."""

    def supervise(self, function: Function, run: HostFunction) -> HostFunction:
        """What callers get in place of a function's host code."""

    def launcher(self, kernel: Kernel, launch: Launch) -> Launcher: ...

    def planner(self, requests: Sequence[PlanRequest]) -> Planner: ...

    def segment_ids(self, offsets: Tensor, count: int, origin: str) -> Tensor:
        """A contiguous int64 tensor, as `idx.segment_ids` defines it."""

    def check_device(self, device: torch.device) -> None:
        """Raise an error that says what to do, unless the program can run on this device."""


def driver_for(program: Program) -> Driver:
    """Each target has a package under `idxc.runtime`, with a `make_driver`."""
    driver: Driver = import_module(f"idxc.runtime.{program.target}").make_driver(program)
    return driver
