"""Reductions over runs of rows, given by lengths or by offsets."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from idxc.dialects.dtypes import I64
from idxc.dialects.sizes import Dim, Shape, product
from idxc.frontend.rules.indexing import check_index_type
from idxc.frontend.rules.masks import repeated_positions
from idxc.frontend.rules.registry import Call, OpClass, axis_of, check, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Operand, Term, apply, concat, where

_KINDS = {"sum": "add", "mean": "add", "prod": "mul", "max": "max", "min": "min"}


def segment_ids(call: Call, offsets: Term, count: Dim) -> Term:
    return Term.of(call.builder, call.builder.segment_ids(offsets.dense(), count, call.origin))


def _prepend_zero(call: Call, x: Term) -> Term:
    return concat([call.full(0, (*x.shape[:-1], 1), x.dtype), x], x.rank - 1)


@rule("repeat_interleave.Tensor", OpClass.INDEXING)
def repeat_interleave(call: Call, repeats: Term, output_size: Dim | None) -> Term:
    if output_size is None:
        call.symbols.require_binding()
    repeats = check_index_type(repeats).flatten()
    return repeated_positions(call, repeats, call.shape[0], output_size is not None)


@dataclass(frozen=True)
class _Segments:
    """The data's rows, flattened up to the axis, and the table of segments that they fall in.

    Offsets need not cover the axis, so each list of segments may get a spare one at both ends.
    """

    rows: Selection
    table: Shape  # flat, with the spare segments
    padded: Shape  # the same, with the data's axes
    axis: int
    spare: int
    lengths: Term  # broadcasts against the result

    @staticmethod
    def of(
        call: Call, data: Term, lengths: Term | None, offsets: Term | None, dim: int, exact: bool
    ) -> _Segments:
        axis, bounds = axis_of(dim, data.rank), offsets or lengths
        check(bounds and bounds.rank == axis + 1, "the axis must be the last of lengths or offsets")
        assert bounds
        outer, count, inner = data.shape[:axis], data.shape[axis], data.shape[axis + 1 :]
        bounds = check_index_type(bounds).to(I64)
        if offsets is None:
            lengths, bounds = bounds, _prepend_zero(call, bounds.cumsum(axis))
        else:
            segments = bounds.shape[axis] - 1
            lengths = bounds.slice(axis, 1, segments) - bounds.slice(axis, 0, segments)
        spare = int(not exact or offsets is not None or axis > 0)
        total = product(outer) * count
        if spare:
            starts = _prepend_zero(call, bounds)
            if axis > 0:
                starts += (call.iota([product(outer)], 0) * count).reshape((*outer, 1))
            bounds = concat([starts.flatten(), call.full(total, [1], I64)], 0)
        padded = (*outer, lengths.shape[axis] + 2 * spare, *inner)
        table = (product(padded[: axis + 1]), *inner)
        rows = Selection.along(table, 0, segment_ids(call, bounds, total), call.origin)
        lengths = lengths.reshape(lengths.shape + (1,) * len(inner))
        return _Segments(rows, table, padded, axis, spare, lengths)

    def reduce(self, kind: str, data: Term, initial: Operand | None = None) -> Term:
        start = data.dtype.identity(kind) if initial is None else initial
        base = Term.full(data.builder, start, self.table, data.dtype)
        if kind in ("max", "min") and base.dtype.is_float:  # the initial value is never a tie
            base = apply("no_tie", base)
        result = self.rows.scatter(kind, base, data.reshape(self.rows.frame)).reshape(self.padded)
        return result.slice(self.axis, self.spare, self.padded[self.axis] - 2 * self.spare)

    def spread(self, values: Term, data: Term) -> Term:
        """Each row's value of its segment, and 0 for a row in none."""
        zeros = Term.full(values.builder, 0, self.padded, values.dtype)
        table = zeros.updated(values, self.axis, self.spare).reshape(self.table)
        return self.rows.gather(table).reshape(data.shape)


def _kind(name: str) -> str:
    name = {"amax": "max", "amin": "min"}.get(name, name)
    check(name in _KINDS, f"the reduction must be one of {', '.join(_KINDS)}, but is {name!r}")
    return _KINDS[name]


@rule("segment_reduce", OpClass.INDEXING)
def segment_reduce(
    call: Call,
    data: Term,
    name: str,
    lengths: Term | None,
    indices: None,
    offsets: Term | None,
    dim: int,
    unsafe: bool,
    initial: Operand | None,
) -> Term:
    segments = _Segments.of(call, data, lengths, offsets, dim, exact=not unsafe)
    if name != "mean":
        return segments.reduce(_kind(name), data.widened() if name == "prod" else data, initial)
    total = segments.reduce("add", data.widened(), initial)
    mean = total / apply("maximum", segments.lengths, 1).to(total.dtype)
    return where(segments.lengths > 0, mean, float("nan")) if initial is None else mean


@rule("_segment_reduce_backward", OpClass.INDEXING)
def segment_reduce_backward(
    call: Call, grad: Term, output: Term, data: Term, name: str, *bounds: Any
) -> Term:
    lengths, offsets, dim, initial = bounds
    segments = _Segments.of(call, data, lengths, offsets, dim, exact=False)
    grad, output, data = grad.widened(), output.widened(), data.widened()
    if name == "mean":
        grad = grad / apply("maximum", segments.lengths, 1).to(grad.dtype)
    if _kind(name) == "add":
        return segments.spread(grad, data)
    if name == "prod":
        is_zero = data.equals(0)
        others = segments.reduce("mul", where(is_zero, 1, data), initial)
        only_zero = segments.reduce("add", is_zero.to(I64)).equals(1)
        at_zero = segments.spread(where(only_zero, grad * others, 0), data)
        return where(is_zero, at_zero, segments.spread(grad * output, data) / data)
    wins = data.equals(segments.spread(output, data)) | data.is_nan()
    ties = apply("maximum", segments.reduce("add", wins.to(grad.dtype)), 1)
    return where(wins, segments.spread(grad / ties, data), 0)
