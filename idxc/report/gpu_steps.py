"""What a GPU's runtime launches for each kind of step."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from idxc.program.artifact import Kernel
from idxc.report.cost import Cost, radix_sort, streamed, summed
from idxc.report.traffic import PLAN_ITEM, Memory
from idxc.runtime.gemm_layout import Layout
from idxc.runtime.gpu.gemm import schedule_for, worth_blas
from idxc.runtime.gpu.kernels import cover
from idxc.runtime.gpu.offsets import expansions as expansions
from idxc.runtime.gpu.scan import cut_scan
from idxc.runtime.gpu.slots import CHECK, DISTINCT, EXPAND, MERGE, RANK, REPAIR, Routine
from idxc.runtime.gpu.small_sorts import are_small_together, is_small, sorts_at_once
from idxc.targets import Target

if TYPE_CHECKING:
    from idxc.report.work import Index

_POSITION = 8  # the bytes of torch's own indices


def fused_launches(
    kernel: Kernel, busy: Collection[int], split: Collection[int], target: Target
) -> int:
    """Of its members, those that are `busy` have work, and those that are `split` a fix-up."""
    launches = import_module(f"idxc.runtime.{target.name}.steps").launches_of(kernel)
    return sum(any(m in (split if is_fix_up else busy) for m in own) for is_fix_up, own in launches)


def gemm_launches(layout: Layout, itemsize: int, target: Target) -> int:
    if call := worth_blas(layout):
        return call.count * (2 if layout.has_bias and not call.adds_vector else 1)
    largest = import_module(f"idxc.runtime.{target.name}.gemm").LARGEST_TILES[itemsize]
    return 2 if schedule_for(layout, largest).joins else 1


def scan_launches(kernel: Kernel, shape: Sequence[int]) -> int:
    return 2 if cut_scan(kernel.details["tile"], *shape).chunks > 1 else 1


def _slot_launches(kinds: Iterable[Hashable], routine: Routine) -> int:
    """Indices of one kind share launches."""
    return sum(cover(count, routine.most) for count in Counter(kinds).values())


def segment_ids(batch: Sequence[tuple[Memory, int, int | None]]) -> Cost:
    """Of offsets, each with the count of its ids, and the segments of a plan that is made too."""
    moved = sum(offsets.nbytes + _POSITION * count for offsets, count, _ in batch)
    moved += sum(_plan_bytes(count, bound) for _, count, bound in batch if bound is not None)
    return streamed(moved, _slot_launches((offsets.itemsize for offsets, _, _ in batch), EXPAND))


def _plan_bytes(entries: int, segments: int) -> int:
    return PLAN_ITEM * (2 * entries + segments + 1)


def _size(index: Index) -> tuple[int, int]:
    return index.memory.numel, index.segments


def plans(indices: Sequence[Index], cached: Collection[Index]) -> Cost:
    """A kept plan is checked against its index, and then has a repair that returns at once."""
    kept = [index for index in indices if index in cached]
    fresh = [index for index in indices if index not in kept]
    # At a larger size, plans would be kept, and torch would make the others.
    far = _checks(kept) + _checks(fresh) + summed(map(_sort, fresh))
    if sorts_at_once(map(_size, indices)):
        kept, fresh = [], [*indices]
    small = [index for index in fresh if is_small(*_size(index))]
    large = [index for index in fresh if index not in small]
    cost = _checks(kept) + Cost(launches=cover(len(set(kept)), REPAIR.most))
    cost += _small_sorts([(index.memory.itemsize, *_size(index)) for index in small])
    cost += _checks(large) + summed(map(_sort, large))
    return replace(cost, far_bytes=far.far_bytes)


def _checks(indices: Sequence[Index]) -> Cost:
    memories = [index.memory for index in indices if index.memory.numel]
    moved = sum(memory.nbytes + PLAN_ITEM * memory.numel for memory in memories)
    return streamed(moved, _slot_launches((memory.itemsize for memory in memories), CHECK))


def _small_sorts(sizes: Sequence[tuple[int, int, int]]) -> Cost:
    """Each index has an item size, entries, and segments, which are -1 if it needs no offsets."""
    moved = sum(itemsize * n + _plan_bytes(n, segments) for itemsize, n, segments in sizes)
    busy = [itemsize for itemsize, n, segments in sizes if n + segments + 1]
    if sorts_at_once(size[1:] for size in sizes):
        return streamed(moved, _slot_launches(busy, RANK))
    moved += sum(4 * PLAN_ITEM * n for _, n, _ in sizes)  # the runs, written and read
    ranks = _slot_launches((itemsize for itemsize, n, _ in sizes if n), RANK)
    return streamed(moved, ranks + cover(len(busy), MERGE.most))


def _sort(index: Index) -> Cost:
    keys, offsets = index.memory.numel, PLAN_ITEM * (1 + index.segments)
    # The numbers of the segments, and the search for each among the keys.
    cost = streamed(offsets, 1) + streamed(PLAN_ITEM * keys + 2 * offsets, 1)
    if not keys:
        return cost
    if index.is_sorted:
        return cost + streamed(PLAN_ITEM * keys, 1)
    return cost + radix_sort(keys, PLAN_ITEM) + streamed((_POSITION + PLAN_ITEM) * keys, 1)


def occupied(counts: Sequence[int]) -> Cost:
    """Listing the distinct ids of indices with so many entries, into tables of under 2^31 rows."""
    total, checks = sum(counts), cover(sum(map(bool, counts)), CHECK.most)
    sort = streamed(total * (_POSITION + PLAN_ITEM), checks) + radix_sort(total, PLAN_ITEM)
    if are_small_together(counts):
        small = _small_sorts([(_POSITION, count, -1) for count in counts])
        sort = replace(small, far_bytes=sort.far_bytes)
    changes = streamed(5 * PLAN_ITEM * total, 3 if total > 1 else 0)  # a comparison, and a scan
    listing = streamed((6 * PLAN_ITEM + _POSITION) * total, cover(len(counts), DISTINCT.most))
    return sort + changes + listing + Cost(waits=1)
