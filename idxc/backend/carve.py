"""Rewrites an ATen graph so that idxc's nodes become calls of regions.

Nodes are visited once, in order. idxc's wait until a node of the rest needs one of them, and then
all that wait become one region. So regions are as large as the order allows, and cannot form a
cycle. Views, constants and gathered values are repeated in each region that needs them.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from functools import cache
from operator import attrgetter, getitem

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from idxc.backend.in_place import is_small_update
from idxc.backend.options import Options
from idxc.backend.ownership import Ownership, choose_ownership
from idxc.backend.regions import Region, compile_region
from idxc.backend.roles import (
    ANCHORS,
    REFUSAL,
    Role,
    producer_of,
    reads,
    role_of,
    tensors_of,
    value_of,
)
from idxc.backend.strides import memory_order, same_sizes
from idxc.errors import UnsupportedError

REGION = "idxc_region"  # the key of `node.meta` under which a call holds its region


@dataclass
class Carved:
    source: GraphModule
    graph: Graph  # whose region calls get their targets from whatever runs it
    left: dict[Node, str]
    leaves_work: bool

    @property
    def calls(self) -> dict[Node, Region]:
        return {node: node.meta[REGION] for node in self.graph.nodes if REGION in node.meta}


class _Refused(Exception):
    """A region did not compile, and its nodes are now marked as torch's."""


def carve(module: GraphModule, options: Options, layouts: dict[Node, Tensor]) -> Carved:
    """`layouts` proposes other strides for those outputs whose layout is free."""
    while True:
        ownership = choose_ownership(module.graph)
        try:
            graph = _Carver(module.graph, ownership, options, layouts).run()
        except _Refused:
            continue
        left = ownership.left | _nested_anchors(module)
        return Carved(module, graph, left, ownership.leaves_work(module.graph))


def _nested_anchors(module: GraphModule) -> dict[Node, str]:
    names = [node.target for node in module.graph.find_nodes(op="get_attr")]
    bodies = [body for name in names if isinstance(body := attrgetter(name)(module), GraphModule)]
    return {
        node: "it is in the body of a higher-order op, such as torch.cond"
        for body in bodies
        for inner in body.modules()
        if isinstance(inner, GraphModule)
        for node in inner.graph.nodes
        if role_of(node) in ANCHORS and node is producer_of(node)
    }


def unbound_region(*arguments: object) -> None:
    raise AssertionError("a region's call was never given its target")


