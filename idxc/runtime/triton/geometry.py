"""From one member's run-time numbers: its programs, its scratch, and what to specialise on."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

from idxc.dialects.dtypes import DTYPES, I32, I64
from idxc.runtime.gpu.chunks import chunk_length
from idxc.runtime.gpu.kernels import cover
from idxc.runtime.gpu.launcher import Member
from idxc.runtime.gpu.tape import exceeds, largest, select, smallest
from idxc.runtime.triton.variants import Parameter, constant, number, pointer
from idxc.targets import MOST_CHUNKS

# The interpreter pays for each program, so its blocks grow to this many elements, along axes
# that are not reduced. The results are the same.
INTERPRETED_ELEMENTS = 1 << 15
_LEAST_WIDTH = 32  # a narrower row takes as many threads, to find its chunk


class Layout(NamedTuple):
    """All of a member's arguments that its machine code depends on. No count is among them."""

    strides: tuple[int | None, ...]  # those that are compiled in
    is_aligned: bool
    has_wide_plan: bool


class Shape(NamedTuple):
    rows: int
    width: int


class Work(NamedTuple):
    extents: Sequence[int]
    rows: int
    fix_up_rows: int
    slots: int  # of scratch, for each reduction
    numbers: tuple[int, ...]  # the last of its function's


