"""Leaves the `with` blocks that a graph is in when it raises.

Dynamo writes such a block as two plain calls, so an error between them would leave grad mode or
autocast switched for good.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from traceback import walk_tb
from typing import Any

from torch.fx import Graph, Node, map_arg

from idxc.frontend.split.nodes import is_switch, run_node


def leaving_blocks(forward: Callable[..., Any], graph: Graph) -> Callable[..., Any]:
    """After an error it runs the switches that remain. Those of later blocks cancel out."""
    if not (switches := [*filter(is_switch, graph.nodes)]):
        return forward

    @wraps(forward)
    def run(*arguments: Any) -> Any:
        try:
            return forward(*arguments)
        except BaseException as error:
            frames = (frame for frame, _ in walk_tb(error.__traceback__))
            if own := next((frame for frame in frames if frame.f_code.co_name == "forward"), None):
                _run_rest(switches, dict(own.f_locals))
            raise

    return run


def _run_rest(switches: list[Node], values: dict[str, Any]) -> None:
    """`values` has a variable for each node that has run."""
    for node in switches:
        if node.name not in values and all(n.name in values for n in node.all_input_nodes):
            args, kwargs = map_arg((node.args, node.kwargs), lambda n: values[n.name])
            values[node.name] = run_node(node, args, kwargs)
