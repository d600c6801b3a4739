"""What a program can do with a region's tensors, between a call and its backward passes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from operator import getitem

from torch.fx import Node

from idxc.frontend.partition.roles import aten, storage_owner, tensors_of, value_of
from idxc.frontend.record.effects import Recording
from idxc.frontend.record.recorder import keep_gradient, new_leaf
from idxc.jit.compiled import Influences


def _tracked_operands(node: Node) -> list[Node]:
    """Those that eager's autograd passes the node's gradient to."""
    is_float = any(tensor.is_floating_point() for tensor in tensors_of(node))
    is_cut = node.target is getitem and not value_of(node).requires_grad
    if not is_float or is_cut or node.target is aten.detach.default:
        return []
    return node.all_input_nodes[node.target is keep_gradient :]


def paths(nodes: Iterable[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> Influences:
    """For each output, the inputs that eager's autograd joins to it.

    The IR may have lost such a path, as in a gather of no rows, whose gradient is zeros.
    """
    found = {node: frozenset([k]) for k, node in enumerate(inputs) if value_of(node).requires_grad}
    for node in nodes:
        if operands := _tracked_operands(node):
            found[node] = frozenset[int]().union(*(found.get(operand, ()) for operand in operands))
    return tuple(found.get(node, frozenset()) for node in outputs)


def _memory_of(node: Node) -> Node:
    owner = storage_owner(node)
    return _memory_of(owner.all_input_nodes[0]) if owner.target is new_leaf else owner


class Exposure:
    def __init__(self, recording: Recording) -> None:
        self._volatile = set(map(_memory_of, recording.volatile))
        # For each node, a bit for each result whose backward pass comes by it.
        self._passes = {node: 1 << k for k, node in enumerate(recording.results)}
        for node in reversed(recording.graph.nodes):
            for operand in _tracked_operands(node) if node in self._passes else ():
                self._passes[operand] = self._passes.get(operand, 0) | self._passes[node]

    def volatile_among(self, nodes: Iterable[Node]) -> list[int]:
        """The positions of those that may change, since eager would not hold them."""
        return [k for k, node in enumerate(nodes) if _memory_of(node) in self._volatile]

    def can_part(self, nodes: Iterable[Node]) -> bool:
        """Whether a backward pass can come by some of these, and not by others."""
        return len({self._passes.get(node, 0) for node in nodes} - {0}) > 1
