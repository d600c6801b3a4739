"""Plans of only the occupied segments, made on the device."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from idxc.errors import IndexRangeError
from idxc.runtime.events import event
from idxc.runtime.gpu.errors import raise_reported
from idxc.runtime.gpu.plans import Plan, key_type


def occupied(
    indices: Sequence[Tensor], bounds: Sequence[int], origin: str
) -> list[tuple[Tensor, Plan]]:
    try:
        with event("sort", indices):
            return _sort_together(indices, bounds, origin)
    except RuntimeError:
        raise_reported()  # an earlier kernel may have stopped the GPU
        raise


def _sort_together(
    indices: Sequence[Tensor], bounds: Sequence[int], origin: str
) -> list[tuple[Tensor, Plan]]:
    """Each index gets a range of keys to itself, with one more at each end for bad ids."""
    bases = list(accumulate((bound + 2 for bound in bounds), initial=1))
    places = list(accumulate((len(index) for index in indices), initial=0))
    shifted = [i.clamp(-1, n) + base for i, n, base in zip(indices, bounds, bases, strict=False)]
    keys, order = torch.cat(shifted).sort(stable=True)
    rows, segments, sizes = keys.unique_consecutive(return_inverse=True, return_counts=True)
    offsets = torch.cat([sizes.new_zeros(1), sizes.cumsum(0)])
    ends = [key for base, n in zip(bases, bounds, strict=False) for key in (base, base + n)]
    marks = torch.searchsorted(rows, rows.new_tensor(ends)).tolist()
    counts = [high - low for low, high in zip(marks[::2], marks[1::2], strict=True)]
    for index, bound in zip(indices, bounds, strict=True) if sum(counts) < len(rows) else ():
        if len(bad := index[(index < 0) | (index >= bound)]):
            raise IndexRangeError.of(origin, int(bad[0]), bound)
    found = []
    for (start, stop), low, count, base in zip(
        pairwise(places), marks[::2], counts, bases, strict=False
    ):
        arrays = [order[start:stop] - start, segments[start:stop] - low]
        arrays.append(offsets[low : low + count + 1] - start)
        plan = Plan(*(array.to(key_type(stop - start, count)) for array in arrays))
        found.append((rows[low : low + count] - base, plan))
    return found


def segments_of(plan: Plan) -> Tensor:
    return torch.empty_like(plan.keys).scatter_(0, plan.order.long(), plan.keys)


def leaders(index: Tensor, bound: int, wrap: bool, origin: str) -> tuple[Tensor, Tensor]:
    ids = index.long().contiguous()
    if wrap:
        ids = torch.where((ids < 0) & (ids >= -bound), ids + bound, ids)
    with event("sort", [ids]):
        keys, order = ids.sort(stable=True)
        return ids, order[torch.searchsorted(keys, ids)]
