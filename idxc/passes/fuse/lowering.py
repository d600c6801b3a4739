"""Builds the `idx.fused` op of a cluster."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import i64
from xdsl.ir import Operation, SSAValue

from idxc.dialects.builder import erase_dead_ops
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.functions import COMBINERS
from idxc.dialects.indexing import CheckIndexOp, PlanOp, ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import (
    Axis,
    FusedOp,
    KeyOp,
    ReduceOp,
    SegmentSizeOp,
    StoreOp,
    is_static_width,
)
from idxc.dialects.locations import NOWHERE
from idxc.dialects.shapes import DenseReduceOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, plan_type_of, shape_of
from idxc.passes.fuse.clusters import Cluster, Level
from idxc.passes.fuse.elements import Elements, feeds
from idxc.passes.fuse.materialise import Storage
from idxc.passes.fuse.scalars import Coordinates, Linear, Scalars, SplitAxis
from idxc.passes.fuse.selects import drop_settled_selects

Reduction = SegmentReduceOp | DenseReduceOp | ScatterOp  # a scatter only if it is keyed


def lower(cluster: Cluster, storage: Storage) -> FusedOp:
    factors = [[dim] for dim in cluster.domain.shape]
    while True:
        kernel = _Kernel(cluster, storage, factors)
        try:
            return kernel.build()
        except SplitAxis as split:
            kernel.scalars.block.drop_all_references()  # or its loads would still count as uses
            axis, at = kernel.factor_of[split.position]
            factors[axis][at : at + 1] = [factors[axis][at] // split.inner, split.inner]


def _placed(at: Sequence[Linear], value: SSAValue) -> Coordinates:
    """Coordinates for `value`, from those for its axes that are not of size 1."""
    remaining = iter(at)
    return tuple(Linear() if dim == 1 else next(remaining) for dim in shape_of(value))


class _Kernel:
    """`factors` gives, for each axis of the domain, the extents of the kernel axes it becomes."""

    def __init__(self, cluster: Cluster, storage: Storage, factors: list[list[Dim]]) -> None:
        self.cluster, self.domain = cluster, cluster.domain
        self.scalars, self.keyed = Scalars(), storage.keyed
        self.elements = Elements(self.scalars, storage.in_memory, cluster.levels)
        self.axes: list[Axis] = []
        self.factor_of: dict[SSAValue, tuple[int, int]] = {}
        self.plan = self.domain.entries.plan if self.domain.entries else None
        self.key = self.domain.entries.key if self.domain.entries else None
        self.coordinates = self._declare_axes(factors)

    def _add_axis(self, role: str, extent: Dim) -> Linear:
        block = self.scalars.block
        position = block.insert_arg(i64, len(block.args))
        position.name_hint = role[0]
        self.axes.append(Axis(role, extent))
        return self.scalars.bounded(position, extent)

    def _declare_axes(self, factors: list[list[Dim]]) -> dict[Level, list[Linear]]:
        shape, entries, at = self.domain.shape, self.domain.entries, dict[int, Linear]()
        head_rank = len(shape) - self.domain.reduced_features

        def declare(role: str, axis: int) -> None:
            parts = [self._add_axis(role, extent) for extent in factors[axis]]
            for number, position in enumerate(map(self.scalars.scalar, parts)):
                self.factor_of[position] = (axis, number)
                self.scalars.splittable.add(position)
            at[axis] = self.scalars.flatten(parts, factors[axis])

        first_feature = entries.first_feature if entries else head_rank
        for axis in range(first_feature):
            if not entries or axis not in entries.axes:
                declare("outer", axis)
        row = list(at.values())
        if entries:
            if grouping := self.key if self.plan is None else plan_type_of(self.plan):
                segments = grouping.segments
                segment = self._add_axis("segment", segments)
                self.segment = self.scalars.scalar(segment)
                row += [segment] * (segments != 1)
            entry_shape = [shape[axis] for axis in entries.axes]
            entry = self._add_axis("entry", product(entry_shape))
            self.entry = self.scalars.scalar(entry)
            at.update(zip(entries.axes, self.scalars.unflatten(entry, entry_shape), strict=True))
        for axis in range(first_feature, len(shape)):
            declare("feature", axis)
            row.append(at[axis])
        point = [at[axis] for axis in range(len(shape))]
        self.reduced = tuple(p for p, (axis, _) in self.factor_of.items() if axis >= head_rank)
        return {Level.POINT: point, Level.ROW: row, Level.HEAD: point[:head_rank]}

    def build(self) -> FusedOp:
        scalars, stored, into = self.scalars, self.cluster.stored, list[SSAValue]()
        for value in self.cluster.levels:
            if isinstance(value.owner, SegmentReduceOp):
                self._note_segment(value.owner)
        stores: list[Operation] = [self._name_key()] if self.key else []
        for value, level in self.cluster.levels.items():
            op = value.owner
            scalars.location = op.location if isinstance(op, Operation) else NOWHERE
            if self.domain.is_atomic and isinstance(op, ScatterOp):
                into.append(op.base)
                at, scalar = self._atomic_update(op)
            else:
                at = _placed(self.coordinates[level], value)
                if isinstance(op, SegmentReduceOp | DenseReduceOp) or op in self.keyed:
                    assert isinstance(op, Reduction)
                    total = scalars.rounded(self._reduce(op, level, at), op.dtype)
                    self.elements.known[value, at, None] = total
                scalar = self.elements.element(value, at)
            if value in stored:
                store = StoreOp.make(
                    None,
                    value=scalars.cast(scalar, dtype_of(value)),
                    coordinates=tuple(map(scalars.scalar, at)),
                    number=stored.index(value),
                    atomic=self.domain.is_atomic,
                )
                store.location = scalars.location
                stores.append(store)
        scalars.block.add_ops(stores)
        erase_dead_ops(scalars.block)
        drop_settled_selects(scalars.block)
        erase_dead_ops(scalars.block)
        axes = self.axes if self.domain.entries else self._with_features()
        return FusedOp.around(scalars.block, axes, [v.type for v in stored], self.plan, into)

    def _point(self, value: SSAValue) -> Coordinates:
        return _placed(self.coordinates[Level.POINT], value)

    def _note_segment(self, op: SegmentReduceOp) -> None:
        """Within a segment, the plan's own index is just the segment's number."""
        if op.index is None or 0 in op.entry_shape:
            return
        entry = self._point(op.updates)[op.axis : op.axis + len(op.entry_shape)]
        outside = Elements(self.scalars, self.elements.in_memory, ())
        index, bound = outside.element(op.index, entry), plan_type_of(op.plan).segments
        if not feeds(self.entry, index):
            return  # the epilogue could use it too, and runs for every other segment as well
        self.elements.segments[index, bound, True] = self.segment
        if not (isinstance(op.plan.owner, PlanOp) and op.plan.owner.wrap):
            self.elements.segments[index, bound, False] = self.segment

    def _name_key(self) -> KeyOp:
        op = next(value.owner for value in self.cluster.levels if value.owner in self.keyed)
        assert isinstance(op, ScatterOp)
        entry = self._point(op.updates)[op.axis : op.axis + len(shape_of(op.indices[0]))]
        [segment] = self.elements.selected(op, op.base, entry, skip=op.row_rank)
        return KeyOp.make(None, segment=self.scalars.scalar(segment))

    def _atomic_update(self, op: ScatterOp) -> tuple[Coordinates, SSAValue]:
        point = self._point(op.updates)
        end = op.axis + len(shape_of(op.indices[0]))
        selected = self.elements.selected(op, op.base, point[op.axis : end])
        at = (*point[: op.axis], *selected, *point[end:])
        return at, self.elements.element(op.updates, point)

    def _reduce(self, op: Reduction, level: Level, at: Coordinates) -> SSAValue:
        scalars, dtype = self.scalars, op.dtype.computed
        source = op.source if isinstance(op, DenseReduceOp) else op.updates
        compute = self.elements.unrounded if op.kind == "add" else self.elements.element
        term = compute(source, self._point(source))
        over = self.reduced if level == Level.HEAD else (self.entry,)
        if isinstance(op, DenseReduceOp):
            return scalars.make(ReduceOp, dtype, kind=op.kind, value=term, axes=over)
        size = scalars.make(SegmentSizeOp, I64)
        if op.kind == "add" and _is_constant(term, 1):
            total = scalars.cast(size, dtype)
        else:
            total = scalars.make(ReduceOp, dtype, kind=op.kind, value=term, axes=over)
        base = self.elements.element(op.base, at)
        if op.kind == "last":
            is_filled = scalars.apply("gt", size, scalars.constant(0))
            return scalars.apply("select", is_filled, total, base)
        if _is_constant(base, dtype.identity(op.kind)):
            return total
        return scalars.apply(COMBINERS[op.kind], base, total)

    def _with_features(self) -> list[Axis]:
        """With no entry axis to part them, the features are the last axis, those reduced, and
        as many before them as are narrow and have no say in an index. The first axis counts rows.
        """
        indexing: set[SSAValue] = set()
        for op in reversed(list(self.scalars.block.ops)):
            if isinstance(op, CheckIndexOp) or indexing.intersection(op.results):
                indexing.update(op.operands)
        extents = [axis.extent for axis in self.axes]
        first = max(len(extents) - max(len(self.reduced), 1), 0)
        while (
            first > 1
            and is_static_width(extents[first - 1 :])
            and self.scalars.block.args[first - 1] not in indexing
        ):
            first -= 1
        for position in self.scalars.block.args[first:]:
            position.name_hint = "f"
        return [Axis("outer" if n < first else "feature", e) for n, e in enumerate(extents)]


def _is_constant(scalar: SSAValue, value: float) -> bool:
    return isinstance(scalar.owner, ConstantOp) and scalar.owner.value == value
