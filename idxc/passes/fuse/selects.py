"""Drops each select whose condition is settled wherever its value is used.

A mask is applied again after every op, so that no masked row spoils a derivative. Once those are
taken only the last select matters, and gcc leaves a loop scalar that has several on one condition.
"""

from __future__ import annotations

from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.elementwise import ElementwiseOp

Facts = frozenset[tuple[SSAValue, bool]]  # conditions, each with its value


def drop_settled_selects(body: Block) -> None:
    """It changes no stored bit."""
    known: dict[Operation, Facts] = {}  # what holds whenever the op's value matters

    def facts_at(user: Operation, position: int) -> Facts:
        facts = known.get(user, Facts())
        is_arm = isinstance(user, ElementwiseOp) and user.function == "select" and position > 0
        return facts | {(user.operands[0], position == 1)} if is_arm else facts

    for op in reversed(list(body.ops)):
        if not isinstance(op, ElementwiseOp) or not op.result.first_use:
            continue
        first, *others = (facts_at(use.operation, use.index) for use in op.result.uses)
        facts = known[op] = first.intersection(*others)
        for arm, holds in ((1, True), (2, False)) if op.function == "select" else ():
            if (op.operands[0], holds) in facts:
                op.result.replace_all_uses_with(op.operands[arm])
                body.erase_op(op)
                break
