"""Sizes that are bound from data, and the stages into which they cut a function.

An op that uses such a size need not use any value that leads to it. So passes launch together only
the ops of one stage, and `order_stages` puts back any op that a rewrite has moved too early.
"""

from __future__ import annotations

from collections.abc import Iterable
from graphlib import TopologicalSorter
from typing import ClassVar

from xdsl.dialects.builtin import TensorType
from xdsl.ir import Attribute, Block, Operation
from xdsl.irdl import irdl_op_definition, operand_def

from idxc.dialects.base import Equate, IdxOp
from idxc.dialects.dtypes import I64
from idxc.dialects.fields import Extent, Text
from idxc.dialects.kernels import inputs_of
from idxc.dialects.shapes import RequireOp
from idxc.dialects.sizes import Dim, Size, names_in
from idxc.dialects.types import DimsAttr, PlanType, SizeType, dtype_of, shape_of


@irdl_op_definition
class BindSizeOp(IdxOp):
    """Gives a name the value of a tensor, for all later ops. The host waits for that value.

    The call fails if it is negative, or if the name already has another.

    C1: an i64 of rank 0. C2: the size is a name.
    """

    name = "idx.bind_size"
    SYNTAX: ClassVar[str] = "$count as $size ?origin"
    count = operand_def()
    size = Extent()
    origin = Text(default="")

    @property
    def label(self) -> str:
        return self.origin or self.name

    def check(self, equate: Equate) -> None:
        is_scalar = not shape_of(self.count) and dtype_of(self.count) == I64
        self.require(is_scalar, 1, "the count must be a tensor<i64>")
        is_name = isinstance(self.size, Size) and self.size.name
        self.require(is_name, 2, 'the size must be a name, such as "K"')


def binds_in(block: Block) -> list[BindSizeOp]:
    return [op for op in block.ops if type(op) is BindSizeOp]


def dims_of(attribute: Attribute) -> tuple[Dim, ...]:
    """The sizes that a type or a property spells out."""
    spelled = attribute.encoding if isinstance(attribute, TensorType) else attribute
    return spelled.data if isinstance(spelled, DimsAttr | SizeType | PlanType) else ()


def sizes_used(op: Operation) -> list[Dim]:
    attributes = (*op.result_types, *op.properties.values())
    return [dim for attribute in attributes for dim in dims_of(attribute)]


def stages_of(ops: Iterable[Operation]) -> list[list[Operation]]:
    """Each but the last ends with an op that binds a size."""
    stages: list[list[Operation]] = [[]]
    for op in ops:
        stages[-1].append(op)
        if isinstance(op, BindSizeOp):
            stages.append([])
    return stages


def order_stages(block: Block) -> None:
    """Binds each size as soon as it can be, and leaves all other work for as late as it can.

    Most of a function is then in its last stage. Within a stage, ops keep their order.
    """
    if not (binds := binds_in(block)):
        return
    *ops, end = block.ops
    binders = {str(op.size): op for op in reversed(binds)}

    def needs_of(op: Operation) -> set[Operation]:
        dims = (dim for inner in op.walk() for dim in sizes_used(inner))
        given = (dim for value in inputs_of(op) for dim in dims_of(value.type))
        makers = {value.owner for value in inputs_of(op) if isinstance(value.owner, Operation)}
        return makers | {binders[n] for n in names_in(*dims, *given) if n in binders} - {op}

    needs = {op: needs_of(op) for op in ops}
    order, earliest = [*TopologicalSorter(needs).static_order()], dict[Operation, int]()
    for op in order:
        levels = (earliest[other] + isinstance(other, BindSizeOp) for other in needs[op])
        earliest[op] = max(levels, default=0)
    levels_of = dict.fromkeys(ops, 1 + max(earliest[op] for op in binds))
    for op in reversed(order):
        if isinstance(op, BindSizeOp | RequireOp):
            levels_of[op] = earliest[op]
        for other in needs[op]:
            levels_of[other] = min(levels_of[other], levels_of[op])
    for op in sorted(ops, key=lambda op: (levels_of[op], isinstance(op, BindSizeOp))):
        op.detach()
        block.insert_op_before(op, end)
