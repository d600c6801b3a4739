"""Imports parts of a functional ATen graph whose nodes carry fake values in `meta["val"]`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._sympy.functions import FloorDiv
from xdsl.dialects.func import FuncOp

from idxc.errors import IdxcError, UnsupportedError
from idxc.frontend.emitter import Emitter, is_tensor_node, schema_arguments
from idxc.frontend.locations import source_line
from idxc.frontend.rules.registry import RULES, OpClass, overloads
from idxc.frontend.signature import (
    Adapter,
    MissingSizeError,
    SizeSources,
    inverse,
    memory_order,
    permuted_source,
    repeated_axes,
)

__all__ = [
    "Adapter",
    "Imported",
    "OpClass",
    "classify",
    "data_inputs",
    "import_subgraph",
    "source_line",
    "supported_ops",
    "why_not",
]

# Ops of these classes that have no rule. They are known so that they are never left in silence.
_MASKED = set(overloads("masked_select masked_scatter masked_scatter_backward"))
_WITHOUT_RULE = {
    **dict.fromkeys(_MASKED, OpClass.INDEXING),
    **dict.fromkeys(overloads("bmm.dtype baddbmm.dtype"), OpClass.BATCHED_GEMM),
}


def supported_ops() -> dict[OpOverload, OpClass]:
    return {op: rule.kind for op, rule in RULES.items()}


def classify(node: Node) -> OpClass:
    """What the node does, whether or not it can be imported."""
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return classify(node.args[0])
    if not isinstance(node.target, OpOverload):
        return OpClass.OTHER
    rule = RULES.get(node.target)
    return rule.kind if rule else _WITHOUT_RULE.get(node.target, OpClass.OTHER)


def data_inputs(node: Node) -> list[Node]:
    """The nodes whose elements this one reads, each once. `zeros_like(x)` reads none."""
    rule = RULES.get(node.target) if isinstance(node.target, OpOverload) else None
    arguments: Any = (
        schema_arguments(node)[not rule.reads_first :] if rule else [node.args, node.kwargs]
    )
    found: dict[Node, None] = {}
    map_arg(arguments, lambda n: found.setdefault(n))
    return [n for n in found if isinstance(n.meta.get("val"), torch.Tensor | list | tuple)]


def why_not(node: Node) -> str | None:
    """Why the node cannot be imported, or None if it can."""
    if node.target is operator.getitem and isinstance(node.args[0], Node):
        return why_not(node.args[0])
    if node.op != "call_function" or node.target not in RULES:
        return "idxc has no rule for this op"
    # Passes copy `meta` to nodes that differ, so the answer is kept with the node's identity.
    key = id(node), node.target
    if node.meta.get("idxc_why_not", (None,))[0] != key:
        node.meta["idxc_why_not"] = key, _try_import(node)
    reason: str | None = node.meta["idxc_why_not"][1]
    return reason


def _try_import(node: Node) -> str | None:
    if any("val" not in given.meta for given in node.all_input_nodes):
        return "the graph does not say what shapes its operands have"
    emitter = Emitter(differentiable=False)
    try:
        for given in data_inputs(node):
            emitter.add_argument(given)
    except IdxcError as error:
        return str(error)
    emitter.emit(node)
    return emitter.reason(node)


@dataclass(frozen=True)
class Imported:
    function: FuncOp
    inputs: tuple[Node, ...]  # those that were given, then any nodes that hold a needed size
    adapter: Adapter

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """From the compiled function, one that takes `inputs` and returns the outputs."""
        return self.adapter.wrap(compiled)


def import_subgraph(
    nodes: Sequence[Node], inputs: Sequence[Node], outputs: Sequence[Node], name: str = "main"
) -> Imported:
    """`nodes` are in order. Tensors cross the function's edge with their axes in memory order."""
    try:
        return _import(nodes, list(inputs), outputs, name, [])
    except MissingSizeError:
        # The graph has sizes such as n // 2 or b * l, but not their parts.
        sizes = [size.node.expr for node in inputs for size, _ in _sizes_of(node)]
        parts = [sorted(size.atoms(FloorDiv), key=str) or [size] for size in sizes]
        whole = [p for ps in parts for p in ps if not p.free_symbols <= set(sizes)]
        return _import(nodes, list(inputs), outputs, name, whole)


def _import(
    nodes: Sequence[Node], inputs: list[Node], outputs: Sequence[Node], name: str, whole: list[Any]
) -> Imported:
    emitter, arguments = Emitter(differentiable=False), []
    for size in whole:
        emitter.symbols.name(size)
    for number, node in enumerate(inputs):
        if is_tensor_node(node):
            order = memory_order(node.meta["val"])
            emitter.add_argument(node, order, repeated_axes(node.meta["val"]))
            arguments.append(permuted_source(f"i{number}", order))
    for node in nodes:
        emitter.emit(node)
    orders = [memory_order(node.meta["val"]) for node in outputs]
    try:
        results = [emitter.term(n).over(order) for n, order in zip(outputs, orders, strict=True)]
    except IdxcError as error:
        raise UnsupportedError(str(error)) from None
    function, names = emitter.finish(name, results)

    sizes = SizeSources(emitter.symbols)
    for number, node in enumerate(inputs):
        for size, access in _sizes_of(node):
            sizes.learn(size, f"i{number}{access}")

    def add_input(symbol: Any) -> str | None:
        holders = [
            (node, access)
            for node in outputs[0].graph.nodes
            for size, access in _sizes_of(node)
            if size.node.expr == symbol and node not in nodes
        ]
        # A number is cheaper to pass than a tensor, if it is there in time.
        early = [(node, access) for node, access in holders if not access and node < nodes[0]]
        for node, access in early or holders:
            inputs.append(node)
            return f"i{len(inputs) - 1}{access}"
        return None

    arguments += [sizes.source(size, add_input) for size in names]
    returned = tuple(permuted_source(f"r{k}", inverse(order)) for k, order in enumerate(orders))
    return Imported(function, tuple(inputs), Adapter(len(inputs), tuple(arguments), returned))


def _sizes_of(node: Node) -> list[tuple[torch.SymInt, str]]:
    """The symbolic sizes that the node's value holds, and the Python that reads each from it."""
    fake = node.meta.get("val")
    sizes = [(fake, "")]
    if isinstance(fake, torch.Tensor):
        sizes = [(size, f".shape[{axis}]") for axis, size in enumerate(fake.shape)]
    return [(size, access) for size, access in sizes if isinstance(size, torch.SymInt)]
