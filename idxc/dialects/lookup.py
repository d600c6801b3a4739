"""A gather whose table wants a sparse gradient."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import irdl_op_definition, operand_def

from idxc.dialects.base import Equate
from idxc.dialects.fields import Int
from idxc.dialects.indexing import CheckedOp
from idxc.dialects.types import shape_of
from idxc.dialects.volatile import SnapshotOp


@irdl_op_definition
class SparseLookupOp(CheckedOp):
    """`table[ids]`. The row `padding` gets no gradient, and a sparse one does not list it.

    It is an op of its own so that no rewrite moves work from its rows to the table.

    C1: the table is a matrix, and an argument or its snapshot. C2: the ids are integers. C3: the
    result's shape. C4: one float type. C5: `padding` is not negative.
    """

    name = "idx.sparse_lookup"
    SYNTAX: ClassVar[str] = "$table [ $ids ] ?padding ?origin"
    table = operand_def()
    ids = operand_def()
    padding = Int(default=-1)

    @property
    def given(self) -> SSAValue:
        """The argument that the table is, or is a snapshot of."""
        return op.source if isinstance(op := self.table.owner, SnapshotOp) else self.table

    def check(self, equate: Equate) -> None:
        table = shape_of(self.table)
        is_given = isinstance(self.given, BlockArgument) and len(table) == 2
        self.require(is_given, 1, "the table must be a matrix, and an argument of the function")
        self.require_index(2, self.ids)
        self.require_shape(equate, 3, "the result", self.shape, (*shape_of(self.ids), table[1]))
        self.require_dtype(4, self.table, self.result)
        self.require(self.dtype.is_float, 4, f"is not defined on {self.dtype}")
        self.require(self.padding >= -1, 5, "the padding row must not be negative")


def lookups_in(function: FuncOp) -> list[SparseLookupOp]:
    return [op for op in function.body.block.ops if isinstance(op, SparseLookupOp)]
