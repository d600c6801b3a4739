"""Sorting keys into plans, on their own device and without reading them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

# On a GPU, torch refuses to sort 2^31 elements or more at once.
LONGEST_SORT = 2**31 - 1


class Plan:
    """A reverse index: three contiguous tensors of one integer type.

    `order[p]` is the entry at sorted position `p`, and `keys[p]` its segment. Segment `s` has the
    positions from `offsets[s]` up to `offsets[s + 1]`. An entry whose index was out of range has
    the key `segments`, and so belongs to no segment.
    """

    __slots__ = ("addresses", "entries", "is_wide", "keys", "offsets", "order", "segments", "words")

    def __init__(self, order: Tensor, keys: Tensor, offsets: Tensor) -> None:
        self.order, self.keys, self.offsets = order, keys, offsets
        self.entries, self.segments = order.shape[0], offsets.shape[0] - 1
        self.is_wide = order.dtype == torch.int64
        self.addresses = (order.data_ptr(), keys.data_ptr(), offsets.data_ptr())
        self.words = (*self.addresses, self.is_wide)  # as a tape holds it

    @property
    def nbytes(self) -> int:
        return self.order.nbytes + self.keys.nbytes + self.offsets.nbytes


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


def sort_key_rows(keys: Tensor, entries: Sequence[int], segments: Sequence[int]) -> list[Plan]:
    """A plan for each row, from one sort. Short rows are padded with a key above all others."""
    keys, order = torch.sort(keys, dim=1, stable=True)
    offsets = _find_offsets(keys, max(segments))
    rows = zip(order.to(keys.dtype).unbind(), keys.unbind(), offsets.unbind(), strict=True)
    return [
        Plan(*map(first_items, row, (count, count, bound + 1)))
        for row, count, bound in zip(rows, entries, segments, strict=True)
    ]


def first_items(vector: Tensor, count: int) -> Tensor:
    return vector if vector.shape[0] == count else vector[:count]


def _find_offsets(keys: Tensor, segments: int) -> Tensor:
    wanted = torch.arange(segments + 1, dtype=keys.dtype, device=keys.device)
    if keys.dim() == 2:
        wanted = wanted.expand(keys.shape[0], -1).contiguous()
    return torch.searchsorted(keys, wanted, out_int32=keys.dtype == torch.int32)
