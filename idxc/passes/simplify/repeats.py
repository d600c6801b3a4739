"""Moves broadcasts outward, so that each op works only on the axes that its operands vary along.

While these rules run, a new axis of size 1 is a broadcast too, and moves with the others.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import accumulate, pairwise
from operator import mul

from xdsl.ir import SSAValue

from idxc.dialects import shapes
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import CastOp, ConstantOp, ElementwiseOp, ExtentOp, IotaOp
from idxc.dialects.indexing import CheckIndexOp, GatherOp, ScatterOp
from idxc.dialects.shapes import BroadcastOp, without
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import shape_of
from idxc.passes.simplify.sweep import Rule, Sweep


def repeated_axes(*values: SSAValue) -> set[int]:
    """The axes along which none of these tensors, all of one rank, varies."""
    common: set[int] | None = None
    for value in values:
        match op := value.owner:
            case BroadcastOp():
                own = set(op.axes)
            case ConstantOp() | ExtentOp():
                own = set(range(len(op.shape)))
            case IotaOp():
                own = set(range(len(op.shape))) - {op.axis}
            case _:
                return set()
        common = own if common is None else common & own
    return common or set()


def unit_axes(shape: Sequence[Dim]) -> set[int]:
    return {axis for axis, dim in enumerate(shape) if dim == 1}


def renumbered(axis: int, removed: Iterable[int]) -> int:
    return axis - sum(other < axis for other in removed)


def core(b: Sweep, value: SSAValue, axes: Collection[int]) -> SSAValue:
    """`value` without `axes`, each of which is repeated or has size 1."""
    op, shape = value.owner, without(shape_of(value), list(axes))
    if isinstance(op, ConstantOp | ExtentOp):
        return b.constant(op.value if isinstance(op, ConstantOp) else op.size, shape, op.dtype)
    if isinstance(op, IotaOp):
        if op.axis in axes:
            return b.constant(0, shape, op.dtype)
        return b.iota(shape, renumbered(op.axis, axes), op.dtype)
    if isinstance(op, BroadcastOp):
        still = [renumbered(axis, axes) for axis in op.axes if axis not in axes]
        return b.broadcast(b.reshape(op.source, without(shape, still)), shape, still)
    return b.reshape(value, shape)


def _broadcast(b: Sweep, op: BroadcastOp) -> SSAValue | None:
    kept = [axis for axis in range(len(op.shape)) if axis not in op.axes]
    match inner := op.source.owner:
        case ConstantOp():
            return b.full_like(op.result, inner.value)
        case ExtentOp():
            return b.full_like(op.result, inner.size)
        case IotaOp():
            return b.iota(op.shape, kept[inner.axis], op.dtype)
        case BroadcastOp():
            axes = sorted([*op.axes, *(kept[axis] for axis in inner.axes)])
            return b.broadcast(inner.source, op.shape, axes)
    return None if op.axes else op.source


def _elementwise(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    if not (axes := repeated_axes(*op.inputs)):
        return None
    inputs = [core(b, value, axes) for value in op.inputs]
    small = b.cast(inputs[0], op.dtype) if isinstance(op, CastOp) else b.apply(op.function, *inputs)
    return b.broadcast(small, op.shape, sorted(axes))


def _check_index(b: Sweep, op: CheckIndexOp) -> SSAValue | None:
    if op.guard is not None or not (axes := repeated_entry_axes([op.index])):
        return None
    checked = b.check_index(core(b, op.index, axes), op.bound, op.wrap, op.origin)
    return b.broadcast(checked, op.shape, sorted(axes))


def repeated_entry_axes(indices: Sequence[SSAValue]) -> set[int]:
    """The axes that indices can lose. A made-up index may be valid only for having no entries."""
    axes, shape = repeated_axes(*indices), shape_of(indices[0])
    if all(isinstance(index.owner, BroadcastOp) for index in indices):
        return axes
    return {axis for axis in axes if isinstance(shape[axis], int)}


def _permute(b: Sweep, op: shapes.PermuteOp) -> SSAValue | None:
    if not (axes := repeated_axes(op.source)):
        return None
    order = [renumbered(axis, axes) for axis in op.order if axis not in axes]
    moved = [position for position, axis in enumerate(op.order) if axis in axes]
    return b.broadcast(b.permute(core(b, op.source, axes), order), op.shape, moved)


def _reshape(b: Sweep, op: shapes.ReshapeOp) -> SSAValue | None:
    before, after, repeated = shape_of(op.source), op.shape, repeated_axes(op.source)
    dropped, added = repeated & unit_axes(before), unit_axes(after)
    for old, new in regrouping(before, after) if repeated else ():
        if old <= repeated:
            dropped, added = dropped | old, added | new
    if not (dropped or added):
        return None
    small = b.reshape(core(b, op.source, dropped), without(after, list(added)))
    return b.broadcast(small, after, sorted(added))


def regrouping(before: Sequence[Dim], after: Sequence[Dim]) -> list[tuple[set[int], set[int]]]:
    """The runs of axes, units aside, that a reshape turns into one another."""
    old, new = (
        {size: end for end, size in enumerate(accumulate(shape, mul, initial=1))}
        for shape in (before, after)
    )
    return [
        (
            set(range(old[start], old[end])) - unit_axes(before),
            set(range(new[start], new[end])) - unit_axes(after),
        )
        for start, end in pairwise(size for size in old if size in new)
    ]


def _slice(b: Sweep, op: shapes.SliceOp) -> SSAValue | None:
    if not (axes := repeated_axes(op.source)):
        return None
    small = core(b, op.source, axes)
    if op.axis in axes:
        require_window(b, op)
    else:
        small = b.slice(small, renumbered(op.axis, axes), op.start, op.shape[op.axis], op.step)
    return b.broadcast(small, op.shape, sorted(axes))


def require_window(b: Sweep, op: shapes.WindowOp) -> None:
    """Keep the run-time test of a window whose op is going away."""
    extent, length = (shape_of(value)[op.axis] for value in op.whole_and_part())
    window = f"{length} positions from {op.start} with step {op.step}"
    for margin in op.margins():
        if not isinstance(margin, int):  # the verifier has tested those
            b.require(margin, f"{op.name}: {window} do not fit an axis of size {extent}")


def _update_slice(b: Sweep, op: shapes.UpdateSliceOp) -> SSAValue | None:
    if not (axes := repeated_axes(op.base, op.update) - {op.axis}):
        return None
    base, update = core(b, op.base, axes), core(b, op.update, axes)
    small = b.update_slice(base, update, renumbered(op.axis, axes), op.start, op.step)
    return b.broadcast(small, op.shape, sorted(axes))


def _concat(b: Sweep, op: shapes.ConcatOp) -> SSAValue | None:
    if not (axes := repeated_axes(*op.pieces) - {op.axis}):
        return None
    small = b.concat([core(b, piece, axes) for piece in op.pieces], renumbered(op.axis, axes))
    return b.broadcast(small, op.shape, sorted(axes))


def _reduce_elsewhere(b: Sweep, op: shapes.DenseReduceOp) -> SSAValue | None:
    if not (axes := repeated_axes(op.source) - set(op.axes)):
        return None
    small = b.reduce(op.kind, core(b, op.source, axes), [renumbered(a, axes) for a in op.axes])
    return b.broadcast(small, op.shape, sorted(renumbered(axis, op.axes) for axis in axes))


def _reduce_repeats(b: Sweep, op: shapes.DenseReduceOp) -> SSAValue | None:
    shape = shape_of(op.source)
    repeated = repeated_axes(op.source) & set(op.axes)
    if op.kind != "add":
        repeated = {a for a in repeated if op.kind != "mul" and isinstance(shape[a], int)}
    if not (axes := repeated | (unit_axes(shape) & set(op.axes))):
        return None
    small, count = core(b, op.source, axes), product(shape[axis] for axis in axes)
    rest = [renumbered(axis, axes) for axis in op.axes if axis not in axes]
    if op.kind != "add" or count == 1:
        return b.reduce(op.kind, small, rest)
    times = b.constant(count, op.shape, I64)
    once = b.reduce("add", b.cast(small, op.dtype.computed), rest)
    total = b.apply("mul", once, b.cast(times, op.dtype.computed))
    if not isinstance(count, int):  # no copies of a NaN sum to 0
        total = b.apply("select", b.apply("eq", times, 0), 0, total)
    return b.cast(total, op.dtype)


def _table_axes(op: GatherOp | ScatterOp, axes: Iterable[int]) -> dict[int, int]:
    """Those of a table's `axes` that are not indexed, each with its place in the selection."""
    count, rank = len(op.indices), len(shape_of(op.indices[0]))
    return {
        axis: axis if axis < op.axis else axis - count + rank
        for axis in sorted(axes)
        if not op.axis <= axis < op.axis + count
    }


