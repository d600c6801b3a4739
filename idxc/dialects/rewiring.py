"""Replaces many values in time proportional to their uses."""

from __future__ import annotations

from collections import defaultdict

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Operation, SSAValue

# xDSL copies all of an op's operands to change one, so an op with more has them changed together.
WIDE = 64


class Rewiring:
    """A wide op keeps its old operands until `settle`, or the end of the `with` block."""

    def __init__(self) -> None:
        # By position, an op outside any block that uses the new value, so that uses count right.
        self._pending: dict[Operation, dict[int, Operation]] = defaultdict(dict)

    def __enter__(self) -> Rewiring:
        return self

    def __exit__(self, *error: object) -> None:
        for op in list(self._pending):
            self.settle(op)

    def set_operand(self, op: Operation, position: int, value: SSAValue) -> None:
        if len(op.operands) <= WIDE:
            op.operands[position] = value
        else:
            self._pending[op][position] = ReturnOp.create(operands=[value])

    def replace(self, old: SSAValue, new: SSAValue, but_in: Operation | None = None) -> None:
        for use in tuple(old.uses):
            if use.operation is not but_in:
                self.set_operand(use.operation, use.index, new)
        if new.name_hint is None:
            new.name_hint = old.name_hint

    def replace_op(self, op: Operation, value: SSAValue) -> None:
        self.replace(op.results[0], value)
        op.detach()
        op.drop_all_references()

    def settle(self, op: Operation) -> None:
        if holders := self._pending.pop(op, None):
            operands = enumerate(op.operands)
            op.operands = [holders[k].operands[0] if k in holders else old for k, old in operands]
            for holder in holders.values():
                holder.drop_all_references()
