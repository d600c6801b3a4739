"""Sorting."""

from __future__ import annotations

from typing import ClassVar

from xdsl.irdl import irdl_op_definition, operand_def

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.dtypes import BOOL, I64
from idxc.dialects.fields import Flag
from idxc.dialects.sizes import Dim, is_never_negative
from idxc.dialects.types import dtype_of, shape_of


@irdl_op_definition
class ArgsortOp(PureOp):
    """The positions that sort each line of the last axis, as many as the result's type says.

    The two zeros are equal, and NaN is the largest value. Equal elements keep their order, unless
    it is `unstable`: torch's runtime then orders them as `torch.topk` does.

    C1: there is an axis. C2: the other axes agree. C3: the result is no longer than the source.
    C4: an i64 result, of a source that is not i1.
    """

    name = "idx.argsort"
    SYNTAX: ClassVar[str] = "$source ?descending ?unstable"
    source = operand_def()
    descending = Flag()
    unstable = Flag()

    @property
    def margin(self) -> Dim:
        """How many positions of each line it leaves out."""
        return shape_of(self.source)[-1] - self.shape[-1]

    def check(self, equate: Equate) -> None:
        shape = shape_of(self.source)
        self.require(shape and self.shape, 1, "needs an axis to sort along")
        self.require_shape(equate, 2, "the result", self.shape, (*shape[:-1], self.shape[-1]))
        self.require(not is_never_negative(-self.margin - 1), 3, "the result is too long")
        fits = self.dtype == I64 and dtype_of(self.source) != BOOL
        self.require(fits, 4, "gives i64, and is not defined on i1")
