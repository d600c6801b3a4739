"""Running sums."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, operand_def

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.dtypes import BOOL
from idxc.dialects.fields import Flag, Int
from idxc.dialects.types import shape_of


@irdl_op_definition
class CumsumOp(PureOp):
    """Each element plus all that come before it along `axis`, or after it if `reversed`.

    Every sum is rounded once, and adding a term that is not negative never makes it smaller.

    C1: the axis exists. C2: the result's shape. C3: one element type, not i1.
    """

    name = "idx.cumsum"
    SYNTAX: ClassVar[str] = "$source axis $axis ?reversed"
    source = operand_def()
    axis = Int()
    reversed = Flag()

    def check(self, equate: Equate) -> None:
        self.require_axes(1, [self.axis], len(shape_of(self.source)))
        self.require_shape(equate, 2, "the result", self.shape, shape_of(self.source))
        self.require_dtype(3, self.source, self.result)
        self.require(self.dtype != BOOL, 3, "is not defined on i1")
