"""Plans of only the occupied segments, made on the device."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from idxc.errors import IndexRangeError
from idxc.program.artifact import Program
from idxc.runtime.driver import driver_for
from idxc.runtime.events import event
from idxc.runtime.gpu.devices import allocate
from idxc.runtime.gpu.errors import raise_reported
from idxc.runtime.gpu.plans import Plan, empty_plans, key_type
from idxc.runtime.gpu.slots import CHECK, DISTINCT, Index, Kernels, Slot, check_slot, launch_slots
from idxc.runtime.gpu.small_sorts import are_small_together, sort_small


class _Sorted(NamedTuple):
    """The sorted keys of each index, one after another, and what was added to each one's."""

    keys: Tensor
    order: Tensor
    bases: Sequence[int]
    firsts: Sequence[int]


@cache
def _driver(target: str) -> Any:
    return driver_for(Program(target, "", False, (), ()))


def occupied(
    indices: Sequence[Tensor], bounds: Sequence[int], origin: str, target: str
) -> list[tuple[Tensor, Plan]]:
    """A bad id stops no GPU, since this waits anyway."""
    driver, device = _driver(target), indices[0].device
    driver.check_device(device)
    try:
        with event("sort", indices):
            given = [*map(Index, indices, bounds)]
            found = _list_distinct(given, driver.slot_kernels, device)
    except RuntimeError:
        raise_reported()  # an earlier kernel may have stopped the GPU
        raise
    for index, bound, (_, plan) in zip(indices, bounds, found, strict=True):
        if plan.last_row == bound:
            raise IndexRangeError.of(origin, int(index[(index < 0) | (index >= bound)][0]), bound)
    return found


def _sort(
    indices: Sequence[Index], starts: Sequence[int], kernels: Kernels, device: torch.device
) -> _Sorted:
    *starts, total = starts
    zeros = [0] * len(indices)
    is_narrow = key_type(total, max(index.segments for index in indices)) == torch.int32
    if is_narrow and are_small_together(index.count for index in indices):
        keys, order = (allocate(total, torch.int32, device) for _ in range(2))
        targets = [(order.data_ptr() + 4 * at, keys.data_ptr() + 4 * at, 0) for at in starts]
        sort_small(indices, targets, zeros, kernels, device)
        return _Sorted(keys, order, zeros, zeros)
    # Each index gets a range of keys to itself, so that one sort serves all.
    *bases, end = accumulate((index.segments + 1 for index in indices), initial=0)
    keys = allocate(total, dtype := key_type(0, end), device)
    checks = [
        check_slot(index, dtype, keys.data_ptr() + dtype.itemsize * start, base=base)
        for index, start, base in zip(indices, starts, bases, strict=True)
    ]
    launch_slots(CHECK, checks, kernels, device)
    keys, order = torch.sort(keys, stable=True)
    return _Sorted(keys, order, bases, starts)


def _list_distinct(
    indices: Sequence[Index], kernels: Kernels, device: torch.device
) -> list[tuple[Tensor, Plan]]:
    starts = [*accumulate((index.count for index in indices), initial=0)]
    keys, order, bases, firsts = _sort(indices, starts, kernels, device)
    dtype = key_type(starts[-1], 0)
    changes = allocate(max(starts[-1] - 1, 0), dtype, device)
    torch.cumsum(torch.ne(keys[1:], keys[:-1], out=changes), 0, dtype=dtype, out=changes)
    # There may be a segment for each entry. Rows lie apart, since each goes to its own gradient.
    plans = empty_plans([(index.count, index.count) for index in indices], dtype, device)
    rows = [allocate(index.count, torch.int64, device) for index in indices]
    found = allocate(2 * len(indices), torch.int64, device)
    shared, slots = (keys.data_ptr(), order.data_ptr(), changes.data_ptr()), []
    for n, plan in enumerate(plans):
        arrays = (*shared, *plan.addresses, rows[n].data_ptr(), found.data_ptr() + 16 * n)
        words = (*arrays, starts[n], plan.entries, bases[n], firsts[n])
        slots.append(Slot((keys.dtype, order.dtype, dtype), plan.entries + 1, words))
    launch_slots(DISTINCT, slots, kernels, device)
    numbers = found.tolist()
    for n, plan in enumerate(plans):
        plan.segments, plan.last_row = numbers[2 * n : 2 * n + 2]
    return [(own[: plan.segments], plan) for own, plan in zip(rows, plans, strict=True)]


def last_row(rows: Tensor, plan: Plan) -> int:
    return plan.last_row


def segments_of(plan: Plan) -> Tensor:
    return torch.empty_like(plan.keys).scatter_(0, plan.order.long(), plan.keys)


def leaders(index: Tensor, bound: int, wrap: bool, origin: str) -> tuple[Tensor, Tensor]:
    ids = index.long().contiguous()
    if wrap:
        ids = torch.where((ids < 0) & (ids >= -bound), ids + bound, ids)
    with event("sort", [ids]):
        keys, order = ids.sort(stable=True)
        return ids, order[torch.searchsorted(keys, ids)]
