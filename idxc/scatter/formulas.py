"""What each function of torch_scatter computes, as IR over a `Grouping`.

Each takes `src`, and `out` (or None) to start from. Half types are widened and round once.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from idxc.dialects.dtypes import BOOL, F32, I64
from idxc.dialects.types import dtype_of, shape_of
from idxc.scatter.grouping import Grouping


def _wide(g: Grouping, value: SSAValue) -> SSAValue:
    return g.b.cast(value, dtype_of(value).computed)


def _accumulate(kind: str, g: Grouping, src: SSAValue, out: SSAValue | None) -> list[SSAValue]:
    return [g.trim(g.reduce(kind, src, out))]


def _total(g: Grouping, values: SSAValue, out: SSAValue | None) -> SSAValue:
    return g.reduce("add", values, None if out is None else g.b.cast(out, dtype_of(values)))


def _mean(g: Grouping, src: SSAValue, out: SSAValue | None) -> list[SSAValue]:
    b, dtype = g.b, dtype_of(src)
    total = _total(g, b.cast(src, dtype.computed if dtype.is_float else I64), out)
    count = b.cast(b.apply("maximum", g.counts(), 1), dtype_of(total))
    return [g.trim(b.cast(b.apply("div" if dtype.is_float else "floordiv", total, count), dtype))]


def _extreme(
    kind: str, g: Grouping, src: SSAValue, out: SSAValue | None, with_arg: bool, with_gradient: bool
) -> list[SSAValue]:
    """The first entry that beats all the others, and `out`, wins, and alone gets the gradient."""
    b, dtype = g.b, dtype_of(src)
    identity, still = dtype.identity(kind), b.apply("stop_gradient", src)
    start = g.table_of(identity, dtype) if out is None else b.apply("stop_gradient", out)
    best = g.reduce(kind, still, start)

    def differs(a: SSAValue, c: SSAValue) -> SSAValue:
        """NaN wins, so it must count as equal to itself."""
        is_number = b.apply("or", b.apply("eq", a, a), b.apply("eq", c, c))
        return b.apply("and", b.apply("ne", a, c), is_number)

    nobody = g.entry_count
    places = b.apply("select", differs(still, g.spread(best)), nobody, g.positions())
    is_won = differs(best, start)
    arg = b.apply("select", is_won, g.reduce("min", places), nobody)
    if with_gradient and dtype.is_float:
        is_winner = b.apply("eq", g.positions(), g.spread(arg))
        best = g.reduce("add", b.apply("select", is_winner, src, 0))
        value = best if out is None else b.apply("select", is_won, best, out)
    else:
        value = b.apply("select", is_won, best, 0) if out is None else best
    return [g.trim(value), g.trim(arg)] if with_arg else [g.trim(value)]


def _std(g: Grouping, src: SSAValue, out: SSAValue | None, unbiased: float) -> list[SSAValue]:
    b, dtype = g.b, dtype_of(src) if dtype_of(src).is_float else F32
    values, counts = b.cast(src, dtype.computed), g.counts()

    def at_least_one(count: SSAValue) -> SSAValue:
        return b.cast(b.apply("maximum", count, 1), dtype.computed)

    mean = b.apply("div", g.reduce("add", values), at_least_one(counts))
    deviation = b.apply("sub", values, g.spread(mean))
    squares = _total(g, b.apply("mul", deviation, deviation), out)
    freedom = at_least_one(b.apply("sub", counts, int(unbiased)))
    variance = b.apply("div", squares, b.apply("add", freedom, 1e-6))
    # The root's slope is infinite at zero, where `torch.std` too takes the gradient to be zero.
    is_flat = b.apply("eq", variance, 0)
    root = b.apply("sqrt", b.apply("select", is_flat, 1, variance))
    return [b.cast(b.apply("select", is_flat, 0, root), dtype)]


def _peaks(g: Grouping, values: SSAValue) -> SSAValue:
    return g.reduce("max", g.b.apply("stop_gradient", values))


def _softmax(g: Grouping, src: SSAValue, out: None) -> list[SSAValue]:
    b, values = g.b, _wide(g, src)
    weights = b.apply("exp", b.apply("sub", values, g.spread(_peaks(g, values))))
    return [b.cast(b.apply("div", weights, g.spread(g.reduce("add", weights))), dtype_of(src))]


def _log_softmax(g: Grouping, src: SSAValue, out: None, eps: float) -> list[SSAValue]:
    b, values = g.b, _wide(g, src)
    centred = b.apply("sub", values, g.spread(_peaks(g, values)))
    scale = b.apply("log", b.apply("add", g.reduce("add", b.apply("exp", centred)), eps))
    return [b.cast(b.apply("sub", centred, g.spread(scale)), dtype_of(src))]


def _logsumexp(g: Grouping, src: SSAValue, out: SSAValue | None, eps: float) -> list[SSAValue]:
    b, values = g.b, _wide(g, src)
    peak, start = _peaks(g, values), None if out is None else _wide(g, out)
    is_empty = b.apply("eq", peak, float("-inf"))
    if start is not None:
        peak = b.apply("maximum", peak, b.apply("stop_gradient", start))
    shift = b.apply("select", b.apply("lt", b.apply("abs", peak), float("inf")), peak, 0)
    terms = b.apply("exp", b.apply("sub", values, g.spread(shift)))
    total = _total(
        g, terms, None if start is None else b.apply("exp", b.apply("sub", start, shift))
    )
    logarithm = b.apply("log", b.apply("select", is_empty, 1, b.apply("add", total, eps)))
    result = b.apply(
        "select", is_empty, 0 if start is None else start, b.apply("add", logarithm, shift)
    )
    return [b.cast(result, dtype_of(src))]


def _gather(g: Grouping, src: SSAValue, out: SSAValue | None) -> list[SSAValue]:
    """Entries that no segment covers keep the value of `out`, or else are zero."""
    selected = g.spread(g.pad(src))
    if out is None:
        return [selected]
    is_covered = g.spread(g.pad(g.b.constant(1, shape_of(src), BOOL)))
    return [g.b.apply("select", is_covered, selected, out)]


FORMULAS: dict[str, Callable[..., Any]] = {
    "sum": partial(_accumulate, "add"),
    "mul": partial(_accumulate, "mul"),
    "mean": _mean,
    "min": partial(_extreme, "min"),
    "max": partial(_extreme, "max"),
    "std": _std,
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "gather": _gather,
}
