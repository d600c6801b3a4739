"""What a GPU's runtime launches for each kind of step."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING

from idxc.program.artifact import Kernel
from idxc.report.cost import Cost, row_sort, streamed, summed
from idxc.report.traffic import PLAN_ITEM, Memory
from idxc.runtime.gemm_layout import Layout
from idxc.runtime.gpu.gemm import schedule_for, worth_blas
from idxc.runtime.gpu.kernels import cover
from idxc.runtime.gpu.planner import shared_sort
from idxc.runtime.gpu.slots import CHECK_BLOCK, MAX_REPAIR_SLOTS, MAX_SLOTS
from idxc.targets import Target

if TYPE_CHECKING:
    from idxc.report.work import Index

_POSITION = 8  # the bytes of torch's own indices
# To list a sparse gradient's rows: for their count, to send the tables' bounds, and for its shares.
OCCUPIED = Cost(waits=3)


def fused_launches(
    kernel: Kernel, busy: Collection[int], split: Collection[int], target: Target
) -> int:
    """Of its members, those that are `busy` have work, and those that are `split` a fix-up."""
    launches = import_module(f"idxc.runtime.{target.name}.steps").launches_of(kernel)
    return sum(any(m in (split if is_fix_up else busy) for m in own) for is_fix_up, own in launches)


def gemm_launches(layout: Layout, itemsize: int, target: Target) -> int:
    if call := worth_blas(layout):
        return call.count
    largest = import_module(f"idxc.runtime.{target.name}.gemm").LARGEST_TILES[itemsize]
    return 2 if schedule_for(layout, largest).joins else 1


def segment_ids(offsets: Memory, count: int) -> Cost:
    """A check, and a search of the inner offsets for each position."""
    cost = Cost(launches=1)
    if offsets.itemsize != _POSITION or (offsets.numel > 1 and offsets.strides != (1,)):
        cost += streamed(offsets.nbytes + _POSITION * offsets.numel, 1)
    if count:
        cost += streamed(_POSITION * (offsets.numel - 2 + 3 * count), 2)
    return cost


def plans(kept: Sequence[Index], fresh: Sequence[Index]) -> Cost:
    """A kept plan is checked against its index, and then has a repair that returns at once."""
    batches: dict[Hashable, list[Index]] = defaultdict(list)
    for place, index in enumerate(fresh):
        size = shared_sort(index.memory.numel, index.segments, index.is_sorted)
        batches[size or place].append(index)
    repairs = Cost(launches=cover(len(set(kept)), MAX_REPAIR_SLOTS))
    return _checks(kept) + repairs + _checks(fresh) + summed(map(_sort, batches.values()))


def _checks(indices: Sequence[Index]) -> Cost:
    memories = [index.memory for index in indices if index.memory.numel]
    alike = Counter(memory.itemsize for memory in memories)
    entries = CHECK_BLOCK * sum(cover(memory.numel, CHECK_BLOCK) for memory in memories)
    launches = sum(cover(count, MAX_SLOTS) for count in alike.values())
    return streamed(entries * (_POSITION + PLAN_ITEM), launches)


def _sort(batch: Sequence[Index]) -> Cost:
    rows, length = len(batch), max(index.memory.numel for index in batch)
    keys, offsets = rows * length, PLAN_ITEM * (1 + max(index.segments for index in batch))
    # The numbers of the segments, and the search for each among the keys.
    cost = streamed(offsets, 1) + streamed(PLAN_ITEM * keys + 2 * rows * offsets, 1)
    if rows > 1:  # the padding of the keys, and a copy of those numbers for each row
        cost += streamed(PLAN_ITEM * keys, 1) + streamed((1 + rows) * offsets, 1)
    if not keys:
        return cost
    if batch[0].is_sorted:
        return cost + streamed(PLAN_ITEM * keys, 1)
    return cost + row_sort(rows, length, PLAN_ITEM) + streamed((_POSITION + PLAN_ITEM) * keys, 1)
