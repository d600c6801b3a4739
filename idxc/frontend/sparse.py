"""Lookups with `sparse=True`, which torch runs before the module so that it owns their gradient.

A module's gradients are dense. Its argument is then the rows, whose gradient is small.
"""

from __future__ import annotations

import operator
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from idxc.frontend.emitter import describe, is_tensor_node, schema_arguments
from idxc.frontend.recorder import constant
from idxc.frontend.rules.registry import RULES, OpClass, overloads
from idxc.frontend.symbols import SYMBOLIC
from idxc.runtime.autograd import is_transformed

aten = torch.ops.aten
# Where each op has its argument `sparse`.
_FLAGS = {
    **dict.fromkeys(overloads("embedding"), 4),
    **dict.fromkeys(overloads("_embedding_bag _embedding_bag_forward_only"), 5),
}


def wants_gradient(table: torch.Tensor) -> bool:
    """Under `torch.func` a gradient stays dense, since sparse tensors cannot be batched."""
    return table.requires_grad and torch.is_grad_enabled() and not is_transformed()


@dataclass
class Lookups:
    rows: list[Node] = field(default_factory=list)  # which become arguments
    steps: set[Node] = field(default_factory=set)  # all that it takes to compute them
    tables: set[Node] = field(default_factory=set)  # inputs whose `wants_gradient` decided this


def find_lookups(graph: Graph, inputs: Mapping[Node, torch.Tensor]) -> Lookups:
    found = Lookups()
    for node in graph.nodes:
        if node.target not in _FLAGS or not schema_arguments(node)[_FLAGS[node.target]]:
            continue
        sources = _ancestors(node.all_input_nodes[:1], lambda n: n.target is aten.detach.default)
        tables = {n for n in sources if n in inputs and inputs[n].is_floating_point()}
        found.tables |= tables
        if not any(wants_gradient(inputs[table]) for table in tables):
            continue
        steps = _ancestors(node.all_input_nodes, lambda n: False)
        if all(step in inputs or _is_cheap(step) for step in steps):
            rows = [node] if is_tensor_node(node) else [u for u in node.users if u.args[1] == 0]
            found.rows += rows
            found.steps |= {*steps, node, *rows}
        else:
            warnings.warn(
                f"{describe(node)} has sparse=True, but gets a dense gradient because its operands"
                " are computed from floats, a mask or a random draw, or are renormalised: look it"
                " up outside the compiled function, or use torch.compile(backend='idxc')",
                stacklevel=2,
            )
    return found


def _ancestors(nodes: list[Node], ends: Callable[[Node], bool]) -> set[Node]:
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) not in found and not ends(node):
            found.add(node)
            pending += node.all_input_nodes
    return found


def _is_cheap(node: Node) -> bool:
    """Views and arithmetic on indices. Anything more would take the model from the compiler."""
    if node.target in (constant, operator.getitem):
        return True
    leaves = tree_leaves([node.meta["val"], [*node.args], {**node.kwargs}])
    sized = [leaf for leaf in leaves if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
    if node.target not in RULES or "refusal" in node.meta or free_unbacked_symbols(sized):
        return False
    has_floats = any(isinstance(leaf, torch.Tensor) and leaf.is_floating_point() for leaf in sized)
    return not has_floats or RULES[node.target].kind is OpClass.VIEW
