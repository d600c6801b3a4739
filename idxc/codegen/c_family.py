"""How C and HIP spell scalars. The helpers that these call are in `scalars.h`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from idxc.codegen.kernel import Node
from idxc.codegen.text import packaged_text
from idxc.dialects.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType
from idxc.dialects.elementwise import COMBINERS

# Half types are held as their bits, and i1 as a byte that is 0 or 1.
C_TYPES = {
    F16: "uint16_t",
    BF16: "uint16_t",
    F32: "float",
    F64: "double",
    BOOL: "uint8_t",
    U8: "uint8_t",
    I8: "int8_t",
    I16: "int16_t",
    I32: "int32_t",
    I64: "int64_t",
}

_INFIX = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "xor": "^",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
}
_ON_INTEGERS = {
    "maximum": "{0} > {1} ? {0} : {1}",
    "minimum": "{0} < {1} ? {0} : {1}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "floordiv": "idx_floordiv({0}, {1})",
    "rem": "idx_rem({0}, {1})",
    "not": "~{0}",
}
_ON_ANY = {"neg": "-{0}", "select": "{0} ? {1} : {2}"}


def scalars_header() -> str:
    return packaged_text("idxc.codegen", "scalars.h")


def literal(value: float, dtype: DType) -> str:
    """A constant of a type that is not a half type."""
    if not dtype.is_float:
        if value == I64.lowest:
            return f"({int(value) + 1}LL - 1)"
        text = f"{int(value)}{'LL' if abs(value) > I32.highest else ''}"
    elif math.isnan(value):
        text = "idx_f32_from_bits(0x7fc00000u)"
    elif math.isinf(value):
        text = f"{'-' * (value < 0)}idx_f32_from_bits(0x7f800000u)"
    elif dtype == F32 and (value == 0 or 1e-37 < abs(value) < 1e38):
        text = f"{float(value)!r}f"
    else:
        text = f"{'(float)' * (dtype == F32)}{float(value)!r}"
    return f"({text})" if text.startswith("-") else text


def cast(text: str, source: DType, result: DType) -> str:
    if source == result:
        return text
    if source.is_half:
        return cast(f"idx_{source.name}_to_f32({text})", F32, result)
    if result.is_half:
        return f"idx_f32_to_{result.name}({cast(text, source, F32)})"
    if result == BOOL:
        return f"({text} != 0)"
    # A negative float has no unsigned value, but its integer part wraps as torch's does.
    through = "(int64_t)" if source.is_float and result.is_integer and result.itemsize < 4 else ""
    return f"({C_TYPES[result]}){through}{text}"


def operation(function: str, dtype: DType, arguments: Sequence[str]) -> str:
    """An elementwise op other than a cast, with a result of `dtype`."""
    if function in _INFIX:
        return f" {_INFIX[function]} ".join(arguments)
    if function in _ON_ANY:
        return _ON_ANY[function].format(*arguments)
    if dtype.is_float:
        return f"idx_{function}_{dtype.name}({', '.join(arguments)})"
    if dtype == BOOL:
        return f"{arguments[0]} ^ 1"
    return _ON_INTEGERS[function].format(*arguments)


def expression(node: Node, arguments: Sequence[str], dtypes: Sequence[DType]) -> str:
    """A constant or an elementwise node. Arguments must be names or otherwise indivisible, and
    the value must be assigned to a variable of the node's type, which narrows it.
    """
    if node.op == "constant":
        return literal(node.value, node.dtype)
    if node.op == "cast":
        return cast(arguments[0], dtypes[0], node.dtype)
    return operation(node.op, node.dtype, arguments)


def combine(kind: str, dtype: DType, earlier: str, later: str) -> str:
    """One step of a reduction."""
    return later if kind == "last" else operation(COMBINERS[kind], dtype, [earlier, later])
