"""Imports a whole recorded graph, in which numbers may come from `item()`."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc.errors import UnsupportedError
from idxc.frontend.emitter import describe
from idxc.frontend.masks import MaskingEmitter
from idxc.frontend.terms import Term

aten = torch.ops.aten


class ProgramEmitter(MaskingEmitter):
    def emit_graph(self, graph: Graph) -> None:
        for node in graph.nodes:
            if node.target is aten._local_scalar_dense.default:
                self._bind_item(node)
            elif node not in self.values:
                self.emit(node)

    def _bind_item(self, node: Node) -> None:
        number, (tensor,) = node.meta["val"], node.all_input_nodes
        is_symbolic = isinstance(number, torch.SymInt | torch.SymFloat)
        if is_symbolic and number.node._expr.is_Symbol and self.reason(tensor) is None:
            self.symbols.items[number.node._expr] = self.term(tensor).reshape([]).detached()

    def result(self, node: Node) -> Term:
        term: Term = self.term(node)
        if self.masked_axes(node.meta["val"]):
            raise UnsupportedError(
                f"the size of the result of {describe(node)} depends on a boolean mask: reduce or"
                " scatter it, use torch.where, or use torch.compile(backend='idxc')"
            )
        return term

    def size_named(self, name: str) -> sympy.Expr:
        expr = next(expr for expr, given in self.symbols.names.items() if given == name)
        if free_unbacked_symbols(expr):
            for node in self.values:
                self.term(node)  # Raises the error of the op that makes the size, if it failed.
            raise UnsupportedError("a size depends on the data in a tensor")
        return expr
