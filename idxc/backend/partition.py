"""Splits the joint graph so that gathers are recomputed in the backward pass, and never saved."""

from __future__ import annotations

from typing import Any

from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import Graph, GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from idxc.backend.ownership import MAX_RECOMPUTED_DEPTH
from idxc.backend.roles import (
    ANCHORS,
    Role,
    Roles,
    aten,
    is_view,
    reads,
    tensors_of,
    widest_operands,
)


def partition(joint: GraphModule, inputs: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
    roles = Roles()
    unrepeatable = _readers_of_mutated_inputs(joint.graph)
    for node in unrepeatable:
        node.meta["recompute"] = CheckpointPolicy.MUST_SAVE
    gathered = _gathered_values(joint.graph, roles, unrepeatable)
    for node in gathered | _rearranged_operands(joint.graph, roles, gathered):
        # A policy that is there already is the user's, or one of those just set.
        node.meta.setdefault("recompute", CheckpointPolicy.MUST_RECOMPUTE)
    return min_cut_rematerialization_partition(joint, inputs, **settings)


def _gathered_values(graph: Graph, roles: Roles, unrepeatable: set[Node]) -> set[Node]:
    """Gathers, and what is computed from them element by element with nothing else as large."""
    depths: dict[Node, int] = {}
    for node in graph.nodes:
        role = roles.of(node)
        if node in unrepeatable:
            continue
        if role is Role.GATHER:
            # An index is saved, so that both passes find its plan.
            is_gathered = any(tensor.is_floating_point() for tensor in tensors_of(node))
        elif role in (Role.VIEW, Role.COPY, Role.ELEMENTWISE):
            operands = widest_operands(node)
            is_gathered = any(operand in depths for operand in operands) and all(
                operand in depths or _costs_nothing(operand, roles) for operand in operands
            )
        else:
            continue
        if is_gathered and roles.obstacle(node) is None:
            depth = max((depths.get(operand, 0) for operand in reads(node)), default=0)
            if depth < MAX_RECOMPUTED_DEPTH or role is not Role.ELEMENTWISE:
                depths[node] = depth + (role is Role.ELEMENTWISE)
    return set(depths)


def _costs_nothing(node: Node, roles: Roles) -> bool:
    base = roles.base(node)
    return base.op != "call_function" or roles.of(base) is Role.CONSTANT


def _rearranged_operands(graph: Graph, roles: Roles, gathered: set[Node]) -> set[Node]:
    """The views, copies and constants that feed idxc's ops, which read any strides in place."""
    found: set[Node] = set()
    for node in reversed(graph.nodes):
        if node in gathered or node in found or roles.can_take(node, ANCHORS):
            rearranging = frozenset({Role.VIEW, Role.COPY, Role.CONSTANT})
            found.update(operand for operand in reads(node) if roles.can_take(operand, rearranging))
    return found


def _readers_of_mutated_inputs(graph: Graph) -> set[Node]:
    """By the time of the backward pass, these would read the new values."""
    written = [
        copy.args[0] for copy in graph.find_nodes(op="call_function", target=aten.copy_.default)
    ]
    descriptions = graph.output_node().meta.get("desc", ())
    mutated = [d.mutated_input for d in descriptions if isinstance(d, InputMutationAOTOutput)]
    written += [n for n in graph.find_nodes(op="placeholder") if n.meta.get("desc") in mutated]
    readers: set[Node] = set()
    while written:
        for user in written.pop().users:
            if is_view(user):
                written.append(user)
            elif tensors_of(user) and user.target is not aten.copy_.default:
                readers.add(user)
    return {node for node in readers if node.meta.get("partitioner_tag") != "is_backward"}
