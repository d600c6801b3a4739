"""How Triton spells types, constants, elementwise functions and reductions."""

from __future__ import annotations

import math
from collections.abc import Sequence

from idxc.dialects.dtypes import BF16, BOOL, F32, I32, I64, U8, DType

_INFIX = {
    **{"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^"},
    **{"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="},
}
# Triton's own exp, log and the rest trade accuracy for speed; torch uses libdevice's.
_LIBDEVICE = (
    *("pow", "fmod", "copysign", "hypot"),
    *("exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "erf", "erfc", "asinh", "acosh"),
)
_COMBINERS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.torch_name}"


def accumulator_type(dtype: DType) -> DType:
    return I32 if dtype.itemsize < 4 else dtype


def literal(value: float) -> str:
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def constant(value: float, dtype: DType) -> str:
    if value == 0 and math.copysign(1, value) < 0:  # `tl.full` would drop the sign
        return f"tl.full([], 0, {type_name(dtype)}) * -1.0"
    return f"tl.full([], {literal(value)}, {type_name(dtype)})"


def cast(text: str, source: DType, dtype: DType) -> str:
    """As in torch, half types go by way of f32, and floats reach integers by way of i64."""
    if source == dtype:
        return text
    if source == BF16:
        return cast(f"from_bf16({text})", F32, dtype)
    if dtype == BOOL:
        return f"({text} != 0)"
    if (source.is_half or dtype.is_half) and F32 not in (source, dtype):
        return cast(cast(text, source, F32), F32, dtype)
    if source.is_float and dtype.is_integer and dtype != I64:
        return cast(cast(text, source, I64), I64, dtype)
    return f"to_bf16({text})" if dtype == BF16 else f"{text}.to({type_name(dtype)})"


def apply(function: str, inputs: Sequence[str], dtype: DType) -> str:
    """`dtype` is that of the last input. Every input is a name or a call."""
    listed, a, b = ", ".join(inputs), inputs[0], inputs[-1]
    if function in _INFIX:
        return f"{a} {_INFIX[function]} {b}"
    if function in _LIBDEVICE:
        return f"libdevice.{function}({listed})"
    match function:
        case "maximum" | "minimum":
            return f"tl.{function}({listed}{', tl.PropagateNan.ALL' * dtype.is_float})"
        case "abs" | "floor":
            return f"tl.{function}({a})"
        case "select":
            return f"tl.where({listed})"
        case "neg":  # Triton negates by subtracting from zero, which never gives -0.0
            return f"{a} * -1.0" if dtype.is_float else f"-{a}"
        case "not":
            return f"{a} == 0" if dtype == BOOL else f"{a} ^ {255 if dtype == U8 else -1}"
        case "div":  # `/` and `tl.sqrt` are approximate in f32
            return f"tl.div_rn({listed})" if dtype == F32 else f"{a} / {b}"
        case "sqrt":
            return f"tl.sqrt_rn({a})" if dtype == F32 else f"tl.sqrt({a})"
        case "sigmoid":
            return apply("div", [constant(1, dtype), f"(1 + libdevice.exp(-{a}))"], dtype)
        case "floordiv" | "rem":
            wide, helper = (
                accumulator_type(dtype),
                "remainder" if function == "rem" else "floor_divide",
            )
            return cast(f"{helper}({cast(a, dtype, wide)}, {cast(b, dtype, wide)})", wide, dtype)
    raise AssertionError(f"Triton has no spelling for {function}")


def combine(kind: str, total: str, term: str, dtype: DType) -> str:
    return apply(_COMBINERS[kind], [total, term], dtype)


def fold(kind: str, text: str, dimension: int, dtype: DType) -> str:
    """Reduce one dimension of a block to length 1."""
    if kind == "add" or (kind in ("max", "min") and not dtype.is_float):
        return f"tl.{'sum' if kind == 'add' else kind}({text}, dim({dimension}), keep_dims=True)"
    helper = {"max": "max_over", "min": "min_over", "mul": "product_over", "last": "only_over"}
    return f"{helper[kind]}({text}, dim({dimension}))"
