"""A schedule's choices: typed properties that follow `with`, as in `with <lanes = 4, team = [2]>`.

Each has a default, and is left out when it has that value.
"""

from __future__ import annotations

from functools import cache
from typing import Any, Self

from xdsl.ir import Attribute, Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser, Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.base import IdxOp, fields_of
from idxc.dialects.fields import Flag, Int, Ints

Written = int | tuple[int, ...]
LARGEST = 1 << 20


class Count(Int):
    """An integer from its default up to `most`."""

    def __init__(self, default: int = 0, most: int = LARGEST) -> None:
        super().__init__(default)
        self.most, self.description = most, f"an integer from {default} to {most}"

    def takes(self, value: Written) -> bool:
        return isinstance(value, int) and self.default <= value <= self.most


class PowerOfTwo(Count):
    def __init__(self, default: int = 0, most: int = LARGEST) -> None:
        super().__init__(default, most)
        self.description = f"a power of two up to {most}"

    def takes(self, value: Written) -> bool:
        return isinstance(value, int) and (
            value == self.default or (value.bit_count() == 1 and 0 < value <= self.most)
        )


class Counts(Ints):
    def __init__(self, powers_of_two: bool = False) -> None:
        super().__init__(())
        self.item = PowerOfTwo(1) if powers_of_two else Count()
        self.description = f"a list, with each item {self.item.description}"

    def takes(self, value: Written) -> bool:
        return isinstance(value, tuple) and all(map(self.item.takes, value))


class Switch(Flag):
    description = "0 or 1"

    def takes(self, value: Written) -> bool:
        return value in (0, 1)


@cache
def choices_of(op: type[IdxOp]) -> dict[str, Count | Counts | Switch]:
    fields = fields_of(op).items()
    return {name: field for name, field in fields if isinstance(field, Count | Counts | Switch)}


@irdl_attr_definition
class WrittenChoices(Data[tuple[tuple[str, Written], ...]]):
    """The list after `with`, unchecked. Stored modules in the generic form hold it as `hints`."""

    name = "sched.hints"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[tuple[str, Written], ...]:
        def parse_choice() -> tuple[str, Written]:
            name, square = parser.parse_identifier(), parser.Delimiter.SQUARE
            parser.parse_punctuation("=")
            complaint = f": {name!r} takes an integer, or a list of them"

            def parse_number() -> int:
                return parser.parse_integer(context_msg=complaint)

            items = parser.parse_optional_comma_separated_list(square, parse_number)
            return name, parse_number() if items is None else tuple(items)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parse_choice))

    def print_parameter(self, printer: Printer) -> None:
        listed = (f"{k} = {list(v) if isinstance(v, tuple) else int(v)}" for k, v in self.data)
        printer.print_string(f"<{', '.join(listed)}>")


class OpWithChoices(IdxOp):
    """Its choices come after the fields that its `SYNTAX` lists."""

    @classmethod
    def checked(cls, written: tuple[tuple[str, Written], ...]) -> dict[str, Any]:
        choices, values = choices_of(cls), dict[str, Any]()
        for name, value in written:
            if name not in choices:
                known = ", ".join(choices) or "none"
                raise VerifyException(f"{cls.name} has no choice {name!r}: it has {known}")
            if name in values:
                raise VerifyException(f"{cls.name} is given {name!r} twice")
            if not choices[name].takes(value):
                raise VerifyException(
                    f"{cls.name} needs {name!r} to be {choices[name].description}"
                )
            values[name] = value
        return values

    @classmethod
    def create(cls, **parts: Any) -> Self:
        properties = parts.get("properties", {})
        if isinstance(written := properties.get("hints"), WrittenChoices):
            del properties["hints"]
            properties.update(cls.arrange_choices(cls.checked(written.data)))
        return super().create(**parts)

    @classmethod
    def arrange_choices(cls, values: dict[str, Any]) -> dict[str, Attribute]:
        fields = ((name, choices_of(cls)[name], value) for name, value in values.items())
        return {
            name: field.encode(value) for name, field, value in fields if value != field.default
        }

    def verify_fields(self) -> None:
        super().verify_fields()
        for name, field in choices_of(type(self)).items():
            if name in self.properties and not field.takes(getattr(self, name)):
                raise VerifyException(f"needs {name!r} to be {field.description}")

    @classmethod
    def parse_fields(cls, parser: Parser) -> dict[str, Any]:
        values = super().parse_fields(parser)
        if parser.parse_optional_keyword("with"):
            start, written = parser.pos, WrittenChoices.parse_parameter(parser)
            try:
                values |= cls.checked(written)
            except VerifyException as error:
                parser.raise_error(str(error), start)
        return values

    def print_fields(self, printer: Printer) -> None:
        super().print_fields(printer)
        names = (name for name in choices_of(type(self)) if name in self.properties)
        if made := tuple((name, getattr(self, name)) for name in names):
            printer.print_string(" with ")
            WrittenChoices(made).print_parameter(printer)
