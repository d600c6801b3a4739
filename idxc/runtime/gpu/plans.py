"""Sorting keys into plans, on their own device and without reading them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from idxc.runtime.gpu.devices import allocate

# On a GPU, torch refuses to sort 2^31 elements or more at once.
LONGEST_SORT = 2**31 - 1

Addresses: TypeAlias = tuple[int, int, int]


class Plan:
    """A reverse index: three contiguous tensors of one integer type.

    `order[p]` is the entry at sorted position `p`, and `keys[p]` its segment. Segment `s` has the
    positions from `offsets[s]` up to `offsets[s + 1]`. An entry whose index was out of range has
    the key `segments`, and so belongs to no segment.
    """

    __slots__ = (
        "_holders",
        "addresses",
        "dtype",
        "entries",
        "is_wide",
        "last_row",
        "segments",
        "words",
    )
    last_row: int  # only in a plan of the occupied segments, and negative if it has none

    def __init__(self, order: Tensor, keys: Tensor, offsets: Tensor) -> None:
        addresses = order.data_ptr(), keys.data_ptr(), offsets.data_ptr()
        self.hold((order, keys, offsets), addresses, order.shape[0], offsets.shape[0] - 1)

    @classmethod
    def within(cls, vector: Tensor, addresses: Addresses, entries: int, segments: int) -> Plan:
        """One whose arrays are parts of a vector. Kernels need no views, which are slow to make."""
        plan = cls.__new__(cls)
        plan.hold((vector,) * 3, addresses, entries, segments)
        return plan

    def hold(
        self, holders: tuple[Tensor, ...], addresses: Addresses, entries: int, segments: int
    ) -> None:
        self._holders, self.addresses, self.dtype = holders, addresses, holders[0].dtype
        self.entries, self.segments, self.is_wide = entries, segments, self.dtype == torch.int64
        self.words = (*addresses, self.is_wide)  # as a tape holds it

    def _array(self, number: int, count: int) -> Tensor:
        holder = self._holders[number]
        start = (self.addresses[number] - holder.data_ptr()) // self.dtype.itemsize
        return holder[start : start + count]

    @property
    def order(self) -> Tensor:
        return self._array(0, self.entries)

    @property
    def keys(self) -> Tensor:
        return self._array(1, self.entries)

    @property
    def offsets(self) -> Tensor:
        return self._array(2, self.segments + 1)

    @property
    def nbytes(self) -> int:
        return (2 * self.entries + self.segments + 1) * self.dtype.itemsize


def empty_plans(
    sizes: Sequence[tuple[int, int]], dtype: torch.dtype, device: torch.device
) -> list[Plan]:
    """For these entries and segments, from one allocation. Each array is aligned to 16 bytes."""
    padded = [((entries + 3) & -4, (segments + 4) & -4) for entries, segments in sizes]
    vector = allocate(sum([2 * entries + bounds for entries, bounds in padded]), dtype, device)
    plans, order, itemsize = [], vector.data_ptr(), dtype.itemsize
    for size, (entries, bounds) in zip(sizes, padded, strict=True):
        keys, offsets = order + entries * itemsize, order + 2 * entries * itemsize
        plans.append(Plan.within(vector, (order, keys, offsets), *size))
        order = offsets + bounds * itemsize
    return plans


def key_type(entries: int, segments: int) -> torch.dtype:
    """The margin lets kernels add a chunk's length to a position in the same type."""
    return torch.int32 if max(entries, segments) < 2**31 - 2**16 else torch.int64


def sort_keys(keys: Tensor, segments: int, is_sorted: bool = False) -> Plan:
    if is_sorted:
        order = torch.arange(keys.shape[0], dtype=keys.dtype, device=keys.device)
    elif keys.shape[0] > LONGEST_SORT:
        return _sort_in_pieces(keys, segments)
    else:
        keys, order = torch.sort(keys, stable=True)
    return Plan(order.to(keys.dtype), keys, _find_offsets(keys, segments))


def _sort_in_pieces(keys: Tensor, segments: int) -> Plan:
    """Within each segment, a piece's entries go after those of the pieces before it."""
    length = LONGEST_SORT // 8  # which leaves room for the sort's own memory
    pieces = keys.split(length)
    sizes = torch.zeros(segments + 1, dtype=torch.int64, device=keys.device)
    for piece in pieces:
        sizes.index_add_(0, piece, sizes.new_ones(()).expand(piece.shape))
    offsets = sizes.cumsum(0) - sizes
    order, sorted_keys, ends = torch.empty_like(keys), torch.empty_like(keys), offsets.clone()
    for number, piece in enumerate(pieces):
        own_keys, own_order = torch.sort(piece, stable=True)
        starts = _find_offsets(own_keys, segments + 1)
        places = (ends - starts[:-1])[own_keys] + torch.arange(len(piece), device=keys.device)
        order[places] = (own_order + number * length).to(keys.dtype)
        sorted_keys[places] = own_keys
        ends += starts.diff()
    return Plan(order, sorted_keys, offsets.to(keys.dtype))


def _find_offsets(keys: Tensor, segments: int) -> Tensor:
    wanted = torch.arange(segments + 1, dtype=keys.dtype, device=keys.device)
    return torch.searchsorted(keys, wanted, out_int32=keys.dtype == torch.int32)