class _Carver:
    def __init__(
        self, source: Graph, ownership: Ownership, options: Options, layouts: dict[Node, Tensor]
    ) -> None:
        self.source, self.options, self.layouts = source, options, layouts
        self.roles, self.taken = ownership.roles, set(ownership.taken)
        self.recomputed = set(ownership.recomputed)
        self.position = {node: number for number, node in enumerate(source.nodes)}
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.waiting: dict[Node, None] = {}
        self.enqueued: set[Node] = set()
        self.final_views: set[Node] = set()
        self.needed = self._needed_by_rest()
        self._take_final_reshapes()

    def run(self) -> Graph:
        for node in self.source.nodes:
            if node in self.taken:
                self._enqueue(node)
            elif not self.roles.is_free(node):
                if _writes(node) or is_small_update(node):
                    self._materialise_recomputed()
                self._copy(node)
        return self.graph

    def _enqueue(self, node: Node) -> None:
        """Together with its several results, or with the view that stands for its one result."""
        if node in self.enqueued:
            return
        self.enqueued.add(node)
        self.waiting[node] = None
        for user in node.users:
            if user.target is getitem or user in self.final_views:
                self.taken.add(user)
                self._enqueue(user)

    def _materialise_recomputed(self) -> None:
        """What has been gathered from an input cannot be gathered again once that is written."""
        earlier = self.recomputed & self.enqueued
        self.recomputed -= earlier
        self.waiting.update(dict.fromkeys(sorted(earlier, key=self.position.__getitem__)))
        self._flush()

    def _is_repeatable(self, node: Node) -> bool:
        return node not in self.taken and self.roles.is_free(node)

    def _needed_by_rest(self) -> set[Node]:
        needed: set[Node] = set()
        for node in reversed(self.source.nodes):
            if node not in self.taken and (node in needed or not self.roles.is_free(node)):
                needed.update(node.all_input_nodes)
        return needed

    def _take_final_reshapes(self) -> None:
        """A dense view that is a result's only use becomes the result, as nothing aliases it."""
        for node in self.source.nodes:
            if node not in self.needed or self.roles.of(node) is not Role.VIEW:
                continue
            value, source = value_of(node), node.all_input_nodes[0]
            if (
                source in self.taken
                and len(source.users) == 1
                and isinstance(value, Tensor)
                and self.roles.is_free(node)
                and same_sizes([value.numel()], [value_of(source).numel()])
                and memory_order(value) is not None
            ):
                self.taken.add(node)
                self.final_views.add(node)
                self.needed.remove(source)

    def _copy(self, node: Node) -> Node:
        """The node in the new graph, made now if it has been put off."""
        if node not in self.copies:
            if node in self.taken:
                self._flush()
            else:
                self.copies[node] = self.graph.node_copy(node, self._copy)
        return self.copies[node]

    def _flush(self) -> None:
        self._enqueue_ready_consumers()
        waiting, self.waiting = self.waiting, {}

        @cache
        def runs_later(node: Node) -> bool:
            """Whether a later region will compute this node."""
            if node not in self.enqueued:
                return True
            is_repeated = node in self.recomputed and node not in self.needed
            return is_repeated and any(map(runs_later, self.roles.consumers(node)))

        by_device: dict[torch.device, list[Node]] = {}
        for node in waiting:
            if not isinstance(value_of(node), Tensor) or node in self.copies:
                continue
            if node in self.needed or (
                node not in self.recomputed
                and self.final_views.isdisjoint(node.users)
                and any(map(runs_later, self.roles.consumers(node)))
            ):
                by_device.setdefault(value_of(node).device, []).append(node)
        for outputs in by_device.values():
            self._emit_region(outputs)

    def _enqueue_ready_consumers(self) -> None:
        """A value's only consumer joins its region if it could run now, and so may fuse with it."""

        @cache
        def can_be_made(node: Node) -> bool:
            can_repeat = node in self.recomputed or self._is_repeatable(node)
            return can_repeat and all(map(is_available, node.all_input_nodes))

        def is_available(node: Node) -> bool:
            return node in self.copies or node in self.enqueued or can_be_made(node)

        pending = [node for node in self.waiting if node not in self.recomputed]
        while pending:
            match self.roles.consumers(pending.pop()):
                case [user] if user in self.taken and user not in self.enqueued:
                    if all(map(is_available, user.all_input_nodes)):
                        self._enqueue(user)
                        pending.append(user)

    def _emit_region(self, outputs: list[Node]) -> None:
        members, inputs, pending = set(outputs), set[Node](), list(outputs)
        while pending:
            for operand in reads(pending.pop()):
                is_ours = operand in self.taken and operand not in self.copies
                if not (is_ours or self._is_repeatable(operand)):
                    inputs.add(operand)
                elif operand not in members:
                    members.add(operand)
                    pending.append(operand)
        nodes = sorted(members, key=self.position.__getitem__)
        for output in outputs:
            if output in self.layouts:
                output.meta["val"] = self.layouts[output]
        try:
            ordered = list(dict.fromkeys(v for n in nodes for v in reads(n) if v in inputs))
            region = compile_region(nodes, ordered, outputs, self.options)
        except UnsupportedError as error:
            self._refuse(nodes, error)
            raise _Refused from None
        call = self.graph.call_function(unbound_region, tuple(map(self._copy, region.inputs)))
        call.meta = {REGION: region, "val": tuple(map(value_of, outputs))}
        for number, output in enumerate(outputs):
            result = self.graph.create_node(
                "call_function", getitem, (call, number), name=output.name
            )
            result.meta = dict(output.meta)
            self.copies[output] = result

    def _refuse(self, nodes: list[Node], error: UnsupportedError) -> None:
        anchors = [node for node in nodes if self.roles.of(node) in ANCHORS]
        for node in anchors or nodes:
            producer_of(node).meta[REFUSAL] = str(error)
        if anchors:
            warnings.warn(f"idxc leaves part of a graph to torch: {error}", stacklevel=2)


def _writes(node: Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable and bool(tensors_of(node))
