"""JVP rules of max, min and products, written once for dense, scattered and planned reductions."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from xdsl.ir import SSAValue

from idxc.autodiff.elementwise import Tangent, scale
from idxc.dialects.builder import Builder
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.dtypes import I32, I64
from idxc.dialects.elementwise import NoTieOp
from idxc.dialects.indexing import PlanOp, ScatterOp, SegmentReduceOp
from idxc.dialects.shapes import DenseReduceOp, ViewOp
from idxc.dialects.sizes import Dim, is_never_negative, product, total
from idxc.dialects.types import dtype_of, shape_of
from idxc.errors import UnsupportedError

ReductionOp: TypeAlias = DenseReduceOp | ScatterOp | SegmentReduceOp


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
        return b.scatter(kind, base[0], op.indices, updates, axis, *op.manner)

    def spread(self, value: SSAValue, axis: int | None = None) -> list[SSAValue]:
        """For each candidate, the element of `value` that it is reduced into."""
        b, op = self.b, self.op
        if isinstance(op, DenseReduceOp):
            return [b.broadcast(value, shape_of(op.source), op.axes)]
        axis = op.axis if axis is None else axis
        if isinstance(op, ScatterOp):
            return [value, b.gather(value, op.indices, axis, *op.manner)]
        plan = op.plan.owner
        if op.index is not None:  # its plan has checked it
            return [value, b.gather(value, [op.index], axis, wrap=True, ordered=True)]
        if not isinstance(plan, PlanOp):
            raise UnsupportedError(
                "cannot differentiate an idx.segment_reduce whose plan is an argument: "
                "name the plan's index with `of`"
            )
        index = b.reshape(plan.index, op.entry_shape)
        return [value, b.gather(value, [index], axis, plan.wrap, plan.origin, ordered=True)]

    def as_cofactors(
        self, values: Sequence[SSAValue], factors: Sequence[SSAValue]
    ) -> list[SSAValue]:
        """`values`, with the derivatives of the product of each candidate's fellow `factors`."""
        b, shape = self.b, self.op.shape
        lengths = [product(shape_of(value)) for value in values]

        def joined(pieces: Sequence[SSAValue]) -> SSAValue:
            return b.concat([b.reshape(p, [n]) for p, n in zip(pieces, lengths, strict=True)], 0)

        groups = self.spread(flat_positions(b, shape, range(len(shape))))
        value = joined(values)
        fields = {"factors": joined(factors), "groups": joined(groups), "count": product(shape)}
        marked = b.insert(CofactorsOp.make(value.type, value=value, **fields))
        return [
            b.reshape(b.slice(marked, 0, total(lengths[:k]), lengths[k]), shape_of(piece))
            for k, piece in enumerate(values)
        ]

    def each(self, function: str, *inputs: Sequence[SSAValue] | float) -> list[SSAValue]:
        """An elementwise op on every candidate."""
        return [
            self.b.apply(function, *(i[k] if isinstance(i, Sequence) else i for i in inputs))
            for k in range(len(self.candidates))
        ]

    def count(self, masks: Sequence[SSAValue]) -> SSAValue:
        """In i32 where that is sure to hold it: AVX2 cannot convert a vector of i64 to floats."""
        most = total(product(shape_of(mask)) for mask in masks)
        dtype = I32 if is_never_negative(int(I32.highest) - most) else I64
        return self.reduce("add", [self.b.cast(mask, dtype) for mask in masks])

    def sum_where(self, masks: Sequence[SSAValue], values: Sequence[Tangent]) -> SSAValue:
        pairs = zip(masks, values, strict=True)
        kept = [None if v is None else self.b.apply("select", mask, v, 0) for mask, v in pairs]
        return self.reduce("add", kept)


def is_no_tie(value: SSAValue) -> bool:
    op = value.owner
    return is_no_tie(op.source) if isinstance(op, ViewOp) else isinstance(op, NoTieOp)


def extremum_jvp(r: Reduction, tangents: Sequence[Tangent]) -> SSAValue:
    """The mean tangent of the candidates that tie. A NaN among them is what the result took."""
    b, values, wide = r.b, r.candidates, r.op.dtype.computed
    wins = r.each("or", r.each("eq", values, r.spread(r.op.result)), r.each("ne", values, values))
    if len(values) == 2 and is_no_tie(values[0]):
        wins[0] = b.full_like(wins[0], False)
    # Counted in floats, which fill the same vector lanes as the values that they divide.
    ties = b.apply("maximum", r.reduce("add", [b.cast(win, wide) for win in wins]), 1)
    shared = r.sum_where(wins, [None if t is None else b.cast(t, wide) for t in tangents])
    return b.cast(b.apply("div", shared, ties), r.op.dtype)


def product_jvp(r: Reduction, tangents: Sequence[Tangent]) -> SSAValue:
    """The product of the other factors is a quotient, except at a zero."""
    b, wide = r.b, r.op.dtype.computed
    factors = [b.cast(value, wide) for value in r.candidates]
    whole = r.reduce("mul", factors) if r.op.dtype.is_half else r.op.result
    is_zero = r.each("eq", factors, 0)
    safe = r.each("select", is_zero, 1, factors)
    is_lone = b.apply("eq", r.count(is_zero), 1)
    at_zero = r.as_cofactors(
        r.spread(b.apply("select", is_lone, r.reduce("mul", safe), 0)), factors
    )
    others = r.each("select", is_zero, at_zero, r.each("div", r.spread(whole), safe))
    widened = [None if t is None else b.cast(t, wide) for t in tangents]
    terms = [scale(b, *pair) for pair in zip(widened, others, strict=True)]
    return b.cast(r.reduce("add", terms), r.op.dtype)
