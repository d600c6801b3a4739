"""What all ops share: construction, syntax and verification from their IRDL definitions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, ClassVar, Self

from xdsl.ir import Attribute, OpResult, SSAValue
from xdsl.irdl import IRDLOperation, OptOperandDef, VarOperandDef, result_def, traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoMemoryEffect
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.dtypes import DType
from idxc.dialects.fields import Field, Flag, Operand, Operands, Property
from idxc.dialects.sizes import Dim, format_shape
from idxc.dialects.types import UnnamedSizeError, dtype_of, is_tensor, shape_of

# Says whether two extents are equal. The verifier compares them; `name-sizes` unifies them.
Equate = Callable[[Dim, Dim], bool]


@cache
def fields_of(op: type[IRDLOperation]) -> dict[str, Field[Any]]:
    """Its operands, in order, and then its properties."""
    fields: dict[str, Field[Any]] = {}
    for name, definition in op.get_irdl_definition().operands:
        is_many = isinstance(definition, VarOperandDef) and type(definition) is not OptOperandDef
        fields[name] = Operands() if is_many else Operand()
    for base in reversed(op.__mro__):
        fields.update((name, f) for name, f in vars(base).items() if isinstance(f, Field))
    return fields


class IdxOp(IRDLOperation):
    """An op whose `SYNTAX` lists, between spaces: `$field`, literals, and `?keyword:field` for a
    clause that may be left out (`?field` where the keyword is the field's name). A result's type
    follows after a colon. xDSL's assembly formats would repeat the type of every operand.
    """

    SYNTAX: ClassVar[str] = ""
    # Where the op may stand: in a function (on tensors), in a kernel (on scalars), or both.
    ON_TENSORS: ClassVar[bool] = True
    ON_SCALARS: ClassVar[bool] = False
    HOLDS_SCALARS: ClassVar[bool] = False  # whether its region is part of a kernel

    @classmethod
    def make(cls, result_type: Attribute | None, **values: Any) -> Self:
        operands, properties = cls.arrange(values)
        results = [] if result_type is None else [result_type]
        return cls.create(operands=operands, properties=properties, result_types=results)

    @classmethod
    def arrange(cls, values: dict[str, Any]) -> tuple[list[SSAValue], dict[str, Attribute]]:
        """The operands and the properties that these values of the fields stand for."""
        fields = fields_of(cls)
        assert values.keys() <= fields.keys(), values
        operands: list[SSAValue] = []
        properties: dict[str, Attribute] = {}
        for name, field in fields.items():
            value = values.get(name, field.default)
            if isinstance(field, Property):
                if value != field.default:
                    properties[name] = field.encode(value)
            elif isinstance(field, Operands):
                operands += value
            elif value is not None:
                operands.append(value)
        return operands, properties

    @property
    def result(self) -> OpResult:
        return self.results[0]

    @property
    def shape(self) -> tuple[Dim, ...]:
        return shape_of(self.result)

    @property
    def dtype(self) -> DType:
        return dtype_of(self.result)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        values = cls.parse_fields(parser)
        if not cls.get_irdl_definition().results:
            return cls.make(None, **values)
        parser.parse_punctuation(":", " and the result's type")
        return cls.make(parser.parse_type(), **values)

    @classmethod
    def parse_fields(cls, parser: Parser) -> dict[str, Any]:
        fields, values = fields_of(cls), dict[str, Any]()
        for token in cls.SYNTAX.split():
            if token[0] == "$":
                values[token[1:]] = fields[token[1:]].parse(parser)
            elif token[0] == "?":
                keyword, _, name = token[1:].partition(":")
                if parser.parse_optional_keyword(keyword):
                    values[name or keyword] = fields[name or keyword].parse(parser)
            else:
                parser.parse_characters(token)
        return values

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    def print_fields(self, printer: Printer) -> None:
        previous = ""
        for token in self.SYNTAX.split():
            keyword, _, name = token.lstrip("$?").partition(":")
            field = fields_of(type(self))[name or keyword] if token[0] in "$?" else None
            value = getattr(self, name or keyword) if field else None
            if token[0] == "?" and field and value == field.default:
                continue
            if token not in ("[", "]", ",") and previous != "[":
                printer.print_string(" ")
            if token[0] != "$":
                printer.print_string(keyword)
            if field and not isinstance(field, Flag):
                printer.print_string(" " if token[0] == "?" else "")
                field.print(printer, value)
            previous = token

    def verify_(self) -> None:
        self.verify_fields()
        # xdsl-opt verifies a module before any pass has named its sizes. `name-sizes` checks those.
        with suppress(UnnamedSizeError):
            self.check(lambda a, b: a == b)

    def verify_fields(self) -> None:
        """What the custom syntax guarantees and IRDL does not, and that the op is in its place."""
        for name in self.attributes:
            raise VerifyException(f"has no attribute {name!r}")
        for name, field in fields_of(type(self)).items():
            if isinstance(field, Property) and getattr(self, name) is None:
                raise VerifyException(f"needs {name!r} to be {field.description}")
        parent = self.parent_op()
        in_kernel = isinstance(parent, IdxOp) and parent.HOLDS_SCALARS
        if parent is not None and not (self.ON_SCALARS if in_kernel else self.ON_TENSORS):
            raise VerifyException(f"cannot stand {'in' if in_kernel else 'outside'} a kernel")
        for value in self.elements():
            dtype_of(value)
            if parent is not None and is_tensor(value) == in_kernel:
                wanted = "scalars in a kernel" if in_kernel else "tensors"
                raise VerifyException(f"works on {wanted}, but got {value.type}")

    def elements(self) -> Sequence[SSAValue]:
        """The values that must be tensors in a function, and scalars in a kernel."""
        return (*self.operands, *self.results)

    def check(self, equate: Equate) -> None:
        """Test the op's numbered constraints, comparing extents only through `equate`."""

    @staticmethod
    def require(holds: object, number: int, complaint: str) -> None:
        if not holds:
            raise VerifyException(f"{complaint} (C{number})")

    def require_shape(
        self, equate: Equate, number: int, what: str, got: Sequence[Dim], want: Sequence[Dim]
    ) -> None:
        if len(got) != len(want) or not all(map(equate, got, want)):
            shapes = f"{format_shape(want)}, but has {format_shape(got)}"
            self.require(False, number, f"{what} must have the shape {shapes}")

    def require_dtype(self, number: int, *values: SSAValue) -> None:
        dtypes = list(dict.fromkeys(dtype_of(value).name for value in values))
        self.require(len(dtypes) == 1, number, f"element types differ: {' and '.join(dtypes)}")

    def require_axes(self, number: int, axes: Sequence[int], rank: int) -> None:
        for axis in axes:
            self.require(0 <= axis < rank, number, f"axis {axis} is not in a tensor of rank {rank}")
        self.require(list(axes) == sorted(set(axes)), number, "axes must increase")


class PureOp(IdxOp):
    """An op with one result, and no other effect."""

    output = result_def()
    traits = traits_def(NoMemoryEffect())
