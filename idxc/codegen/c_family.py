"""How C and HIP spell scalars and tests. The helpers that these call are in `scalars.h`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from idxc.codegen.printer import StagePrinter
from idxc.codegen.text import packaged_text
from idxc.dialects.dtypes import BF16, BOOL, F16, F32, F64, I8, I16, I32, I64, U8, DType
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.functions import COMBINERS, FUNCTIONS
from idxc.dialects.schedule import IfOp
from idxc.dialects.types import dtype_of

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


def expression(op: ElementwiseOp, operands: Sequence[str], language: str = "c") -> str:
    """The operands must be names or otherwise indivisible, and the value must be assigned to a
    variable of the op's type, which narrows it.
    """
    dtype = dtype_of(op.operands[-1])
    if op.function == "cast":
        return cast(operands[0], dtype, op.dtype)
    return op.FUNCTION.spell(language, operands, dtype)


def write_if(printer: StagePrinter, op: IfOp, test: str, *ending: str) -> None:
    """The lines of `ending` follow the first branch's own."""
    with printer.out.indented(f"if ({test}) {{", "" if op.otherwise else "}"):
        printer.print_block(op.body)
        printer.out.line(*ending)
    if op.otherwise:
        with printer.out.braces("} else"):
            printer.print_block(op.otherwise.block)


def identity(kind: str, dtype: DType) -> str:
    return literal(dtype.identity(kind), dtype)


def combine(kind: str, dtype: DType, earlier: str, later: str) -> str:
    """One step of a reduction."""
    if kind == "last":
        return later
    return FUNCTIONS[COMBINERS[kind]].spell("c", [earlier, later], dtype)
