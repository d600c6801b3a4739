"""Sorting keys into plans, on their own device and without reading them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor


class Plan:
    """A reverse index: three contiguous tensors of one integer type.

    `order[p]` is the entry at sorted position `p`, and `keys[p]` its segment. Segment `s` has the
    positions from `offsets[s]` up to `offsets[s + 1]`. An entry whose index was out of range has
    the key `segments`, and so belongs to no segment.
    """

    __slots__ = ("addresses", "entries", "is_wide", "keys", "offsets", "order", "segments")

    def __init__(self, order: Tensor, keys: Tensor, offsets: Tensor) -> None:
        self.order, self.keys, self.offsets = order, keys, offsets
        self.entries, self.segments = order.shape[0], offsets.shape[0] - 1
        self.is_wide = order.dtype == torch.int64
        self.addresses = (order.data_ptr(), keys.data_ptr(), offsets.data_ptr())

    @property
    def nbytes(self) -> int:
        return self.order.nbytes + self.keys.nbytes + self.offsets.nbytes


def key_type(entries: int, segments: int) -> torch.dtype:
    """The margin lets kernels add a chunk's length to a position in the same type."""
    return torch.int32 if max(entries, segments) < 2**31 - 2**16 else torch.int64


def sort_keys(keys: Tensor, segments: int, is_sorted: bool = False) -> Plan:
    if is_sorted:
        order = torch.arange(keys.shape[0], dtype=keys.dtype, device=keys.device)
    else:
        keys, order = torch.sort(keys, stable=True)
    return Plan(order.to(keys.dtype), keys, _find_offsets(keys, segments))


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
