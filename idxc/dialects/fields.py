"""The operands and properties that an op declares, as plain Python values.

Each field knows its own syntax. Unlike xDSL's assembly formats, an operand is written without its
type and must already be defined.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from typing import Any, Generic, TypeVar

from xdsl.dialects.builtin import (
    ArrayAttr,
    FloatAttr,
    IntegerAttr,
    StringAttr,
    UnitAttr,
    f64,
    i1,
    i64,
)
from xdsl.ir import Attribute, Operation, SSAValue
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer

from idxc.dialects.dtypes import I64
from idxc.dialects.sizes import Size
from idxc.dialects.types import DimsAttr, format_dim, parse_dim

T = TypeVar("T")


class Field(ABC, Generic[T]):
    name: str
    default: Any = None

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    @abstractmethod
    def __get__(self, op: Operation, owner: type | None = None) -> T: ...

    @abstractmethod
    def parse(self, parser: Parser) -> T: ...

    @abstractmethod
    def print(self, printer: Printer, value: T) -> None: ...


def parse_optional_operand(parser: Parser) -> SSAValue | None:
    """A value that is already defined."""
    operand = parser.parse_optional_unresolved_operand()
    return None if operand is None else defined_value(parser, operand)


def defined_value(parser: Parser, operand: UnresolvedOperand) -> SSAValue[Any]:
    values = parser.ssa_values.get(operand.operand_name)
    if values is None:
        complaint = f"{operand.span.text} is undefined, or is used before its definition"
        parser.raise_error(complaint, operand.span)
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} has no result {operand.index}", operand.span)
    return values[operand.index]


def parse_operand(parser: Parser) -> SSAValue:
    return parser.expect(lambda: parse_optional_operand(parser), "expected a value, such as %x")


class Operand(Field[SSAValue]):
    position: int

    def __get__(self, op: Operation, owner: type | None = None) -> SSAValue:
        return op.operands[self.position]

    def parse(self, parser: Parser) -> SSAValue:
        return parse_operand(parser)

    def print(self, printer: Printer, value: SSAValue) -> None:
        printer.print_ssa_value(value)


class OptionalOperand(Field[SSAValue | None]):
    """A last operand that may be absent."""

    position: int

    def __get__(self, op: Operation, owner: type | None = None) -> SSAValue | None:
        return op.operands[self.position] if len(op.operands) > self.position else None

    def parse(self, parser: Parser) -> SSAValue:
        return parse_operand(parser)

    def print(self, printer: Printer, value: SSAValue | None) -> None:
        assert value is not None
        printer.print_ssa_value(value)


class Operands(Field[tuple[SSAValue, ...]]):
    """All the remaining operands."""

    position: int
    default = ()

    def __get__(self, op: Operation, owner: type | None = None) -> tuple[SSAValue, ...]:
        return tuple(op.operands[self.position :])

    def parse(self, parser: Parser) -> tuple[SSAValue, ...]:
        values = parser.parse_optional_undelimited_comma_separated_list(
            lambda: parse_optional_operand(parser), lambda: parse_operand(parser)
        )
        return tuple(values or ())

    def print(self, printer: Printer, value: tuple[SSAValue, ...]) -> None:
        printer.print_list(value, printer.print_ssa_value)


class Property(Field[T]):
    """A constant of an op. One with a default is left out when it has that value."""

    description: str

    def __init__(self, default: T | None = None) -> None:
        self.default = default

    def __get__(self, op: Operation, owner: type | None = None) -> T:
        attribute = op.properties.get(self.name)
        value: T = self.default if attribute is None else self.decode(attribute)  # type: ignore[assignment]
        return value

    def print(self, printer: Printer, value: T) -> None:
        printer.print_string(str(value))

    @abstractmethod
    def encode(self, value: T) -> Attribute: ...

    @abstractmethod
    def decode(self, attribute: Attribute) -> T | None:
        """The Python value, or None if the attribute is of the wrong kind."""


class Int(Property[int]):
    description = "an integer"

    def encode(self, value: int) -> Attribute:
        return IntegerAttr(value, i64)

    def decode(self, attribute: Attribute) -> int | None:
        return attribute.value.data if isinstance(attribute, IntegerAttr) else None

    def parse(self, parser: Parser) -> int:
        start, value = parser.pos, parser.parse_integer(allow_boolean=False)
        if not I64.lowest <= value <= I64.highest:
            parser.raise_error("this integer does not fit in 64 bits", start)
        return value


class Ints(Property[tuple[int, ...]]):
    description = "a list of integers"

    def encode(self, value: tuple[int, ...]) -> Attribute:
        return ArrayAttr(IntegerAttr(item, i64) for item in value)

    def decode(self, attribute: Attribute) -> tuple[int, ...] | None:
        if isinstance(attribute, ArrayAttr) and all(isinstance(a, IntegerAttr) for a in attribute):
            return tuple(item.value.data for item in attribute)
        return None

    def parse(self, parser: Parser) -> tuple[int, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: Int().parse(parser)))

    def print(self, printer: Printer, value: tuple[int, ...]) -> None:
        printer.print_string(str(list(value)))


class Flag(Property[bool]):
    """Written as its bare name when set."""

    description = "a unit attribute"

    def __init__(self) -> None:
        super().__init__(False)

    def encode(self, value: bool) -> Attribute:
        return UnitAttr()

    def decode(self, attribute: Attribute) -> bool | None:
        return True if isinstance(attribute, UnitAttr) else None

    def parse(self, parser: Parser) -> bool:
        return True


class Text(Property[str]):
    description = "a string"

    def encode(self, value: str) -> Attribute:
        return StringAttr(value)

    def decode(self, attribute: Attribute) -> str | None:
        return attribute.data if isinstance(attribute, StringAttr) else None

    def parse(self, parser: Parser) -> str:
        return parser.parse_str_literal()

    def print(self, printer: Printer, value: str) -> None:
        printer.print_string_literal(value)


class Choice(Text):
    """One of a few bare words."""

    def __init__(self, *choices: str) -> None:
        super().__init__()
        self.choices = choices
        self.description = "one of " + ", ".join(choices)

    def decode(self, attribute: Attribute) -> str | None:
        word = super().decode(attribute)
        return word if word in self.choices else None

    def parse(self, parser: Parser) -> str:
        for choice in self.choices:
            if parser.parse_optional_keyword(choice):
                return choice
        parser.raise_error(f"expected {self.description}")

    def print(self, printer: Printer, value: str) -> None:
        printer.print_string(value)


class Extent(Property[int | Size]):
    description = "#idx.dims with one size"

    def encode(self, value: int | Size) -> Attribute:
        return DimsAttr((value,))

    def decode(self, attribute: Attribute) -> int | Size | None:
        is_one_size = isinstance(attribute, DimsAttr) and len(attribute.data) == 1
        return attribute.data[0] if isinstance(attribute, DimsAttr) and is_one_size else None

    def parse(self, parser: Parser) -> int | Size:
        return parse_dim(parser)

    def print(self, printer: Printer, value: int | Size) -> None:
        printer.print_string(format_dim(value))


class Number(Property[float]):
    """An integer, or a float that may be written `inf`, `-inf` or `nan`."""

    description = "a number"

    def encode(self, value: float) -> Attribute:
        return FloatAttr(value, f64) if isinstance(value, float) else IntegerAttr(int(value), i64)

    def decode(self, attribute: Attribute) -> float | None:
        if isinstance(attribute, IntegerAttr) and attribute.type == i1:
            return int(attribute.value.data != 0)  # xDSL holds `true` as -1
        return attribute.value.data if isinstance(attribute, FloatAttr | IntegerAttr) else None

    def parse(self, parser: Parser) -> float:
        sign = -1 if parser.parse_optional_punctuation("-") else 1
        for word in ("inf", "nan"):
            if parser.parse_optional_keyword(word):
                return sign * float(word)
        # MLIR means a float's bits by a hexadecimal, and here the type is not yet known.
        if parser.lexer.input.content.startswith("0x", parser.pos):
            parser.raise_error("write the number in decimal, or as inf, -inf or nan")
        value = sign * parser.parse_number(allow_boolean=True)
        return value if I64.lowest <= value <= I64.highest else float(value)

    def print(self, printer: Printer, value: float) -> None:
        text = repr(value)
        if isinstance(value, float) and math.isfinite(value) and "." not in text:
            text = text.replace("e", ".0e")  # MLIR's floats need the point
        printer.print_string(text)
