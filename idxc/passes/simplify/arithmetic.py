"""Folds constants and identities. `x * 0` and `x - x` stay, since `x` may be NaN, and so does
`x + 0.0`, since `x` may be -0.0.
"""

from __future__ import annotations

import math

import numpy as np
from xdsl.ir import SSAValue

from idxc.dialects.dtypes import BOOL, DType
from idxc.dialects.elementwise import CastOp, ConstantOp, ElementwiseOp, ExtentOp, NoTieOp
from idxc.dialects.indexing import CheckDivisorOp
from idxc.dialects.shapes import BroadcastOp, DenseReduceOp, ReshapeOp, SumOp
from idxc.dialects.types import dtype_of, shape_of
from idxc.passes.simplify.repeats import core, repeated_axes
from idxc.passes.simplify.sweep import Rule, Sweep
from idxc.reference.elements import apply, convert


def constant_value(value: SSAValue) -> float | None:
    return value.owner.value if isinstance(value.owner, ConstantOp) else None


def _inputs_of(value: SSAValue, function: str) -> tuple[SSAValue, ...]:
    op = value.owner
    return op.inputs if isinstance(op, ElementwiseOp) and op.function == function else ()


def _fold(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    constants = [v.owner for v in op.inputs if isinstance(v.owner, ConstantOp)]
    if len(constants) < op.FUNCTION.arity or isinstance(op, NoTieOp):
        return None
    with np.errstate(all="ignore"):
        inputs = [convert(constant.value, constant.dtype) for constant in constants]
        return b.full_like(op.result, apply(op.function, inputs, op.dtype).item())


def _static_extent(b: Sweep, op: ExtentOp) -> SSAValue | None:
    if not isinstance(op.size, int):
        return None
    return b.full_like(op.result, convert(op.size, op.dtype).item())


def _identity_operand(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    if op.FUNCTION.arity != 2:
        return None
    all_ones = op.dtype.highest if op.dtype.kind != "signed" else -1
    on_either_side = {"add": 0, "mul": 1, "or": 0, "xor": 0, "and": all_ones}
    on_the_right = {**on_either_side, "sub": 0, "div": 1, "floordiv": 1, "pow": 1}
    left, right = op.inputs
    for kept, other, identities in ((left, right, on_the_right), (right, left, on_either_side)):
        value = constant_value(other)
        if value is None or value != identities.get(op.function):
            continue
        is_float_zero = op.dtype.is_float and value == 0
        if not is_float_zero or (math.copysign(1, value) < 0) == (op.function == "add"):
            return kept
    return None


def _known_divisor(b: Sweep, op: CheckDivisorOp) -> SSAValue | None:
    return op.divisor if constant_value(op.divisor) else None


def _cheaper_form(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    first, last = op.inputs[0], op.inputs[-1]
    match op.function:
        case "neg" | "not" if inner := _inputs_of(first, op.function):
            return inner[0]
        case "add" | "sub" if negated := _inputs_of(last, "neg"):
            return b.apply("sub" if op.function == "add" else "add", first, negated[0])
        case "add" if negated := _inputs_of(first, "neg"):
            return b.apply("sub", last, negated[0])
        case "pow" if constant_value(last) == 2:
            return b.apply("mul", first, first)
        case "select" if (condition := constant_value(first)) is not None:
            return op.inputs[1] if condition else last
        case "stop_gradient" if not op.dtype.is_float or _inputs_of(first, "stop_gradient"):
            return first
    return None


def _row_mask(mask: SSAValue) -> SSAValue:
    """Without the trailing axes along which it repeats."""
    if isinstance(op := mask.owner, BroadcastOp):
        return op.source if all(axis >= len(shape_of(op.source)) for axis in op.axes) else mask
    return mask


def _masked_again(b: Sweep, op: ElementwiseOp) -> SSAValue | None:
    """Masking rows twice changes nothing, and would hide that their users share one value."""
    if op.function != "select" or (fill := constant_value(op.inputs[2])) is None:
        return None
    mask, value, _ = op.inputs
    source = value.owner.source if isinstance(value.owner, ReshapeOp) else value
    if not (inner := _inputs_of(source, "select")) or _row_mask(inner[0]) is not _row_mask(mask):
        return None
    return value if repr(constant_value(inner[2])) == repr(fill) else None  # -0.0 is not 0.0


def holds_exactly(wide: DType, narrow: DType) -> bool:
    """Whether a cast between these, both floats or both integers, changes no value."""
    if wide.is_float or narrow.is_float:
        return wide.is_float and narrow.is_float and wide.itemsize > narrow.itemsize
    return wide != BOOL and wide.lowest <= narrow.lowest and narrow.highest <= wide.highest


def _cast(b: Sweep, op: CastOp) -> SSAValue | None:
    [source] = op.inputs
    if (inner := _inputs_of(source, "cast")) and holds_exactly(*map(dtype_of, (source, *inner))):
        return b.cast(inner[0], op.dtype)
    return source if dtype_of(source) == op.dtype else None


def _reduce_identities(b: Sweep, op: DenseReduceOp) -> SSAValue | None:
    identity = op.dtype.identity(op.kind)
    return b.full_like(op.result, identity) if constant_value(op.source) == identity else None


def _factor_out_of_sum(b: Sweep, op: SumOp) -> SSAValue | None:
    """Integers only: in floats, `inf * sum([1, -2])` is not `sum([inf, -2 * inf])`."""
    factors = _inputs_of(op.source, "mul")
    if op.dtype.is_float or not factors or not b.is_only_use(op.source):
        return None
    for factor, terms in (factors, factors[::-1]):
        if repeated_axes(factor) >= set(op.axes):
            return b.apply("mul", core(b, factor, op.axes), b.reduce("add", terms, op.axes))
    return None


RULES: list[Rule] = [
    (ElementwiseOp, _fold),
    (ExtentOp, _static_extent),
    (ElementwiseOp, _identity_operand),
    (ElementwiseOp, _cheaper_form),
    (ElementwiseOp, _masked_again),
    (CastOp, _cast),
    (CheckDivisorOp, _known_divisor),
    (DenseReduceOp, _reduce_identities),
    (SumOp, _factor_out_of_sum),
]
