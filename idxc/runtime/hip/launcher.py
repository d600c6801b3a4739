"""Launches a fused kernel or a group.

All that follows from the sizes and strides is worked out once for each set of them. A launch then
lines up the addresses with those numbers, and picks its words from them in one call.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from operator import itemgetter

import torch
from torch import Tensor

from idxc.program.artifact import Kernel, Launch
from idxc.runtime.gpu import Plan, allocate, index_sites, poll, require_reproducible
from idxc.runtime.hip.geometry import FIX_UP, MAIN, THREADS, Part
from idxc.runtime.hip.modules import Entry

_HEADER_WORDS = 4  # IDX_DIRECTORY
_KEPT_LAYOUTS = 64
# The numbers that the host works out for each task.
_DERIVED = ("site", "scratch", "split", "strands")
# A variant of a kernel is numbered by the bits of IDX_UNPACKED, and these.
_WIDE_NUMBERS, _WIDE_PLANS = 1 << 62, 1 << 63
_NARROW_LIMIT = 1 << 32
_address = Tensor.data_ptr


@dataclass(frozen=True)
class _Task:
    """A part of one member, and where that member's arguments begin among the launch's."""

    number: int  # of the part
    part: Part
    tensors: int
    numbers: slice
    plan: int
    checks: int


@dataclass(frozen=True)
class _Layout:
    offsets: list[tuple[int, int]]  # each tensor whose view starts later, and by how many bytes
    variant: int  # as far as the numbers decide it
    alignments: list[tuple[int, int, int]]  # a tensor, the bits that must be 0, and the access's
    scratch_bytes: int
    launches: list[tuple[_Table, int, tuple[int, ...]]]  # each with its blocks and its numbers


class _Table:
    """The words of one launch, as picks from: the addresses of the tensors, those of the plans,
    that of the scratch memory, the members' numbers, and those that a layout derives.
    """

    def __init__(
        self, kernel: Kernel, name: str, tasks: dict[int, _Task], counts: tuple[int, int, int]
    ) -> None:
        self.name, self.tasks, self._kernel = name, tasks, kernel
        tensors, plans, numbers = counts
        scratch = tensors + 3 * plans
        own = scratch + 1 + numbers
        picks = [own, scratch, own + 1, own + 2, *range(own + 3, own + 3 + len(tasks))]
        self.labels = []  # the low half of each directory word
        for position, task in enumerate(tasks.values()):
            self.labels.append(task.number << 16 | len(picks))
            derived = own + 3 + len(tasks) + position * len(_DERIVED)
            bases = {name: derived + n for n, name in enumerate(_DERIVED)}
            bases["buffer"], bases["plan"] = task.tensors, tensors + 3 * task.plan
            bases["number"] = scratch + 1 + task.numbers.start
            picks += [bases[source] + n for source, n in task.part.words[name]]
        self.pick, self._length = itemgetter(*picks), len(picks)
        self.entries: dict[int, Entry] = {}

    def add_entry(self, variant: int) -> Entry:
        defines = {
            "IDX_UNPACKED": variant % _WIDE_NUMBERS,
            "IDX_WIDE_NUMBERS": int(variant & _WIDE_NUMBERS != 0),
            "IDX_WIDE_PLANS": int(variant & _WIDE_PLANS != 0),
        }
        defines = {name: value for name, value in defines.items() if value}
        source, capacity = self._kernel.code, self._kernel.details["capacities"][self.name]
        self.entries[variant] = Entry(source, self.name, THREADS, self._length, defines, capacity)
        return self.entries[variant]


class FusedLauncher:
    def __init__(self, kernel: Kernel, launch: Launch) -> None:
        details, members = kernel.details, launch.members
        self._name, self._adds_floats = kernel.name, details["adds_floats"]
        origins = [origin for member in members for origin in member.origins]
        self._sites = index_sites(origins)
        self._layouts: dict[tuple[object, ...], _Layout] = {}

        tensors = [0, *accumulate(len(member.views) for member in members)]
        numbers = [0, *accumulate(len(member.numbers) for member in members)]
        plans = [0, *accumulate(int(member.plan is not None) for member in members)]
        checks = [0, *accumulate(len(member.origins) for member in members)]
        # Where each view's offset is among the numbers, unless it is always 0.
        self._offsets = [
            (tensors[m] + n, numbers[m] + sum(1 + len(v.strides) for v in member.views[:n]))
            for m, member in enumerate(members)
            for n, view in enumerate(member.views)
            if view.offset != 0
        ]
        parts = [Part(**part) for part in details["parts"]]
        self._tasks = [
            _Task(n, parts[n], tensors[m], slice(*numbers[m : m + 2]), plans[m], checks[m])
            for m, n in details["tasks"]
        ]
        self._tables = [
            _Table(kernel, name, tasks, (tensors[-1], plans[-1], numbers[-1]))
            for name in (MAIN, FIX_UP)
            for tasks in _fit(self._tasks, name, details["capacities"].get(name, 0))
        ]

    def __call__(
        self, tensors: tuple[Tensor, ...], numbers: tuple[int, ...], plans: tuple[Plan, ...]
    ) -> None:
        device = tensors[0].device
        if self._adds_floats:
            require_reproducible(self._name)
        layout = self._layouts.get((device, numbers)) or self._lay_out(device, tensors, numbers)
        addresses = list(map(_address, tensors))
        for tensor, offset in layout.offsets:
            addresses[tensor] += offset
        variant = layout.variant
        for tensor, low_bits, bit in layout.alignments:
            if addresses[tensor] & low_bits:
                variant |= bit
        for plan in plans:
            if plan.is_wide:
                variant |= _WIDE_PLANS
        if variant >= _WIDE_PLANS:
            plans = tuple(Plan(p.order.long(), p.keys.long(), p.offsets.long()) for p in plans)
        for plan in plans:
            addresses += plan.addresses
        if layout.scratch_bytes:
            # torch's allocator will not hand this out again until the stream has passed here.
            scratch = allocate(layout.scratch_bytes, torch.uint8, device)
            addresses.append(scratch.data_ptr())
        else:
            addresses.append(0)
        for table, blocks, derived in layout.launches:
            entry = table.entries.get(variant) or table.add_entry(variant)
            entry(device, blocks, table.pick((*addresses, *numbers, *derived)))
        poll(device)

    def _lay_out(
        self, device: torch.device, tensors: Sequence[Tensor], numbers: tuple[int, ...]
    ) -> _Layout:
        errors, site = self._sites.on(device)
        alignments, scratch_bytes = set(), 0
        variant = 0 if min(numbers) >= 0 and max(numbers) < _NARROW_LIMIT else _WIDE_NUMBERS
        grids, scratches = [], []
        for task in self._tasks:
            own = numbers[task.numbers]
            main, fix_up, scratch = task.part.measure(own)
            grids.append({MAIN: main, FIX_UP: fix_up})
            scratches.append(scratch_bytes)
            scratch_bytes += -(-scratch // 16) * 16
            for bit, buffer, alignment, walked, *others in task.part.packed if main.blocks else ():
                if own[walked] != 1 or any(own[stride] % alignment for stride in others):
                    variant |= 1 << bit
                tensor = task.tensors + buffer
                alignments.add((tensor, alignment * tensors[tensor].itemsize - 1, 1 << bit))

        launches = []
        for table in self._tables:
            blocks, directory, derived = 0, [], []
            for (n, task), label in zip(table.tasks.items(), table.labels, strict=True):
                grid = grids[n][table.name]
                directory.append(blocks << 32 | label)
                derived += [site + 2 * task.checks, scratches[n], grid.split, grid.strands]
                blocks += grid.blocks
            if blocks * THREADS >= _NARROW_LIMIT:
                variant |= _WIDE_NUMBERS
            if blocks:
                launches.append(
                    (table, blocks, (errors, blocks, len(directory), *directory, *derived))
                )

        offsets = [(t, numbers[n] * tensors[t].itemsize) for t, n in self._offsets]
        if len(self._layouts) >= _KEPT_LAYOUTS:
            self._layouts.clear()
        layout = _Layout(offsets, variant, list(alignments), scratch_bytes, launches)
        self._layouts[device, numbers] = layout
        return layout


def _fit(tasks: Sequence[_Task], name: str, capacity: int) -> Iterator[dict[int, _Task]]:
    """The tasks of a pass, by their numbers, in as few launches as will hold their words."""
    batch: dict[int, _Task] = {}
    used = _HEADER_WORDS
    for number, task in enumerate(tasks):
        if name in task.part.words:
            length = 1 + len(task.part.words[name])
            if used + length > capacity:
                yield batch
                batch, used = {}, _HEADER_WORDS
            batch[number], used = task, used + length
    if batch:
        yield batch
