"""Ops that make or combine elements one by one: on tensors, and on scalars inside a kernel.

Operands have the result's shape; broadcasting is always explicit.
"""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    var_operand_def,
)

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.dtypes import BOOL
from idxc.dialects.fields import Extent, Int, Number
from idxc.dialects.functions import FUNCTIONS, Function
from idxc.dialects.types import dtype_of, shape_of


@irdl_op_definition
class ConstantOp(PureOp):
    """Every element is `value`. C1: the element type can hold it."""

    name = "idx.constant"
    SYNTAX: ClassVar[str] = "$value"
    ON_SCALARS: ClassVar[bool] = True
    value = Number()

    def check(self, equate: Equate) -> None:
        dtype, value = self.dtype, self.value
        fits = dtype.is_float or (isinstance(value, int) and dtype.lowest <= value <= dtype.highest)
        self.require(fits, 1, f"{value} is not a value of {dtype}")


@irdl_op_definition
class ExtentOp(PureOp):
    """Every element is the run-time value of `size`."""

    name = "idx.extent"
    SYNTAX: ClassVar[str] = "$size"
    ON_SCALARS: ClassVar[bool] = True
    size = Extent()


@irdl_op_definition
class IotaOp(PureOp):
    """Every element is its own position along `axis`. C1: the axis exists."""

    name = "idx.iota"
    SYNTAX: ClassVar[str] = "axis $axis"
    axis = Int()

    def check(self, equate: Equate) -> None:
        self.require_axes(1, [self.axis], len(self.shape))


class ElementwiseOp(PureOp):
    """C1: the operand count. C2: equal shapes. C3: equal element types. C4: of a kind it takes."""

    SYNTAX: ClassVar[str] = "$inputs"
    ON_SCALARS: ClassVar[bool] = True
    inputs = var_operand_def()

    FUNCTION: ClassVar[Function]

    @property
    def function(self) -> str:
        return self.FUNCTION.name

    def check(self, equate: Equate) -> None:
        count, arity = len(self.inputs), self.FUNCTION.arity
        self.require(count == arity, 1, f"takes {arity} operands, but got {count}")
        first, *others = self.inputs
        for number, operand in enumerate(others, 1):
            self.require_shape(equate, 2, f"operand {number}", shape_of(operand), shape_of(first))
        self.require_shape(equate, 2, "the result", self.shape, shape_of(first))
        self.check_dtypes()
        dtype = dtype_of(self.inputs[-1])
        self.require(self.FUNCTION.takes(dtype), 4, f"is not defined on {dtype}")

    def check_dtypes(self) -> None:
        self.require_dtype(3, *self.inputs, self.result)


class CompareOp(ElementwiseOp):
    def check_dtypes(self) -> None:
        self.require_dtype(3, *self.inputs)
        self.require(self.dtype == BOOL, 3, f"a comparison gives i1, not {self.dtype}")


@irdl_op_definition
class SelectOp(ElementwiseOp):
    """The second operand where the first is true, and otherwise the third."""

    name = "idx.select"
    FUNCTION: ClassVar[Function] = FUNCTIONS["select"]

    def check_dtypes(self) -> None:
        self.require(dtype_of(self.inputs[0]) == BOOL, 3, "the condition must be i1")
        self.require_dtype(3, *self.inputs[1:], self.result)


@irdl_op_definition
class CastOp(ElementwiseOp):
    """Floats round to nearest even, and truncate to integers; to i1 means "is not zero"."""

    name = "idx.cast"
    FUNCTION: ClassVar[Function] = FUNCTIONS["cast"]

    def check_dtypes(self) -> None:
        pass


class DerivativeHintOp(ElementwiseOp):
    """The base of ops that give their first operand, and matter only to differentiation."""

    ON_SCALARS: ClassVar[bool] = False


@irdl_op_definition
class WithSlopeOp(DerivativeHintOp):
    """The first operand. Its derivative gains that of the second, times the third."""

    name = "idx.with_slope"
    FUNCTION: ClassVar[Function] = FUNCTIONS["with_slope"]


@irdl_op_definition
class NoTieOp(DerivativeHintOp):
    """The operand, as a constant. As the base of a scattered max or min it shares no gradient."""

    name = "idx.no_tie"
    FUNCTION: ClassVar[Function] = FUNCTIONS["no_tie"]


@irdl_op_definition
class OwnBackwardOp(DerivativeHintOp):
    """The operand, on its way into a function whose derivative the module does not hold."""

    name = "idx.own_backward"
    FUNCTION: ClassVar[Function] = FUNCTIONS["own_backward"]


@irdl_op_definition
class StoredOp(ElementwiseOp):
    """The operand, which fusion must put in contiguous memory rather than read where it lies."""

    name = "idx.stored"
    FUNCTION: ClassVar[Function] = FUNCTIONS["stored"]
    ON_SCALARS: ClassVar[bool] = False


def _define(function: Function) -> type[ElementwiseOp]:
    base = CompareOp if function.compares else ElementwiseOp
    body = {"name": f"idx.{function.name}", "FUNCTION": function}
    annotations = {"__annotations__": {"FUNCTION": "ClassVar[Function]"}}
    name = function.name.title().replace("_", "") + "Op"
    return irdl_op_definition(type(name, (base,), body | annotations))


_WRITTEN_OUT = {
    op.FUNCTION.name: op for op in (SelectOp, CastOp, WithSlopeOp, NoTieOp, OwnBackwardOp, StoredOp)
}
ELEMENTWISE: dict[str, type[ElementwiseOp]] = {
    name: _WRITTEN_OUT.get(name) or _define(function) for name, function in FUNCTIONS.items()
}
