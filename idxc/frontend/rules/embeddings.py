"""Embeddings, bags of them, and their backward ops."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from idxc.dialects.dtypes import F64, I64
from idxc.dialects.lookup import SparseLookupOp
from idxc.dialects.sizes import Dim, Shape
from idxc.dialects.types import tensor_type
from idxc.errors import UnsupportedError
from idxc.frontend.rules.indexing import check_index_type
from idxc.frontend.rules.registry import Call, OpClass, check, rule
from idxc.frontend.rules.segments import segment_ids
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Term, apply, concat, where, with_gradient_of

INDEXING = OpClass.INDEXING
_SUM, _MEAN, _MAX = range(3)


def _rows(call: Call, table: Shape, indices: Term) -> Selection:
    check(len(table) == 2, f"the weight must have rank 2, but has rank {len(table)}")
    return Selection.along(table, 0, check_index_type(indices), call.origin).in_order()


def _column(x: Term) -> Term:
    return x.unsqueeze(x.rank)


def _frequency_scale(rows: Selection, like: Term) -> Term:
    return 1 / apply("maximum", rows.counts(like.shape), 1).to(like.dtype)


def _look_up(call: Call, weight: Term, indices: Term, by_frequency: bool, padding: Dim) -> Term:
    rows = _rows(call, weight.shape, indices)
    if call.has_sparse_gradient:
        fields = {"table": weight.dense(), "ids": indices.dense(), "origin": call.origin}
        kind = tensor_type(rows.frame, weight.dtype)
        lookup = SparseLookupOp.make(kind, padding=padding, **fields)
        return Term.of(call.builder, call.builder.insert(lookup))
    if by_frequency:
        wide = weight.widened()
        return rows.gather(with_gradient_of(wide, wide, _frequency_scale(rows, wide))).to(
            weight.dtype
        )
    return rows.gather(weight)


@rule("embedding", INDEXING)
def embedding(
    call: Call, weight: Term, indices: Term, padding: Dim, by_frequency: bool, sparse: bool
) -> Term:
    rows = _look_up(call, weight, indices, by_frequency, padding)
    if padding == -1 or call.has_sparse_gradient:
        return rows
    return where(_column(indices.equals(padding)), rows.detached(), rows)


@rule("embedding_dense_backward", INDEXING)
def embedding_backward(
    call: Call, grad: Term, indices: Term, height: Dim, padding: Dim, by_frequency: bool
) -> Term:
    rows = _rows(call, call.shape, indices)
    grad = grad.widened() if by_frequency else grad
    if padding != -1:
        grad = where(_column(indices.equals(padding)), 0, grad)
    total = rows.scatter("add", call.full(0, dtype=grad.dtype), grad)
    return total * _frequency_scale(rows, total) if by_frequency else total


@rule("embedding_renorm", INDEXING)
def embedding_renorm(call: Call, weight: Term, indices: Term, limit: float, order: float) -> Term:
    rows = Selection.along(weight.shape, 0, check_index_type(indices), call.origin, wrap=True)
    wide = weight.widened()
    powers = apply("pow", apply("abs", wide), order).reduce("add", [1], keep=True)
    largest = apply("abs", wide).reduce("max", [1], keep=True)
    norms = largest if order == float("inf") else apply("pow", powers, 1 / order)
    return where(
        (rows.counts(weight.shape) > 0) & (norms > limit), wide * (limit / (norms + 1e-7)), wide
    )


@dataclass(frozen=True)
class _Bags:
    """Runs of the indices. Where the offsets are evenly spaced, a bag is a row of a matrix."""

    call: Call
    count: Dim
    width: Dim | None
    ids: Term
    lengths: Term

    @staticmethod
    def of(call: Call, offsets: Term, count: Dim, entries: Dim) -> _Bags:
        width = offsets.spacing
        if width is not None and width * count == entries:
            ids = call.iota([count, width], 0).flatten()
            return _Bags(call, count, width, ids, call.full(width, [count], I64))
        # The last bag runs to the end, also where its end is given.
        starts = check_index_type(offsets).slice(0, 0, count)
        bounds = concat([starts, call.full(entries, [1], starts.dtype)], 0)
        lengths = (bounds.slice(0, 1, count) - starts).to(I64)
        return _Bags(call, count, None, segment_ids(call, bounds, entries), lengths)

    def reduce(self, kind: str, rows: Term) -> Term:
        if self.width is not None:
            return rows.reshape((self.count, self.width, *rows.shape[1:])).reduce(kind, [1])
        base = self.call.full(rows.dtype.identity(kind), (self.count, *rows.shape[1:]), rows.dtype)
        return self._selection(base).scatter(kind, base, rows)

    def spread(self, values: Term) -> Term:
        if self.width is not None:
            repeated = values.unsqueeze(1).expand((self.count, self.width, *values.shape[1:]))
            return repeated.reshape((self.count * self.width, *values.shape[1:]))
        return self._selection(values).gather(values)

    def _selection(self, table: Term) -> Selection:
        return Selection.along(table.shape, 0, self.ids, self.call.origin).in_order()

    def sizes(self, indices: Term, padding: Dim) -> Term:
        return (
            self.lengths if padding == -1 else self.reduce("add", indices.differs(padding).to(I64))
        )


def _fitted(call: Call, x: Term, number: int) -> Term:
    """A side result in the shape that torch gives it, which differs by device and mode."""
    shape = call.shapes[number]
    if x.rank != len(shape) or 0 in shape:
        return call.full(0, shape, call.dtypes[number])
    return call.full(0, shape, x.dtype).updated(x, 0, 0)


@rule("_embedding_bag _embedding_bag_forward_only", INDEXING)
def embedding_bag(
    call: Call,
    weight: Term,
    indices: Term,
    offsets: Term,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    sample_weights: Term | None,
    include_last_offset: bool,
    padding: Dim,
) -> list[Term]:
    indices = indices.flatten()
    if call.shape[0] == 0:  # With no bags, eager reads no index.
        indices = indices.slice(0, 0, 0)
        sample_weights = sample_weights and sample_weights.flatten().slice(0, 0, 0)
    bags = _Bags.of(call, offsets, call.shape[0], indices.shape[0])
    rows = _look_up(call, weight, indices, by_frequency, padding)
    sizes = bags.sizes(indices, padding)
    if sample_weights is not None:
        rows = rows.widened() * _column(sample_weights.flatten().widened())
    if padding != -1:
        rows = where(_column(indices.equals(padding)), float("-inf") if mode == _MAX else 0, rows)
    winners, last = sizes, indices.shape[0]
    entries = _column(call.iota([last], 0))
    if include_last_offset and mode == _SUM and padding == -1 and weight.dtype != F64:
        # Only here does eager stop at the last offset. Otherwise the last bag runs to the end.
        is_inside = entries < offsets.at(0, bags.count).to(I64)
        rows = rows if bags.width is not None else where(is_inside, rows, 0)
    if mode == _MAX:
        real = entries if padding == -1 else where(_column(indices.equals(padding)), last, entries)
        # Eager keeps a bag's first value until it meets a greater one, so a later NaN is skipped.
        is_later = entries > bags.spread(bags.reduce("min", real))
        keys = where(rows.is_nan() & is_later, float("-inf"), rows)
        top = bags.reduce("max", keys)
        wins = keys.equals(bags.spread(top)) | keys.is_nan()
        first = bags.reduce("min", where(wins, real, last))
        chosen = where(entries.equals(bags.spread(first)), rows, 0)
        top = with_gradient_of(top, bags.reduce("add", chosen))
        # An empty bag's winner is row 0, which is read from one more entry at the end.
        listed = concat([indices, call.full(0, [1], indices.dtype)], 0)
        winners = Selection.along(
            listed.shape, 0, apply("minimum", first, last), call.origin
        ).gather(listed)
        result = where(_column(sizes > 0), top, 0)
    elif mode == _MEAN:
        total = bags.reduce("add", rows.widened())
        result = total / _column(apply("maximum", sizes, 1).to(total.dtype))
    else:
        result = bags.reduce("add", rows)
    return [result, _fitted(call, bags.ids, 1), _fitted(call, sizes, 2), _fitted(call, winners, 3)]


def _bag_gradient(
    call: Call,
    bags: _Bags,
    grad: Term,
    indices: Term,
    winners: Term,
    by_frequency: bool,
    mode: int,
    sample_weights: Term | None,
    padding: Dim,
) -> Term:
    sizes = _column(bags.sizes(indices, padding))
    if mode == _MAX:
        elements = Selection.per_element(0, apply("maximum", winners, 0), call.origin)
        return elements.scatter("add", call.full(0), where(sizes > 0, grad, 0))
    if mode == _MEAN:
        grad = grad.widened() / apply("maximum", sizes, 1).to(grad.dtype.computed)
    rows = bags.spread(grad)
    if sample_weights is not None:
        rows = rows.widened() * _column(sample_weights.flatten().widened())
    if bags.width is not None:
        indices = indices.reshape([bags.count, bags.width])
        rows = rows.reshape((*indices.shape, rows.shape[1]))
    return embedding_backward(call, rows, indices, call.shape[0], padding, by_frequency)


@rule("_embedding_bag_backward", INDEXING)
def embedding_bag_backward(
    call: Call, grad: Term, indices: Term, offsets: Term, *rest: Any
) -> Term:
    _, _, winners, _, by_frequency, mode, sparse, *options = rest
    if sparse:
        raise UnsupportedError("the gradient is a sparse tensor")
    indices = indices.flatten()
    bags = _Bags.of(call, offsets, grad.shape[0], indices.shape[0])
    return _bag_gradient(call, bags, grad, indices, winners, by_frequency, mode, *options)


@rule("_embedding_bag_dense_backward", INDEXING)
def embedding_bag_dense_backward(
    call: Call, grad: Term, indices: Term, ids: Term, sizes: Term, winners: Term, _: Dim, *rest: Any
) -> Term:
    bags = _Bags(call, grad.shape[0], None, ids, sizes.slice(0, 0, grad.shape[0]))
    return _bag_gradient(call, bags, grad, indices.flatten(), winners, *rest)


@rule("_embedding_bag_per_sample_weights_backward", INDEXING)
def sample_weights_backward(
    call: Call, grad: Term, weight: Term, indices: Term, offsets: Term, *rest: Any
) -> Term:
    padding, indices = rest[-1], indices.flatten()
    bags = _Bags.of(call, offsets, grad.shape[0], indices.shape[0])
    rows = _rows(call, weight.shape, indices).gather(weight)
    dots = (bags.spread(grad).widened() * rows.widened()).reduce("add", [1])
    return dots if padding == -1 else where(indices.equals(padding), 0, dots)
