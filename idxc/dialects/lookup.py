"""A gather whose table wants a sparse gradient. Only the front end makes it, and no text has it."""

from __future__ import annotations

from typing import ClassVar

from xdsl.dialects.func import FuncOp
from xdsl.irdl import irdl_op_definition, operand_def
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder
from idxc.dialects.fields import Int
from idxc.dialects.indexing import CheckedOp


@irdl_op_definition
class SparseLookupOp(CheckedOp):
    """`table[ids]`, of a matrix that is an argument. The gradient leaves out the row `padding`.

    It is an op of its own so that no rewrite moves work from its rows to the table.
    """

    name = "idx.sparse_lookup"
    SYNTAX: ClassVar[str] = "$table [ $ids ] ?padding ?origin"
    table = operand_def()
    ids = operand_def()
    padding = Int(default=-1)


def lookups_in(function: FuncOp) -> list[SparseLookupOp]:
    return [op for op in function.body.block.ops if isinstance(op, SparseLookupOp)]


def with_gathers(function: FuncOp) -> FuncOp:
    """A copy that the passes can take, and whose gradients would be dense."""
    function = function.clone()
    for op in lookups_in(function):
        rows = Builder.before(op).gather(op.table, [op.ids], 0, origin=op.origin, ordered=True)
        Rewriter.replace_op(op, [], [rows])
    return function
