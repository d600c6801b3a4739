"""Works on each piece of a short concatenation, such as a stack of real and imaginary parts.

Joined, the pieces would be the innermost axis, and every lane would compute all of them.
"""

from __future__ import annotations

from functools import reduce

from xdsl.ir import SSAValue

from idxc.dialects.elementwise import CastOp, ElementwiseOp
from idxc.dialects.shapes import ConcatOp, SliceOp, SumOp
from idxc.dialects.types import shape_of
from idxc.passes.simplify.sweep import Rule, Sweep

MAX_PIECES = 4
MAX_DEPTH = 8  # of the elementwise ops after a stack


def _stacked_axis(b: Sweep, value: SSAValue, depth: int = 0) -> int | None:
    """The axis of a stack that this value is computed from, element by element."""
    op = value.owner
    if isinstance(op, ConcatOp):
        is_stack = all(shape_of(piece)[op.axis] == 1 for piece in op.pieces[: MAX_PIECES + 1])
        is_last = all(size == 1 for size in op.shape[op.axis + 1 :])
        return op.axis if is_stack and is_last and len(op.operands) <= MAX_PIECES else None
    if not isinstance(op, ElementwiseOp) or depth == MAX_DEPTH:
        return None
    if op not in b.memo:
        found = (_stacked_axis(b, operand, depth + 1) for operand in op.inputs)
        b.memo[op] = next((axis for axis in found if axis is not None), None)
    axis: int | None = b.memo[op]
    return axis


def _piece_of_elementwise(b: Sweep, op: SliceOp) -> SSAValue | None:
    source = op.source.owner
    if not isinstance(source, ElementwiseOp) or op.shape[op.axis] != 1:
        return None
    if _stacked_axis(b, op.source) != op.axis:
        return None
    pieces = [b.slice(operand, op.axis, op.start, 1) for operand in source.inputs]
    is_cast = isinstance(source, CastOp)
    return b.cast(pieces[0], op.dtype) if is_cast else b.apply(source.function, *pieces)


def _sum_of_stack(b: Sweep, op: SumOp) -> SSAValue | None:
    axis = _stacked_axis(b, op.source)
    if axis is None or axis not in op.axes or op.dtype.is_half:
        return None
    count = shape_of(op.source)[axis]
    assert isinstance(count, int)
    pieces = [b.slice(op.source, axis, k, 1) for k in range(count)]
    return b.reduce("add", reduce(lambda x, y: b.apply("add", x, y), pieces), op.axes)


RULES: list[Rule] = [(SliceOp, _piece_of_elementwise), (SumOp, _sum_of_stack)]
