"""Gives each result of one call its own node in autograd's graph.

With one node for all, a backward pass from any result would call the others' hooks, free what they
saved, and run on into inputs that only they depend on. So each result is a *tap*, which saves what
its own gradient reads, and leads only to the *gates* of its own inputs. A tap just notes its
cotangent. The engine runs later nodes first, so the first gate normally finds them all, and
computes every gradient in one pass. Any that come later get a pass of their own, which is added.
"""

from __future__ import annotations

import threading
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.autograd import Function

from idxc import torch_private as private

Positions: TypeAlias = tuple[int, ...]

# Beyond this many, the leaves that have no hook share a gate. Nothing lies behind them to be run.
MAX_GATES = 4


class Fork(ABC):
    """Values are numbered through the arguments and then the results of `forward`.

    The caller gets the first `count` results. `reaches` has those that have gradients, each with
    the arguments that they are for. `needs` has, for each, the tensors that its gradient reads, and
    `tracked` those results that a higher derivative flows back through.
    """

    def __init__(
        self,
        arity: int,
        count: int,
        reaches: Mapping[int, Positions],
        needs: Mapping[int, Positions],
        tracked: Collection[int],
    ) -> None:
        self.arity, self.count, self.reaches, self.needs = arity, count, reaches, needs
        self.inputs = tuple(sorted({i for reached in reaches.values() for i in reached}))
        self.carried = {
            k: (k, *(p - arity for p in needs[k] if p - arity in tracked and p - arity != k))
            for k in reaches
        }
        self._gates = cache(self._choose_gates)
        self._is_crowded = len(self._gates(())[0]) > MAX_GATES

    @abstractmethod
    def forward(self, *arguments: Any) -> tuple[Sequence[Any], Any]:
        """The results, and whatever else `backward` must know of this call."""

    @abstractmethod
    def backward(
        self, state: Any, values: dict[int, Any], seeds: dict[int, Tensor], wanted: Positions
    ) -> Sequence[Tensor | None]:
        """A gradient or None for each argument. `values` has what the seeded results need."""

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        with torch.no_grad():
            made, state = self.forward(*arguments)
        call, results = _Call(self, state, (*arguments, *made)), [*made[: self.count]]
        if len(self.reaches) == 1:  # The tap is then its own gate.
            [k] = self.reaches
            results[k] = _tap(call, k, *(arguments[i] for i in self.inputs))[0]
        else:
            plain = self.inputs if self._is_crowded else ()
            gates, leads = self._gates(tuple(i for i in plain if _is_plain_leaf(arguments[i])))
            tokens = [_gate(call, own, *(arguments[i] for i in own)) for own in gates]
            for k, numbers in leads.items():
                results[k] = _tap(call, k, *(tokens[number] for number in numbers))[0]
        call.values = ()
        return tuple(results)

    def _choose_gates(self, shared: Positions) -> tuple[list[Positions], dict[int, list[int]]]:
        """The inputs of each gate, and the gates of each result."""
        users: dict[int, list[int]] = defaultdict(list)
        for k, reached in self.reaches.items():
            for i in reached:
                users[i].append(k)
        groups: dict[Positions, list[int]] = defaultdict(list)
        for i in self.inputs:
            groups[() if i in shared else tuple(users[i])].append(i)
        gate_of = {i: number for number, own in enumerate(groups.values()) for i in own}
        leads = {k: sorted({gate_of[i] for i in reached}) for k, reached in self.reaches.items()}
        return [*map(tuple, groups.values())], leads


def _is_plain_leaf(tensor: Tensor) -> bool:
    return tensor.is_leaf and not private.hooks_of(tensor)


@dataclass(slots=True)
class _Pass:
    """What one backward pass has handed to the taps, and has yet to take from the gates."""

    values: dict[int, Any] = field(default_factory=dict)
    seeds: dict[int, Tensor] = field(default_factory=dict)
    gradients: dict[int, Tensor] = field(default_factory=dict)


_LOCK = threading.Lock()  # taps run on their own devices' threads


