"""Lets the lookups that a model makes one after another share their exchanges.

A lookup cannot see the next one's ids, so it has to wait for them. A *run* is a series of lookups
in different tables, up to a backward pass. A run is expected to repeat the last one that began with
the same table: until its last table is called, each lookup returns a `Pending` result. A lookup
that was not expected fetches its rows at once, but shares its backward exchange with new tables.

Ranks stay in step because only the order of the calls, which is the same on all of them, decides
what shares a backward exchange. A rank that reads a result early only splits the forward one, and
the ranks agree on where.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable
from torch.autograd.graph import saved_tensors_hooks

from idxc import torch_private as private
from idxc.distributed.exchange import ORIGIN, Fetched, Request, Route, fetch, send_back
from idxc.distributed.pending import Promise
from idxc.errors import UnsupportedError
from idxc.frontend.dynamo.watch import unwatched

_CHANGED = (
    f"{ORIGIN} changed between a lookup and the first use of its result: use the result first, or "
    "give shard_rows share_exchanges=False"
)


@dataclass(eq=False)
class Lookup:
    request: Request
    shape: tuple[int, ...]  # of its result
    # Gives the result from the distinct rows, each id's place there, and `per_sample_weights`.
    finish: Callable[..., Tensor]
    weights: Tensor | None = None

    version: object = None  # of the table, when it was called
    promise: Promise | None = None
    memory: Tensor | None = None  # of a result that has been promised
    route: Route | None = None
    graph: tuple[Tensor, ...] = ()  # of `finish`: its result, and then its leaves
    gradient: Tensor | None = None  # of the rows


NEW_TABLES: WeakSet[Any] = WeakSet()  # that have never been called


def look_up(table: nn.Module, lookup: Lookup, shares: bool) -> Tensor:
    group = lookup.request.weight.device_mesh.get_group()
    runs = _runs.get(group) or _runs.setdefault(group, _Runs())
    return runs.add(table, lookup, group, shares)


class _Runs:
    """What one process group has looked up. It keeps no table alive once a run is complete."""

    def __init__(self) -> None:
        self._earlier: WeakKeyDictionary[nn.Module, list[ref[Any]]] = WeakKeyDictionary()
        self._called: list[ref[Any]] = []
        self._modes = _modes()
        self._batch: _Batch | None = None

    def add(
        self, table: nn.Module, lookup: Lookup, group: dist.ProcessGroup, shares: bool
    ) -> Tensor:
        called = ref(table)
        NEW_TABLES.discard(table)
        if called in self._called or self._modes != _modes() or not shares:
            self.end()
        if self._batch is None or not self._batch.expects(table):
            self._close()
            expected = self._earlier.get(table) if shares and not self._called else None
            mesh, new = lookup.request.weight.device_mesh, NEW_TABLES if shares else ()
            possible = [] if expected else [ref(t) for t in new if mesh_of(t) == mesh]
            self._batch = _Batch(self, group, expected or [called], possible)
            self._modes = _modes()
        batch = self._batch
        self._called += [called] * shares
        try:
            return batch.add(table, lookup)
        finally:
            if not batch.numbers:
                self._batch = None

    def end(self) -> None:
        if self._called and (first := self._called[0]()) is not None:
            self._earlier[first] = self._called
        self._called = []
        self._close()

    def abandon(self) -> None:
        """After an error, which the ranks may meet at different lookups of the run."""
        self._called, self._batch = [], None

    def _close(self) -> None:
        batch, self._batch = self._batch, None
        for promise in batch.fetch() if batch else ():
            promise.settle()


def mesh_of(table: nn.Module) -> object:
    return getattr(table.weight, "device_mesh", None)


_runs: WeakKeyDictionary[dist.ProcessGroup, _Runs] = WeakKeyDictionary()


class _Batch:
    """Lookups that share a backward exchange: at most one in each of some tables."""

    def __init__(
        self,
        runs: _Runs,
        group: dist.ProcessGroup,
        expected: Sequence[ref[Any]],
        possible: Sequence[ref[Any]],
    ) -> None:
        self._runs, self._group, self._modes = runs, group, _modes()
        # One that has been freed is still awaited, since ranks free things at different times.
        self._awaited, self._room, tables = set(expected), len(expected), [*expected, *possible]
        self.numbers = {table: n for n, table in enumerate(tables)}  # of those not called yet
        weights = [getattr(table(), "weight", None) for table in tables]
        self._weights = [(weight, getattr(weight, "requires_grad", None)) for weight in weights]
        self._learning: dict[int, Lookup] = {}  # in the order of the calls
        self._tickets = _Return.apply(runs, group, self._learning, *weights)
        self._waiting: list[Lookup] = []

    def expects(self, table: nn.Module) -> bool:
        if (number := self.numbers.get(ref(table))) is None:
            return False
        weight, requires_grad = self._weights[number]
        return weight is table.weight and requires_grad == weight.requires_grad

    def add(self, table: nn.Module, lookup: Lookup) -> Tensor:
        number, weight, ticket = self.numbers.pop(ref(table)), lookup.request.weight, None
        self._awaited.discard(ref(table))
        if weight.requires_grad and torch.is_grad_enabled():
            ticket, self._learning[number] = self._tickets[number], lookup
        if (weights := lookup.weights) is not None:
            is_learnt = weights.requires_grad and torch.is_grad_enabled()
            lookup.weights = weights.detach().clone().requires_grad_(is_learnt)
        self._waiting.append(lookup)
        if self._awaited and not lookup.request.failure:
            lookup.version, lookup.promise = _version(weight), Promise(self.fetch)
            return lookup.promise.wrap(_Result.apply(lookup, ticket, weights))
        for promise in self.fetch():
            promise.settle()
        result: Tensor = _Result.apply(lookup, ticket, weights)
        return result

    @private.disable_dynamo  # type: ignore[untyped-decorator]
    def fetch(self) -> list[Promise]:
        """Finishes all the lookups that wait, and gives the promises that it has kept."""
        waiting, self._waiting = self._waiting, []
        promises = [lookup.promise for lookup in waiting if lookup.promise]
        for promise in promises:
            promise.fetch = None
        try:
            with _apart_from_caller(*self._modes):
                while waiting:
                    with torch.no_grad():
                        requests = [lookup.request for lookup in waiting]
                        found = unwatched(fetch)(self._group, requests, self._room)
                    for fetched in found:
                        _finish(waiting[0], fetched, waiting[0] in self._learning.values())
                        del waiting[0]
        except Exception as error:
            self._runs.abandon()
            for promise in (lookup.promise for lookup in waiting if lookup.promise):
                promise.error = error
                promise.settle()
            raise
        return promises


def _finish(lookup: Lookup, fetched: Fetched, is_learning: bool) -> None:
    rows = fetched.rows.detach().requires_grad_(is_learning)
    leaves = [rows] if lookup.weights is None else [rows, lookup.weights]
    result = lookup.finish(rows, fetched.places, lookup.weights)
    lookup.route, lookup.graph = fetched.route, (result, *leaves)
    if lookup.promise and lookup.memory is not None:
        lookup.memory.copy_(result.detach())
        lookup.memory = None
        if lookup.version != _version(lookup.request.weight):
            lookup.promise.error = UnsupportedError(_CHANGED)


def _version(weight: Any) -> object:
    with torch.no_grad():
        return [t.is_inference() or private.version_of(t) for t in (weight, weight.to_local())]


def _modes() -> tuple[bool, bool]:
    return torch.is_inference_mode_enabled(), torch.is_grad_enabled()


@contextmanager
def _apart_from_caller(is_inference: bool, has_grad: bool) -> Iterator[None]:
    """A result may first be read anywhere: below autograd, in a checkpoint, or by a compiler."""
    with ExitStack() as stack:
        if private.dispatch_mode_count() and private.is_traced():
            stack.enter_context(private.without_modes())
        stack.enter_context(private.without_transforms())
        stack.enter_context(private.without_autocast())
        stack.enter_context(torch.inference_mode(is_inference))
        stack.enter_context(torch.set_grad_enabled(has_grad))
        with suppress(RuntimeError):  # `torch.func` allows no hooks, so then there are none to hide
            stack.enter_context(saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


class _Result(Function):
    """Leaves the gradient of the rows with the lookup. Its ticket's gradient says that it has."""

    @staticmethod
    def forward(ctx: Any, lookup: Lookup, ticket: Tensor | None, weights: Tensor | None) -> Tensor:
        ctx.lookup = lookup
        if lookup.graph:
            return lookup.graph[0].detach()
        weight = lookup.request.weight
        unfilled = torch.empty(lookup.shape, dtype=weight.dtype, device=weight.device)
        lookup.memory = unfilled.data
        return unfilled

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Any:
        lookup, keeps = ctx.lookup, private.keeps_graph()
        if lookup.promise:
            lookup.promise.wait()
        if not lookup.graph:
            raise RuntimeError(f"{ORIGIN}: a second backward pass needs retain_graph=True")
        result, *leaves = lookup.graph
        wanted = [leaf for leaf in leaves if leaf.requires_grad]
        found = torch.autograd.grad(result, wanted, gradient, keeps, materialize_grads=True)
        lookup.graph = lookup.graph if keeps else ()
        _, has_ticket, has_weights = ctx.needs_input_grad
        lookup.gradient = found[0] if has_ticket else None
        return (
            None,
            gradient.new_empty(0) if has_ticket else None,
            found[-1] if has_weights else None,
        )


class _Return(Function):
    """Gives a ticket for each table, so that its backward comes after those of all the results."""

    @staticmethod
    def forward(
        ctx: Any, runs: _Runs, group: dist.ProcessGroup, lookups: dict[int, Lookup], *weights: Any
    ) -> tuple[Tensor, ...]:
        ctx.runs, ctx.group, ctx.lookups = runs, group, lookups
        ctx.set_materialize_grads(False)
        device = next(weight.device for weight in weights if weight is not None)
        return tuple(torch.empty(0, device=device) for _ in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *tickets: Tensor | None) -> Any:
        ctx.runs.end()
        made = {n: lookup for n, lookup in ctx.lookups.items() if lookup.route}
        gradients = [None if tickets[n] is None else lookup.gradient for n, lookup in made.items()]
        for lookup in made.values():
            lookup.gradient = None
        routes = [lookup.route for lookup in made.values()]
        found = dict(zip(made, send_back(ctx.group, routes, gradients), strict=True))
        return None, None, None, *map(found.get, range(len(tickets)))