def _gather(b: Sweep, op: GatherOp) -> SSAValue | None:
    """The indexed axes stay even if they repeat, because the indices are checked against them."""
    if not (axes := _table_axes(op, repeated_axes(op.source))):
        return None
    axis = renumbered(op.axis, axes)
    small = b.gather(core(b, op.source, axes), op.indices, axis, *op.manner)
    return b.broadcast(small, op.shape, list(axes.values()))


def _scatter(b: Sweep, op: ScatterOp) -> SSAValue | None:
    repeated = repeated_axes(op.updates)
    axes = {a: k for a, k in _table_axes(op, repeated_axes(op.base)).items() if k in repeated}
    if not axes:
        return None
    base, updates = core(b, op.base, axes), core(b, op.updates, axes.values())
    axis = renumbered(op.axis, axes)
    small = b.scatter(op.kind, base, op.indices, updates, axis, *op.manner)
    return b.broadcast(small, op.shape, list(axes))


RULES: list[Rule] = [
    (BroadcastOp, _broadcast),
    (ElementwiseOp, _elementwise),
    (CheckIndexOp, _check_index),
    (shapes.PermuteOp, _permute),
    (shapes.ReshapeOp, _reshape),
    (shapes.SliceOp, _slice),
    (shapes.UpdateSliceOp, _update_slice),
    (shapes.ConcatOp, _concat),
    (shapes.DenseReduceOp, _reduce_elsewhere),
    (shapes.DenseReduceOp, _reduce_repeats),
    (GatherOp, _gather),
    (ScatterOp, _scatter),
]
