"""Launches a fused kernel or a group, on either GPU target.

All that follows from a call's sizes, strides and alignment is worked out once for each set of them.
A later call only adds its addresses to the words of each step.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add, itemgetter, or_
from typing import NamedTuple, Protocol, TypeAlias

import torch
from torch import Tensor

from idxc.errors import ArtifactError
from idxc.program.artifact import Kernel, Launch
from idxc.runtime.gpu.devices import allocate, nearest_architecture, require_reproducible
from idxc.runtime.gpu.errors import index_sites, poll
from idxc.runtime.gpu.plans import Plan
from idxc.targets import VECTOR_BYTES

NEAR_BYTES = 2**31 - 1
_REMEMBERED = 64
_SCRATCH, _ZERO = -2, -1  # the last of a call's addresses
_address_of = Tensor.data_ptr

# Takes the count of blocks, and the words.
Run: TypeAlias = Callable[[int, Sequence[int]], None]


class Address(NamedTuple):
    """So many bytes into a tensor, a plan or the scratch memory, wherever a call has that."""

    place: int
    offset: int = 0


class Step(NamedTuple):
    run: Run
    blocks: int
    words: Sequence[Address | int]


@dataclass(frozen=True)
class Member:
    """What a call gives one fused op."""

    numbers: Sequence[int]
    buffers: Sequence[Address]  # of each view's first element
    misalignments: Sequence[int]  # of those addresses, in bytes
    item_sizes: Sequence[int]
    plan: Sequence[Address]  # its order, keys and offsets, if it has one
    site: int  # the word to which its first check reports


@dataclass
class Call:
    device: torch.device
    errors: int
    has_wide_plans: bool
    is_small: bool = False  # every tensor and plan lies within `NEAR_BYTES` of its start
    members: list[Member] = field(default_factory=list)
    scratch_bytes: int = 0

    def reserve(self, size: int) -> Address:
        """Scratch memory, which lasts until the last step."""
        address = Address(_SCRATCH, self.scratch_bytes)
        self.scratch_bytes += cover(size, VECTOR_BYTES) * VECTOR_BYTES
        return address

    @property
    def scratch(self) -> Address:
        return Address(_SCRATCH)


class Steps(Protocol):
    """What a target supplies for one kernel file."""

    adds_floats: bool  # by atomics

    def __call__(self, call: Call) -> Iterable[Step]:
        """The launches of a call, with their kernels built."""


def cover(count: int, block: int) -> int:
    return -(-count // block)


def fold_grid(blocks: int, widest: int) -> tuple[int, int]:
    """A grid's width and height. It has fewer spare blocks than rows, and kernels skip them."""
    height = cover(blocks, widest)
    return cover(blocks, height), height


def check_parameters(words: int, device: torch.device) -> None:
    architecture = nearest_architecture(device)
    if 8 * words > architecture.parameter_bytes:
        raise ArtifactError(
            f"this program's launches are too large for {device}: "
            f"compile it with --arch {architecture.name}"
        )


_Prepared: TypeAlias = tuple[Run, int, Callable[[list[int]], Sequence[int]], list[int]]


class FusedLauncher:
    def __init__(self, kernel: Kernel, launch: Launch, steps: Steps) -> None:
        self._name, self._members, self._steps = kernel.name, launch.members, steps
        self._adds_floats = steps.adds_floats
        self._sites = index_sites([origin for m in launch.members for origin in m.origins])
        self._remembered: dict[tuple[object, ...], tuple[int, list[_Prepared]]] = {}

    def __call__(
        self, tensors: tuple[Tensor, ...], numbers: tuple[int, ...], plans: tuple[Plan, ...]
    ) -> None:
        if self._adds_floats:
            require_reproducible(self._name)
        addresses, device = list(map(_address_of, tensors)), tensors[0].device
        low_bits = reduce(or_, addresses) % VECTOR_BYTES and tuple(
            a % VECTOR_BYTES for a in addresses
        )
        is_wide = False
        for plan in plans:
            is_wide |= plan.is_wide
        if is_wide:  # a launch has one type for all its plans
            plans = tuple(Plan(p.order.long(), p.keys.long(), p.offsets.long()) for p in plans)
        key = (numbers, low_bits, is_wide, device)
        if (found := self._remembered.get(key)) is None:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            found = self._remembered[key] = self._prepare(tensors, numbers, is_wide)
        scratch_bytes, steps = found
        for plan in plans:
            addresses += plan.addresses
        # torch's allocator will not hand this out again until the stream has passed here.
        scratch = allocate(scratch_bytes, torch.uint8, device) if scratch_bytes else None
        addresses += (0 if scratch is None else scratch.data_ptr(), 0)
        for run, blocks, pick, constants in steps:
            run(blocks, [*map(add, pick(addresses), constants)])
        poll(device)

    def _prepare(
        self, tensors: Sequence[Tensor], numbers: Sequence[int], is_wide: bool
    ) -> tuple[int, list[_Prepared]]:
        errors, site = self._sites.on(device := tensors[0].device)
        # Later calls with these numbers reach no further, even if their storage is larger.
        is_small = all(t.untyped_storage().nbytes() < NEAR_BYTES for t in tensors)
        is_small &= 8 * max(numbers) < NEAR_BYTES  # for a plan's arrays
        call, tensor, number, plan = Call(device, errors, is_wide, is_small), 0, 0, len(tensors)
        for member in self._members:
            first, buffers = number, []
            for view in member.views:
                buffers.append(Address(tensor, numbers[number] * tensors[tensor].itemsize))
                tensor, number = tensor + 1, number + 1 + len(view.strides)
            number += len(member.sizes)
            low_bits = [(tensors[t].data_ptr() + offset) % VECTOR_BYTES for t, offset in buffers]
            arrays = [] if member.plan is None else [Address(plan + k) for k in range(3)]
            sizes = [tensors[t].itemsize for t, _ in buffers]
            call.members.append(
                Member(numbers[first:number], buffers, low_bits, sizes, arrays, site)
            )
            plan, site = plan + len(arrays), site + 2 * len(member.origins)
        prepared: list[_Prepared] = []
        for run, blocks, words in self._steps(call):
            pairs = (word if isinstance(word, Address) else (_ZERO, word) for word in words)
            places, constants = zip(*pairs, strict=True)
            prepared.append((run, blocks, itemgetter(*places), list(constants)))
        return call.scratch_bytes, prepared
