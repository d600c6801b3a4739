"""Tells a GPU's plan cache of the writes that Inductor hides from it.

That cache sorts again when an index's `_version` rises, and needs a slower repair for other writes.
Inductor refills its buffers without raising it, and makes views that have versions of their own.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.fx import Node

from idxc.backend.carve import Carved
from idxc.backend.eager import Boxed, boxed
from idxc.backend.regions import Call, Region
from idxc.backend.roles import storage_owner, value_of


def _index_bases(call: Node, region: Region) -> dict[int, Node]:
    """For each integer argument, by position, the node that owns its memory."""
    bases = {}
    for position, node in enumerate(call.args if region.compiled.target.name != "cpu" else ()):
        assert isinstance(node, Node)
        if isinstance(value := value_of(node), Tensor) and not value.is_floating_point():
            bases[position] = storage_owner(node)
    return bases


def indices_on_gpu(carved: Carved) -> list[int]:
    """The positions of the graph's inputs from which a GPU may make plans."""
    calls = carved.calls.items()
    used = {base for call, region in calls for base in _index_bases(call, region).values()}
    return [n for n, node in enumerate(carved.graph.find_nodes(op="placeholder")) if node in used]


def freshly_written_indices(carved: Carved) -> dict[Node, tuple[int, ...]]:
    """For each call, the positions of the computed indices that no earlier call has read."""
    seen = set(carved.graph.find_nodes(op="placeholder"))
    found = {}
    for call, region in carved.calls.items():
        bases = _index_bases(call, region)
        found[call] = tuple(position for position, base in bases.items() if base not in seen)
        seen.update(bases.values())
    return found


def forgetting(call: Call, positions: tuple[int, ...]) -> Call:
    if not positions:
        return call
    from idxc.runtime.gpu import forget_plans

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        for position in positions:
            forget_plans(arguments[position])
        return call(*arguments)

    return run


def tracking_versions(graph: Boxed, positions: list[int]) -> Boxed:
    if not positions:
        return graph
    from idxc.runtime.gpu import track_version

    def run(arguments: list[Any]) -> Any:
        for position in positions:
            track_version(arguments[position])
        return graph(arguments)

    return boxed(run)
