"""A TorchScript module as one node of Dynamo's graph, which the recorder then sees through."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from idxc import torch_private as private
from idxc.frontend.record.scripts import can_run, run_graph

Path = tuple[str, ...]
_MAKERS = {"zeros", "ones", "empty", "full", "zeros_like", "ones_like", "empty_like", "clone"}
_methods: dict[str, tuple[Any, Any, list[Path]]] = {}  # by their text, so equal layers share one


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)


def _writes(node: Any) -> bool:
    """To a tensor that its caller could see: one that it has not made itself."""
    if "Tensor(a!) self" not in node.schema():
        return "Tensor(a!)" in node.schema()
    while (node := node.inputsAt(0).node()).schema().endswith(("-> Tensor(a)", "-> Tensor(a!)")):
        pass
    return node.kind().removeprefix("aten::").removeprefix("new_") not in _MAKERS


def spelling(module: Any) -> tuple[Any, str, list[Path]] | None:
    """None for one with hooks, or with writes, which Dynamo's graph would not show."""
    method: Any = getattr(module, "forward", None)
    if not hasattr(method, "inlined_graph") or private.has_hooks(module):
        return None
    if not can_run(graph := private.live_graph(method)) or any(map(_writes, _nodes(graph))):
        return None
    paths: dict[int, Path] = {next(graph.inputs()).unique(): ()}
    leaves: dict[Path, None] = {}
    for node in (node for node in _nodes(graph) if node.kind() == "prim::GetAttr"):
        if node.input().unique() not in paths:
            return None
        paths[node.output().unique()] = path = (*paths[node.input().unique()], node.s("name"))
        if node.output().type().kind() != "ClassType":
            leaves[path] = None
    key = f"{method.schema}\n{graph}"
    _methods.setdefault(key, (graph, method.schema, [*leaves]))
    return _traced, key, [*leaves]


def _traced(key: str, attributes: Sequence[Any], *arguments: Any) -> Any:
    return call_script(key, attributes, *arguments)


@dataclass
class _Module:
    """Stands for the module, or for one inside it."""

    attributes: dict[Path, Any]
    path: Path = ()

    def getattr(self, name: str) -> Any:
        path = (*self.path, name)
        return self.attributes.get(path, _Module(self.attributes, path))


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def call_script(key: str, attributes: Sequence[Any], *arguments: Any) -> Any:
    graph, schema, paths = _methods[key]
    module = _Module(dict(zip(paths, attributes, strict=True)))
    return run_graph(graph, schema, [module, *arguments], {})
