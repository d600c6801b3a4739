"""Gives gathers and scatters their smallest indices, and clears views and sums from around them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from idxc.dialects.elementwise import ELEMENTWISE, CastOp, ElementwiseOp, IotaOp
from idxc.dialects.indexing import GatherOp, IndexedOp, ScatterAddOp, ScatterOp
from idxc.dialects.shapes import PermuteOp, ReshapeOp, replaced, without
from idxc.dialects.sizes import Dim, Shape, is_never_negative, product
from idxc.dialects.types import dtype_of, shape_of
from idxc.passes.simplify.arithmetic import constant_value, holds_exactly
from idxc.passes.simplify.repeats import core, repeated_axes, repeated_entry_axes, unit_axes
from idxc.passes.simplify.sweep import REACH, Rule, Sweep


def _gather(
    b: Sweep, op: IndexedOp, source: SSAValue, indices: Sequence[SSAValue], axis: int
) -> SSAValue:
    return b.gather(source, indices, axis, *op.manner)


def _scatter(
    b: Sweep,
    op: ScatterOp,
    base: SSAValue,
    indices: Sequence[SSAValue],
    updates: SSAValue,
    axis: int,
) -> SSAValue:
    return b.scatter(op.kind, base, indices, updates, axis, *op.manner)


def _no_entries(b: Sweep, op: IndexedOp) -> SSAValue | None:
    if 0 not in shape_of(op.indices[0]):
        return None
    return op.base if isinstance(op, ScatterOp) else b.full_like(op.result, 0)


def _narrow_indices(b: Sweep, op: GatherOp | ScatterOp) -> SSAValue | None:
    """An index need not be widened first, and its plan is then keyed on the caller's tensor."""

    def narrowest(index: SSAValue) -> SSAValue:
        source = index.owner.inputs[0] if isinstance(index.owner, CastOp) else index
        is_exact = dtype_of(source).is_integer and holds_exactly(dtype_of(index), dtype_of(source))
        return source if is_exact else index

    indices = tuple(map(narrowest, op.indices))
    if indices == op.indices:
        return None
    if isinstance(op, GatherOp):
        return _gather(b, op, op.source, indices, op.axis)
    return _scatter(b, op, op.base, indices, op.updates, op.axis)


@dataclass
class _Walk:
    """An iota index that steps along a table's axis, where the other indices stand still.

    That axis need not be indexed at all, once it has moved to one side of those that are.
    """

    table_axis: int
    length: Dim
    indices: list[SSAValue]  # the others, without that entry axis
    axis: int  # where they start
    table_order: list[int]
    selection_order: list[int]


def _find_walk(b: Sweep, op: IndexedOp, table: SSAValue) -> _Walk | None:
    entries, whole, count = shape_of(op.indices[0]), shape_of(table), len(op.indices)
    for number, index in enumerate(op.indices):
        iota, others = index.owner, [*op.indices[:number], *op.indices[number + 1 :]]
        if not isinstance(iota, IotaOp):
            continue
        length, spare = entries[iota.axis], whole[op.axis + number] - entries[iota.axis]
        fits = spare == 0 or (isinstance(op, GatherOp) and is_never_negative(spare))
        never_wraps = iota.dtype.itemsize == 8 or is_never_negative(
            int(iota.dtype.highest) - length
        )
        is_alone = all(iota.axis in repeated_axes(other) | unit_axes(entries) for other in others)
        if not (fits and never_wraps and is_alone):
            continue
        goes_first = number < count - 1 and (number == 0 or iota.axis == 0)
        last = (
            (op.axis, op.axis) if goes_first else (op.axis + count - 1, op.axis + len(entries) - 1)
        )
        return _Walk(
            op.axis + number,
            length,
            [core(b, other, [iota.axis]) for other in others],
            op.axis + goes_first,
            _moved(len(whole), op.axis + number, last[0]),
            _moved(len(whole) - count + len(entries), op.axis + iota.axis, last[1]),
        )
    return None


def _moved(rank: int, axis: int, to: int) -> list[int]:
    order = [other for other in range(rank) if other != axis]
    order.insert(to, axis)
    return order


def _inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _gather_by_iota(b: Sweep, op: GatherOp) -> SSAValue | None:
    if (walk := _find_walk(b, op, op.source)) is None:
        return None
    table = b.slice(op.source, walk.table_axis, 0, walk.length)
    if not walk.indices:
        iota = op.indices[0]
        return b.broadcast(table, op.shape, sorted(op.axis + a for a in repeated_axes(iota)))
    selection = _gather(b, op, b.permute(table, walk.table_order), walk.indices, walk.axis)
    return b.permute(selection, _inverse(walk.selection_order))


def _scatter_by_iota(b: Sweep, op: ScatterOp) -> SSAValue | None:
    if (walk := _find_walk(b, op, op.base)) is None:
        return None
    if walk.indices:
        base = b.permute(op.base, walk.table_order)
        updates = b.permute(op.updates, walk.selection_order)
        table = _scatter(b, op, base, walk.indices, updates, walk.axis)
        return b.permute(table, _inverse(walk.table_order))
    is_into_zeros = op.kind == "add" and constant_value(op.base) == 0
    if repeats := sorted(op.axis + axis for axis in repeated_axes(op.indices[0])):
        if not _can_sum_first(op):
            return None
        total = b.reduce("add", op.updates, repeats)
        return total if is_into_zeros else b.apply("add", op.base, total)
    if op.kind == "last" or is_into_zeros:
        return op.updates
    return b.apply({"max": "maximum", "min": "minimum"}.get(op.kind, op.kind), op.base, op.updates)


