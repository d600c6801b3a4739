"""Mark several gathers from one large table, so that their gradients are one scatter.

A scatter for each would pass over the whole table each time. One scatter needs all their rows in
memory instead, so it pays only where those are fewer. It runs before differentiation.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.dialects.func import FuncOp

from idxc.dialects.builder import functions
from idxc.dialects.indexing import GatherOp
from idxc.dialects.lookup import lookups_in
from idxc.dialects.sizes import product, total
from idxc.dialects.types import shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied
from idxc.passes.move_products.factors import indexed_shape
from idxc.passes.simplify import simplify
from idxc.targets import Target

MIN_TABLE_ELEMENTS = 1 << 16  # a smaller table stays in cache


class JoinLookups(IdxPass):
    name = "join-lookups"
    summary = "Give several gathers from one large table one scatter for their gradient"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            lookups = lookups_in(function)
            if any(0 in shape_of(op.result) for op in lookups):
                continue  # Simplified away, such a lookup would have a dense gradient.
            if len(lookups) > 1 or _worth_joining(function):
                simplify(function)  # so that equal lookups are one
                for op in _worth_joining(function):
                    applied(op, "its gradient shares a scatter with other lookups in its table")
                    op.properties["joined"] = UnitAttr()


def _worth_joining(function: FuncOp) -> list[GatherOp]:
    tables: dict[Hashable, list[GatherOp]] = defaultdict(list)
    for op in function.body.block.ops:
        if not (isinstance(op, GatherOp) and op.dtype.is_float):
            continue
        if estimate(product(shape_of(op.source)), op) >= MIN_TABLE_ELEMENTS:
            tables[op.source, op.axis, len(op.indices)].append(op)
    found = []
    for first, *others in tables.values():
        entries = total(product(shape_of(op.indices[0])) for op in (first, *others))
        rows = len(others) * product(indexed_shape(first))
        if others and estimate(entries, first) <= estimate(rows, first):
            found += [first, *others]
    return found
