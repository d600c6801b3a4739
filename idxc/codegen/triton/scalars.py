"""How Triton spells types, constants, casts and reductions."""

from __future__ import annotations

import math

from idxc.dialects.dtypes import BF16, BOOL, F32, I64, DType
from idxc.dialects.functions import COMBINERS, FUNCTIONS


def type_name(dtype: DType) -> str:
    return "tl.int1" if dtype == BOOL else f"tl.{dtype.torch_name}"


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


def combine(kind: str, total: str, term: str, dtype: DType) -> str:
    return FUNCTIONS[COMBINERS[kind]].spell("triton", [total, term], dtype)


def fold(kind: str, text: str, dimension: int, dtype: DType) -> str:
    """Reduce one dimension of a block to length 1."""
    if kind == "add" or (kind in ("max", "min") and not dtype.is_float):
        return f"tl.{'sum' if kind == 'add' else kind}({text}, dim({dimension}), keep_dims=True)"
    helper = {"max": "max_over", "min": "min_over", "mul": "product_over", "last": "only_over"}
    return f"{helper[kind]}({text}, dim({dimension}))"
