"""The meaning of a `sched.kernel`.

It runs breadth first: an op runs for every iteration of the loops around it before the next op
does. That is right because iterations meet only in accumulators, which take their terms in order.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.schedule import accumulator_of, element_of
from idxc.errors import InvalidModuleError, UnsupportedError
from idxc.reference.elements import Array, apply, check_index, convert, scatter, widen
from idxc.reference.frame import Plan


class _Points:
    """The iterations of one block. Each has an entry in every array of `known`.

    The keys are values, `("position", axis)`, `("start", axis)` and `("end", axis)`. The range of
    the entry axis counts places in the plan's order.
    """

    def __init__(self, parent: _Points | None, sources: Array) -> None:
        self.parent, self.sources, self.count = parent, sources, len(sources)
        self.known: dict[Any, Array] = {}

    def __contains__(self, key: Any) -> bool:
        return key in self.known or (self.parent is not None and key in self.parent)

    def __getitem__(self, key: Any) -> Array:
        if key not in self.known:
            if self.parent is None:
                raise InvalidModuleError(f"a kernel needs {key}, which nothing around it gives")
            self.known[key] = self.parent[key][self.sources]
        return self.known[key]

    def where(self, holds: Array) -> _Points:
        return _Points(self, np.flatnonzero(holds))

    def repeat(self, counts: Array) -> tuple[_Points, Array]:
        """Each point so many times, with the number of each repeat."""
        sources = np.repeat(np.arange(self.count), counts)
        return _Points(self, sources), np.arange(len(sources)) - (np.cumsum(counts) - counts)[
            sources
        ]


@dataclass
class _Cells:
    """An array: a row for each point that made it, with a dimension for each of `axes`."""

    data: Array
    axes: list[int]


def run_schedule(
    kernel: sched.KernelOp,
    buffers: Sequence[Array],
    sizes: Sequence[int],
    plan: Plan | None,
    origins: Sequence[str],
) -> None:
    """Writes into the last of `buffers`. It takes the stages whose `when` is the first stage's."""
    run = _Run(kernel, dict(zip(kernel.buffers, buffers, strict=True)), sizes, plan, origins)
    for stage in kernel.stages:
        if stage.when == kernel.stages[0].when:
            run.stage(stage)


