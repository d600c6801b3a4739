"""Removes the uses of a tensor that want only its shape.

`messages.new_zeros(...)` and `messages.size(0)` would otherwise force the messages into memory, or
have them saved for the backward pass.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from idxc.backend.roles import aten, packet_of, value_of
from idxc.backend.strides import is_row_major

_FILLS = {aten.new_zeros: 0, aten.zeros_like: 0, aten.new_ones: 1, aten.ones_like: 1}
_FILL_POSITIONS = {aten.new_full: 2, aten.full_like: 1}


class _Sizes:
    """The first node that holds each symbolic size: as an integer, or along an axis."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.holders: dict[Any, tuple[Node, int | None]] = {}

    def note(self, node: Node) -> None:
        value = value_of(node)
        if isinstance(value, SymInt):
            known = self.holders.get(value.node.expr)
            if known is None or known[1] is not None:
                self.holders[value.node.expr] = node, None
        elif isinstance(value, Tensor):
            for axis, size in enumerate(value.shape):
                if isinstance(size, SymInt):
                    self.holders.setdefault(size.node.expr, (node, axis))

    def argument(self, size: int | SymInt, user: Node) -> int | Node:
        if isinstance(size, int) or size.node.expr.is_number:
            return int(size)
        holder, axis = self.holders[size.node.expr]
        if axis is not None:
            with self.graph.inserting_before(user):
                holder = self.graph.call_function(aten.sym_size.int, (holder, axis))
            holder.meta["val"] = size
        return holder


def remove_false_uses(graph: Graph) -> None:
    sizes = _Sizes(graph)
    for node in list(graph.nodes):
        packet, value = packet_of(node), value_of(node)
        if node.target is aten.sym_size.int and not node.meta.get("unbacked_bindings"):
            if isinstance(value, SymInt) and value.node.expr in sizes.holders:
                holder, axis = sizes.holders[value.node.expr]
                if axis is None:
                    node.replace_all_uses_with(holder)
                    graph.erase_node(node)
                    continue
                node.args = (holder, axis)
        elif packet in _FILLS or packet in _FILL_POSITIONS:
            _replace_by_full(node, sizes)
        # A size that is read from a tangent could not be used by the forward pass.
        if not (node.op == "placeholder" and node.name.startswith("tangents")):
            sizes.note(node)


def _replace_by_full(node: Node, sizes: _Sizes) -> None:
    packet, value = packet_of(node), value_of(node)
    if value.layout is not torch.strided or not is_row_major(value):
        return
    shape: Any
    if packet in (aten.new_zeros, aten.new_ones, aten.new_full):
        shape = node.args[1]
    elif all(isinstance(size, int) or size.node.expr in sizes.holders for size in value.shape):
        shape = [sizes.argument(size, node) for size in value.shape]
    else:
        return
    fill = _FILLS[packet] if packet in _FILLS else node.args[_FILL_POSITIONS[packet]]
    node.target, node.args = aten.full.default, (shape, fill)
    node.kwargs = {"dtype": value.dtype, "device": value.device}
