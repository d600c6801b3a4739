"""One graph for counts of 0, 1 and more.

Dynamo compiles those apart, so a model with k rare relations would compile 3^k times. After the
first few, idxc has it trace for any count. These are the guards that such a graph needs besides.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from torch import SymInt, Tensor
from torch.fx import GraphModule, Node

from idxc.frontend.record.effects import plain_tensors
from idxc.frontend.split.nodes import (
    SIZE_DEPENDS,
    example_of,
    is_tensor_op,
    name_of,
    reason_to_leave,
)
from idxc.frontend.split.stretches import Between, Stretch
from idxc.torch_private import tree_leaves
from idxc.torch_private.dynamo import CompileApart

# Kernels are chosen for the traced sizes, so a count that was 0 or 1 is compiled again past this.
MAX_SMALL_COUNT = 1024
# These raise if the axis that they remove is empty.
_PICK_ONE = "max min amax amin argmax argmin aminmax median nanmedian mode kthvalue select"


def guard_small_counts(module: GraphModule) -> None:
    graphs = [each.graph for each in module.modules() if isinstance(each, GraphModule)]
    require_rows(_counts(size for graph in graphs for n in graph.nodes for size in doubted(n)))
    for size in sizes_in(module.graph.find_nodes(op="placeholder")):
        if size.node.hint < 2:
            bool(size <= MAX_SMALL_COUNT)  # which guards on it


def require_rows(sizes: Iterable[SymInt]) -> None:
    """Guards on there being several. If this call has fewer, the frame is compiled for it alone."""
    if not all(size > 1 for size in sizes):
        raise CompileApart


def was_refused(part: Stretch | Between) -> bool:
    """Whether it is an op that idxc tried to record, and perhaps could have at known sizes."""
    if not isinstance(part, Between) or part.reason == SIZE_DEPENDS:
        return False
    return is_tensor_op(part.node) and not reason_to_leave(part.node)


def sizes_in(nodes: Iterable[Node]) -> list[SymInt]:
    tensors = plain_tensors([example_of(node) for node in nodes])
    return _counts(size for tensor in tensors for size in tensor.shape)


def _counts(sizes: Iterable[Any]) -> list[SymInt]:
    """Those that the call's sizes decide, and not its data."""
    return [size for size in sizes if isinstance(size, SymInt) and size.node.hint is not None]


def doubted(node: Node) -> Iterator[SymInt]:
    """The sizes that torch has taken not to be 0 or 1, with no guard, though the result differs."""
    name, operands = name_of(node).partition(".")[0], node.all_input_nodes
    if not operands or not isinstance(first := example_of(operands[0]), Tensor):
        return
    others = tree_leaves([node.args[1:], dict(node.kwargs)])
    if name in ("squeeze", "squeeze_"):
        axes = [axis for axis in others if isinstance(axis, int)]
        is_whole = name == "squeeze_" or not axes or not first.dim()  # its example is squeezed
        sizes: Iterable[Any] = first.shape if is_whole else [first.shape[axis] for axis in axes]
        yield from (size for size in sizes if isinstance(size, SymInt))
    elif name in _PICK_ONE.split() or (name in ("getitem", "setitem") and _has_number(node)):
        results = plain_tensors(example_of(node))[:1]
        kept = Counter(str(size) for result in results for size in result.shape)
        lost = Counter(map(str, first.shape)) - kept
        every: Iterable[Any] = first.shape
        yield from (size for size in every if isinstance(size, SymInt) and str(size) in lost)


def _has_number(indexing: Node) -> bool:
    index = indexing.args[1] if isinstance(indexing.args[1], tuple) else indexing.args[1:2]
    values = (example_of(part) if isinstance(part, Node) else part for part in index)
    return any(isinstance(value, int | SymInt) for value in values)
