"""Updates of a few rows of a large input, such as a cache or a memory bank.

A region's results are fresh, so it would write the whole table and then copy it back. Torch can
write just the rows.
"""

from __future__ import annotations

from typing import Any

from torch import SymInt
from torch.fx import Graph, Node, map_arg

from idxc.backend.roles import (
    REFUSAL,
    Role,
    aten,
    is_view,
    packet_of,
    reads,
    role_of,
    storage_owner,
    tensors_of,
)

MIN_TABLE_BYTES = 1 << 20
MIN_TABLE_TO_UPDATES = 8
_REASON = "it updates a small part of a large input in place, and idxc would rewrite all of it"


def leave_small_updates(graph: Graph) -> None:
    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        table_bytes = _bytes(copy.args[0])
        scatters = _scatters_into(*copy.args[:2])
        touched = sum(_bytes(operand) for node in scatters for operand in reads(node)[1:])
        if table_bytes > max(MIN_TABLE_BYTES, MIN_TABLE_TO_UPDATES * touched):
            for node in scatters:
                node.meta[REFUSAL] = _REASON


def is_small_update(node: Node) -> bool:
    return node.meta.get(REFUSAL) == _REASON


def update_in_place(graph: Graph) -> None:
    """Does for an eager graph what Inductor does for its own."""
    position = {node: number for number, node in enumerate(graph.nodes)}

    def last_use(node: Node, ignoring: Node) -> int:
        users = (user for user in node.users if user is not ignoring)
        return max((last_use(u, ignoring) if is_view(u) else position[u] for u in users), default=0)

    for copy in graph.find_nodes(op="call_function", target=aten.copy_.default):
        scatters = _scatters_into(*copy.args[:2])
        if not scatters or last_use(scatters[0], copy) == position[graph.output_node()]:
            continue
        if all(
            is_small_update(node)
            and last_use(node.all_input_nodes[0], copy) == position[node]
            and not any(storage_owner(other) is node.args[0] for other in _other_operands(node))
            for node in scatters
        ):
            for node in scatters:
                mutating = getattr(aten, f"{packet_of(node).__name__}_")
                node.target = getattr(mutating, node.target._overloadname)  # type: ignore[union-attr]
            copy.replace_all_uses_with(scatters[0])
            graph.erase_node(copy)


def _scatters_into(table: Any, result: Any) -> list[Node]:
    """The scatters that lead from `table` to `result`, last first; none if anything else does."""
    scatters = []
    while result is not table:
        has_twin = hasattr(aten, f"{getattr(packet_of(result), '__name__', '')}_")
        if role_of(result) is not Role.SCATTER or not has_twin:
            return []
        scatters.append(result)
        result = result.args[0]
    return scatters


def _other_operands(node: Node) -> list[Node]:
    found: list[Node] = []
    map_arg((node.args[1:], node.kwargs), found.append)
    return found


def _bytes(node: Any) -> float:
    """At the sizes that were traced, and without bound if those depend on data."""
    (tensor,) = tensors_of(node)
    count = tensor.numel()
    hint = count.node.hint if isinstance(count, SymInt) else count
    return float("inf") if hint is None else hint * tensor.itemsize
