"""Cuts a recorded graph into steps: regions, and the ops that are left to torch.

Nodes are visited once, in order. idxc's wait until a node of the rest needs one of them, and then
all that wait become one region. So regions are as large as the order allows, and cannot form a
cycle. Views, constants and gathered values are repeated in each region that needs them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from itertools import filterfalse, takewhile
from operator import getitem

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true

from idxc.errors import UnsupportedError
from idxc.frontend.options import Options
from idxc.frontend.partition.exposure import Exposure
from idxc.frontend.partition.ownership import Ownership, choose_ownership
from idxc.frontend.partition.regions import Region, make_region
from idxc.frontend.partition.roles import (
    ANCHORS,
    REFUSAL,
    Role,
    has_sparse_gradient,
    is_cpu_scalar,
    needs_eager_steps,
    producer_of,
    role_of,
    storage_owner,
    tensors_of,
    value_of,
)
from idxc.frontend.record.effects import Recording, binds_size, is_random, unbacked_symbols
from idxc.frontend.record.recorder import DRAWS
from idxc.frontend.record.small_writes import WRITES, written
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.strides import is_dense
from idxc.torch_private import tree_leaves


@dataclass
class Carved:
    recording: Recording
    draws: list[Node]  # random ops that run first, so that the steps can be run again
    steps: list[Node | Region]
    left: dict[Node, str]  # the indexing ops and batched GEMMs among them, with the reason
    leaves_work: bool

    @property
    def regions(self) -> list[Region]:
        return [step for step in self.steps if isinstance(step, Region)]

    @property
    def changed_by_steps(self) -> set[Node]:
        return _changed_by_steps(self.recording)


def _changed_by_steps(recording: Recording) -> set[Node]:
    """The inputs that are written to while the steps run, rather than after them."""
    return {storage_owner(node) for node in recording.graph.nodes if node.target is written}


def _lookups_in(tables: set[Node], nodes: list[Node]) -> set[Node]:
    """If these were recomputed in the backward pass, they would find the table changed."""
    lookups = (n for n in nodes if role_of(n) in ANCHORS and isinstance(value_of(n), Tensor))
    return {
        node
        for node in lookups
        if storage_owner(producer_of(node).all_input_nodes[0]) in tables
        and not node.meta.get("is_never_saved")
        and node.users
    }


def carve(recording: Recording, options: Options, shows_data: bool = False) -> Carved:
    """If it `shows_data`, each number that is read from a tensor is at hand between the steps."""
    nodes = list(recording.graph.nodes)
    # Eager's order of random ops is kept.
    random = filter(is_random, nodes)
    draws = list(takewhile(lambda n: n.target in DRAWS and not unbacked_symbols(n), random))
    # Autograd may be asked about a result, and has to see the uses that lead from it to the others.
    bases = {output.base for output in recording.outputs.values()}.intersection(recording.results)
    bases -= recording.private
    used = [node for node in bases if any(user.meta.get("is_tracked") for user in node.users)]
    observed = {node for node in used if value_of(node).requires_grad}
    if (changed := _changed_by_steps(recording)) and recording.is_tracked:
        observed |= _lookups_in(changed, nodes)
    may_bind, exposure = not shows_data and any(map(binds_size, nodes)), Exposure(recording)
    if may_bind and not observed and (region := _whole(recording, draws, options, exposure)):
        return Carved(recording, draws, [region], {}, leaves_work=False)
    while True:
        ownership = choose_ownership(recording.graph, options)
        if changed:
            ownership.recomputed.clear()
        with suppress(_RefusedError):
            carver = _Carver(nodes, ownership, options, observed, exposure)
            steps = carver.run([*recording.inputs, *draws])
            return Carved(recording, draws, steps, ownership.left, ownership.leaves_work(nodes))


class _RefusedError(Exception):
    """A region could not be imported, though each of its ops can. They are now torch's."""


def _whole(
    recording: Recording, draws: list[Node], options: Options, exposure: Exposure
) -> Region | None:
    """One region, which binds its own sizes from data."""
    inputs = [node for node in (*recording.inputs, *draws) if node.users]
    nodes = [n for n in recording.graph.nodes if n.op == "call_function" and n not in draws]
    placed = [*filterfalse(is_cpu_scalar, inputs), *recording.results]
    devices = {tensor.device for node in placed for tensor in tensors_of(node)}
    needs_torch = any(
        value_of(n) is None or is_random(n) or has_sparse_gradient(n) or needs_eager_steps(n)
        for n in nodes
    )
    viewed = tree_leaves([output.views for output in recording.outputs.values()])
    needs_torch |= bool(free_unbacked_symbols([v for v in viewed if isinstance(v, SYMBOLIC)]))
    if needs_torch or len(devices) > 1 or not recording.results:
        return None
    try:
        return make_region(nodes, inputs, recording.results, options, exposure, is_whole=True)
    except UnsupportedError:
        return None


