"""What some work costs, in counts that need no device, and the rules that all counts share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, field
from math import prod
from operator import add

# `far_bytes` are for a problem so many times as large, on a GPU with so large an L2 cache.
SCALE, L2_BYTES = 100, 30_000_000
_SHORT_SORT = 4096  # keys that torch sorts within one block


@dataclass(frozen=True)
class Cost:
    launches: int = 0
    bytes: int = 0  # read and written, if a gathered table stays in cache during its kernel
    flops: int = 0  # of matrix products, with two for each multiply-add
    waits: int = 0  # of the host, for the GPU
    # The bytes at `SCALE` times the size, where a large table has left the cache, over `SCALE`.
    far_bytes: int = field(default=0, repr=False)

    def __add__(self, other: Cost) -> Cost:
        return Cost(*map(add, astuple(self), astuple(other)))


def summed(costs: Iterable[Cost]) -> Cost:
    return sum(costs, Cost())


def streamed(count: int, launches: int = 0, flops: int = 0) -> Cost:
    """Bytes that are each read or written once, so that no cache changes their count."""
    return Cost(launches, count, flops, far_bytes=count)


def indirect(table: int, touched: int, writes: bool = False) -> Cost:
    """`touched` bytes of a table, reached through an index. An atomic write also reads."""
    passes = 2 if writes else 1
    near = min(table, touched) * passes
    return Cost(bytes=near, far_bytes=touched * passes if SCALE * table > L2_BYTES else near)


def radix_sort(count: int, key_bytes: int) -> Cost:
    """Torch's, with its int64 positions: a pass for each byte of the key, and one more."""
    if count <= _SHORT_SORT:
        return streamed(count * (2 * key_bytes + 8), 2)
    return streamed(count * 2 * (key_bytes + 8) * (key_bytes + 1), 4 + key_bytes)


def row_sort(rows: int, length: int, key_bytes: int) -> Cost:
    if length > _SHORT_SORT:
        return radix_sort(rows * length, key_bytes)
    return streamed(rows * length * (2 * key_bytes + 8), 2)


def distinct_elements(shape: Sequence[int], strides: Sequence[int]) -> int:
    """An expanded axis holds one."""
    return prod(size for size, stride in zip(shape, strides, strict=True) if stride or not size)
