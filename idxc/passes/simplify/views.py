"""Shortens chains of views, slices and concatenations, and removes what holds no elements."""

from __future__ import annotations

from bisect import bisect_right
from itertools import accumulate

from xdsl.ir import SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.shapes import (
    BroadcastOp,
    ConcatOp,
    DenseReduceOp,
    PermuteOp,
    ReshapeOp,
    SliceOp,
    UpdateSliceOp,
    ViewOp,
    WindowOp,
)
from idxc.dialects.sizes import Dim, is_never_negative
from idxc.dialects.types import shape_of
from idxc.passes.simplify.repeats import require_window
from idxc.passes.simplify.sweep import REACH, Rule, Sweep


def _empty(b: Sweep, op: IdxOp) -> SSAValue | None:
    return b.full_like(op.result, 0) if 0 in op.shape else None


def _reduce_nothing(b: Sweep, op: DenseReduceOp) -> SSAValue | None:
    if 0 in shape_of(op.source):
        return b.full_like(op.result, op.dtype.identity(op.kind))
    return None if op.axes else op.source


def _permute(b: Sweep, op: PermuteOp) -> SSAValue | None:
    if isinstance(inner := op.source.owner, PermuteOp):
        return b.permute(inner.source, [inner.order[axis] for axis in op.order])
    moved = [axis for axis, dim in zip(op.order, op.shape, strict=True) if dim != 1]
    return b.reshape(op.source, op.shape) if moved == sorted(moved) else None


def _reshape(b: Sweep, op: ReshapeOp) -> SSAValue | None:
    if isinstance(inner := op.source.owner, ReshapeOp):
        return b.reshape(inner.source, op.shape)
    return op.source if op.shape == shape_of(op.source) else None


def _window(op: WindowOp) -> tuple[Dim, Dim, int]:
    """The start, the length and the step."""
    return op.start, shape_of(op.whole_and_part()[1])[op.axis], op.step


def _end(op: WindowOp) -> Dim:
    start, length, step = _window(op)
    return start + (length - 1) * step + 1


def _whole_window(b: Sweep, op: WindowOp) -> SSAValue | None:
    whole, part = op.whole_and_part()
    if isinstance(op, UpdateSliceOp) and 0 in shape_of(part):
        return whole
    if _window(op) == (0, shape_of(whole)[op.axis], 1):
        return part if isinstance(op, UpdateSliceOp) else whole
    return None


def _slice_of_slice(b: Sweep, op: SliceOp) -> SSAValue | None:
    inner = op.source.owner
    if not isinstance(inner, SliceOp) or inner.axis != op.axis:
        return None
    start, step = inner.start + op.start * inner.step, op.step * inner.step
    return _slice_instead(b, [inner, op], inner.source, start, step)


def _slice_instead(
    b: Sweep, skipped: list[WindowOp], source: SSAValue, start: Dim, step: int
) -> SSAValue | None:
    """The last of `skipped` as a slice of `source`, unless that can be seen never to fit."""
    axis, length = skipped[-1].axis, _window(skipped[-1])[1]
    beyond = start + (length - 1) * step - shape_of(source)[axis]
    if is_never_negative(beyond) or is_never_negative(-start - 1):
        return None
    for op in skipped:
        require_window(b, op)
    return b.slice(source, axis, start, length, step)


def _slice_of_update(b: Sweep, op: SliceOp) -> SSAValue | None:
    """Reads what was written to the same window, or else from under writes to other windows."""
    source, skipped = op.source, list[WindowOp]()
    while isinstance(write := source.owner, UpdateSliceOp) and write.axis == op.axis:
        if len(skipped) == REACH:
            return None
        if _window(write) == _window(op):
            return _slice_instead(b, [*skipped, write], write.update, 0, 1)
        gaps = (op.start - _end(write), write.start - _end(op))
        if not any(map(is_never_negative, gaps)):
            break
        source, skipped = write.base, [*skipped, write]
    return _slice_instead(b, [*skipped, op], source, op.start, op.step) if skipped else None


def _slice_of_concat(b: Sweep, op: SliceOp) -> SSAValue | None:
    joined = op.source.owner
    if not isinstance(joined, ConcatOp) or joined.axis != op.axis:
        return None
    if joined not in b.memo:
        lengths = (shape_of(piece)[op.axis] for piece in joined.pieces)
        b.memo[joined] = list(accumulate(lengths, initial=0))
    starts: list[Dim] = b.memo[joined]
    # Starts only grow, so those that provably come no later than the window's come first.
    first = bisect_right(starts, False, key=lambda at: not is_never_negative(op.start - at)) - 1
    if not 0 <= first < len(starts) - 1 or not is_never_negative(op.start - starts[first]):
        return None
    for last in range(first, min(first + REACH, len(starts) - 1)):
        if is_never_negative(starts[last + 1] - _end(op)):
            if last - first == len(starts) - 2 and last > first:
                return None
            covering = b.concat(joined.operands[first : last + 1], op.axis)
            return _slice_instead(b, [op], covering, op.start - starts[first], op.step)
    return None


def _concat(b: Sweep, op: ConcatOp) -> SSAValue | None:
    """One that is only a piece of another is not written by itself first."""
    pieces: list[SSAValue] = []
    for piece in (piece for piece in op.pieces if shape_of(piece)[op.axis] != 0):
        inner = piece.owner
        is_nested = isinstance(inner, ConcatOp) and inner.axis == op.axis and b.is_only_use(piece)
        pieces += inner.pieces if isinstance(inner, ConcatOp) and is_nested else [piece]
    return b.concat(pieces, op.axis) if len(pieces) < 2 or pieces != [*op.pieces] else None


def _unit_broadcast(b: Sweep, op: BroadcastOp) -> SSAValue | None:
    """Once they have stopped moving, new axes of size 1 are a reshape, which never copies."""
    shape = op.shape
    return b.reshape(op.source, shape) if all(shape[axis] == 1 for axis in op.axes) else None


RULES: list[Rule] = [
    *((kind, _empty) for kind in (ViewOp, UpdateSliceOp, ConcatOp, DenseReduceOp, ElementwiseOp)),
    (DenseReduceOp, _reduce_nothing),
    (PermuteOp, _permute),
    (ReshapeOp, _reshape),
    (WindowOp, _whole_window),
    (SliceOp, _slice_of_slice),
    (SliceOp, _slice_of_update),
    (SliceOp, _slice_of_concat),
    (ConcatOp, _concat),
]
LAST_RULES: list[Rule] = [(BroadcastOp, _unit_broadcast), (ReshapeOp, _reshape)]
