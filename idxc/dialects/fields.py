"""The syntax of an op's operands, and its properties as plain Python values.

An operand is written without its type, and must already be defined.
"""

from __future__ import annotations

import math
from functools import lru_cache
from typing import Any, ClassVar, Generic, TypeVar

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
from xdsl.irdl import opt_prop_def, prop_def
from xdsl.parser import Parser, UnresolvedOperand
from xdsl.printer import Printer

from idxc.dialects.dtypes import I64
from idxc.dialects.sizes import Size
from idxc.dialects.types import DimsAttr, format_dim, parse_dim

T = TypeVar("T")


class Field(Generic[T]):
    """How an operand or a property is written."""

    default: Any = None

    def parse(self, parser: Parser) -> T:
        raise NotImplementedError

    def print(self, printer: Printer, value: T) -> None:
        raise NotImplementedError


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
    def parse(self, parser: Parser) -> SSAValue:
        return parse_operand(parser)

    def print(self, printer: Printer, value: SSAValue) -> None:
        printer.print_ssa_value(value)


class OperandAmong(Operand, property):
    """An optional operand that is told by its type from the others in a variadic one."""

    def __init__(self, operands: str, kind: type[Attribute]) -> None:
        self.operands, self.kind = operands, kind

    def __get__(self, op: Operation, owner: type | None = None) -> SSAValue | None:  # type: ignore[override]
        values: tuple[SSAValue, ...] = getattr(op, self.operands)
        return next((value for value in values if isinstance(value.type, self.kind)), None)


class Operands(Field[tuple[SSAValue, ...]]):
    default = ()

    def parse(self, parser: Parser) -> tuple[SSAValue, ...]:
        values = parser.parse_optional_undelimited_comma_separated_list(
            lambda: parse_optional_operand(parser), lambda: parse_operand(parser)
        )
        return tuple(values or ())

    def print(self, printer: Printer, value: tuple[SSAValue, ...]) -> None:
        printer.print_list(value, printer.print_ssa_value)


class Property(Field[T], property):
    """An IRDL property that reads as a Python value. One with a default is left out when it has
    that value.
    """

    description: str
    attribute_type: ClassVar[Any]

    def __init__(self, default: T | None = None) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        define = prop_def if self.default is None else opt_prop_def
        setattr(owner, f"{name}_attribute", define(self.attribute_type, prop_name=name))

    def __get__(self, op: Operation, owner: type | None = None) -> T:  # type: ignore[override]
        attribute = op.properties.get(self.name)
        value: T = self.default if attribute is None else self.decode(attribute)  # type: ignore[assignment]
        return value

    def __set__(self, op: Operation, value: T) -> None:
        if value == self.default:
            op.properties.pop(self.name, None)
        else:
            op.properties[self.name] = self.encode(value)

    def print(self, printer: Printer, value: T) -> None:
        printer.print_string(str(value))

    def encode(self, value: T) -> Attribute:
        raise NotImplementedError

    def decode(self, attribute: Attribute) -> T | None:
        """The Python value, or None if the attribute is of the wrong kind."""
        raise NotImplementedError


# Making an attribute verifies it, which costs more than making an op.
@lru_cache(maxsize=4096)
def _integer(value: int) -> Attribute:
    return IntegerAttr(value, i64)


@lru_cache(maxsize=4096)
def _integers(values: tuple[int, ...]) -> Attribute:
    return ArrayAttr(map(_integer, values))


class Int(Property[int]):
    description, attribute_type = "an integer", IntegerAttr

    def encode(self, value: int) -> Attribute:
        return _integer(value)

    def decode(self, attribute: Attribute) -> int | None:
        return attribute.value.data if isinstance(attribute, IntegerAttr) else None

    def parse(self, parser: Parser) -> int:
        start, value = parser.pos, parser.parse_integer(allow_boolean=False)
        if not I64.lowest <= value <= I64.highest:
            parser.raise_error("this integer does not fit in 64 bits", start)
        return value


class Ints(Property[tuple[int, ...]]):
    description, attribute_type = "a list of integers", ArrayAttr

    def encode(self, value: tuple[int, ...]) -> Attribute:
        return _integers(tuple(value))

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

    description, attribute_type = "a unit attribute", UnitAttr

    def __init__(self) -> None:
        super().__init__(False)

    def encode(self, value: bool) -> Attribute:
        return UnitAttr()

    def decode(self, attribute: Attribute) -> bool | None:
        return True if isinstance(attribute, UnitAttr) else None

    def parse(self, parser: Parser) -> bool:
        return True


class Text(Property[str]):
    description, attribute_type = "a string", StringAttr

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

    def __init__(self, *choices: str, default: str | None = None) -> None:
        super().__init__(default)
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
    description, attribute_type = "#idx.dims with one size", DimsAttr

    def encode(self, value: int | Size) -> Attribute:
        return DimsAttr((value,))

    def decode(self, attribute: Attribute) -> int | Size | None:
        is_one_size = isinstance(attribute, DimsAttr) and len(attribute.data) == 1
        return attribute.data[0] if isinstance(attribute, DimsAttr) and is_one_size else None

    def parse(self, parser: Parser) -> int | Size:
        return parse_dim(parser)

    def print(self, printer: Printer, value: int | Size) -> None:
        printer.print_string(format_dim(value))


class Extents(Property[tuple[int | Size, ...]]):
    description, attribute_type = "#idx.dims", DimsAttr

    def encode(self, value: tuple[int | Size, ...]) -> Attribute:
        return DimsAttr(tuple(value))

    def decode(self, attribute: Attribute) -> tuple[int | Size, ...] | None:
        return attribute.data if isinstance(attribute, DimsAttr) else None

    def parse(self, parser: Parser) -> tuple[int | Size, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: parse_dim(parser)))

    def print(self, printer: Printer, value: tuple[int | Size, ...]) -> None:
        printer.print_string(f"[{', '.join(map(format_dim, value))}]")


class Texts(Property[tuple[str, ...]]):
    description, attribute_type = "a list of strings", ArrayAttr

    def encode(self, value: tuple[str, ...]) -> Attribute:
        return ArrayAttr(map(StringAttr, value))

    def decode(self, attribute: Attribute) -> tuple[str, ...] | None:
        if isinstance(attribute, ArrayAttr) and all(isinstance(a, StringAttr) for a in attribute):
            return tuple(item.data for item in attribute)
        return None

    def parse(self, parser: Parser) -> tuple[str, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, parser.parse_str_literal))

    def print(self, printer: Printer, value: tuple[str, ...]) -> None:
        with printer.in_square_brackets():
            printer.print_list(value, printer.print_string_literal)


class Symbol(Text):
    def parse(self, parser: Parser) -> str:
        return parser.parse_symbol_name().data

    def print(self, printer: Printer, value: str) -> None:
        printer.print_symbol_name(value)


class Number(Property[float]):
    """An integer, or a float that may be written `inf`, `-inf` or `nan`."""

    description, attribute_type = "a number", FloatAttr | IntegerAttr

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
