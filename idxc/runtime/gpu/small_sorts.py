"""Sorts of small indices by idxc's own kernels, all of them in one launch or two.

These count for each entry those that go before it. That is more work than a radix sort's, but no
program waits for another, and the time does not depend on the values. The bounds are estimates for
an H100, which does 14e12 integer operations a second. They change no bit of a plan.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from idxc.runtime.gpu.devices import allocate
from idxc.runtime.gpu.kernels import cover
from idxc.runtime.gpu.slots import (
    MERGE,
    MERGE_WAYS,
    RANK,
    RANK_COLUMNS,
    RUN,
    RUN_BITS,
    STATE_WORDS,
    Index,
    Kernels,
    Slot,
    launch_slots,
)

_COMPARISON, _BISECTION = 4, 6 * (RUN_BITS + 1)  # in operations
# About 10 us, for all of a step's indices: what the host spends on a second launch.
AT_ONCE = 1 << 27
# About 40 us, for one index: less than the host spends on the 12 launches around torch's sort.
SMALL = 1 << 29


def _operations(entries: int, segments: int) -> int:
    runs = MERGE_WAYS * cover(entries or 1, RUN * MERGE_WAYS)
    return _COMPARISON * entries * RUN + _BISECTION * (entries + segments + 1) * runs


def is_small(entries: int, segments: int) -> bool:
    """The plan of such an index holds int32."""
    return _operations(entries, segments) <= SMALL


def are_small_together(counts: Iterable[int]) -> bool:
    """For indices that need no offsets, and that could instead share one of torch's sorts."""
    return sum([_operations(count, 0) for count in counts]) <= 2 * SMALL


def sorts_at_once(sizes: Iterable[tuple[int, int]]) -> bool:
    """Whether indices with these entries and segments take a single launch."""
    pairs = 0
    for entries, segments in sizes:
        pairs += (entries + segments + 1) * (entries if entries > RANK_COLUMNS else RANK_COLUMNS)
    return _COMPARISON * pairs <= AT_ONCE


def sort_small(
    indices: Sequence[Index],
    targets: Sequence[tuple[int, int, int]],
    states: Sequence[int],
    kernels: Kernels,
    device: torch.device,
) -> None:
    """Each target has the addresses of an order, its keys and its offsets.

    Offsets are left out where their address is 0, and so is a state, with the keys that follow it.
    """
    segments = [i.segments if to[2] else -1 for i, to in zip(indices, targets, strict=True)]
    ranks, merges, runs = [], [], 0
    if not sorts_at_once(zip([index.count for index in indices], segments, strict=True)):
        scratch = allocate(1 + 2 * sum([index.count for index in indices]), torch.int32, device)
        runs = scratch.data_ptr()
    for index, target, state, bound in zip(indices, targets, states, segments, strict=True):
        count = index.count
        items = count + bound + 1
        run = 1 << items.bit_length()
        if runs:
            sorted_runs = runs, runs + 4 * count
            merges.append(Slot((), items, (*sorted_runs, *target, count, items)))
            target, run, items, runs = (*sorted_runs, 0), RUN, count, runs + 8 * count
        words = (index.address, *target, state, *index.words, run, items, state and STATE_WORDS)
        ranks.append(Slot((index.dtype,), items, words))
    launch_slots(RANK, ranks, kernels, device)
    if merges:
        launch_slots(MERGE, merges, kernels, device)
