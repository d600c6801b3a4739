"""Make each sparse lookup a gather, whose gradient is dense."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder, functions
from idxc.dialects.dtypes import I64
from idxc.dialects.lookup import lookups_in
from idxc.passes.base import IdxPass
from idxc.targets import Target


class LookupsToGathers(IdxPass):
    name = "lookups-to-gathers"
    summary = "Make each sparse lookup a gather, whose gradient is dense"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            lookups_to_gathers(function)


def lookups_to_gathers(function: FuncOp) -> None:
    for op in lookups_in(function):
        b = Builder.before(op)
        rows = b.gather(op.table, [op.ids], 0, origin=op.origin, ordered=True)
        if op.padding >= 0:
            is_padding = b.apply("eq", b.cast(op.ids, I64), op.padding)
            is_padding = b.broadcast(is_padding, op.shape, [len(op.shape) - 1])
            rows = b.apply("select", is_padding, b.apply("stop_gradient", rows), rows)
        Rewriter.replace_op(op, [], [rows])
