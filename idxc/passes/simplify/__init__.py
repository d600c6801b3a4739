"""Shares equal ops, drops dead ones, and rewrites the rest so that work is done at its smallest.

No rule moves a NaN or an infinity, changes a derivative, or drops the check of an index that a
result is read through. Elementwise arithmetic keeps the sign of a zero; a sum or a scatter may not.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.dialects.builder import functions
from idxc.dialects.indexing import CheckDivisorOp
from idxc.passes.base import IdxPass
from idxc.passes.simplify import arithmetic, indexing, repeats, stacks, views
from idxc.passes.simplify.sweep import RuleSet, Sweep
from idxc.targets import Target

_RULES = RuleSet(*views.RULES, *arithmetic.RULES, *indexing.RULES, *repeats.RULES, *stacks.RULES)
_LAST_RULES = RuleSet(*views.LAST_RULES)
# Two or three suffice in practice. The limit keeps the time linear whatever the input.
_MAX_SWEEPS = 6


class Simplify(IdxPass):
    name = "simplify"
    summary = "Merge equal ops, fold constants and views, and shrink repeated work"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            if not target.architecture.checks_divisors:
                _drop_divisor_checks(function)
            simplify(function)


def _drop_divisor_checks(function: FuncOp) -> None:
    for op in function.body.block.ops:
        if isinstance(op, CheckDivisorOp):
            op.result.replace_all_uses_with(op.divisor)


def simplify(function: FuncOp) -> None:
    block = function.body.block
    # Uses cannot be counted until equal ops are shared.
    Sweep(block, _RULES, counts_uses=False).run()
    for _ in range(_MAX_SWEEPS):
        if not Sweep(block, _RULES).run():
            break
    Sweep(block, _LAST_RULES).run()
