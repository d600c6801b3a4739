"""Move a matrix product across a gather or a scatter, to the side that has fewer rows.

It runs before differentiation, so the gradient's products move too. A moved product stays within
the error bound of the product as written, and a row that the program never read reaches no result
and no gradient. `precision.py` says what that asks of half types.
A concatenation of vectors' components moves to the table's side of its scatter too, and a
split of wide rows to the tables and weights that they come from.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.dialects.builder import erase_dead_ops, functions
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterAddOp
from idxc.passes.base import IdxPass, replace_function
from idxc.passes.move_products.components import scatter_by_components
from idxc.passes.move_products.factors import is_movable
from idxc.passes.move_products.gathers import move_before_gathers
from idxc.passes.move_products.scatters import move_after_scatter
from idxc.passes.move_products.windows import split_into_windows
from idxc.passes.simplify import simplify
from idxc.targets import Target


class MoveProducts(IdxPass):
    name = "move-products"
    summary = "Move a GEMM across a gather or a scatter, to the side with fewer rows"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            replace_function(function, with_moved_products(function))


def with_moved_products(function: FuncOp) -> FuncOp:
    """A copy, or `function` itself if nothing moves."""
    ops = function.body.block.ops
    if not any(map(is_movable, ops)) or not any(
        isinstance(op, GatherOp | ScatterAddOp) for op in ops
    ):
        return function
    moved = function.clone()
    simplify(moved)
    block, has_changed = moved.body.block, False
    scatters = [op for op in block.ops if isinstance(op, ScatterAddOp)]
    while scatters:
        if (rest := move_after_scatter(scatters.pop())) is not None:
            scatters += rest
            has_changed = True
    for scatter in [op for op in block.ops if isinstance(op, ScatterAddOp)]:
        has_changed |= scatter_by_components(scatter)
    erase_dead_ops(block)
    has_changed |= split_into_windows(block)
    # In order, so that each layer of an MLP follows the one before it.
    for op in [op for op in block.ops if isinstance(op, BmmOp) and is_movable(op)]:
        has_changed |= move_before_gathers(op)
    if not has_changed:
        return function
    simplify(moved)
    return moved
