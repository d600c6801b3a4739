"""Boolean masks inside Dynamo's graph.

By default Dynamo breaks its graph at a mask, and gives up on any loop around the break, such as a
model's loop over its layers. So idxc first tries each frame with its masks inside the graph.
Torch still applies them, but as early as it can, and each only once.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc import torch_private as private
from idxc.frontend.record.effects import is_plain, plain_tensors
from idxc.frontend.record.failures import EXTREMES
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.split.nodes import LEFT, example_of, name_of, storages_of

# What masks are made and applied with. None of these is random, or depends on a mode.
_MOVABLE = """
    eq ne lt le gt ge and_ or_ xor invert logical_and logical_or logical_not add sub mul getitem
    nonzero masked_select view reshape unsqueeze t contiguous long bool sym_size _assert_scalar
    measure
"""
_WAITS = ("stream", "event", "synchronize")  # an input may not be ready before one of these
# These differ on one row or on none, and Dynamo does not note that it has assumed otherwise.
_NEED_ROWS = {"squeeze", "squeeze_", *EXTREMES}


def _unknown_sizes(nodes: Iterable[Node]) -> set[Any]:
    examples = private.tree_leaves([example_of(node) for node in nodes])
    return set(free_unbacked_symbols([v for v in examples if isinstance(v, (Tensor, *SYMBOLIC))]))


def has_unknown_size(nodes: Iterable[Node]) -> bool:
    """Whether any of Dynamo's nodes has or takes a size that depends on data."""
    return bool(_unknown_sizes(n for node in nodes for n in (node, *node.all_input_nodes)))


def assumes_sizes(graph: Graph) -> bool:
    """Whether Dynamo has taken for granted that a mask selects several rows, or as many as another.

    Eager would squeeze or broadcast a single row, and has its own errors for none.
    """
    shape_env = private.TracingContext.get().fake_mode.shape_env
    doubtful = [node for node in graph.nodes if name_of(node).partition(".")[0] in _NEED_ROWS]
    return any(shape_env.deferred_runtime_asserts.values()) or has_unknown_size(doubtful)


def leave_what_needs_rows(graph: Graph) -> None:
    """Where the graph cannot break, torch runs the ops that differ on one row or on none.

    After a `squeeze` even the ranks are in doubt, so it also runs all that follows from one.
    """
    doubtful: set[Node] = set()
    for node in graph.nodes:
        name = name_of(node).partition(".")[0]
        if not doubtful.isdisjoint(node.all_input_nodes) or _squeezes_unknown_size(node):
            doubtful.add(node)
        elif name not in _NEED_ROWS or not _unknown_sizes(node.all_input_nodes) - _unknown_sizes(
            [node]
        ):
            continue
        node.meta[LEFT] = "it depends on whether a mask selects several rows"


def _squeezes_unknown_size(node: Node) -> bool:
    if not name_of(node).startswith("squeeze"):
        return False
    shape = example_of(node.all_input_nodes[0]).shape
    axes = private.tree_leaves([node.args[1:], node.kwargs.get("dim", ())]) or range(len(shape))
    return bool(free_unbacked_symbols([shape[axis] for axis in axes if shape]))


def apply_masks_first(graph: Graph) -> None:
    """Each mask ends a stretch, so moving them to the front leaves the rest as one."""
    if any(word in name_of(node) for node in graph.nodes for word in _WAITS):
        return
    levels = _movable(graph)
    pending = [n for n in levels if _is_mask(n) or name_of(n).startswith("_assert_scalar")]
    wanted: set[Node] = set()
    while pending:
        if (node := pending.pop()) not in wanted and node.op != "placeholder":
            wanted.add(node)
            pending += node.all_input_nodes
    moved = sorted((n for n in levels if n in wanted), key=lambda n: (levels[n], _is_mask(n)))
    others = [n for n in graph.nodes if n.op not in ("placeholder", "output") and n not in wanted]
    for node in (*moved, *others):
        graph.output_node().prepend(node)
    _share_equal(graph, moved)


def _share_equal(graph: Graph, nodes: list[Node]) -> None:
    """Unless the program could tell two equal tensors apart."""
    tracked = [n for n in nodes if getattr(example_of(n), "requires_grad", False)]
    kept = storages_of([*graph.output_node().all_input_nodes, *tracked]) | _written(graph.nodes)
    known: dict[Any, Node] = {}
    for node in (node for node in nodes if not storages_of([node]) & kept):
        first = known.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)
        if first is not node:
            node.replace_all_uses_with(first)
            if node.meta.get("unbacked_bindings"):  # later nodes may still name its size
                node.op, node.target, node.args, node.kwargs = "call_function", _same, (first,), {}
            else:
                graph.erase_node(node)


def _same(value: Any) -> Any:
    return value


def _is_mask(node: Node) -> bool:
    indices = plain_tensors([example_of(n) for n in node.all_input_nodes[1:]])
    has_mask = name_of(node) == "getitem" and any(t.dtype == torch.bool for t in indices)
    return has_mask or bool(node.meta.get("unbacked_bindings"))


def _written(nodes: Iterable[Node]) -> set[int]:
    def is_written(tensor: Tensor) -> bool:
        return tensor.is_inference() or bool(private.version_of(tensor))

    return storages_of([n for n in nodes if any(map(is_written, plain_tensors(example_of(n))))])


def _movable(graph: Graph) -> dict[Node, int]:
    """The nodes that could run first, each with the count of masks on its longest path."""
    written, inputs = _written(graph.nodes), graph.find_nodes(op="placeholder")
    # Inputs that are apart now may share memory in a later call.
    changed = [example_of(node) for node in inputs if storages_of([node]) & written]
    unsafe = {tensor.dtype for tensor in plain_tensors(changed)}

    def is_constant(node: Node) -> bool:
        tensors = [v for v in private.tree_leaves(example_of(node)) if isinstance(v, Tensor)]
        is_inert = all(is_plain(t) and not t.requires_grad for t in tensors)
        may_change = node.op == "placeholder" and any(t.dtype in unsafe for t in tensors)
        return is_inert and not may_change and not storages_of([node]) & written

    levels = {node: 0 for node in inputs}
    for node in graph.nodes:
        operands = node.all_input_nodes
        is_known = (
            node.op.startswith("call") and name_of(node).partition(".")[0] in _MOVABLE.split()
        )
        if is_known and all(n in levels and is_constant(n) for n in operands):
            levels[node] = max((levels[n] + _is_mask(n) for n in operands), default=0)
    return levels
