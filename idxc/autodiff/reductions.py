"""JVP rules of max, min and products, written once for dense, scattered and planned reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from idxc.autodiff.elementwise import Tangent, add, scale
from idxc.dialects.builder import Builder
from idxc.dialects.indexing import PlanOp, ScatterOp, SegmentReduceOp
from idxc.dialects.shapes import DenseReduceOp
from idxc.dialects.types import dtype_of, shape_of
from idxc.dtypes import I64
from idxc.errors import UnsupportedError
from idxc.sizes import Dim

ReductionOp: TypeAlias = DenseReduceOp | ScatterOp | SegmentReduceOp
NOWHERE = I64.highest


def flat_positions(b: Builder, shape: Sequence[Dim], axes: Sequence[int]) -> SSAValue:
    """Each element's row-major position among `axes`."""
    if not axes:
        return b.constant(0, shape, I64)
    position = b.iota(shape, axes[0])
    for axis in axes[1:]:
        position = b.apply("add", b.apply("mul", position, shape[axis]), b.iota(shape, axis))
    return position


@dataclass(frozen=True)
class Reduction:
    """The pattern by which `op` combines its candidates: a source, or else a base and updates."""

    b: Builder
    op: ReductionOp

    @property
    def candidates(self) -> list[SSAValue]:
        op = self.op
        return [op.source] if isinstance(op, DenseReduceOp) else [op.base, op.updates]

    @property
    def entry_shape(self) -> tuple[Dim, ...]:
        op = self.op
        assert not isinstance(op, DenseReduceOp)
        return shape_of(op.indices[0]) if isinstance(op, ScatterOp) else op.entry_shape

    def reduce(self, kind: str, values: Sequence[Tangent], axis: int | None = None) -> SSAValue:
        """Combine other candidates in the same pattern. `None` stands for zeros."""
        b, op = self.b, self.op
        dtype = next(dtype_of(value) for value in values if value is not None)
        *base, updates = (
            b.constant(0, shape_of(like), dtype) if value is None else value
            for value, like in zip(values, self.candidates, strict=True)
        )
        if isinstance(op, DenseReduceOp):
            return b.reduce(kind, updates, op.axes)
        axis = op.axis if axis is None else axis
        if isinstance(op, SegmentReduceOp):
            return b.segment_reduce(kind, base[0], op.plan, updates, axis)
        return b.scatter(kind, base[0], op.indices, updates, axis, op.wrap, op.origin)

    def spread(self, value: SSAValue, axis: int | None = None) -> list[SSAValue]:
        """For each candidate, the element of `value` that it is reduced into."""
        b, op = self.b, self.op
        if isinstance(op, DenseReduceOp):
            return [b.broadcast(value, shape_of(op.source), op.axes)]
        axis = op.axis if axis is None else axis
        if isinstance(op, ScatterOp):
            return [value, b.gather(value, op.indices, axis, op.wrap, op.origin)]
        plan = op.plan.owner
        if op.index is not None:  # its plan has checked it
            return [value, b.gather(value, [op.index], axis, wrap=True)]
        if not isinstance(plan, PlanOp):
            raise UnsupportedError(
                "cannot differentiate an idx.segment_reduce whose plan is an argument: "
                "name the plan's index with `of`"
            )
        index = b.reshape(plan.index, op.entry_shape)
        return [value, b.gather(value, [index], axis, plan.wrap, plan.origin)]

    def positions(self) -> list[SSAValue]:
        """Numbers that tell apart the candidates of one result."""
        b, op = self.b, self.op
        if isinstance(op, DenseReduceOp):
            return [flat_positions(b, shape_of(op.source), op.axes)]
        axes = range(op.axis, op.axis + len(self.entry_shape))
        return [b.constant(-1, op.shape, I64), flat_positions(b, shape_of(op.updates), axes)]

    def each(self, function: str, *inputs: Sequence[SSAValue] | float) -> list[SSAValue]:
        """An elementwise op on every candidate."""
        return [
            self.b.apply(function, *(i[k] if isinstance(i, Sequence) else i for i in inputs))
            for k in range(len(self.candidates))
        ]

    def count(self, masks: Sequence[SSAValue]) -> SSAValue:
        return self.reduce("add", [self.b.cast(mask, I64) for mask in masks])

    def sum_where(self, masks: Sequence[SSAValue], values: Sequence[Tangent]) -> SSAValue:
        pairs = zip(masks, values, strict=True)
        kept = [None if v is None else self.b.apply("select", mask, v, 0) for mask, v in pairs]
        return self.reduce("add", kept)


def extremum_jvp(r: Reduction, tangents: Sequence[Tangent]) -> SSAValue:
    """The mean tangent of the candidates that tie. A NaN among them is what the result took."""
    b, values, wide = r.b, r.candidates, r.op.dtype.computed
    wins = r.each("or", r.each("eq", values, r.spread(r.op.result)), r.each("ne", values, values))
    ties = b.cast(b.apply("maximum", r.count(wins), 1), wide)
    total = r.sum_where(wins, [None if t is None else b.cast(t, wide) for t in tangents])
    return b.cast(b.apply("div", total, ties), r.op.dtype)


def product_jvp(r: Reduction, tangents: Sequence[Tangent], further: int) -> SSAValue:
    """Right where factors are zero, and so are `further` more derivatives of it."""
    b, wide = r.b, r.op.dtype.computed
    factors = [b.cast(value, wide) for value in r.candidates]
    whole = r.reduce("mul", factors) if r.op.dtype.is_half else r.op.result
    widened = [None if t is None else b.cast(t, wide) for t in tangents]
    return b.cast(_product_jvp(r, factors, whole, widened, further), r.op.dtype)


def _product_jvp(
    r: Reduction,
    factors: Sequence[SSAValue],
    whole: SSAValue,
    tangents: Sequence[Tangent],
    further: int,
) -> SSAValue:
    b, is_zero = r.b, r.each("eq", factors, 0)
    if further == 0:
        # The product of the other factors is a quotient, except at a zero.
        safe = r.each("select", is_zero, 1, factors)
        is_lone = b.apply("eq", r.count(is_zero), 1)
        at_zero = r.spread(b.apply("select", is_lone, r.reduce("mul", safe), 0))
        others = r.each("select", is_zero, at_zero, r.each("div", r.spread(whole), safe))
        return r.reduce("add", [scale(b, *pair) for pair in zip(tangents, others, strict=True)])
    # That misses the higher derivatives at several zeros. So take the first zero out as a factor
    # of its own: what it multiplies then has to be right to one order less.
    positions = r.positions()
    first = r.reduce("min", r.each("select", is_zero, positions, NOWHERE))
    is_first = r.each("eq", positions, r.spread(first))
    zero = b.apply("select", b.apply("eq", first, NOWHERE), 1, r.sum_where(is_first, factors))
    rest = r.each("select", is_first, 1, factors)
    rest_product = r.reduce("mul", rest)
    pairs = zip(is_first, tangents, strict=True)
    rest_tangents = [None if t is None else b.apply("select", mask, 0, t) for mask, t in pairs]
    rest_tangent = _product_jvp(r, rest, rest_product, rest_tangents, further - 1)
    tangent = add(
        b, scale(b, r.sum_where(is_first, tangents), rest_product), scale(b, rest_tangent, zero)
    )
    assert tangent is not None
    return tangent