class Geometry:
    """What the emitter says of one member's code."""

    def __init__(self, details: dict[str, Any]) -> None:
        self.details = details
        self.kind, self.vector = details["kind"], details["vector"]
        roles, self.widths = details["roles"], details["widths"]
        self.outer, self.segment, self.entry, self.features = (
            [axis for axis, other in enumerate(roles) if other == role]
            for role in ("outer", "segment", "entry", "feature")
        )
        self.dtypes = [DTYPES[name] for name, _ in details["buffers"]]
        self.partials = [(DTYPES[name], axes) for name, axes in details["partials"]]
        # A sorted kernel from an older folder has its chunk compiled in.
        self.takes_chunk = self.kind == "dense" or "least_chunk" in details
        self.dense_strides = details["dense_strides"]
        # Places among the member's numbers.
        self.strides: list[int] = []
        self.buffer_of: list[int] = []  # for each stride
        self.first_size = 0
        for buffer, (_, rank) in enumerate(details["buffers"]):
            self.strides += range(self.first_size + 1, self.first_size + 1 + rank)
            self.buffer_of += [buffer] * rank
            self.first_size += 1 + rank
        self.passed = [*self.strides, *(self.first_size + n for n in details["sizes"])]
        # For each buffer that may be read in vectors, the place of the stride that must be 1.
        self.walked = [
            (b, self.buffer_of.index(b) + dimension) for b, dimension in details["walked"]
        ]
        # A kernel with no other axis has code of its own for whole blocks.
        self.needs_whole_vectors = bool(self.walked) and self.widths[-1] is None and len(roles) > 1

    def _vectors(self, strides: Sequence[int | None]) -> dict[int, int]:
        """For each buffer that is read in vectors, the elements that its strides must hold."""
        return {
            buffer: min(self.vector, 16 // self.dtypes[buffer].itemsize)
            for buffer, place in self.walked
            if strides[place] == 1
        }

    def layout(self, member: Member, has_wide_plan: bool) -> Layout:
        """Alignment is all or nothing, which keeps the variants few."""
        numbers = member.numbers
        strides = [numbers[place] for place in self.strides]
        fixed = tuple([int(s) if s in self.dense_strides else None for s in strides])
        vectors = self._vectors(fixed)
        misfit = (
            self.needs_whole_vectors and numbers[self.first_size + self.features[-1]] % self.vector
        )
        misfit |= any(member.misalignment(buffer) for buffer in vectors)
        for buffer, stride, known in zip(self.buffer_of, strides, fixed, strict=True):
            if known is None:
                misfit |= stride % vectors.get(buffer, 1)
        return Layout(fixed, not misfit, has_wide_plan)

    def parameters(self, layout: Layout) -> tuple[list[Parameter], list[Parameter]]:
        """Those of its pointers, and those of its numbers."""
        vectors = self._vectors(layout.strides) if layout.is_aligned else {}
        pointers = [pointer(dtype, buffer in vectors) for buffer, dtype in enumerate(self.dtypes)]
        if self.details["adds_floats_atomically"]:
            first = len(pointers) - len(self.details["store_axes"])
            pointers[first:] = (written._replace(is_atomic=True) for written in pointers[first:])
        pointers += [pointer(I64 if layout.has_wide_plan else I32)] * (3 * len(self.segment))
        pointers += [pointer(dtype, layout.is_aligned) for dtype, _ in self.partials]
        numbers = [
            number(vectors.get(buffer, 1)) if stride is None else constant(stride)
            for buffer, stride in zip(self.buffer_of, layout.strides, strict=True)
        ]
        has_whole_vectors = self.needs_whole_vectors and layout.is_aligned
        width = self.features[-1] if has_whole_vectors else None
        numbers += [number(self.vector if n == width else 1) for n in self.details["sizes"]]
        extras = self.details["has_checks"]
        if self.kind in ("sorted", "dense"):
            extras += 1 + self.takes_chunk
        return pointers, numbers + [number()] * extras

    def work(self, numbers: Sequence[int]) -> Work:
        extents = numbers[self.first_size : self.first_size + len(self.widths)]
        # With an empty axis there is work only if some store does not have that axis.
        spans = (range(len(extents)), *self.details["store_axes"])
        rows = largest(*(smallest(1, *(extents[axis] for axis in axes)) for axes in spans))
        rows *= prod([largest(extents[axis], 1) for axis in self.outer])
        if self.kind == "map":
            return Work(extents, rows, 0, 0, ())
        entries, chunk = extents[self.entry[0]], self.details["chunk"]
        if self.kind != "last":
            width = largest(prod([extents[axis] for axis in self.features]), _LEAST_WIDTH)
            least, most = self.details.get("least_chunk", chunk), largest(entries, 1)
            if self.kind == "dense":
                most = min(self.details.get("most_chunks", MOST_CHUNKS), MOST_CHUNKS)
            fitted = chunk_length(entries, rows * entries * width, least, chunk, most)
            chunk = select(exceeds(entries, chunk), fitted, chunk)
        if self.kind == "dense":
            chunks = largest(cover(entries, chunk), 1)
            split = rows * exceeds(chunks, 1)
            return Work(extents, rows * chunks, split, split * chunks, (chunk, chunks))
        segments = largest(extents[self.segment[0]], 1)
        if self.kind == "last":
            return Work(extents, rows * segments, 0, 0, ())
        windows = cover(entries, chunk) * exceeds(entries, chunk)
        tasks = rows * (windows + segments)
        numbers = (chunk, windows) if self.takes_chunk else (windows,)
        return Work(extents, tasks, rows * windows, 2 * rows * windows, numbers)

    def partial_bytes(self, work: Work) -> list[int]:
        return [
            work.slots * dtype.itemsize * prod([work.extents[a] for a in axes])
            for dtype, axes in self.partials
        ]

    def _blocks(self, width: int, is_fix_up: bool) -> Sequence[int]:
        """Of each feature axis. A fix-up may have narrower ones of its own."""
        own = self.details.get("fix_up_blocks") if is_fix_up else None
        return own or (*self.details["blocks"], width)

    def shape(self, works: Sequence[Work], is_fix_up: bool, is_interpreted: bool) -> Shape:
        """One block for all the members that share this code."""
        tile, *wider = self.details["tiles"]
        if wider:
            widest = largest(*(work.extents[-1] for work in works))
            tile = next((t for t in reversed(wider) if t["least_width"] <= widest), tile)
        rows, width = tile["fix_up_rows" if is_fix_up else "rows"], tile["width"]
        if is_interpreted:
            lanes = self.details["fix_up_lanes" if is_fix_up else "lanes"] or 1
            room = INTERPRETED_ELEMENTS // (lanes * prod(self.details["blocks"]))
            most = largest(*(work.fix_up_rows if is_fix_up else work.rows for work in works))
            if self.features and self.widths[-1] is None:
                while width < min(room // rows, max([work.extents[-1] for work in works])):
                    width *= 2
            while rows < min(room // width, most):
                rows *= 2
        return Shape(rows, width)

    def scaled(self, shape: Shape, percent: int) -> Shape:
        """A block of about that share of the size. It changes along an axis that is not reduced."""
        if self.outer or self.kind != "map":
            return Shape(max(shape.rows * percent // 100, 1), shape.width)
        if self.features and self.widths[-1] is None:
            return Shape(shape.rows, max(shape.width * percent // 100, self.vector))
        return shape

    def programs(self, work: Work, shape: Shape, is_fix_up: bool) -> int:
        count = cover(work.fix_up_rows if is_fix_up else work.rows, shape.rows)
        for axis, block in zip(self.features, self._blocks(shape.width, is_fix_up), strict=False):
            count *= largest(cover(work.extents[axis], block), 1)
        return count