class _Call:
    __slots__ = ("fork", "gates", "passes", "state", "values")

    def __init__(self, fork: Fork, state: Any, values: tuple[Any, ...]) -> None:
        self.fork, self.state, self.values = fork, state, values  # values only until taps have them
        self.gates: list[tuple[Callable[[], Any], Positions]] = []
        self.passes: dict[int, _Pass] = defaultdict(_Pass)

    def note(self, values: Mapping[int, Any], seeds: Mapping[int, Tensor]) -> None:
        with _LOCK:
            own = self.passes[private.backward_pass_id()]
            own.values.update(values)
            add_into(own.seeds, seeds)

    def collect(self, inputs: Positions) -> list[Tensor | None]:
        with _LOCK:
            own = self.passes[number := private.backward_pass_id()]
            values, seeds, own.values, own.seeds = own.values, own.seeds, {}, {}
        if seeds:
            found = self.fork.backward(self.state, values, seeds, self._wanted())
            add_into(own.gradients, {i: g for i, g in enumerate(found) if g is not None})
        gradients = [own.gradients.pop(i, None) for i in inputs]
        with _LOCK:
            if not (own.gradients or own.seeds):
                del self.passes[number]
        return gradients

    def _wanted(self) -> Positions:
        if private.uses_all_gradients():
            return self.fork.inputs
        wanted: list[int] = []
        for reference, own in self.gates:
            if (gate := reference()) is not None and private.will_execute(gate):
                wanted += used_by_engine(dict(zip(own, gate.next_functions, strict=True)))
        return tuple(sorted(wanted))


def add_into(totals: dict[int, Tensor], terms: Mapping[int, Tensor]) -> None:
    for key, term in terms.items():
        if (total := totals.get(key)) is not None:
            term = term + total if total.is_sparse else total + term  # torch puts the dense first
        totals[key] = term


def used_by_engine(edges: Mapping[int, tuple[Any, int]]) -> Positions:
    """Those inputs whose edges lead to what `autograd.grad` was asked for."""
    unused, refusals = [], 0
    for position, (node, _) in edges.items():
        try:
            unused += [position] * (not private.will_execute(node))
        except RuntimeError:  # the slow way in which torch answers for a leaf that was asked for
            refusals += 1
            if refusals > len(unused) + 1:
                break
    return tuple(position for position in edges if position not in unused)


class _Gate(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, inputs: Positions, *tensors: Tensor) -> Tensor:
        ctx.call, ctx.inputs, ctx.materialize_grads = call, inputs, False
        call.gates.append((weakref.ref(ctx), inputs))
        # On one device, so that one thread runs all the gates.
        return call.values[call.fork.inputs[0]].new_empty(0)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.call.collect(ctx.inputs)


class _Tap(Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, k: int, *sources: Tensor) -> tuple[Tensor, ...]:
        fork, values = call.fork, call.values
        ctx.call, ctx.k, ctx.count, ctx.materialize_grads = call, k, len(sources), False
        # The engine gives a node with no cotangent to the CPU's thread, which would not wait.
        ctx.token = sources[0].detach() if call.gates and not sources[0].is_cpu else None
        own = {fork.arity + n: values[fork.arity + n].detach() for n in fork.carried[k]}
        ctx.to_save = tuple(own[p] if p in own else values[p] for p in fork.needs[k])
        return tuple(own.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, fork = ctx.call, ctx.call.fork
        pairs = zip(fork.carried[ctx.k], cotangents, strict=True)
        if not (seeds := {k: cotangent for k, cotangent in pairs if cotangent is not None}):
            return None, None, *[None] * ctx.count
        values = dict(zip(fork.needs[ctx.k], ctx.saved_tensors, strict=True))
        if call.gates:
            call.note(values, seeds)
            return None, None, *[ctx.token] * ctx.count
        found = fork.backward(call.state, values, seeds, fork.inputs)
        return None, None, *(found[i] for i in fork.inputs)


_gate, _tap = private.direct_apply(_Gate), private.direct_apply(_Tap)
