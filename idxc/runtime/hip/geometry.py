"""How many blocks and how much scratch memory a part of a fused kernel needs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from idxc.runtime.gpu.chunks import chunk_length
from idxc.runtime.gpu.kernels import cover
from idxc.runtime.gpu.tape import exceeds, largest, select
from idxc.targets import HIP_FEW_PARTIALS, HIP_THREADS

MAIN, FIX_UP = "idx_main", "idx_fix_up"
_STRAND_DOUBLINGS = 5  # to at most 32
_THREAD_ELEMENTS = 4


class Grid(NamedTuple):
    blocks: int = 0
    split: int = 0  # the blocks that do the first of two kinds of work
    strands: int = 1
    chunk: int = 0  # of a dense row
    chunks: int = 0


@dataclass(frozen=True)
class Part:
    """What the emitter says of one. Sizes and strides are positions among its member's numbers."""

    static_threads: int
    axes: Sequence[Sequence[int]]  # each other axis: its size, and the elements to a thread
    # Each access: its bit, buffer and alignment in elements, the stride that must be 1, and others.
    packed: Sequence[Sequence[int]]
    words: dict[str, Sequence[Sequence[Any]]]  # for each entry point, where each word comes from
    # The rest is for a reduction over entries.
    entries: int | None = None
    segments: int | None = None
    chunk: int = 0
    least_chunk: int = 0  # of a dense row. An older folder has its chunk compiled in.
    most_chunks: int = 0
    entries_per_strand: int = 0
    fix_up_lanes: int = 0
    partial_bytes: int = 0

    def measure(self, numbers: Sequence[int], block: int = HIP_THREADS) -> tuple[Grid, Grid, int]:
        """The grids of the main and the fix-up pass for such blocks, and the bytes of scratch."""
        threads = self.static_threads
        for size, step in self.axes:
            threads *= cover(numbers[size], step)

        def blocks(items: int) -> int:
            return cover(threads * items, block)

        if self.entries is None:
            return Grid(blocks(1)), Grid(), 0
        entries, chunk = numbers[self.entries], self.chunk
        if self.least_chunk:
            elements = threads * entries * _THREAD_ELEMENTS
            fitted = chunk_length(entries, elements, self.least_chunk, chunk, self.most_chunks)
            chunk = select(exceeds(2 * chunk, entries), chunk, fitted)
        slots = select(exceeds(2 * chunk, entries), 0, entries // chunk)
        scratch = threads * slots * self.partial_bytes
        if self.segments is not None:
            windows, teams = blocks(slots), blocks(slots // HIP_FEW_PARTIALS * self.fix_up_lanes)
            main = Grid(windows + blocks(numbers[self.segments]), windows)
            return main, Grid(teams + blocks(slots), teams), scratch
        strands = 1
        for _ in range(_STRAND_DOUBLINGS if self.entries_per_strand else 0):
            strands += strands * exceeds(entries, strands * self.entries_per_strand)
        chunks = largest(slots, 1)
        main = Grid(blocks(chunks * strands), 0, strands, chunk, chunks)
        merging = blocks(
            select(exceeds(slots, HIP_FEW_PARTIALS), self.fix_up_lanes, exceeds(slots, 0))
        )
        return main, main._replace(blocks=merging), scratch
