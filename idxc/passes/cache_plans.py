"""Give each distinct index one plan, and have the runtime keep it from call to call."""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import Block, SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import erase_dead_ops, functions
from idxc.dialects.elementwise import CastOp
from idxc.dialects.indexing import PlanOp
from idxc.dialects.shapes import ReshapeOp
from idxc.dialects.types import dtype_of
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied
from idxc.targets import Target


class CachePlans(IdxPass):
    name = "cache-plans"
    summary = "Leave one plan for each index, and keep it across calls"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            _share_plans(function.body.block)


def _share_plans(block: Block) -> None:
    contents = number_contents(block)
    plans: dict[Hashable, PlanOp] = {}
    for op in block.ops:
        if not isinstance(op, PlanOp):
            continue
        op.operands[0] = narrowest_index(op.index)
        first = plans.setdefault((contents[op.index], op.result.type), op)
        first.properties["cached"] = UnitAttr()
        if first is not op:
            applied(op, "it shares the plan of an earlier op on the same index")
            op.result.replace_all_uses_with(first.result)
            if first.wrap and not op.wrap:
                # A negative index must still fail, and in the name of the op that forbids it.
                first.properties = {**op.properties, "cached": UnitAttr()}
    erase_dead_ops(block)


def narrowest_index(index: SSAValue) -> SSAValue:
    """The same entries in the same order, before any reshape or widening."""
    while isinstance(op := index.owner, ReshapeOp | CastOp):
        source, wide = dtype_of(op.operands[0]), op.dtype
        if not (
            source.is_integer and wide.lowest <= source.lowest < source.highest <= wide.highest
        ):
            break
        index = op.operands[0]
    return index


def number_contents(block: Block) -> dict[SSAValue, int]:
    """Equal numbers for values that are computed alike, as the keys of two scatters may be."""
    numbers: dict[SSAValue, int] = {argument: argument.index for argument in block.args}
    seen: dict[object, int] = {}
    for op in block.ops:
        for result in op.results:
            key: object = result
            if isinstance(op, IdxOp) and not op.regions:
                properties = frozenset(p for p in op.properties.items() if p[0] != "origin")
                key = (op.name, properties, result.type, *(numbers[v] for v in op.operands))
            numbers[result] = seen.setdefault(key, len(numbers))
    return numbers
