"""Joins a graph that Inductor has compiled to autograd, so that it behaves as eager's ops do.

Inductor gives one backward pass, for all results at once. Any other derivative runs the stretch
again under autograd. Both may read any input, so they get copies of those that are volatile.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

from idxc import torch_private as private
from idxc.errors import UnsupportedError
from idxc.frontend.partition.exposure import Exposure, paths
from idxc.frontend.partition.roles import Role, aten, is_view, packet_of, role_of, value_of
from idxc.frontend.record.effects import Recording
from idxc.jit.compiled import Influences
from idxc.runtime.fork import Fork, Positions, add_into
from idxc.torch_private import has_hidden_axis, is_transformed

Run = Callable[..., Any]

_LINEAR = {aten.add, aten.sub, aten.neg, aten.sum, aten.mean, aten.cat, aten.stack, aten.clone}


@dataclass(frozen=True)
class Uses:
    """How the results' derivatives use a recording's inputs."""

    paths: Influences  # for each result, the inputs that it has gradients for
    reads: tuple[frozenset[int], ...]  # and those whose values its derivatives may read
    copied: Positions  # those that are read and volatile
    volatile_results: Positions


def uses_of(recording: Recording, inputs: Sequence[Node], cloned: Collection[Node]) -> Uses:
    """The caller passes clones of some inputs already."""
    nodes, results, exposure = [*recording.graph.nodes], recording.results, Exposure(recording)
    # For each node, a bit for each result that it leads to, and for each that may read it.
    leads = {node: 1 << k for k, node in enumerate(results)}
    read: dict[Node, int] = {}
    for node in reversed(nodes):
        for operand in node.all_input_nodes if node in leads else ():
            leads[operand] = leads.get(operand, 0) | leads[node]
            readers = read.get(node, 0) if _is_linear(node, operand) else leads[node]
            read[operand] = read.get(operand, 0) | readers
    # Zeros can stand in for floats when the stretch is run again, but may be no valid index.
    indices = {i for i, node in enumerate(inputs) if not value_of(node).is_floating_point()}
    reads = tuple(
        frozenset(i for i, node in enumerate(inputs) if read.get(node, 0) >> k & 1 or i in indices)
        for k in range(len(results))
    )
    volatile = exposure.volatile_among(inputs) if recording.is_tracked else []
    copied = [i for i in volatile if inputs[i] not in cloned and any(i in own for own in reads)]
    reached = paths(nodes, inputs, results)
    return Uses(reached, reads, tuple(copied), tuple(exposure.volatile_among(results)))


def _is_linear(node: Node, operand: Node) -> bool:
    """Whether it is sure that the node's derivative does not read that operand's values."""
    packet, others = packet_of(node), [*private.tree_leaves((node.args, node.kwargs))]
    if packet in _LINEAR or is_view(node):
        return True
    if others.count(operand) > 1:
        return False
    if packet is aten.convolution:
        return operand is node.args[2]
    return (packet is aten.addmm or role_of(node) is Role.GATHER) and operand is node.args[0]


class _Layout(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def zeros(self) -> Tensor:
        return torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)


def _layout_of(value: Any) -> Any:
    return _Layout(value.shape, value.dtype, value.device) if isinstance(value, Tensor) else value


class _State(NamedTuple):
    node: Any  # Inductor's own, which the engine never reaches
    owner: (
        Any  # before torch 2.13 a node lives only as long as a tensor or another node leads to it
    )
    arguments: list[Any]  # each tensor's layout, and each number
    results: list[_Layout]


class _Graph(Fork):
    """The copies follow the results, so that a higher derivative flows back through them."""

    def __init__(
        self, compiled: Run, eager: Run, flags: list[bool], gives: list[bool], uses: Uses
    ) -> None:
        self.compiled, self.eager, self.flags, self.uses = compiled, eager, flags, uses
        arity, count = len(flags), len(gives)
        self.copies = {i: count + n for n, i in enumerate(uses.copied)}
        self.places = {i: arity + k for i, k in self.copies.items()}
        inputs = tuple(i for i, flag in enumerate(flags) if flag)
        reaches = {k: tuple(sorted(uses.paths[k])) or inputs for k in range(count) if gives[k]}
        needs = {k: tuple(self.places.get(i, i) for i in sorted(uses.reads[k])) for k in reaches}
        tracked = [k for i, k in self.copies.items() if flags[i]]
        super().__init__(arity, count, reaches, needs, tracked)

    def with_copies(self, arguments: Sequence[Any]) -> tuple[list[Any], list[Tensor]]:
        given, originals = [*arguments], [arguments[i] for i in self.copies]
        if copies := [*map(torch.empty_like, originals)]:
            private.copy_each(copies, originals)
        for i, copy in zip(self.copies, copies, strict=True):
            given[i] = copy.detach().requires_grad_() if self.flags[i] else copy
        return given, copies

    def forward(self, *arguments: Any) -> tuple[Sequence[Any], _State]:
        given, copies = self.with_copies(arguments)
        with torch.enable_grad():
            made = self.compiled(*given)
            saved = [k for k in self.uses.volatile_results if private.is_shared(made[k])]
            owner = next((r.view_as(r).grad_fn for r in made if r.grad_fn), None)
        node, *others = {result.grad_fn for result in made} - {None} or [None]
        if others:
            raise UnsupportedError("Inductor gives results that are views of one another")
        private.donate_nothing(node)
        results = [r.clone() if k in saved else r.detach() for k, r in enumerate(made)]
        state = _State(node, owner, [*map(_layout_of, arguments)], [*map(_layout_of, made)])
        return [*results, *copies], state

    def backward(
        self, state: _State, values: dict[int, Any], seeds: dict[int, Tensor], wanted: Positions
    ) -> Sequence[Tensor | None]:
        totals = {i: seeds.pop(k) for i, k in self.copies.items() if k in seeds}
        seeds = {k: seed.to_dense() for k, seed in seeds.items()}
        is_higher = torch.is_grad_enabled() or is_transformed()
        found = None
        if seeds and not (is_higher or any(map(has_hidden_axis, seeds.values()))):
            found = self._by_inductor(state, seeds)
        if seeds and found is None:
            found = self._run_again(state, values, seeds)
        add_into(totals, {i: g for i, g in (found or {}).items() if g is not None and i in wanted})
        return [*map(totals.get, range(self.arity))]

    def _by_inductor(self, state: _State, seeds: dict[int, Tensor]) -> dict[int, Any] | None:
        """None if results that have no seed may have spoilt it."""
        if not (absent := self.reaches.keys() - seeds.keys()):
            return dict(enumerate(state.node.apply(*map(seeds.get, range(self.count)))))
        reached = {i for k in seeds for i in self.reaches[k]}
        shared = reached.intersection(i for k in absent for i in self.reaches[k])
        filled = seeds | {k: state.results[k].zeros() for k in absent}
        # An earlier pass, from those other results, may have freed or changed what it saved.
        with suppress(RuntimeError):
            found = state.node.apply(*map(filled.get, range(self.count)))
            # Their zeros become NaN at any infinity or NaN in their own branches.
            if not any(found[i] is not None and found[i].sum().isnan() for i in shared):
                return {i: found[i] for i in reached}
        return None

    def _run_again(
        self, state: _State, values: dict[int, Any], seeds: dict[int, Tensor]
    ) -> dict[int, Any]:
        def argument(i: int) -> Any:
            known = state.arguments[i]
            if (value := values.get(self.places.get(i, i))) is None:
                return (
                    known.zeros().requires_grad_(self.flags[i])
                    if isinstance(known, _Layout)
                    else known
                )
            # A view keeps each gradient to this stretch, where one input leads to another.
            return value.view_as(value) if self.flags[i] else value

        is_higher = torch.is_grad_enabled()
        with torch.enable_grad(), private.without_autocast():
            arguments = [*map(argument, range(self.arity))]
            results = self.eager(*arguments)
        live = [k for k in seeds if results[k].requires_grad]
        ends = [results[k] for k in live], [arguments[i] for i in self.inputs]
        found = torch.autograd.grad(
            *ends, [seeds[k] for k in live], create_graph=is_higher, allow_unused=True
        )
        return dict(zip(self.inputs, found, strict=True))


def differentiable(
    compiled: Run, eager: Run, flags: list[bool], gives: list[bool], uses: Uses, indices: list[int]
) -> Run:
    """`flags` and `gives` say which arguments and results were taken to require a gradient."""
    graph = _Graph(compiled, eager, flags, gives, uses)
    expected = flags if torch.is_grad_enabled() else [False] * len(flags)

    def run(*arguments: Any) -> Any:
        wanted = torch.is_grad_enabled() and [getattr(a, "requires_grad", False) for a in arguments]
        if is_transformed() or (wanted and wanted != expected):
            return eager(*arguments)
        for position in indices:
            import_module("idxc.runtime.gpu").track_version(arguments[position])
        if wanted and graph.reaches:
            return graph(*arguments)
        with torch.no_grad():  # it was compiled for the copies' strides
            given = graph.with_copies(arguments)[0] if graph.copies else arguments
        return compiled(*given)

    return run
