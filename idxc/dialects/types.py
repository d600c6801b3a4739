"""The dialect's types, and how to read shapes and dtypes off values.

Tensors are builtin tensors. Each `?` is named by the encoding, in order:
`tensor<?x64x?xf32, #idx.dims<"N", "2*L">>`.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from xdsl.dialects import builtin
from xdsl.dialects.builtin import DYNAMIC_INDEX, NoneAttr, TensorType
from xdsl.ir import Attribute, Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.dtypes import DTYPES, DType
from idxc.dialects.sizes import Dim, Size, parse_size

ELEMENT_TYPES: dict[str, Attribute] = {
    "f16": builtin.f16,
    "bf16": builtin.bf16,
    "f32": builtin.f32,
    "f64": builtin.f64,
    "i1": builtin.i1,
    "ui8": builtin.IntegerType(8, builtin.Signedness.UNSIGNED),
    "i8": builtin.i8,
    "i16": builtin.i16,
    "i32": builtin.i32,
    "i64": builtin.i64,
}
_DTYPES = {attribute: DTYPES[name] for name, attribute in ELEMENT_TYPES.items()}
# Hashing an attribute is slow, and nearly every type holds one of these very objects.
_DTYPES_BY_ID = {id(attribute): dtype for attribute, dtype in _DTYPES.items()}


class UnnamedSizeError(VerifyException):
    """A tensor has a bare `?`, as it may until `name-sizes` has run."""


def parse_dim(parser: AttrParser) -> Dim:
    """An integer, or a size in quotes."""
    start = parser.pos
    text = parser.parse_optional_str_literal()
    if text is None:
        return parser.parse_integer(allow_boolean=False, context_msg=' or a size, such as "N"')
    try:
        return parse_size(text)
    except ValueError as error:
        parser.raise_error(str(error), start, start + 1)


def format_dim(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) else f'"{dim}"'


class _Dims(Data[tuple[int | Size, ...]]):
    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> tuple[Dim, ...]:
        angle = parser.Delimiter.ANGLE
        return tuple(parser.parse_comma_separated_list(angle, lambda: parse_dim(parser)))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string("<" + ", ".join(map(format_dim, self.data)) + ">")


@irdl_attr_definition
class DimsAttr(_Dims):
    """A list of sizes."""

    name = "idx.dims"


@irdl_attr_definition
class SizeType(_Dims, TypeAttribute):
    """An integer that equals a size. As an argument it binds a name that no tensor carries."""

    name = "idx.size"

    def verify(self) -> None:
        if len(self.data) != 1:
            raise VerifyException('write one size, as in !idx.size<"N">')

    @property
    def dim(self) -> Dim:
        return self.data[0]


@irdl_attr_definition
class PlanType(_Dims, TypeAttribute):
    """A reverse index: entries in stable order of their segment, and where each segment starts."""

    name = "idx.plan"

    def verify(self) -> None:
        if len(self.data) != 2:
            raise VerifyException('write the entries and the segments, as in !idx.plan<"E", "N">')

    @property
    def entries(self) -> Dim:
        return self.data[0]

    @property
    def segments(self) -> Dim:
        return self.data[1]


def scalar_type(dtype: DType) -> Attribute:
    return ELEMENT_TYPES[dtype.name]


def tensor_type(shape: Iterable[Dim], dtype: DType) -> TensorType:
    return _tensor_type(tuple(shape), dtype)


@lru_cache(maxsize=4096)
def _tensor_type(shape: tuple[Dim, ...], dtype: DType) -> TensorType:
    named = tuple(dim for dim in shape if isinstance(dim, Size))
    static = [dim if isinstance(dim, int) else DYNAMIC_INDEX for dim in shape]
    return TensorType(scalar_type(dtype), static, DimsAttr(named) if named else NoneAttr())


def is_tensor(value: SSAValue) -> bool:
    return isinstance(value.type, TensorType)


def shape_of(value: SSAValue | Attribute) -> tuple[Dim, ...]:
    """The shape of a tensor; `()` for a scalar."""
    kind = value.type if isinstance(value, SSAValue) else value
    if not isinstance(kind, TensorType):
        dtype_of(kind)
        return ()
    static = kind.get_shape()
    named = kind.encoding.data if isinstance(kind.encoding, DimsAttr) else ()
    if len(named) != static.count(DYNAMIC_INDEX):
        error = VerifyException if isinstance(kind.encoding, DimsAttr) else UnnamedSizeError
        raise error(f"#idx.dims must name each ? of {kind}, in order")
    if not named:
        return static
    names = iter(named)
    return tuple(next(names) if dim == DYNAMIC_INDEX else dim for dim in static)


def dtype_of(value: SSAValue | Attribute) -> DType:
    kind = value.type if isinstance(value, SSAValue) else value
    element = kind.element_type if isinstance(kind, TensorType) else kind
    dtype = _DTYPES_BY_ID.get(id(element)) or _DTYPES.get(element)
    if dtype is None:
        raise VerifyException(f"expected a ranked tensor of {', '.join(DTYPES)}, but got {kind}")
    return dtype


def plan_type_of(value: SSAValue) -> PlanType:
    if not isinstance(value.type, PlanType):
        raise VerifyException(f"expected a plan, but got {value.type}")
    return value.type


def with_dtype(value: SSAValue, dtype: DType) -> Attribute:
    """The type of `value`, tensor or scalar, with another element type."""
    return tensor_type(shape_of(value), dtype) if is_tensor(value) else scalar_type(dtype)
