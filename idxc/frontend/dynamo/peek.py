"""The sizes that the data gives in the very call that Dynamo traces.

Only what has no effect is run for that. What depends on a gradient changes as a model learns, so of
that it answers only the checks that nearly always pass.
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
from idxc.frontend.split.nodes import bound_by, example_of, name_of, run_node

MAX_CHECKS = 4  # that are run for, in one graph
_CHECK = "idxc_check"  # in the `meta` of those
_FINITE = {("any", "isnan"): 0, ("any", "isinf"): 0, ("all", "isfinite"): 1}


def sizes_from(nodes: Iterable[Node], given: dict[Node, Any]) -> dict[sympy.Symbol, int]:
    """Runs these nodes, as far as they go. An error is the call's to raise, in its turn."""
    values = {node: private.tree_map_only(SYMBOLIC, _hint, value) for node, value in given.items()}
    found: dict[sympy.Symbol, int] = {}
    with apart_from_caller(), torch.no_grad(), torch.random.fork_rng([]), suppress(Exception):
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
        if _can_run(node, _flow(graph)) or _usual_answer(node) is not None:
            return True
        # A loop that runs until all has converged would be unrolled.
        checks = [n for n in graph.find_nodes(op="call_method", target="all") if _CHECK in n.meta]
        if name_of(_tested(node)) != "all" or len(checks) >= MAX_CHECKS:
            return False
        _tested(node).meta[_CHECK] = True
        return _can_run(node, _flow(graph, only_looks=True))

    def sizes(self, graph: Graph, symbols: Collection[Any]) -> dict[Any, int]:
        binders = [node for node in graph.nodes if not set(symbols).isdisjoint(bound_by(node))]
        usual = {s: _usual_answer(node) for node in binders for s in bound_by(node)}
        flow = _flow(graph, only_looks=any(_CHECK in _tested(node).meta for node in binders))
        given = {node: example_of(node) for node in flow.levels if node not in flow.needs}
        inputs = (node for node in given if node.op == "placeholder" and "grapharg" in node.meta)
        given |= {node: node.meta["grapharg"].example for node in inputs}
        found = sizes_from(flow.leading_to(n for n in binders if n in flow.levels), given)
        return {symbol: answer for symbol, answer in usual.items() if answer is not None} | found


def _can_run(node: Node, flow: Flow) -> bool:
    touching = (n for n in flow.needs if flow.shares_memory(n, node))
    return not flow.may_change(node) and all(n in flow.levels for n in (node, *touching))


def _tested(node: Node) -> Node:
    """What a condition is, before it is made a Python bool."""
    while name_of(node) in ("item", "bool"):
        node = node.all_input_nodes[0]
    return node


def _usual_answer(node: Node) -> int | None:
    """Of a test for values that are not finite."""
    operands = (test := _tested(node)).all_input_nodes
    return _FINITE.get((name_of(test), name_of(operands[0]))) if operands else None


def _flow(graph: Graph, only_looks: bool = False) -> Flow:
    """A size of any tensor is known, unless it comes from data."""

    def is_size(node: Node) -> bool:
        example = example_of(node)
        numbers = example if isinstance(example, torch.Size) else [example]
        is_known = (
            type(n) is int or (type(n) is torch.SymInt and _hint(n) is not None) for n in numbers
        )
        return all(is_known) and not bound_by(node)

    return Flow(graph, True, [*filter(is_size, graph.nodes)], only_looks)
