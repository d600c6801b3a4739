"""Moves to the front of Dynamo's graph each size that comes from data, and reads it only once.

Torch reads such a size, which ends a stretch. Most depend only on the index tensors that the model
was given, so moving them leaves the rest of the model as one stretch.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable
from functools import cache, partial

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from idxc import torch_private as private
from idxc.frontend.record.effects import is_plain, plain_tensors
from idxc.frontend.split import mask_positions
from idxc.frontend.split.mask_positions import Repeats
from idxc.frontend.split.nodes import (
    LEFT,
    SIZE_DEPENDS,
    bound_by,
    changes_shape,
    example_of,
    flagged_in,
    is_tensor_op,
    name_of,
    storages_of,
)

# An input may not be ready before one of these, or a tensor that is made after it would differ.
_BARRIERS = ("stream", "event", "synchronize", "inference_mode", "exchange_device")
_PURE_HOMES = {"_operator", mask_positions.__name__, *private.OPERATOR_MODULES}


def read_sizes_first(graph: Graph, repeats: Repeats, are_inputs_apart: bool) -> list[Node]:
    """Gives the nodes that it has moved, which have no effect on anything else."""
    mask_positions.name_positions(graph)
    if any(word in name_of(node) for node in graph.nodes for word in _BARRIERS):
        return []
    follow = partial(Flow, graph, are_inputs_apart)
    mask_positions.group_kinds(graph, follow().is_steady, repeats)
    follow().share_equal(repeats)
    flow = follow()
    reads = (n for n in flow.levels if _reads_size(n) or name_of(n).startswith("_assert_scalar"))
    moved = flow.leading_to(reads)
    moved.sort(key=lambda node: (flow.levels[node], _reads_size(node)))
    calls = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    for node in dict.fromkeys([*moved, *calls]):
        graph.output_node().prepend(node)
    return moved


def _reads_size(node: Node) -> bool:
    is_mask = name_of(node) == "nonzero" or mask_positions.has_mask(node, "getitem")
    return is_mask or bool(bound_by(node)) or node.target is mask_positions.positions_by_kind


@cache
def _is_random(name: str) -> bool:
    op = getattr(torch.ops.aten, name, None)
    overloads = [getattr(op, overload) for overload in op.overloads()] if op else []
    return any(torch.Tag.nondeterministic_seeded in overload.tags for overload in overloads)


def _written(nodes: Iterable[Node]) -> set[int]:
    def is_written(tensor: Tensor) -> bool:
        return tensor.is_inference() or bool(private.version_of(tensor))

    return storages_of([n for n in nodes if any(map(is_written, plain_tensors(example_of(n))))])


def inputs_at_risk(graph: Graph) -> tuple[list[Node], list[Node]]:
    """Those that are written to, and the others of their types that need no gradient."""
    written, inputs = _written(graph.nodes), graph.find_nodes(op="placeholder")
    changed = [node for node in inputs if storages_of([node]) & written]
    types = {tensor.dtype for tensor in plain_tensors([*map(example_of, changed)])}

    def is_alike(node: Node) -> bool:
        return any(
            t.dtype in types and not t.requires_grad for t in plain_tensors(example_of(node))
        )

    return changed, [node for node in inputs if node not in changed and is_alike(node)]


class Flow:
    """What each node needs, through its operands and through memory that is written to.

    Inputs that are apart now may share memory in a later call, unless they `are_apart`. The `known`
    nodes need nothing, as the inputs do. If it `only_looks` at values, gradients do not matter.
    """

    def __init__(
        self, graph: Graph, are_apart: bool, known: Collection[Node] = (), only_looks: bool = False
    ) -> None:
        self.flagged, self.only_looks = flagged_in(graph), only_looks
        self.graph, self.written = graph, _written(graph.nodes)
        inputs = graph.find_nodes(op="placeholder")
        changed, alike = inputs_at_risk(graph)
        self.unsteady = storages_of(changed if are_apart else changed + alike)
        self.has_autocast = any("autocast" in name_of(node) for node in graph.nodes)
        self.needs: dict[Node, list[Node]] = {}
        # Of the nodes that could run first, the count of sizes that are read on the longest path.
        self.levels = dict.fromkeys([*inputs, *known], 0)
        last: dict[int, Node] = {}  # to touch each storage that is written
        for node in (node for node in graph.nodes if node not in self.levels):
            touched = storages_of([node, *node.all_input_nodes]) & self.written
            needs = [*node.all_input_nodes, *(last[s] for s in touched if s in last)]
            self.needs[node] = needs
            last.update(dict.fromkeys(touched, node))
            if self._is_pure(node) and all(n in self.levels for n in needs):
                self.levels[node] = max((self.levels[n] + _reads_size(n) for n in needs), default=0)

    def leading_to(self, nodes: Iterable[Node]) -> list[Node]:
        """These, which could run first, with all the ops that they need, in order."""
        pending, wanted = [*nodes], set[Node]()
        while pending:
            if (node := pending.pop()) not in wanted and node in self.needs:
                wanted.add(node)
                pending += self.needs[node]
        return [node for node in self.needs if node in wanted]

    def shares_memory(self, a: Node, b: Node) -> bool:
        """That is written to."""
        return bool(storages_of([a, *a.all_input_nodes]) & storages_of([b]) & self.written)

    def may_change(self, node: Node) -> bool:
        return bool(storages_of([node]) & self.unsteady)

    def is_steady(self, node: Node) -> bool:
        """Whether it could be computed first, and would then keep its value."""
        return node in self.levels and not storages_of([node]) & (self.written | self.unsteady)

    def _is_tracked(self, tensor: Tensor) -> bool:
        return not self.only_looks and (tensor.requires_grad or id(tensor) in self.flagged)

    def _is_pure(self, node: Node) -> bool:
        """Whether it gives the same wherever it stands, and touches no input that may change."""
        name, nodes = name_of(node).partition(".")[0], [node, *node.all_input_nodes]
        is_torchs = (
            node.op == "call_method" or getattr(node.target, "__module__", "") in _PURE_HOMES
        )
        is_torchs |= self.only_looks and isinstance(
            node.target, private.OpOverload | private.OpOverloadPacket
        )
        is_op = is_tensor_op(node) or name.startswith("_assert_scalar")
        is_left = node.meta.get(LEFT, SIZE_DEPENDS) != SIZE_DEPENDS
        if not (is_torchs and is_op) or is_left or _is_random(name) or changes_shape(node):
            return False
        leaves = private.tree_leaves([example_of(n) for n in nodes])
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if any(not is_plain(tensor) or self._is_tracked(tensor) for tensor in tensors):
            return False
        is_cast = self.has_autocast and any(
            tensor.is_floating_point() for tensor in plain_tensors(example_of(node))
        )
        return not is_cast and not storages_of(nodes) & self.unsteady

    def share_equal(self, repeats: Repeats) -> None:
        """Equal sizes are read once, unless the program could tell their two tensors apart."""
        graph, known = self.graph, dict[Hashable, Node]()
        kept = storages_of(graph.output_node().all_input_nodes) | self.written
        kept |= storages_of([n for n in graph.nodes if getattr(example_of(n), "requires_grad", 0)])
        firsts: dict[Node, Node] = {}  # for each node, the first that had its value when made
        contents: dict[int, Hashable] = {}  # of each storage that is written
        owners: dict[int, Node | None] = {}  # the node that made each storage
        for node in list(graph.nodes):
            touching = [storages_of([n]) & self.written for n in (*node.all_input_nodes, node)]
            memory = tuple(contents.get(s) for storages in touching for s in storages)
            arguments = repr(map_arg((node.args, node.kwargs), firsts.__getitem__))
            for storage in storages_of([node]):
                is_shared = node.op == "placeholder" and storage in owners  # in this call alone
                owners[storage] = None if is_shared else owners.get(storage, node)
            sources = storages_of(node.all_input_nodes) if name_of(node) == "item" else ()
            for owner in filter(None, map(owners.get, sources)):
                element = example_of(node.all_input_nodes[0])  # by whatever views it was reached
                arguments = repr((firsts[owner], element.storage_offset(), element.dtype))
            key = (node.target, arguments, memory) if self._is_pure(node) else node
            first = firsts[node] = known.setdefault(key, node)
            for storage in set[int]().union(*touching):
                contents[storage] = first, tuple(storage in storages for storages in touching)
            if first is not node and _reads_size(node) and not storages_of([node, first]) & kept:
                mask_positions.equate(node, first, repeats)
                node.replace_all_uses_with(first)
                graph.erase_node(node)
