"""Runs a carved graph as plain Python: regions by direct calls, and the rest by ATen."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias, cast

import torch
from torch.fx import GraphModule
from torch.fx.graph import _BoxedCodeGen

from idxc.backend.carve import REGION, Carved
from idxc.backend.in_place import update_in_place
from idxc.backend.regions import build_together
from idxc.backend.roles import aten

# Takes a list, and empties it so that each value is freed after its last use.
Boxed: TypeAlias = Callable[[list[Any]], Any]


def run_eagerly(carved: Carved) -> Boxed:
    graph, calls = carved.graph, carved.calls
    update_in_place(graph)
    build_together(calls.values())
    for node, region in calls.items():
        node.target = region.load()
        node.target.__module__ = __name__  # generated code has none, and FX wants one
        del node.meta[REGION]
    # Tangents, and values saved by Inductor, may have other strides than those traced.
    for view in graph.find_nodes(op="call_function", target=aten.view.default):
        view.target = aten.reshape.default
    for view in graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        view.target = _fresh_reshape
    graph.set_codegen(_BoxedCodeGen())
    run: Boxed = GraphModule(carved.source, graph).forward

    def run_without_autocast(arguments: list[Any]) -> Any:
        """The traced graph holds autocast's casts already."""
        if not torch._C._is_any_autocast_enabled():
            return run(arguments)
        with torch._C._DisableAutocast():
            return run(arguments)

    return boxed(run_without_autocast)


def boxed(function: Boxed) -> Boxed:
    """Tells AOTAutograd that a function takes its arguments as one list."""
    marked: Any = partial(function)
    marked._boxed_call = True
    return cast(Boxed, marked)


def _fresh_reshape(tensor: Any, shape: Any) -> Any:
    return tensor.reshape(shape).detach()
