"""Rewrites an ATen graph so that idxc's nodes become calls of regions.

Nodes are visited once, in order. idxc's wait until a node of the rest needs one of them, and then
all that wait become one region. So regions are as large as the order allows, and cannot form a
cycle. Views, constants and gathered values are repeated in each region that needs them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter, getitem

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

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
        self.needed = self._needed_by_rest()
        self._take_final_reshapes()

    def run(self) -> Graph:
        for node in self.source.nodes:
            if node in self.taken:
                if node is producer_of(node):
                    self.waiting.update(dict.fromkeys(self._with_results(node)))
            elif not self.roles.is_free(node):
                if _writes(node):
                    # What was gathered from the old values cannot be gathered again.
                    self.recomputed -= self.waiting.keys() | self._skipped(node)
                    self._flush()
                self._copy(node)
        return self.graph

    def _skipped(self, before: Node) -> set[Node]:
        """Puts back among the waiting the recomputed nodes that are not in memory."""
        limit = self.position[before]
        found = {n for n in self.recomputed if self.position[n] < limit and n not in self.copies}
        found = {n for n in found if any(self.position[u] > limit for u in self.roles.consumers(n))}
        self.waiting.update(dict.fromkeys(sorted(found, key=self.position.__getitem__)))
        return found

    def _is_repeatable(self, node: Node) -> bool:
        return node not in self.taken and self.roles.is_free(node)

    def _with_results(self, node: Node) -> list[Node]:
        if isinstance(value_of(node), Tensor):
            return [node]
        self.taken.update(node.users)
        return [node, *node.users]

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
                self.needed.remove(source)

    def _copy(self, node: Node) -> Node:
        """The node in the new graph, made now if it has been put off."""
        if node not in self.copies:
            if node in self.taken:
                self.waiting.update(dict.fromkeys(self._final_views(node)))
                self._flush()
            else:
                self.copies[node] = self.graph.node_copy(node, self._copy)
        return self.copies[node]

    def _final_views(self, node: Node) -> Iterable[Node]:
        while len(node.users) == 1 and (user := next(iter(node.users))) in self.taken:
            if self.roles.of(user) is not Role.VIEW:
                break
            node = user
            yield node

    def _flush(self) -> None:
        waiting, self.waiting = self.waiting, {}
        for node in list(waiting):
            waiting.update(dict.fromkeys(self._final_views(node)))
        by_device: dict[torch.device, list[Node]] = {}
        for node in waiting:
            if self._escapes(node, waiting):
                by_device.setdefault(value_of(node).device, []).append(node)
        for outputs in by_device.values():
            self._emit_region(outputs)

    def _escapes(self, node: Node, waiting: dict[Node, None]) -> bool:
        if not isinstance(value_of(node), Tensor) or node in self.copies:
            return False
        if node in self.needed:
            return True
        if node in self.recomputed or any(True for _ in self._final_views(node)):
            return False
        return any(self._runs_later(user, waiting) for user in self.roles.consumers(node))

    def _runs_later(self, node: Node, waiting: dict[Node, None]) -> bool:
        """Whether a later region will compute this node."""
        if node not in waiting:
            return True
        is_kept = node not in self.recomputed or node in self.needed
        return not is_kept and any(self._runs_later(u, waiting) for u in self.roles.consumers(node))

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
