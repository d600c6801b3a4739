"""The bins of values. A binary search has no branches, but a gather for each bit of the place."""

from __future__ import annotations

import math

import torch

from idxc.dialects.dtypes import F64, I64
from idxc.errors import UnsupportedError
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Term, apply, where
from idxc.runtime.dtypes import dtype_for

MAX_COMPARED = 8  # so few edges are all compared, in vectors


def _search(call: Call, edges: Term, values: Term, is_right: bool) -> Term:
    """How many edges come before each value. As in eager, a NaN comes after them all."""
    count = edges.shape[-1]
    if not isinstance(count, int):
        raise UnsupportedError("the count of its edges is not fixed")
    common = dtype_for(torch.result_type(*call.fakes[:2]))
    edges, values = edges.to(common), values.to(common)

    def precedes(edge: Term) -> Term:
        return ~(edge > values) if is_right else ~(edge >= values)

    found = values.filled(0, I64)
    if count <= MAX_COMPARED:
        for k in range(count):
            edge = edges.slice(edges.rank - 1, k, 1)
            found += precedes(edge if edges.rank > 1 else edge.reshape([])).to(I64)
        return found
    # The answer lies from `found` to `found + count`.
    while count:
        half = max(count // 2, 1)
        probe = found + (half - 1)
        if edges.rank > 1:
            selection = Selection.per_element(edges.rank - 1, probe, call.origin)
        else:
            selection = Selection.along(edges.shape, 0, probe, call.origin)
        found = where(precedes(selection.gather(edges)), apply("add", found, half), found)
        count -= half
    return found


@rule("searchsorted.Tensor", OpClass.OTHER)
def searchsorted(
    call: Call, edges: Term, values: Term, _: bool, right: bool, side: str, sorter: Term | None
) -> Term:
    if sorter is not None:
        edges = Selection.per_element(edges.rank - 1, sorter, call.origin).gather(edges)
    return _search(call, edges, values, right or side == "right")


@rule("bucketize.Tensor", OpClass.OTHER)
def bucketize(call: Call, values: Term, edges: Term, _: bool, right: bool) -> Term:
    return _search(call, edges, values, right)


@rule("histc", OpClass.OTHER)
def histc(call: Call, x: Term, bins: int, least: float, most: float) -> Term:
    """Eager's arithmetic decides the bin of a value on an edge."""
    is_fixed = all(type(number) in (int, float) for number in (bins, least, most))
    if not (is_fixed and bins > 0 and -math.inf < least < most < math.inf) or x.dtype.is_half:
        raise UnsupportedError("its bins are not fixed, or its type is a half one")
    x = x.detached().flatten()
    x = x if x.dtype.is_float else x.to(F64)
    is_counted = (x >= least) & (x <= most)
    width = x.filled(most) - x.filled(least)
    place = where(is_counted, (x - least) * bins / width, 0).to(I64)
    rows = Selection.along(call.shape, 0, apply("minimum", place, bins - 1), call.origin)
    return rows.scatter("add", call.full(0, call.shape, I64), is_counted.to(I64)).to(call.dtype)