class _Carver:
    def __init__(
        self,
        nodes: list[Node],
        ownership: Ownership,
        options: Options,
        observed: set[Node],
        exposure: Exposure,
    ) -> None:
        self.exposure = exposure
        self.nodes, self.options, self.observed = nodes, options, observed
        self.roles, self.taken = ownership.roles, set(ownership.taken)
        self.recomputed = ownership.recomputed
        self.position = {node: number for number, node in enumerate(nodes)}
        self.steps: list[Node | Region] = []
        self.made: set[Node] = set()
        self.binders = [node for node in nodes if binds_size(node)]  # those that have yet to run
        self.waiting: dict[Node, None] = {}
        self.enqueued: set[Node] = set()
        self.final_views: set[Node] = set()
        self.needed = self._needed_by_rest()
        self._take_final_reshapes()

    def run(self, given: Iterable[Node]) -> list[Node | Region]:
        self.made.update(given)
        for node in self.nodes:
            if node.target in WRITES:
                self._flush()  # all that reads the old contents
            if node in self.taken:
                self._enqueue(node)
            elif not self.roles.is_free(node):
                self._make(node)
            if node in self.observed:
                self._make(node)
            if self.binders and node is self.binders[0]:
                del self.binders[0]
        return self.steps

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

    def _is_repeatable(self, node: Node) -> bool:
        return node not in self.taken and node not in self.observed and self.roles.is_free(node)

    def _needed_by_rest(self) -> set[Node]:
        needed: set[Node] = set()
        for node in reversed(self.nodes):
            if node not in self.taken and (node in needed or not self.roles.is_free(node)):
                needed.update(node.all_input_nodes)
        return needed

    def _take_final_reshapes(self) -> None:
        """A dense view that is a result's only use becomes the result, as nothing aliases it."""
        for node in self.nodes:
            if node not in self.needed or self.roles.of(node) is not Role.VIEW:
                continue
            value, source = value_of(node), node.all_input_nodes[0]
            if (
                source in self.taken
                and len(source.users) == 1
                and isinstance(value, Tensor)
                and node.target is not getitem
                and self.roles.is_free(node)
                and statically_known_true(value.numel() == value_of(source).numel())
                and is_dense(value)
                and not unbacked_symbols(node)
            ):
                self.taken.add(node)
                self.final_views.add(node)
                self.needed.remove(source)

    def _make(self, node: Node) -> None:
        """Has the node computed now, if it has been put off."""
        if node in self.made:
            return
        if node in self.taken:
            self._flush()
            return
        for operand in node.all_input_nodes:
            self._make(operand)
        self.made.add(node)
        if node.op == "call_function":
            self.steps.append(node)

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
            if not isinstance(value_of(node), Tensor) or node in self.made:
                continue
            if node in self.needed or (
                node not in self.recomputed
                and self.final_views.isdisjoint(node.users)
                and any(map(runs_later, self.roles.consumers(node)))
            ):
                by_device.setdefault(value_of(node).device, []).append(node)
        for outputs in by_device.values():
            self._add_region(outputs)

    def _enqueue_ready_consumers(self) -> None:
        """A value's only consumer joins its region if it could run now, and so may fuse with it."""

        def has_operands(node: Node) -> bool:
            has_sizes = not (self.binders and unbacked_symbols(node))
            return has_sizes and all(map(is_available, node.all_input_nodes))

        @cache
        def can_be_made(node: Node) -> bool:
            return (node in self.recomputed or self._is_repeatable(node)) and has_operands(node)

        def is_available(node: Node) -> bool:
            is_near = node not in self.observed and (node in self.enqueued or can_be_made(node))
            return is_near or node in self.made

        pending = [node for node in self.waiting if node not in self.recomputed]
        while pending:
            match self.roles.consumers(pending.pop()):
                case [user] if user in self.taken and user not in self.enqueued:
                    if has_operands(user):
                        self._enqueue(user)
                        pending.append(user)

    def _add_region(self, outputs: list[Node]) -> None:
        members, pending = set(outputs), list(outputs)
        while pending:
            for operand in pending.pop().all_input_nodes:
                is_ours = operand in self.taken and operand not in self.made
                if (is_ours or self._is_repeatable(operand)) and operand not in members:
                    members.add(operand)
                    pending.append(operand)
        nodes = sorted(members, key=self.position.__getitem__)
        inputs = [*dict.fromkeys(v for n in nodes for v in n.all_input_nodes if v not in members)]
        for node in inputs:
            self._make(node)
        try:
            self.steps.append(make_region(nodes, inputs, outputs, self.options, self.exposure))
        except UnsupportedError as error:
            for node in nodes:
                producer_of(node).meta[REFUSAL] = str(error)
            warnings.warn(f"idxc leaves part of a graph to torch: {error}", stacklevel=2)
            raise _RefusedError from None
        self.made.update(outputs)
