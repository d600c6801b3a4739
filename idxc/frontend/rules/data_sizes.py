"""Ops whose results have as many rows as their data says. Each binds that size."""

from __future__ import annotations

from typing import Any

from idxc.dialects.dtypes import I64
from idxc.dialects.sizes import Dim, product
from idxc.errors import UnsupportedError
from idxc.frontend.rules.masks import flat_positions, positions
from idxc.frontend.rules.registry import Call, OpClass, axis_of, check, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.sorts import argsort
from idxc.frontend.rules.terms import Term, apply, common_shape, concat, where

MAX_SORT_KEYS = 8


def _rows(call: Call, table: Term, index: Term) -> Term:
    return Selection.along(table.shape, 0, index, call.origin).gather(table)


@rule("nonzero", OpClass.OTHER)
def nonzero(call: Call, x: Term) -> Term:
    columns = positions(call, x, call.shape[0])
    return concat([column.unsqueeze(1) for column in columns], 1) if columns else call.full(0)


@rule("masked_select", OpClass.INDEXING)
def masked_select(call: Call, x: Term, mask: Term) -> Term:
    shape = common_shape([x, mask])
    found = flat_positions(call, mask.expand(shape), call.shape[0])
    return _rows(call, x.expand(shape).flatten(), found)


@rule("masked_scatter", OpClass.INDEXING)
def masked_scatter(call: Call, x: Term, mask: Term, source: Term) -> Term:
    """A spare element serves the places that are not selected."""
    chosen = mask.expand(call.shape).flatten()
    table = concat([call.full(0, [1]), source.flatten()], 0)
    taken = _rows(call, table, where(chosen, chosen.to(I64).cumsum(0), 0))
    return where(mask, taken.reshape(call.shape), x)


@rule("bincount", OpClass.OTHER)
def bincount(call: Call, x: Term, weights: Term | None, least: Dim) -> Term:
    call.symbols.require_binding()
    check(x.rank == 1 and x.dtype.is_integer, "its input must be a vector of integers")
    x = x.to(I64)
    call.symbols.bind(apply("maximum", x.reduce("max", [0]) + 1, least), call.shape[0], call.origin)
    terms = x.filled(1) if weights is None else weights.detached()
    rows = Selection.along(call.shape, 0, x, call.origin)
    return rows.scatter("add", call.full(0), terms.to(call.dtype))


def _runs(call: Call, rows: Term, count: Dim) -> tuple[Term, Term, Term]:
    """The first row of each run of equal ones, the run of each row, and each run's length."""
    length = rows.shape[0]
    place = call.iota([length], 0)
    differs = rows.differs(_rows(call, rows, apply("maximum", place - 1, 0)))
    is_first = differs.reduce("max", range(1, rows.rank)) | place.equals(0)
    firsts = flat_positions(call, is_first, count)
    ends = concat([firsts, call.full(length, [1], I64)], 0).slice(0, 1, count)
    return _rows(call, rows, firsts), is_first.to(I64).cumsum(0) - 1, ends - firsts


def _unique(call: Call, x: Term, dim: int | None, sorts: bool) -> list[Term]:
    call.symbols.require_binding()
    axis = 0 if dim is None else axis_of(dim, x.rank)
    rows = (x.flatten() if dim is None else x.moved(axis, 0)).detached()
    length, width, order = rows.shape[0], product(rows.shape[1:]), None
    if sorts and not (isinstance(width, int) and width <= MAX_SORT_KEYS):
        raise UnsupportedError(f"its slices must have a fixed size of at most {MAX_SORT_KEYS}")
    for column in reversed(range(width)) if sorts and isinstance(width, int) else ():
        by_column = argsort(rows.reshape([length, width]).at(1, column), 0, length)
        order = by_column if order is None else _rows(call, order, by_column)
        rows = _rows(call, rows, by_column)
    values, inverse, counts = _runs(call, rows, call.shape[axis])
    if order is not None:
        places = Selection.along((length,), 0, order, call.origin)
        inverse = places.scatter("add", inverse.filled(0), inverse)
    # Torch gives an empty tensor for a result that was not asked for.
    others = zip((inverse, counts), call.shapes[1:], strict=False)
    return [values.moved(0, axis), *(term.reshape(shape) for term, shape in others)]


@rule("_unique _unique2", OpClass.OTHER)
def unique(call: Call, x: Term, *_: bool) -> list[Term]:
    return _unique(call, x, None, sorts=True)


@rule("unique_dim", OpClass.OTHER)
def unique_dim(call: Call, x: Term, dim: int, *_: bool) -> list[Term]:
    return _unique(call, x, dim, sorts=True)


@rule("unique_consecutive", OpClass.OTHER)
def unique_consecutive(call: Call, x: Term, *options: Any) -> list[Term]:
    return _unique(call, x, options[-1], sorts=False)
