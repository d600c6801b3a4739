"""Which nodes idxc takes.

The rule is the same for every device and target. Of most graphs idxc takes all that it can import.
Of the others it takes the indexing ops and batched GEMMs, and those of their neighbours whose
fusion saves a trip through memory. Dense chains then stay with the rest, which fuses them as well.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from idxc.frontend.options import Options
from idxc.frontend.partition.roles import (
    ANCHORS,
    FREE,
    FUSIBLE,
    REFUSAL,
    Role,
    Roles,
    aten,
    has_gpu_tensors,
    is_view,
    packet_of,
    producer_of,
    role_of,
    storage_owner,
    tensors_of,
    value_of,
    widest_operands,
)
from idxc.frontend.record.effects import binds_size, unbacked_symbols
from idxc.frontend.record.small_writes import size_hint
from idxc.frontend.rules.draws import KEYED
from idxc.frontend.rules.registry import RULES

# A chain of recomputed ops ends at this length, so that repeating it stays linear in the graph.
MAX_RECOMPUTED_DEPTH = 32
MIN_LARGE_TABLE = 1 << 20  # elements
# Torch's kernel beats what idxc would import, which writes all the scores.
_TUNED_IN_TORCH = {aten._scaled_dot_product_flash_attention_for_cpu}
_READ_TABLES = {aten._embedding_bag, aten._embedding_bag_forward_only}


@dataclass
class Ownership:
    roles: Roles
    takes_all: bool
    taken: set[Node] = field(default_factory=set)  # views and constants belong to whoever uses them
    recomputed: set[Node] = field(default_factory=set)  # by each region that needs them
    left: dict[Node, str] = field(default_factory=dict)  # indexing ops and GEMMs, with the reason

    def leaves_work(self, nodes: Sequence[Node]) -> bool:
        """Whether Inductor could do better on the rest than one ATen call for each op."""
        roles = self.roles
        rest = {node for node in nodes if node not in self.taken and not roles.stays_on_host(node)}
        if self.takes_all:
            return any(torch.Tag.pointwise in getattr(node.target, "tags", ()) for node in rest)
        fusible = {node for node in rest if roles.of(node) in FUSIBLE}
        return any(
            roles.of(node) is Role.FOREIGN or not fusible.isdisjoint(roles.consumers(node))
            for node in rest
            if roles.of(node) in (Role.FOREIGN, *FUSIBLE)
        )


def is_taken_whole(nodes: Sequence[Node]) -> bool:
    """Whether idxc should take all that it can of a graph, and so need no other compiler.

    Only then can it move a product across an index, and keep higher derivatives inside a region.
    A graph with convolutions stays with Inductor, which chooses their layouts.
    """
    has_indexing = any(role_of(node) in (Role.GATHER, Role.SCATTER) for node in nodes)
    return has_indexing and not any(packet_of(node) is aten.convolution for node in nodes)


def choose_ownership(graph: Graph, options: Options) -> Ownership:
    nodes, roles = list(graph.nodes), Roles(has_gpu_tensors(graph.nodes))
    ownership = Ownership(roles, options.takes_all)
    _leave_repeats_along_masks(nodes)
    for node in nodes:
        if roles.of(node) in ANCHORS:
            if (reason := roles.obstacle(node)) is None:
                ownership.taken.add(node)
            elif node is producer_of(node):
                ownership.left[node] = reason
    per_entry = _take_consumers(nodes, ownership)
    producers = _take_producers(nodes, ownership)
    drawn = {node for node in nodes if node.target in KEYED and roles.obstacle(node) is None}
    _choose_recomputed(nodes, ownership, per_entry | producers | drawn)
    if options.takes_all:
        work = (n for n in nodes if n.op == "call_function" and roles.of(n) not in FREE)
        work = (n for n in work if not (options.leaves_tuned and packet_of(n) in _TUNED_IN_TORCH))
        ownership.taken.update(node for node in work if roles.obstacle(node) is None)
    return ownership


def _leave_repeats_along_masks(nodes: Sequence[Node]) -> None:
    """Torch keeps the work on one value that is repeated for each of a mask's rows.

    A region would do it only once. With no rows its gradient would then be 0 times a slope that may
    be infinite, where eager has no terms at all.
    """
    varying: set[Node] = set()
    repeated: set[Node] = set()
    for node in nodes:
        if not _may_have_no_rows(node) and repeated.isdisjoint(node.all_input_nodes):
            continue
        lends = node.target in RULES and not RULES[node.target].reads_first
        # An index gives each row a value of its own, even in a tensor that began as zeros.
        is_source = node.target not in RULES or binds_size(node) or role_of(node) in ANCHORS
        if is_view(node) and repeated.isdisjoint(node.all_input_nodes):  # such as a slice
            strides = (stride for tensor in tensors_of(node) for stride in tensor.stride())
            is_source |= not any(statically_known_true(stride == 0) for stride in strides)
        if is_source or not varying.isdisjoint(node.all_input_nodes[lends:]):
            varying.add(node)
        elif is_view(node) or not any(tensor.requires_grad for tensor in tensors_of(node)):
            repeated.update([node] if _may_have_no_rows(node) else [])
        else:
            node.meta.setdefault(REFUSAL, "it repeats a value for each of a mask's rows")
            varying.add(node)


def _may_have_no_rows(node: Node) -> bool:
    """By a mask, or along an axis that was traced for any size."""
    shapes: list[Any] = [tensor.shape for tensor in tensors_of(node)]
    sizes = [n.node.expr for shape in shapes for n in shape if isinstance(n, torch.SymInt)]
    symbols = (symbol for size in sizes for symbol in size.free_symbols)
    is_open = any(symbol.is_nonnegative and not symbol.is_positive for symbol in symbols)
    return is_open or bool(unbacked_symbols(node))


def _take_consumers(nodes: Sequence[Node], ownership: Ownership) -> set[Node]:
    """Follow values out of gathers and scatters. Returns those that come from a gather."""
    roles, taken = ownership.roles, ownership.taken
    per_entry: set[Node] = set()
    growing: set[Node] = set()

    def can_follow(value: Node, consumer: Node) -> bool:
        if roles.of(consumer) is Role.REDUCTION and value not in per_entry:
            return False
        return roles.can_take(consumer, FUSIBLE)

    for node in nodes:
        role = roles.of(node)
        if role in FUSIBLE:
            operands = [roles.base(operand) for operand in widest_operands(node)]
            sources = [value for value in operands if value in growing]
            if not sources:
                if operands and operands[0] in taken and _is_result_layout(node, roles):
                    taken.add(node)
                continue
            if roles.obstacle(node) is not None:
                continue
            taken.add(node)
            if per_entry.intersection(sources):
                per_entry.add(node)
            joins_rest = any(v not in taken and v.op == "call_function" for v in operands)
            if joins_rest and len(roles.consumers(node)) > 1:
                continue  # or a residual stream would be followed through the whole model
        elif node not in taken or role is Role.GEMM:
            continue
        elif role is Role.GATHER:
            per_entry.add(node)
        # Where the rest must make a pass over a value anyway, it fuses the other uses for free.
        if all(
            user in taken or roles.of(user) is Role.INERT or can_follow(node, user)
            for user in roles.consumers(node)
        ):
            growing.add(node)
    return per_entry


def _is_result_layout(node: Node, roles: Roles) -> bool:
    """Whether the op before it can write this value directly: a copy, or a sum of products."""
    source = roles.base(node.all_input_nodes[0])
    is_sum = packet_of(node) is aten.sum and roles.of(source) is Role.GEMM
    folds = roles.of(node) is Role.COPY or (is_sum and roles.consumers(source) == [node])
    return folds and roles.obstacle(node) is None


def _take_producers(nodes: Sequence[Node], ownership: Ownership) -> set[Node]:
    """Follow updates and indices back to what must be in memory anyway."""
    roles, taken = ownership.roles, ownership.taken
    found: set[Node] = set()

    def can_inline(value: Node, consumer: Node) -> bool:
        reads_repeatedly = roles.of(consumer) in (Role.GATHER, Role.GEMM) or (
            packet_of(consumer) in _READ_TABLES
        )
        is_table = reads_repeatedly and value_of(value).is_floating_point()
        return consumer in taken and (roles.of(value) is Role.COPY or not is_table)

    for node in reversed(nodes):
        if node in taken or roles.of(node) not in (Role.COPY, Role.ELEMENTWISE):
            continue
        consumers = roles.consumers(node)
        is_wanted = consumers and all(can_inline(node, consumer) for consumer in consumers)
        if is_wanted and node is producer_of(node) and roles.obstacle(node) is None:
            taken.add(node)
            found.add(node)
    return found


def _trains_larger_table(gather: Node) -> bool:
    """Each region that repeated such a gather would write a gradient for the whole table."""
    table, rows = value_of(gather.all_input_nodes[0]), value_of(gather)
    return table.requires_grad and size_hint(table.numel()) > size_hint(rows.numel())


def is_large_lookup(node: Node) -> bool:
    """Whether it reads a small part of a large table that is an input."""
    is_bag = packet_of(node) in _READ_TABLES
    if node is not producer_of(node) or not (is_bag or role_of(node) is Role.GATHER):
        return False
    source, *indices = node.all_input_nodes
    table, rows = value_of(source), tensors_of(node)[0]
    read = value_of(indices[0]).numel() * table.shape[1] if is_bag else rows.numel()
    is_input = storage_owner(source).op == "placeholder"
    return is_input and size_hint(table.numel()) > max(size_hint(read), MIN_LARGE_TABLE)


def _choose_recomputed(nodes: Sequence[Node], ownership: Ownership, wide: set[Node]) -> None:
    roles = ownership.roles
    depths: dict[Node, int] = {}
    for node in nodes:
        if node in wide and roles.of(node) is Role.GATHER and _trains_larger_table(node):
            continue
        if node in wide and roles.of(node) is not Role.REDUCTION and node is producer_of(node):
            depth = 1 + max((depths.get(roles.base(v), 0) for v in node.all_input_nodes), default=0)
            if depth <= MAX_RECOMPUTED_DEPTH:
                depths[node] = depth
    ownership.recomputed.update(depths)
