"""What part each node of a recorded graph can play when regions are chosen."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from enum import Enum, auto
from functools import cache
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from idxc.frontend.importer.subgraph import classify, why_not
from idxc.frontend.record.effects import is_random
from idxc.frontend.record.recorder import DRAWS, constant
from idxc.frontend.record.small_writes import STEPS, WRITES, written
from idxc.frontend.rules.registry import OpClass
from idxc.torch_private import tree_leaves

aten = torch.ops.aten
SPARSE_GRADIENT = "its gradient is sparse, and it is not a plain embedding in one of the inputs"
REFUSAL = "refusal"  # the key of `node.meta` that says why the region around it failed


class Role(Enum):
    GATHER = auto()
    SCATTER = auto()  # and every other indexing op that combines entries
    GEMM = auto()
    VIEW = auto()
    CONSTANT = auto()
    COPY = auto()
    ELEMENTWISE = auto()
    REDUCTION = auto()
    INERT = auto()  # needs no generated code: inputs, outputs, sizes and library calls
    FOREIGN = auto()


ANCHORS = frozenset({Role.GATHER, Role.SCATTER, Role.GEMM})
FREE = frozenset({Role.VIEW, Role.CONSTANT})
FUSIBLE = frozenset({Role.COPY, Role.ELEMENTWISE, Role.REDUCTION})

_GATHERS = {aten.index, aten._unsafe_index, aten.index_select, aten.gather, aten.embedding}
_GATHERS |= {aten.take, aten.take_along_dim}
_PLAIN_REDUCTIONS = {aten.sum, aten.mean, aten.amax, aten.amin, aten.prod, aten.linalg_vector_norm}
PRODUCTS = {aten.mm, aten.addmm}


def value_of(node: Node) -> Any:
    return node.meta.get("val")


def producer_of(node: Node) -> Node:
    """The op behind one of several results, or else the node itself."""
    if node.target is operator.getitem and isinstance(parent := node.args[0], Node):
        return producer_of(parent)
    return node


def packet_of(node: Node) -> Any:
    return getattr(producer_of(node).target, "overloadpacket", None)


def is_view(node: Node) -> bool:
    target = producer_of(node).target
    return getattr(target, "is_view", False) or target is aten._unsafe_view.default


def storage_owner(node: Node) -> Node:
    """The node of which this one is a view, or else itself."""
    while is_view(node) or node.target is written:
        node = node.all_input_nodes[0]
    return node


def tensors_of(node: Node) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, Tensor)]


def is_cpu_scalar(node: Node) -> bool:
    """Torch lets such a tensor join an op on any device, and passes it to the kernel by value."""
    value = value_of(node)
    return isinstance(value, Tensor) and value.is_cpu and value.dim() == 0


def has_gpu_tensors(nodes: Iterable[Node]) -> bool:
    return any(tensor.is_cuda for node in nodes for tensor in tensors_of(node))


def has_sparse_gradient(node: Node) -> bool:
    return bool(node.meta.get("has_sparse_gradient"))


def needs_eager_steps(node: Node) -> bool:
    """Whether it is one that Inductor's graphs, which are pure and dense, cannot hold.

    Nor can they hold a random op that reads its operands, such as attention with dropout: a higher
    derivative would run it again, with other numbers.
    """
    is_late_draw = is_random(node) and node.target not in DRAWS
    return node.target in WRITES or is_late_draw or bool(node.meta.get("is_sparse_lookup"))


def role_of(node: Node) -> Role:
    """The role that a node would have if idxc could import it."""
    if node.op != "call_function" or not tensors_of(node):
        return Role.INERT
    node = producer_of(node)
    packet = packet_of(node)
    if packet in PRODUCTS or node.target in DRAWS or node.target in STEPS:
        return Role.INERT
    match classify(node.target):
        case OpClass.INDEXING:
            return Role.GATHER if packet in _GATHERS else Role.SCATTER
        case OpClass.BATCHED_GEMM:
            return Role.GEMM
        case OpClass.VIEW:
            return Role.VIEW if is_view(node) else Role.COPY
        case OpClass.CREATION:
            return Role.CONSTANT
        case OpClass.ELEMENTWISE:
            return Role.ELEMENTWISE
        case OpClass.REDUCTION if packet in _PLAIN_REDUCTIONS:
            return Role.REDUCTION
    return Role.INERT if is_view(node) else Role.FOREIGN


def obstacle(node: Node) -> str | None:
    """Why idxc cannot take a node, if it cannot."""
    node = producer_of(node)
    if refusal := node.meta.get(REFUSAL):
        return str(refusal)
    if has_sparse_gradient(node):
        return SPARSE_GRADIENT
    if reason := why_not(node):
        return reason
    # A small constant is written into the kernel, and a CPU's scalar is passed, on whatever device.
    operands = (other for other in node.all_input_nodes if other.target is not constant)
    placed = [node, *filterfalse(is_cpu_scalar, operands)]
    devices = {tensor.device for other in placed for tensor in tensors_of(other)}
    if len(devices) > 1:
        return "its tensors are on different devices"
    kind = devices.pop().type if devices else "cpu"
    return None if kind in ("cpu", "cuda") else f"idxc has no target for {kind} tensors"


def widest_operands(node: Node) -> list[Node]:
    """The operands that are not broadcast relative to another operand."""
    operands = node.all_input_nodes
    if torch.Tag.pointwise not in getattr(node.target, "tags", ()):
        return operands
    spans = [_spanned_axes(value_of(operand)) for operand in operands]
    pairs = zip(operands, spans, strict=True)
    return [operand for operand, span in pairs if not any(span < other for other in spans)]


def _spanned_axes(tensor: Tensor) -> frozenset[int]:
    """Counted from the last, as broadcasting counts them."""
    axes = range(-tensor.dim(), 0)
    return frozenset(
        a for a in axes if not is_literal(tensor.size(a), 1) and not is_literal(tensor.stride(a), 0)
    )


def is_literal(size: int | torch.SymInt, number: int) -> bool:
    """Compares without adding a guard."""
    return isinstance(size, int) and size == number


class Roles:
    """Answers questions about one graph, each once. Trial imports are made only on demand."""

    def __init__(self, is_on_gpu: bool = False) -> None:
        self.is_on_gpu = is_on_gpu
        self.of = cache(role_of)
        self.obstacle = cache(self._obstacle)
        self.base = cache(self._base)
        self.consumers = cache(self._consumers)

    def can_take(self, node: Node, roles: frozenset[Role]) -> bool:
        return self.of(node) in roles and self.obstacle(node) is None

    def is_free(self, node: Node) -> bool:
        """Whether regions and the rest can each have their own copy of a node, at no cost."""
        return self.can_take(node, FREE)

    def stays_on_host(self, node: Node) -> bool:
        """Torch makes the scalars that a GPU's region may be passed. No region has two devices."""
        if not self.is_on_gpu or self.of(node) is Role.CONSTANT:
            return False
        return any(t.is_cpu and t.dim() == 0 for t in tensors_of(producer_of(node)))

    def _obstacle(self, node: Node) -> str | None:
        reason = obstacle(node)
        return reason or ("it makes a scalar on the host" if self.stays_on_host(node) else None)

    def _base(self, node: Node) -> Node:
        while self.of(node) is Role.VIEW and self.is_free(node):
            node = node.all_input_nodes[0]
        return node

    def _consumers(self, node: Node) -> list[Node]:
        """The users of a node and of its views."""
        found, pending = [], [node]
        while pending:
            for user in pending.pop().users:
                if not self.is_free(user):
                    found.append(user)
                elif self.of(user) is Role.VIEW:
                    pending.append(user)
        return list(dict.fromkeys(found))
