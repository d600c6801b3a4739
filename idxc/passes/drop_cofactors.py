"""Keep only the values of cofactors and other hints, once all derivatives have been taken."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from idxc.dialects.builder import erase_dead_ops, functions
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.elementwise import DerivativeHintOp
from idxc.passes.base import IdxPass
from idxc.targets import Target


class DropCofactors(IdxPass):
    name = "drop-cofactors"
    summary = "Keep only the values of hints to differentiation"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            drop_cofactors(function.body.block)


def drop_cofactors(block: Block) -> None:
    found = [op for op in block.ops if isinstance(op, CofactorsOp | DerivativeHintOp)]
    for op in found:
        op.result.replace_all_uses_with(op.operands[0])
    if found:
        erase_dead_ops(block)
