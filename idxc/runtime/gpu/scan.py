"""How a scan is cut up on a GPU. Triton and HIP share this.

A *tile* holds a power of two of each of the outer, the scanned and the inner axis, in that order,
so adjacent threads read adjacent elements. A program takes one *chunk* of the scanned axis, a tile
at a time. With too few lines to fill the GPU there are several chunks, and two launches: the first
leaves each chunk's total, and the second `stores` the sums.

A tile is scanned by adding the last sum of each lower half to all of the upper half (Sklansky's
order). Tiles and chunks are joined in the same way. Each part thus starts from the very sum at
which the one before it ended, so no rounding can make a sum of positive terms fall.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from idxc.dialects.dtypes import DTYPES
from idxc.program.artifact import Kernel
from idxc.runtime.gpu.kernels import DeviceKernel, cover
from idxc.runtime.gpu.launcher import Call, Step

NUMBERS = 14  # that a kernel takes after its three addresses
THREADS = 256
_BUSY = 256  # programs that fill a GPU
_LINE_BITS = 5  # 32 adjacent elements fill a cache line
_SHORTEST_CHUNK = 4  # tiles


class Cut(NamedTuple):
    inner_bits: int
    length_bits: int
    chunk: int
    chunks: int
    programs: int


def _bits(size: int, most: int) -> int:
    return next((bits for bits in range(most) if size <= 1 << bits), most)


def cut_scan(tile: int, outer: int, length: int, inner: int) -> Cut:
    """It depends on nothing but the sizes, none of which is 0."""
    tile_bits = tile.bit_length() - 1
    length_bits = _bits(length, tile_bits - _bits(inner, _LINE_BITS))
    inner_bits = _bits(inner, tile_bits - length_bits)
    groups = cover(outer, tile >> length_bits + inner_bits) * cover(inner, 1 << inner_bits)
    tiles = cover(length, 1 << length_bits)
    if tiles < 2 * _SHORTEST_CHUNK or 2 * groups > _BUSY:
        return Cut(inner_bits, length_bits, length, 1, groups)
    chunk = max(cover(tiles, _BUSY // groups), _SHORTEST_CHUNK) * (1 << length_bits)
    chunks = cover(length, chunk)
    return Cut(inner_bits, length_bits, chunk, chunks, groups * chunks)


class ScanSteps:
    adds_floats = False

    def __init__(self, kernel: Kernel, build: Callable[[torch.device], DeviceKernel]) -> None:
        self._details, self._build = kernel.details, build

    def __call__(self, call: Call) -> Iterator[Step]:
        [member] = call.members
        *views, outer, length, inner = member.numbers
        if outer * length * inner == 0:
            return
        cut = cut_scan(self._details["tile"], outer, length, inner)
        is_cut = cut.chunks > 1
        size = outer * inner * cut.chunks * DTYPES[self._details["sum"]].itemsize if is_cut else 0
        addresses, strides = [*member.buffers, call.reserve(size)], [*views[1:4], *views[5:]]
        for stores in (0, 1) if is_cut else (1,):
            words = [*addresses, *strides, outer, length, inner, *cut[:-1], stores]
            yield Step(self._build(call.device), cut.programs, words)