def _can_sum_first(op: ScatterOp) -> bool:
    """Half types would round twice, and a maximum of maxima would share ties unequally."""
    return op.kind == "add" and not op.dtype.is_half


def _gather_by_repeats(b: Sweep, op: GatherOp) -> SSAValue | None:
    if not (axes := repeated_entry_axes(op.indices)):
        return None
    small = _gather(b, op, op.source, [core(b, index, axes) for index in op.indices], op.axis)
    return b.broadcast(small, op.shape, sorted(op.axis + axis for axis in axes))


def _scatter_by_repeats(b: Sweep, op: ScatterOp) -> SSAValue | None:
    axes = repeated_entry_axes(op.indices)
    if not _can_sum_first(op):
        axes &= unit_axes(shape_of(op.indices[0]))
    if not axes:
        return None
    summed = [op.axis + axis for axis in axes]
    if _can_sum_first(op):
        updates = b.reduce("add", op.updates, summed)
    else:
        updates = b.reshape(op.updates, without(shape_of(op.updates), summed))
    return _scatter(b, op, op.base, [core(b, i, axes) for i in op.indices], updates, op.axis)


def _regrouped(op: IndexedOp, table: SSAValue, shape: Shape) -> tuple[Shape, Shape, int] | None:
    """The table's shape, the indices' shape and the axis that would give a selection of `shape`."""
    whole, end = shape_of(table), op.axis + len(op.indices)
    outer, features, entries = whole[: op.axis], whole[end:], shape_of(op.indices[0])
    if 0 in shape:
        return None
    starts = [k for k in range(len(shape) + 1) if product(shape[:k]) == product(outer)]
    stops = [k for k in range(len(shape) + 1) if product(shape[k:]) == product(features)]
    if not starts or not stops or starts[0] > stops[-1]:
        return None
    # Axes of size 1 could go to either side: the table keeps those that it has.
    start = op.axis if shape[: op.axis] == outer else starts[0]
    stop = len(shape) - len(features)
    if shape[stop:] != features or stop < start:
        stop = stops[-1]
    # Merging the axes of a broadcast index would write it out in full.
    if stop < start or (shape[start:stop] != entries and any(map(repeated_axes, op.indices))):
        return None
    return (
        replaced(shape, start, *whole[op.axis : end], count=stop - start),
        shape[start:stop],
        start,
    )


def _reshape_of_gather(b: Sweep, op: ReshapeOp) -> SSAValue | None:
    """Reshape the table and the indices instead, which are smaller and often views already."""
    gather = op.source.owner
    if not isinstance(gather, GatherOp) or not b.is_only_use(op.source):
        return None
    if (found := _regrouped(gather, gather.source, op.shape)) is None:
        return None
    table, entries, axis = found
    indices = [b.reshape(index, entries) for index in gather.indices]
    return _gather(b, gather, b.reshape(gather.source, table), indices, axis)


def _scatter_of_reshape(b: Sweep, op: ScatterOp) -> SSAValue | None:
    view = op.updates.owner
    if not isinstance(view, ReshapeOp):
        return None
    if (found := _regrouped(op, op.base, shape_of(view.source))) is None:
        return None
    table, entries, axis = found
    indices = [b.reshape(index, entries) for index in op.indices]
    return b.reshape(
        _scatter(b, op, b.reshape(op.base, table), indices, view.source, axis), op.shape
    )


def _scatters_into_zeros(b: Sweep, value: SSAValue) -> list[ScatterAddOp]:
    """The chain of scatter-adds that builds `value` from zeros and nothing else, first to last."""
    chain: list[ScatterAddOp] = []
    while isinstance(value.owner, ScatterAddOp) and b.is_only_use(value) and len(chain) < REACH:
        chain.insert(0, value.owner)
        value = value.owner.base
    return chain if constant_value(value) == 0 else []


def _sum_of_scatter(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    left, right = op.inputs
    for total, other in [(left, right), (right, left)][: 2 if op.function == "add" else 1]:
        if chain := _scatters_into_zeros(b, other):
            for step in chain:
                updates = step.updates if op.function == "add" else b.apply("neg", step.updates)
                total = _scatter(b, step, total, step.indices, updates, step.axis)
            return total
    return None


def _sum_of_viewed_scatters(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    """The rules above leave views on scatters, which must not keep them from joining."""
    left, right = (value.owner for value in op.inputs)
    if not isinstance(left, PermuteOp | ReshapeOp) or not isinstance(right, type(left)):
        return None
    is_alike = left.source.type == right.source.type and left.properties == right.properties
    if not is_alike or not any(
        b.is_only_use(view.result) and _scatters_into_zeros(b, view.source)
        for view in (left, right)
    ):
        return None
    total = b.apply(op.function, left.source, right.source)
    return (
        b.permute(total, left.order) if isinstance(left, PermuteOp) else b.reshape(total, op.shape)
    )


RULES: list[Rule] = [
    (IndexedOp, _no_entries),
    (IndexedOp, _narrow_indices),
    (GatherOp, _gather_by_iota),
    (ScatterOp, _scatter_by_iota),
    (GatherOp, _gather_by_repeats),
    (ScatterOp, _scatter_by_repeats),
    (ReshapeOp, _reshape_of_gather),
    (ScatterOp, _scatter_of_reshape),
    *((ELEMENTWISE[function], _sum_of_scatter) for function in ("add", "sub")),
    *((ELEMENTWISE[function], _sum_of_viewed_scatters) for function in ("add", "sub")),
]
