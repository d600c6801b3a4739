"""Element types, described once for the compiler and the runtime."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, repr=False)
class DType:
    name: str  # as MLIR spells it
    torch_name: str  # also NumPy's name, except that NumPy has no bfloat16
    itemsize: int
    kind: Literal["float", "signed", "unsigned", "bool"]

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.kind == "float"

    @property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @property
    def is_half(self) -> bool:
        return self.is_float and self.itemsize == 2

    @property
    def computed(self) -> DType:
        """The type in which arithmetic on this one is done."""
        return F32 if self.is_half else self

    @property
    def lowest(self) -> float:
        if self.is_float:
            return float("-inf")
        return -(1 << (8 * self.itemsize - 1)) if self.kind == "signed" else 0

    @property
    def highest(self) -> float:
        if self.is_float:
            return float("inf")
        if self.kind == "bool":
            return 1
        return (1 << (8 * self.itemsize - (self.kind == "signed"))) - 1

    def identity(self, reduction: str) -> float:
        """The value of a reduction over nothing."""
        return {"add": 0, "mul": 1, "max": self.lowest, "min": self.highest, "last": 0}[reduction]


F16 = DType("f16", "float16", 2, "float")
BF16 = DType("bf16", "bfloat16", 2, "float")
F32 = DType("f32", "float32", 4, "float")
F64 = DType("f64", "float64", 8, "float")
BOOL = DType("i1", "bool", 1, "bool")
U8 = DType("ui8", "uint8", 1, "unsigned")
I8 = DType("i8", "int8", 1, "signed")
I16 = DType("i16", "int16", 2, "signed")
I32 = DType("i32", "int32", 4, "signed")
I64 = DType("i64", "int64", 8, "signed")

DTYPES = {d.name: d for d in (F16, BF16, F32, F64, BOOL, U8, I8, I16, I32, I64)}
