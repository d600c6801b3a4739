"""The type in which a half product is done once it has moved.

A move sums a product's operand first, or adds up its pieces afterwards, in one pass or the other.
Rounding those sums and pieces costs an error of one unit of `|a| @ |b|`. A product as written has
that error only if it rounds an operand first, as under autocast. And in f16 a sum or a piece may
overflow where the whole does not. So only bf16 with a rounded operand stays on the tensor cores.
A bias may cancel the product, so it has to have been rounded too.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import BF16, DType
from idxc.dialects.elementwise import CastOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.shapes import ViewOp
from idxc.dialects.sizes import Dim
from idxc.dialects.types import dtype_of
from idxc.passes.gemm_views import Side

# What f32 costs over a half type: twice the bytes, and at worst the speed of the tensor cores.
MIN_WIDENING_COST, MAX_WIDENING_COST = 2, 16
# Multiply-adds for each element that a GPU moves, at which f32 takes as long as half's traffic.
BALANCED_INTENSITY = 16


def moved_type(op: BmmOp) -> DType:
    may_round = op.dtype == BF16 and any(map(_is_rounded, (op.lhs, op.rhs)))
    may_round &= op.bias is None or _is_rounded(op.bias)
    return op.dtype if may_round else op.dtype.computed


def _is_rounded(value: SSAValue) -> bool:
    while isinstance(value.owner, ViewOp):
        value = value.owner.source
    source = cast_source(value)
    return source is not None and dtype_of(source).itemsize > dtype_of(value).itemsize


def cast_source(value: SSAValue) -> SSAValue | None:
    """What the value was before a cast between a half type and f32, if that is what made it."""
    if not isinstance(value.owner, CastOp):
        return None
    [source] = value.owner.inputs
    return source if dtype_of(source).computed == dtype_of(value).computed else None


def widening_cost(written: DType, moved: DType, depth: Dim, width: Dim) -> int:
    """The time for a row of a `depth` x `width` layer in the moved type, over the written one's."""
    if written == moved:
        return 1
    if not (isinstance(depth, int) and isinstance(width, int)):
        return MAX_WIDENING_COST
    intensity = depth * width // max(depth + width, 1)
    return min(max(intensity // BALANCED_INTENSITY, MIN_WIDENING_COST), MAX_WIDENING_COST)


def converted(build: Builder, side: Side, dtype: DType) -> Side:
    return Side(build.cast(side.value, dtype), side.groups, side.repeats)


def rounded(build: Builder, value: SSAValue, dtype: DType) -> SSAValue:
    """`value` as `dtype` holds it, but in the computed type. Its gradient is not rounded."""
    wide = build.cast(value, dtype.computed)
    if not dtype.is_half or dtype_of(value) == dtype:
        return wide
    held = build.cast(build.cast(value, dtype), dtype.computed)
    return build.apply("with_slope", build.apply("stop_gradient", held), wide, 1)
