"""Imports a whole recorded graph, in which sizes and other numbers may come from data."""

from __future__ import annotations

from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc.errors import UnsupportedError
from idxc.frontend.importer.graph import Importer, describe, schema_arguments
from idxc.frontend.rules.registry import overloads
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.torch_private import OpOverload, first_symbol, schema_of, tree_map_only

aten = torch.ops.aten
# Their integers are positions, which may be negative. Those of other ops are sizes.
_TAKE_POSITIONS = set(
    overloads("select.int select_scatter select_backward slice.Tensor slice_scatter slice_backward")
)


class WholeImporter(Importer):
    def __init__(self) -> None:
        super().__init__()
        self.symbols.can_bind = True

    def emit(self, node: Node, origin: str | None = None) -> None:
        if node.target is aten._local_scalar_dense.default:
            self._read_item(node)
        else:
            super().emit(node, origin)

    def _read_item(self, node: Node) -> None:
        number, (tensor,) = node.meta["val"], node.all_input_nodes
        if self.reason(tensor) is not None or not isinstance(number, SYMBOLIC):
            return
        symbols = self.symbols
        # Torch reads a bool as a test of an integer.
        expr, term = first_symbol(number), self.term(tensor).reshape([]).detached()
        if isinstance(number, torch.SymInt) and (
            number.node.expr != expr or symbols.is_bound(expr)
        ):
            # Torch has found that it must equal another size.
            symbols.bind(term, symbols.dim(number), describe(node))
        if expr.is_Symbol or (isinstance(number, torch.SymBool) and len(expr.free_symbols) == 1):
            symbol = next(iter(expr.free_symbols))
            symbols.items[symbol], symbols.origins[symbol] = term, describe(node)

    def arguments(self, node: Node) -> list[Any]:
        assert isinstance(node.target, OpOverload)
        arguments, declared = super().arguments(node), schema_of(node.target).arguments
        for k, given in enumerate(schema_arguments(node)):
            is_size = "int" in str(declared[k].type) and node.target not in _TAKE_POSITIONS
            if is_size and self.symbols.is_from_data(given):
                arguments[k] = tree_map_only(torch.SymInt, self.symbols.dim, given)
        return arguments

    def size_named(self, name: str) -> sympy.Expr:
        expr = super().size_named(name)
        if free_unbacked_symbols(expr):
            for node in self.values:
                self.term(node)  # Raises the error of the op that makes the size, if it failed.
            raise UnsupportedError("a size depends on the data in a tensor")
        return expr
