"""Spells `x[mask]` in Dynamo's graph as torch runs it: the mask's positions, and a gather by those.

Torch then finds only the positions, and the gather and its gradient are idxc's.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import getitem
from typing import Any

import numpy as np
import sympy
import torch
from torch import SymInt, Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from idxc import torch_private as private
from idxc.frontend.record.effects import is_plain, plain_tensors
from idxc.frontend.split.nodes import BINDINGS, LEFT, SIZE_DEPENDS, bound_by, example_of, name_of

Repeats = dict[sympy.Symbol, Any]  # sizes that are no longer read, each with the one that it equals
MIN_KINDS = 4  # fewer masks are quicker one by one than a sort
MAX_KIND_SPAN = torch.iinfo(torch.int16).max - 2


def _index_of(node: Node) -> tuple[Any, ...]:
    return node.args[1] if isinstance(node.args[1], tuple) else node.args[1:2]


def _is_mask(item: Any) -> bool:
    return isinstance(item, Node) and getattr(example_of(item), "dtype", None) == torch.bool


def has_mask(node: Node, name: str) -> bool:
    return name_of(node) == name and any(map(_is_mask, _index_of(node)))


def equate(node: Node, first: Node, repeats: Repeats) -> None:
    """The node has the sizes of `first`, by the way that they are made. They take those names, so
    that equal layers give equal kernels.
    """
    names = {str(path): s for s, path in bound_by(first).items()}
    env = private.TracingContext.get().fake_mode.shape_env
    for symbol, path in bound_by(node).items():
        if (equal := names.get(str(path))) is None:  # Torch remembered it from an earlier node.
            size = private.read_path(example_of(first), path)
            equal = private.first_symbol(size) if isinstance(size, SymInt) else sympy.Integer(size)
        repeats[symbol] = equal
        if env.replace(symbol) == symbol != env.replace(equal):
            private.rename_size(env, symbol, env.replace(equal))


def _lone_mask(node: Node) -> Node | None:
    """The index of an `x[...]`, read or written, if that is a mask and its only tensor."""
    if not (has_mask(node, "getitem") or has_mask(node, "setitem")) or LEFT in node.meta:
        return None
    tensors = [n for n in node.all_input_nodes if isinstance(example_of(n), Tensor)]
    leaves = private.tree_leaves(_index_of(node))
    [mask, *others] = [item for item in leaves if isinstance(item, Node) and item in tensors]
    is_usual = all(is_plain(example_of(n)) for n in tensors) and example_of(mask).dim() > 0
    return mask if is_usual and not others and not any(item is True for item in leaves) else None


def _kind_test(mask: Node) -> tuple[Node, int] | None:
    """`kinds == 3`, for a vector of integers."""
    if name_of(mask) != "eq" or len(mask.args) != 2 or type(mask.args[1]) is not int:
        return None
    kinds, fake = mask.all_input_nodes[0], example_of(mask.all_input_nodes[0])
    is_vector = fake.dim() == 1 and fake.dtype in (torch.int32, torch.int64)
    return (kinds, mask.args[1]) if is_vector and abs(mask.args[1]) < 1 << 30 else None


def _add(graph: Graph, like: Node, target: Any, args: tuple[Any, ...], example: Any) -> Node:
    node = graph.call_function(target, args)
    node.meta.update(example_value=example, stack_trace=like.meta.get("stack_trace"))
    return node


def _count_of(selection: Node) -> int | SymInt | None:
    """Of the elements that an `x[mask]` selects."""
    table, rows = example_of(selection.all_input_nodes[0]), example_of(selection)
    found = [private.read_path(rows, path) for path in bound_by(selection).values()]
    if not found:  # Torch remembered it from an earlier use of the mask.
        found = [size for size in rows.shape if str(size) not in map(str, table.shape)]
        found = [size for size in found if free_unbacked_symbols(size)]
    return found[0] if len(found) == 1 else None


def name_positions(graph: Graph) -> None:
    counts: dict[Node, int | SymInt] = {}
    for node in list(graph.nodes):
        if (mask := _lone_mask(node)) is None:
            continue
        fake = example_of(mask)
        if name_of(node) == "getitem":
            if (count := _count_of(node)) is not None:
                counts[mask] = count
            elif mask not in counts or private.version_of(fake):
                continue
        else:  # Equal values for each row need no count.
            values = [example_of(v) for v in node.args[2:] if isinstance(v, Node)]
            sizes = [str(size) for tensor in plain_tensors(values) for size in tensor.shape]
            if mask not in counts or private.version_of(fake) or str(counts[mask]) not in sizes:
                continue
        with graph.inserting_before(node), fake.fake_mode:
            table = fake.new_empty((counts[mask], fake.dim()), dtype=torch.int64)
            found = _add(graph, node, torch.nonzero, (mask,), table)
            paths = {s: (path[0], private.ItemKey(0)) for s, path in bound_by(node).items()}
            found.meta |= {BINDINGS: paths, LEFT: SIZE_DEPENDS}
            node.meta.pop(BINDINGS, None)
            columns = [
                _add(graph, node, getitem, (found, (slice(None), axis)), table[:, axis])
                for axis in range(fake.dim())
            ]
        index = [new for item in _index_of(node) for new in (columns if item is mask else [item])]
        node.update_arg(1, tuple(index))


def group_kinds(graph: Graph, is_steady: Callable[[Node], bool], repeats: Repeats) -> None:
    """A loop that picks the rows of each type in turn gets them all from one sort."""
    groups: dict[Node, list[tuple[Node, int]]] = defaultdict(list)
    for node in graph.find_nodes(op="call_function", target=torch.nonzero):
        mask = node.all_input_nodes[0]
        if node.meta.get(LEFT) and is_steady(mask) and (test := _kind_test(mask)):
            groups[test[0]] += [(node, test[1])] * is_steady(test[0])
    for kinds, members in groups.items():
        values = tuple(dict.fromkeys(value for _, value in members))
        if len(values) < MIN_KINDS or max(values) - min(values) > MAX_KIND_SPAN:
            continue
        firsts = {value: node for node, value in reversed(members)}
        examples = tuple(example_of(firsts[value]) for value in values)
        with graph.inserting_before(first := members[0][0]):
            whole = _add(graph, first, positions_by_kind, (kinds, values), examples)
        whole.meta[LEFT] = SIZE_DEPENDS
        whole.meta[BINDINGS] = {
            symbol: (private.ItemKey(values.index(value)), *path)
            for value, node in firsts.items()
            for symbol, path in bound_by(node).items()
        }
        for node, value in members:
            if node is not firsts[value]:
                equate(node, firsts[value], repeats)
            [mask] = node.all_input_nodes
            node.target, node.args = getitem, (whole, values.index(value))
            node.meta.pop(BINDINGS), node.meta.pop(LEFT)
            if not mask.users:
                graph.erase_node(mask)


def positions_by_kind(kinds: Tensor, values: Sequence[int]) -> tuple[Tensor, ...]:
    """A node's target: `(kinds == value).nonzero()` for each value."""
    below, above = min(values) - 1, max(values) + 1
    slots = (kinds.clamp(below, above) - below).to(torch.int16)
    if slots.is_cpu and not private.is_transformed():  # NumPy has a radix sort at any length.
        order = torch.from_numpy(np.argsort(slots.numpy(), kind="stable"))
    else:
        order = slots.argsort(stable=True)
    pieces = order[:, None].split(slots.bincount(minlength=above - below + 1).tolist())
    return tuple(pieces[value - below] for value in values)
