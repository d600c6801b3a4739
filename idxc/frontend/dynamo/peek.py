"""The sizes that the data gives in the very call that Dynamo traces.

Only what has no effect, and depends on no gradient, is run for that.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import suppress
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from idxc import torch_private as private
from idxc.frontend.record.effects import apart_from_caller
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.split.hoist import Flow
from idxc.frontend.split.nodes import bound_by, example_of, run_node


def sizes_from(nodes: Iterable[Node], given: dict[Node, Any]) -> dict[sympy.Symbol, int]:
    """Runs these nodes, as far as they go. An error is the call's to raise, in its turn."""
    values = {node: private.tree_map_only(SYMBOLIC, _hint, value) for node, value in given.items()}
    found: dict[sympy.Symbol, int] = {}
    with apart_from_caller(), torch.no_grad(), suppress(Exception):
        for node in nodes:
            values[node] = run_node(node, *map_arg((node.args, node.kwargs), values.__getitem__))
            sizes = {s: private.read_path(values[node], path) for s, path in bound_by(node).items()}
            found |= {symbol: size for symbol, size in sizes.items() if type(size) is int}
    return found


def _hint(number: Any) -> Any:
    return number.node.hint


class Peek:
    """Answers Dynamo while it is still building the graph."""

    def knows(self, graph: Graph, fake: Tensor) -> bool:
        node = next((n for n in reversed(graph.nodes) if example_of(n) is fake), None)
        if node is None or fake.requires_grad:
            return False
        flow = _flow(graph)
        touching = (n for n in flow.needs if flow.shares_memory(n, node))
        is_steady = not flow.may_change(node)
        return is_steady and all(n in flow.levels for n in (node, *touching))

    def sizes(self, graph: Graph, symbols: Collection[Any]) -> dict[Any, int]:
        flow = _flow(graph)
        binders = [node for node in flow.levels if not set(symbols).isdisjoint(bound_by(node))]
        given = {node: example_of(node) for node in flow.levels if node not in flow.needs}
        inputs = (node for node in given if node.op == "placeholder" and "grapharg" in node.meta)
        given |= {node: node.meta["grapharg"].example for node in inputs}
        return sizes_from(flow.leading_to(binders), given)


def _flow(graph: Graph) -> Flow:
    """A size of any tensor is known, unless it comes from data."""

    def is_size(node: Node) -> bool:
        example = example_of(node)
        numbers = example if isinstance(example, torch.Size) else [example]
        is_known = (
            type(n) is int or (type(n) is torch.SymInt and _hint(n) is not None) for n in numbers
        )
        return all(is_known) and not bound_by(node)

    return Flow(graph, True, [*filter(is_size, graph.nodes)])
