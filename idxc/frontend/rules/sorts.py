"""Sorts. Their values are gathered, and so have a gather's derivatives."""

from __future__ import annotations

from idxc.dialects.dtypes import BOOL, I64, U8
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim
from idxc.frontend.rules.registry import Call, OpClass, axis_of, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Term


def argsort(x: Term, axis: int, kept: Dim, *manner: bool) -> Term:
    """`manner` says whether it is descending, and whether unstable."""
    shape = replaced(x.shape, axis, kept)
    if x.shape[axis] == 1 or kept == 0:
        return Term.iota(x.builder, shape, axis)
    axes = [*(other for other in x.axes if other != axis), axis]
    keys = (x.to(U8) if x.dtype == BOOL else x.detached()).over(axes)
    return Term.placed(x.builder, x.builder.argsort(keys, kept, *manner), axes, shape)


def _sorted(call: Call, x: Term, dim: int, *manner: bool) -> list[Term]:
    if not x.rank:
        return [x, call.full(0, dtype=I64)]
    axis = axis_of(dim, x.rank)
    order = argsort(x, axis, call.shape[axis], *manner)
    return [Selection.per_element(axis, order, call.origin).gather(x), order]


@rule("sort", OpClass.OTHER)
def sort(call: Call, x: Term, dim: int, descending: bool) -> list[Term]:
    return _sorted(call, x, dim, descending)


@rule("sort.stable", OpClass.OTHER)
def stable_sort(call: Call, x: Term, _: bool, dim: int, descending: bool) -> list[Term]:
    return _sorted(call, x, dim, descending)


@rule("topk", OpClass.OTHER)
def topk(call: Call, x: Term, k: Dim, dim: int, largest: bool, _: bool) -> list[Term]:
    return _sorted(call, x, dim, largest, True)
