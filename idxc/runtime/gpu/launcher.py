"""What a target is told of a launch step, and what it answers, on either GPU target.

The numbers are traced (see `tape`). So the answer is worked out once for each *layout*: the calls
that agree on every comparison that it took.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any, NamedTuple, Protocol, TypeAlias

import torch

from idxc.runtime.blas import BlasView
from idxc.runtime.gpu.kernels import DeviceKernel, cover
from idxc.targets import VECTOR_BYTES

# A way to run a step, as names and numbers that only its target reads. The usual way is ().
Choice: TypeAlias = tuple[tuple[str, int], ...]


class Address(NamedTuple):
    """So many bytes into a tensor, a plan or the scratch memory, wherever a call has that."""

    start: int
    offset: int = 0


class Step(NamedTuple):
    kernel: DeviceKernel
    blocks: int
    words: Sequence[Address | int]


class Product(NamedTuple):
    """A call of the vendor's BLAS, through torch."""

    multiply: Callable[..., Any]
    views: Sequence[BlasView]


@dataclass(frozen=True)
class Member:
    """What a call gives one fused op or GEMM."""

    numbers: Sequence[int]
    buffers: Sequence[Address]  # of each view's first element
    item_sizes: Sequence[int]
    plan: Sequence[Address]  # its order, keys and offsets, if it has one
    site: int  # the word to which its first check reports
    reaches: Callable[[], list[int]]  # the bytes over which each view lies

    def misalignment(self, buffer: int) -> int:
        return sum(self.buffers[buffer]) % VECTOR_BYTES


@dataclass
class Call:
    device: torch.device
    errors: int
    scratch: Address
    has_wide_plans: bool
    allows_tf32: Callable[[], bool]
    choice: dict[str, int]  # empty for the usual way
    members: list[Member] = field(default_factory=list)
    scratch_bytes: int = 0
    # The target adds those worth timing. They launch as many kernels, and cut no sum elsewhere.
    choices: list[Choice] = field(default_factory=list)

    def reserve(self, size: int) -> Address:
        """Scratch memory, which lasts until the last step."""
        address = Address(self.scratch.start, self.scratch_bytes)
        self.scratch_bytes += cover(size, VECTOR_BYTES) * VECTOR_BYTES
        return address


class Steps(Protocol):
    """What a target supplies for one kernel file."""

    adds_floats: bool  # by atomics

    def __call__(self, call: Call) -> Iterable[Step | Product]: ...


def all_fit(numbers: Iterable[int], bits: int) -> bool:
    """Whether none is negative or has more bits. It takes one guard, however many they are."""
    return reduce(or_, numbers, 0) >> bits == 0
