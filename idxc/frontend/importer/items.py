"""Imports a whole recorded graph, in which numbers may come from `item()`."""

from __future__ import annotations

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc.errors import UnsupportedError
from idxc.frontend.importer.graph import describe
from idxc.frontend.importer.masks import MaskImporter
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.rules.terms import Term
from idxc.torch_private import first_symbol

aten = torch.ops.aten


class ItemImporter(MaskImporter):
    def emit(self, node: Node, origin: str | None = None) -> None:
        if node.target is aten._local_scalar_dense.default:
            self._bind_item(node)
        else:
            super().emit(node, origin)

    def _bind_item(self, node: Node) -> None:
        number, (tensor,) = node.meta["val"], node.all_input_nodes
        if self.reason(tensor) is not None or not isinstance(number, SYMBOLIC):
            return
        # Torch reads a bool as a test of an integer.
        expr, term = first_symbol(number), self.term(tensor).reshape([]).detached()
        if expr.is_Symbol or (isinstance(number, torch.SymBool) and len(expr.free_symbols) == 1):
            self.symbols.items[next(iter(expr.free_symbols))] = term

    def result(self, node: Node) -> Term:
        term = super().result(node)
        if self.masked_axes(node.meta["val"]):
            raise UnsupportedError(
                f"the size of the result of {describe(node)} depends on a boolean mask: reduce or"
                " scatter it, or use torch.where"
            )
        return term

    def size_named(self, name: str) -> sympy.Expr:
        expr = super().size_named(name)
        if free_unbacked_symbols(expr):
            for node in self.values:
                self.term(node)  # Raises the error of the op that makes the size, if it failed.
            raise UnsupportedError("a size depends on the data in a tensor")
        return expr
