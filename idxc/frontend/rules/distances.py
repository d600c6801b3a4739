"""`cdist`, which torch makes one of two ops. The differences are fused, and never written."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from idxc.frontend.rules.products import matmul
from idxc.frontend.rules.reductions import INFINITY, vector_norm
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Term, apply, where

MAX_SUBTRACTED = 4  # coordinates; with more, a GEMM is faster


def _differences(a: Term, b: Term) -> Term:
    return a.unsqueeze(a.rank - 1) - b.unsqueeze(b.rank - 2)


@rule("_cdist_forward", OpClass.OTHER)
def distances(call: Call, a: Term, b: Term, order: float, *_: Any) -> Term:
    if a.shape[-1] == 0:
        return call.full(0)
    gaps = _differences(a, b)
    return vector_norm(replace(call, shapes=[gaps.shape[:-1]]), gaps, order, [-1])


@rule("_euclidean_dist", OpClass.OTHER)
def euclidean(call: Call, a: Term, b: Term) -> Term:
    if a.shape[-1] in range(MAX_SUBTRACTED + 1):
        return distances(call, a.widened(), b.widened(), 2)
    a, b, last = a.widened(), b.widened().moved(b.rank - 1, b.rank - 2), a.rank - 1
    lengths = (a * a).reduce("add", [last], keep=True) + (b * b).reduce("add", [last - 1], True)
    squares = lengths - matmul(a, b) * 2
    return where(squares <= 0, 0, apply("sqrt", where(squares <= 0, 1, squares)))


@rule("_cdist_backward", OpClass.OTHER)
def distances_backward(call: Call, g: Term, a: Term, b: Term, order: float, lengths: Term) -> Term:
    gaps, g, lengths = _differences(a, b), g.unsqueeze(g.rank), lengths.unsqueeze(g.rank)
    signs, sizes = (gaps > 0).to(g.dtype) - (gaps < 0).to(g.dtype), apply("abs", gaps)
    if order in (0, 1):
        slopes = signs * order
    elif order == INFINITY:
        slopes = where(sizes.equals(lengths), signs, 0)
    else:
        divisor = where(lengths.equals(0), 1, lengths)
        shares = where(gaps.equals(0), 1, sizes) / divisor
        slopes = gaps / divisor if order == 2 else signs * apply("pow", shares, order - 1)
    return (g * slopes).reduce("add", [gaps.rank - 2])
