"""Ops that make or combine elements one by one: on tensors, and on scalars inside a kernel.

Operands have the result's shape; broadcasting is always explicit.
"""

from __future__ import annotations

from typing import ClassVar

from idxc.dialects.base import Equate, IdxOp
from idxc.dialects.dtypes import BOOL
from idxc.dialects.fields import Extent, Int, Number, Operands
from idxc.dialects.types import dtype_of, shape_of

FLOATS = ("float",)
INTEGERS = ("signed", "unsigned")
NUMBERS = FLOATS + INTEGERS
BITS = (*INTEGERS, "bool")
ANY = (*NUMBERS, "bool")


class ConstantOp(IdxOp):
    """Every element is `value`. C1: the element type can hold it."""

    name = "idx.constant"
    syntax = "$value"
    on_scalars = True
    value = Number()

    def check(self, equate: Equate) -> None:
        dtype, value = self.dtype, self.value
        fits = dtype.is_float or (isinstance(value, int) and dtype.lowest <= value <= dtype.highest)
        self.require(fits, 1, f"{value} is not a value of {dtype}")


class ExtentOp(IdxOp):
    """Every element is the run-time value of `size`."""

    name = "idx.extent"
    syntax = "$size"
    on_scalars = True
    size = Extent()


class IotaOp(IdxOp):
    """Every element is its own position along `axis`. C1: the axis exists."""

    name = "idx.iota"
    syntax = "axis $axis"
    axis = Int()

    def check(self, equate: Equate) -> None:
        self.require_axes(1, [self.axis], len(self.shape))


class ElementwiseOp(IdxOp):
    """C1: the operand count. C2: equal shapes. C3: equal element types. C4: of a kind it takes."""

    syntax = "$inputs"
    on_scalars = True
    inputs = Operands()

    function: ClassVar[str]  # the name without `idx.`
    arity: ClassVar[int]
    kinds: ClassVar[tuple[str, ...]]
    cost: ClassVar[int] = 1  # roughly, in vector instructions

    def check(self, equate: Equate) -> None:
        count = len(self.inputs)
        self.require(count == self.arity, 1, f"takes {self.arity} operands, but got {count}")
        first, *others = self.inputs
        for number, operand in enumerate(others, 1):
            self.require_shape(equate, 2, f"operand {number}", shape_of(operand), shape_of(first))
        self.require_shape(equate, 2, "the result", self.shape, shape_of(first))
        self.check_dtypes()
        dtype = dtype_of(self.inputs[-1])
        self.require(dtype.kind in self.kinds, 4, f"is not defined on {dtype}")

    def check_dtypes(self) -> None:
        self.require_dtype(3, *self.inputs, self.result)


class CompareOp(ElementwiseOp):
    arity, kinds = 2, ANY

    def check_dtypes(self) -> None:
        self.require_dtype(3, *self.inputs)
        self.require(self.dtype == BOOL, 3, f"a comparison gives i1, not {self.dtype}")


class SelectOp(ElementwiseOp):
    """The second operand where the first is true, and otherwise the third."""

    name, function, arity, kinds = "idx.select", "select", 3, ANY

    def check_dtypes(self) -> None:
        self.require(dtype_of(self.inputs[0]) == BOOL, 3, "the condition must be i1")
        self.require_dtype(3, *self.inputs[1:], self.result)


class CastOp(ElementwiseOp):
    """Floats round to nearest even, and truncate to integers; to i1 means "is not zero"."""

    name, function, arity, kinds = "idx.cast", "cast", 1, ANY

    def check_dtypes(self) -> None:
        pass


class DerivativeHintOp(ElementwiseOp):
    """The base of ops that give their first operand, and matter only to differentiation."""

    on_scalars = False
    kinds, cost = FLOATS, 0


class WithSlopeOp(DerivativeHintOp):
    """The first operand. Its derivative gains that of the second, times the third."""

    name, function, arity = "idx.with_slope", "with_slope", 3


class NoTieOp(DerivativeHintOp):
    """The operand, as a constant. As the base of a scattered max or min it shares no gradient."""

    name, function, arity = "idx.no_tie", "no_tie", 1


def _define(
    functions: str, base: type[ElementwiseOp] = ElementwiseOp, **facts: object
) -> dict[str, type[ElementwiseOp]]:
    return {
        function: type(
            function.title().replace("_", "") + "Op",
            (base,),
            {"name": f"idx.{function}", "function": function, **facts},
        )
        for function in functions.split()
    }


# `maximum` and `minimum` propagate NaN. `floordiv` and `rem` round toward minus infinity, as
# Python does, and give 0 for a zero divisor.
ELEMENTWISE: dict[str, type[ElementwiseOp]] = {
    **_define("add sub mul", arity=2, kinds=NUMBERS),
    **_define("maximum minimum", arity=2, kinds=NUMBERS),
    **_define("neg abs", arity=1, kinds=NUMBERS),
    **_define("div", arity=2, kinds=FLOATS, cost=6),
    **_define("pow fmod", arity=2, kinds=FLOATS, cost=40),
    **_define("erfc asinh acosh", arity=1, kinds=FLOATS, cost=40),
    **_define("hypot", arity=2, kinds=FLOATS, cost=16),
    **_define("copysign", arity=2, kinds=FLOATS),
    **_define("floor", arity=1, kinds=FLOATS),
    **_define("sqrt", arity=1, kinds=FLOATS, cost=6),
    **_define("exp expm1 log log1p tanh sigmoid sin cos erf", arity=1, kinds=FLOATS, cost=16),
    **_define("floordiv rem", arity=2, kinds=INTEGERS, cost=6),
    **_define("and or xor", arity=2, kinds=BITS),
    **_define("not", arity=1, kinds=BITS),
    **_define("eq ne lt le gt ge", CompareOp),
    **_define("stop_gradient", arity=1, kinds=ANY, cost=0),
    "with_slope": WithSlopeOp,
    "no_tie": NoTieOp,
    "select": SelectOp,
    "cast": CastOp,
}
# The op that makes one step of each kind of reduction.
COMBINERS = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}