class _Run:
    def __init__(
        self,
        kernel: sched.KernelOp,
        buffers: dict[SSAValue, Array],
        sizes: Sequence[int],
        plan: Plan | None,
        origins: Sequence[str],
    ) -> None:
        self.kernel, self.buffers, self.sizes, self.origins = kernel, buffers, sizes, origins
        self.variation, self.extents = sched.variation(kernel), sizes[: len(kernel.roles)]
        self.segment, self.entry = (next(iter(kernel.axes_of(r)), -1) for r in ("segment", "entry"))
        self.plan = plan
        if plan is not None:
            self.order = np.argsort(plan.index, kind="stable")
            counts = np.bincount(plan.index, minlength=plan.segments + 1)
            self.offsets = np.concatenate([[0], np.cumsum(counts)])
        self.arrays: dict[SSAValue, _Cells] = {}
        self.partials: tuple[Array, list[Array]] = np.zeros(0, np.int64), []  # by whom, and what

    def stage(self, op: sched.StageOp) -> None:
        self.empty = {axis for axis in op.padded if not self.extents[axis]}
        self.keyed: list[Array] = []  # the row and the segment of each entry
        self.has_work = 0 not in self.extents
        points = _Points(None, np.zeros(1, np.int64))
        for axis, extent in enumerate(self.extents):
            end = extent or int(axis in self.empty and axis != self.entry)
            points.known |= {("start", axis): np.array([0]), ("end", axis): np.array([end])}
        self.block(op.body, points)

    def block(self, block: Block, points: _Points) -> None:
        if isinstance(loop := block.parent_op(), sched.ScopeOp):
            points.known.update((v, points["position", a]) for a, v in loop.positions.items())
        for op in block.ops:
            if isinstance(op, sched.ScopeOp):
                self.scope(op, points)
            elif op.results and isinstance(op.results[0].type, sched.ArrayType):
                self.make_array(op, points)
            elif isinstance(op, sched.AheadOp):
                for axis, result in zip(op.axes, op.results, strict=True):
                    points.known[result] = points["position" if op.steps else "start", axis]
            elif op.results:
                points.known[op.results[0]] = np.broadcast_to(self.scalar(op, points), points.count)
            else:
                self.effect(op, points)

    # ---- Loops ----

    def spread(self, points: _Points, axes: Sequence[int], final: bool = False) -> _Points:
        """Each point, at every position of `axes`."""
        with_segments = self.plan is not None and {self.segment, self.entry} <= set(axes)
        for axis in (axis for axis in axes if not (with_segments and axis == self.segment)):
            start, end = points["start", axis], points["end", axis]
            start = np.maximum(start, end - 1) if final else start
            points, step = points.repeat(end - start)
            position = start[points.sources] + step
            if axis == self.entry and self.plan is not None and with_segments:
                points.known["position", self.segment] = self.plan.index[position]
            elif axis == self.entry and self.plan is not None:
                position = self.order[position]
            points.known["position", axis] = position
            if self.plan is not None and axis == (self.entry if with_segments else self.segment):
                segment = points["position", self.segment]
                points.known["start", self.entry] = self.offsets[segment]
                points.known["end", self.entry] = self.offsets[segment + 1]
        return points

    def cut(self, points: _Points, axis: int, size: int, counts: Array) -> _Points:
        """Narrows the axis to so many pieces. The last takes all that remains."""
        start, end = points["start", axis], points["end", axis]
        inner, number = points.repeat(counts)
        first, is_last = start[inner.sources] + number * size, number == counts[inner.sources] - 1
        inner.known["start", axis] = first
        inner.known["end", axis] = np.where(is_last, end[inner.sources], first + size)
        return inner

    def tiles(self, points: _Points, axis: int, size: int) -> _Points:
        return self.cut(
            points, axis, size, -((points["start", axis] - points["end", axis]) // size)
        )

    def scope(self, op: sched.ScopeOp, points: _Points) -> None:
        match op:
            case sched.ParallelOp():
                inner = self.spread(_Points(points, np.arange(points.count)), op.axes)
                inner = self.tiles(inner, op.along, op.tile) if op.tile else inner
            case sched.TilesOp():
                inner = self.tiles(points, op.along, op.tile)
            case sched.PieceOp():
                inner = _Points(points, np.arange(points.count))
                inner.known["start", op.along] = np.full(inner.count, op.start)
                inner.known["end", op.along] = np.full(inner.count, op.stop)
            case sched.ForOp():
                inner = self.spread(points, op.axes, op.final)
            case sched.SegmentsOp():
                inner = self.spread(_Points(points, np.arange(points.count)), op.axes)
                length, chunk = inner["end", self.entry] - inner["start", self.entry], op.chunk or 1
                inner.known["chunks"] = np.maximum(
                    length // chunk if op.merged else -(-length // chunk), 1
                )
                inner.known["chunk"] = np.full(inner.count, chunk)
                inner = inner.where(inner["chunks"] > 1) if op.long else inner
            case sched.ChunksOp():
                inner = self.cut(
                    points, self.entry, points["chunk"].max(initial=1), points["chunks"]
                )
                inner.known["first"] = (
                    inner["start", self.entry] == points["start", self.entry][inner.sources]
                )
                inner.known["whole"] = inner["chunks"] == 1
            case sched.InSegmentOp():
                inner = _Points(points, np.arange(points.count))
                key = inner.known["position", self.segment] = points[op.segment]
                if ((key < 0) | (key >= self.extents[self.segment])).any():
                    raise InvalidModuleError("sched.in_segment lies outside the segments")
                self.keyed.append(self.flat(inner, range(self.segment + 1)))
            case sched.IfOp():
                holds = self.condition(op.condition, points)
                if op.otherwise:
                    self.block(op.otherwise.block, points.where(~holds))
                inner = points.where(holds)
            case sched.TableOp():
                self.table(op, points)
                return
        self.block(op.body, inner)

    def condition(self, name: str, points: _Points) -> Array:
        if name in ("first", "whole"):
            return points[name]
        if name == "any":
            return np.full(points.count, self.extents[self.entry] > 0)
        is_filled: Array = points["end", self.entry] > points["start", self.entry]
        return is_filled if name == "filled" else ~is_filled

    def flat(self, points: _Points, axes: Sequence[int]) -> Array:
        """A number for each point's positions along the axes."""
        number = np.zeros(points.count, np.int64)
        for axis in axes:
            number = number * max(self.extents[axis], 1) + points["position", axis]
        return number

    def fixed(self, points: _Points) -> list[int]:
        return [axis for axis in range(len(self.extents)) if ("position", axis) in points]

    # ---- Arrays ----

    def new_array(self, value: SSAValue, points: _Points, axes: Sequence[int], fill: Any) -> _Cells:
        free = [axis for axis in axes if ("position", axis) not in points]
        shape = (points.count, *(self.extents[axis] for axis in free))
        self.arrays[value] = _Cells(np.full(shape, widen(convert(fill, element_of(value)))), free)
        points.known[value] = np.arange(points.count)
        return self.arrays[value]

    def cell(self, array: SSAValue, points: _Points) -> tuple[Array, ...]:
        return (points[array], *(points["position", axis] for axis in self.arrays[array].axes))

    def make_array(self, op: Operation, points: _Points) -> None:
        array = op.results[0]
        match op:
            case sched.ArrayOp():
                self.new_array(array, points, op.axes, 0)
            case sched.AccumulatorOp():
                self.new_array(array, points, op.axes, element_of(array).identity(op.kind))
            case sched.TransposeOp():
                self.arrays[array], points.known[array] = self.arrays[op.array], points[op.array]
            case sched.LookupOp():
                table, keys = self.arrays[op.table], self.arrays[op.keys]
                found = self.new_array(array, points, table.axes + keys.axes, 0)
                inner = self.spread(points, found.axes)
                chosen = keys.data[self.cell(op.keys, inner)]
                found.data[self.cell(array, inner)] = table.data[
                    (*self.cell(op.table, inner), chosen)
                ]

    def table(self, op: sched.TableOp, points: _Points) -> None:
        rows, length = self.spread(points, op.axes), int(points[op.length].max(initial=0))
        table = self.new_array(op.result, points, op.axes, 0)
        table.data = np.repeat(table.data[..., None], length, -1)
        if length:
            self.block(op.body, rows)
            at = [rows[value][:, None] for value in op.first.coordinates]
            at[op.dimension] = at[op.dimension] + np.arange(length)
            table.data[self.cell(op.result, rows)] = self.buffers[op.first.buffer][tuple(at)]

    def combine(self, array: SSAValue, where: tuple[Array, ...], terms: Array) -> None:
        """In float64, so that only the total is rounded."""
        cells, kind = self.arrays[array], accumulator_of(array).kind
        if len(terms):
            indexed, rest = cells.data.shape[: len(where)], cells.data.shape[len(where) :]
            rows, index = (
                cells.data.reshape(math.prod(indexed), *rest),
                np.ravel_multi_index(where, indexed),
            )
            cells.data = scatter(kind, rows, index, terms, 0, None).reshape(cells.data.shape)

    # ---- Scalars and memory ----

    def is_skipped(self, values: Sequence[SSAValue]) -> bool:
        return any(self.empty & self.variation.get(value, frozenset()) for value in values)

    def term(self, op: sched.AccumulateOp | sched.AcrossOp, points: _Points) -> Array:
        term = widen(points[op.term])
        return term if op.times is None else term * points[op.times]

    def scalar(self, op: Operation, points: _Points) -> Array:
        dtype = element_of(op.results[0])
        match op:
            case ConstantOp():
                return convert(op.value, dtype)
            case ElementwiseOp():
                return apply(op.function, [points[value] for value in op.operands], dtype)
            case sched.SizeOp():
                return convert(self.sizes[op.number], dtype)
            case sched.SegmentSizeOp() if self.plan is not None:
                sizes: Array = np.diff(self.offsets)[points["position", self.segment]]
                return sizes
            case sched.SegmentSizeOp():
                own = self.flat(points, range(self.segment + 1))
                keys = np.concatenate([np.zeros(0, np.int64), *self.keyed])
                return np.bincount(keys, minlength=own.max(initial=0) + 1)[own]
            case sched.CheckOp() | sched.LoadOp() if self.is_skipped(op.operands):
                return convert(0, dtype)
            case sched.CheckOp():
                guard = None if op.guard is None else points[op.guard]
                bound = int(points[op.bound].max(initial=0))
                return check_index(points[op.index], bound, op.wrap, self.origins[op.origin], guard)
            case sched.LoadOp():
                return self.load(op, points)
            case sched.ReadOp():
                return convert(self.arrays[op.array].data[self.cell(op.array, points)], dtype)
            case sched.AcrossOp():
                others = [axis for axis in self.fixed(points) if axis not in op.axes]
                teams, team = np.unique(self.flat(points, others), return_inverse=True)
                # Chunks of one segment may repeat a point, which then counts once.
                _, once = np.unique(self.flat(points, self.fixed(points)), return_index=True)
                start = np.full(len(teams), convert(dtype.identity(op.kind), dtype))
                terms = self.term(op, points)[once]
                return scatter(op.kind, start, team[once], terms, 0, dtype)[team]
        raise UnsupportedError(f"the interpreter does not know {op.name} in a kernel")

    def located(self, op: sched.AccessOp, points: _Points) -> tuple[Array, list[Array], Array]:
        """The buffer, the coordinates, and whether each point's lie inside it."""
        buffer, at = self.buffers[op.buffer], [points[value] for value in op.coordinates]
        is_inside = np.full(points.count, True)
        for coordinate, extent in zip(at, buffer.shape, strict=True):
            is_inside &= (coordinate >= 0) & (coordinate < extent)
        return buffer, at, is_inside

    def load(self, op: sched.LoadOp, points: _Points) -> Array:
        buffer, at, is_inside = self.located(op, points)
        is_read = np.full(points.count, True) if op.guard is None else points[op.guard]
        # A target may skip a launch that has no work, and with it what was hoisted from its loops.
        if (is_read & ~is_inside).any() and self.has_work:
            raise InvalidModuleError(f"sched.load reads outside its buffer of shape {buffer.shape}")
        result, is_read = np.zeros(points.count, buffer.dtype), is_read & is_inside
        result[is_read] = buffer[tuple(coordinate[is_read] for coordinate in at)]
        return result

    def store(self, op: sched.StoreOp, points: _Points) -> None:
        buffer, at, is_inside = self.located(op, points)
        if not is_inside.all():
            raise InvalidModuleError(
                f"sched.store writes outside its buffer of shape {buffer.shape}"
            )
        if not points.count:
            return
        index = (
            np.ravel_multi_index(tuple(at), buffer.shape)
            if at
            else np.zeros(points.count, np.int64)
        )
        kind, dtype = "add" if op.atomic else "last", element_of(op.buffer)
        buffer[...] = scatter(kind, buffer.ravel(), index, points[op.value], 0, dtype).reshape(
            buffer.shape
        )

    def effect(self, op: Operation, points: _Points) -> None:
        match op:
            case sched.StoreOp() if not (
                self.is_skipped(op.operands) or (op.atomic and self.empty)
            ):
                self.store(op, points)
            case sched.WriteOp():
                self.arrays[op.array].data[self.cell(op.array, points)] = points[op.value]
            case sched.AccumulateOp():
                self.combine(op.array, self.cell(op.array, points), self.term(op, points))
            case sched.SaveOp():
                saved = [self.arrays[array].data[points[array]] for array in op.arrays]
                self.partials = self.task(points), saved
            case sched.MergeOp():
                (owners, saved), own = self.partials, self.task(points)
                order = np.argsort(own)
                mine = order[np.searchsorted(own[order], owners)]
                for array, partials in zip(op.arrays, saved, strict=True):
                    self.combine(array, (points[array][mine],), partials)

    def task(self, points: _Points) -> Array:
        """The same number for the points of two stages that have one segment of one tile."""
        number = np.zeros(points.count, np.int64)
        for axis, extent in enumerate(self.extents):
            if axis != self.entry:
                place = points["position" if ("position", axis) in points else "start", axis]
                number = number * max(extent, 1) + place
        return number
