"""The op by which the derivative of a product can be differentiated again."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    var_operand_def,
)

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.dtypes import F32, F64, I64
from idxc.dialects.fields import Extent
from idxc.dialects.types import dtype_of, shape_of


@irdl_op_definition
class CofactorsOp(PureOp):
    """`value`, with the derivatives of the cofactors, taken along each of `directions`.

    An element's cofactor is the product of the other `factors` that `groups` gives its number. No
    formula of a fixed length has all its derivatives right at any number of zeros.

    C1: equal shapes. C2: the groups are i64. C3: the others are all f32 or all f64.
    """

    name = "idx.cofactors"
    SYNTAX: ClassVar[str] = "$value of $factors by $groups below $count ?along:directions"
    value = operand_def()
    factors = operand_def()
    groups = operand_def()
    directions = var_operand_def()
    count = Extent()

    def check(self, equate: Equate) -> None:
        for operand in self.operands:
            self.require_shape(equate, 1, "each operand", shape_of(operand), self.shape)
        self.require(dtype_of(self.groups) == I64, 2, "the groups must be i64")
        self.require_dtype(3, self.value, self.factors, *self.directions, self.result)
        self.require(self.dtype in (F32, F64), 3, f"is not defined on {self.dtype}")
