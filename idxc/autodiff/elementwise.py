"""JVP rules of arithmetic. Other functions have theirs in `dialects/functions.py`.

A tangent of `None` is zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.shapes import ViewOp
from idxc.errors import UnsupportedError

Tangent: TypeAlias = SSAValue | None


def add(b: Builder, s: Tangent, t: Tangent) -> Tangent:
    return t if s is None else s if t is None else b.apply("add", s, t)


def scale(b: Builder, t: Tangent, factor: SSAValue) -> Tangent:
    return None if t is None else b.apply("mul", t, factor)


def _subtract(b: Builder, s: Tangent, t: Tangent) -> Tangent:
    return s if t is None else b.apply("neg", t) if s is None else b.apply("sub", s, t)


def constant_value(value: SSAValue) -> float | None:
    op = value.owner
    if isinstance(op, ViewOp):
        return constant_value(op.source)
    return op.value if isinstance(op, ConstantOp) else None


def elementwise_jvp(b: Builder, op: ElementwiseOp, tangents: Sequence[Tangent]) -> Tangent:
    match op.function, tangents:
        case _ if op.FUNCTION.derivatives and not any(op.FUNCTION.derivatives):
            return None
        case "cast", [SSAValue() as t]:
            return b.cast(t, op.dtype)
        case "neg", [t]:
            return _subtract(b, None, t)
        case "add", [s, t]:
            return add(b, s, t)
        case "sub", [s, t]:
            return _subtract(b, s, t)
        case "mul", [s, t]:
            if op.inputs[0] is op.inputs[1]:
                return scale(b, t, b.apply("mul", 2, op.inputs[0]))
            return add(b, scale(b, s, op.inputs[1]), scale(b, t, op.inputs[0]))
        case "select", [_, s, t]:
            return b.apply("select", op.inputs[0], 0 if s is None else s, 0 if t is None else t)
        case "own_backward", _:
            raise UnsupportedError(
                "cannot differentiate the module: it was imported through a "
                "torch.autograd.Function, whose backward it does not hold"
            )
        case "with_slope", [s, t, _]:
            slope = op.inputs[2]
            return add(b, s, t if constant_value(slope) == 1 else scale(b, t, slope))
    # These rules take several steps, so a half type is widened and rounds once.
    wide = op.dtype.computed
    *inputs, result = (b.cast(value, wide) for value in (*op.inputs, op.result))
    tangent = _nonlinear_jvp(
        b, op, inputs, result, [None if t is None else b.cast(t, wide) for t in tangents]
    )
    return None if tangent is None else b.cast(tangent, op.dtype)


def _nonlinear_jvp(
    b: Builder,
    op: ElementwiseOp,
    inputs: Sequence[SSAValue],
    result: SSAValue,
    tangents: Sequence[Tangent],
) -> Tangent:
    f = b.apply
    if op.FUNCTION.derivatives:
        total = None
        for derivative, tangent in zip(op.FUNCTION.derivatives, tangents, strict=True):
            if derivative is not None and tangent is not None:
                total = add(b, total, derivative(f, *inputs, result, tangent))
        return total
    (x, y), (s, t) = inputs, tangents
    if op.function == "div":
        # In this form the transpose divides once.
        numerator = _subtract(b, s, scale(b, t, result))
        assert numerator is not None
        return f("div", numerator, y)
    if op.function == "pow":
        by_base = None if s is None else _power_jvp(b, x, y, constant_value(op.inputs[1]), s)
        if t is None:
            return by_base
        is_flat = f("and", f("eq", x, 0), f("ge", y, 0))
        return add(b, by_base, f("mul", t, f("mul", result, f("log", f("select", is_flat, 1, x)))))
    loses = {"maximum": "lt", "minimum": "gt"}[op.function]
    share = f("select", f("eq", x, y), 0.5, b.full_like(x, 1))
    first, second = (
        None if tangent is None else f("select", f(loses, own, other), 0, f("mul", tangent, share))
        for own, other, tangent in ((x, y, s), (y, x, t))
    )
    return add(b, first, second)


def _power_jvp(b: Builder, x: SSAValue, y: SSAValue, known: float | None, t: SSAValue) -> Tangent:
    """The tangent of `x ** y` along x alone, where y may be a `known` constant."""
    f = b.apply
    if known is None:
        # x ** 0 is flat in x, also where y * x ** (y - 1) would be 0 * inf or 0 * NaN.
        is_singular = f("not", f("gt", f("abs", x), 0))
        lowered = f("select", f("and", is_singular, f("eq", y, 0)), 0, f("sub", y, 1))
        return f("mul", t, f("mul", y, f("pow", x, lowered)))
    if known in (0, 1):
        return t if known else None
    if known == 1.5:
        return f("mul", t, f("mul", known, f("sqrt", x)))
    power = x if known == 2 else f("mul", x, x) if known == 3 else f("pow", x, known - 1)
    return f("mul", t, f("mul", known, power))
