"""What every idx op shares: construction, syntax and verification from its declared fields."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import NoMemoryEffect
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.dtypes import DType
from idxc.dialects.fields import Field, Flag, Operand, Operands, OptionalOperand, Property
from idxc.dialects.sizes import Dim, format_shape
from idxc.dialects.types import dtype_of, is_tensor, shape_of

# Says whether two extents are equal. The verifier compares them; `name-sizes` unifies them.
Equate = Callable[[Dim, Dim], bool]


class IdxOp(Operation):
    """An op whose `syntax` lists, between spaces: `$field`, literals, and `?keyword:field` for a
    clause that may be left out (`?field` where the keyword is the field's name). A result type
    follows after a colon.
    """

    syntax: ClassVar[str] = ""
    fields: ClassVar[dict[str, Field[Any]]] = {}
    has_result: ClassVar[bool] = True
    # Where the op may stand: in a function (on tensors), in `idx.fused` (on scalars), or both.
    on_tensors: ClassVar[bool] = True
    on_scalars: ClassVar[bool] = False
    traits = traits_def(NoMemoryEffect())

    def __init_subclass__(cls) -> None:
        own = {name: f for name, f in vars(cls).items() if isinstance(f, Field)}
        cls.fields = {**cls.fields, **own}
        operands = [f for f in cls.fields.values() if not isinstance(f, Property)]
        for position, operand in enumerate(operands):
            assert isinstance(operand, Operand | Operands | OptionalOperand)
            operand.position = position

    @classmethod
    def make(cls, result_type: Attribute | None, **values: Any) -> Self:
        assert values.keys() <= cls.fields.keys(), values
        operands: list[SSAValue] = []
        properties: dict[str, Attribute] = {}
        for name, field in cls.fields.items():
            value = values.get(name, field.default)
            if isinstance(field, Property):
                if value != field.default:
                    properties[name] = field.encode(value)
            elif isinstance(field, Operands):
                operands += value
            elif value is not None:
                operands.append(value)
        results = [] if result_type is None else [result_type]
        return cls.create(operands=operands, properties=properties, result_types=results)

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
        values: dict[str, Any] = {}
        for token in cls.syntax.split():
            if token[0] == "$":
                values[token[1:]] = cls.fields[token[1:]].parse(parser)
            elif token[0] == "?":
                keyword, _, name = token[1:].partition(":")
                if parser.parse_optional_keyword(keyword):
                    values[name or keyword] = cls.fields[name or keyword].parse(parser)
            else:
                parser.parse_characters(token)
        if not cls.has_result:
            return cls.make(None, **values)
        parser.parse_punctuation(":", " and the result's type")
        return cls.make(parser.parse_type(), **values)

    def print(self, printer: Printer) -> None:
        previous = ""
        for token in self.syntax.split():
            keyword, _, name = token.lstrip("$?").partition(":")
            field = self.fields.get(name or keyword) if token[0] in "$?" else None
            value = field.__get__(self) if field else None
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
        if self.has_result:
            printer.print_string(" : ")
            printer.print_attribute(self.result.type)

    def verify_(self) -> None:
        self.verify_structure()
        self.check(lambda a, b: a == b)

    def verify_structure(self) -> None:
        """What the custom syntax guarantees, and the generic form does not."""
        fields = self.fields.values()
        least = sum(isinstance(field, Operand) for field in fields)
        most = least + sum(isinstance(field, OptionalOperand) for field in fields)
        unlimited = any(isinstance(field, Operands) for field in fields)
        if len(self.operands) < least or (len(self.operands) > most and not unlimited):
            raise VerifyException(f"takes {least} operands, but got {len(self.operands)}")
        if len(self.results) != self.has_result or self.regions or self.successors:
            raise VerifyException(f"must have {int(self.has_result)} result and no region")
        properties = {f.name: f for f in fields if isinstance(f, Property)}
        for name in [*self.attributes, *(self.properties.keys() - properties.keys())]:
            raise VerifyException(f"has no attribute {name!r}")
        for name, field in properties.items():
            if field.__get__(self) is None:
                raise VerifyException(f"needs {name!r} to be {field.description}")
        self.verify_placement()

    def verify_placement(self) -> None:
        parent = self.parent_op()
        in_kernel = parent is not None and parent.name == "idx.fused"
        if parent is not None and not (self.on_scalars if in_kernel else self.on_tensors):
            raise VerifyException(f"cannot stand {'in' if in_kernel else 'outside'} idx.fused")
        for value in self.elements():
            dtype_of(value)
            if parent is not None and is_tensor(value) == in_kernel:
                wanted = "scalars in idx.fused" if in_kernel else "tensors"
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
