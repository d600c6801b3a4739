"""Adds up what a torch function's regions would cost, while it runs eagerly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node, map_arg

from idxc import torch_private as private
from idxc.frontend.dynamo.backend import as_written
from idxc.frontend.partition.carve import Carved
from idxc.frontend.partition.regions import Region
from idxc.frontend.partition.roles import is_view, producer_of, storage_owner, tensors_of, value_of
from idxc.frontend.rules.symbols import SYMBOLIC
from idxc.frontend.split.stretches import Stretch
from idxc.program.artifact import bound_sizes
from idxc.report.cost import Cost, summed
from idxc.report.explanation import Share
from idxc.report.waits import is_wait
from idxc.report.work import Work, steady_costs
from idxc.torch_private import OpOverload, TorchDispatchMode, tree_leaves

Symbols = Mapping[sympy.Symbol, int]


class _UnboundedError(Exception):
    """A size depends on data, and nothing limits it."""


class Meter(TorchDispatchMode):
    """As a mode, it sees the waits between stretches and outside the graphs."""

    supports_higher_order_operators = True

    def __init__(self, target: str | None) -> None:
        super().__init__()
        self.works: dict[Region, list[Work]] = {}
        self.sizes: dict[Region, dict[str, int]] = {}  # in its last call
        self.share = Share()
        self._costs: dict[Work, Cost | None] = {}
        self._target, self._waits, self._is_inside = target, 0, False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = op(*args, **(kwargs or {}))
        if not (self._is_inside or private.is_traced()):
            self._see(op, args)
            tensors = [leaf for leaf in tree_leaves(result) if isinstance(leaf, Tensor)]
            # A gradient's ops are put down to the op that they are the gradient of.
            if tensors and writes_values(op) and private.backward_pass_id() == -1:
                self.share.add(sum(map(_stored_bytes, tensors)), is_ours=False)
        return result

    def cost_of(self, work: Work) -> Cost | None:
        """Over all its calls."""
        return self._costs.get(work, Cost())

    def total(self) -> Cost | None:
        known = [cost for cost in self._costs.values() if cost is not None]
        return summed(known) + Cost(waits=self._waits) if len(known) == len(self._costs) else None

    def metered(self, stretch: Stretch) -> Callable[..., Any]:
        """Runs a stretch as it was written, and counts what idxc would have run."""
        original = as_written(stretch)

        def run(*arguments: Any) -> Any:
            if not private.is_traced():
                self.add(stretch.carved, dict(_symbols(stretch.arguments, arguments)))
            was_inside, self._is_inside = self._is_inside, True
            try:
                return original(*arguments)
            finally:
                self._is_inside = was_inside

        return run

    def add(self, carved: Carved, symbols: Symbols) -> None:
        for step in carved.steps:
            for node in computing([step] if isinstance(step, Node) else step.nodes):
                with suppress(_UnboundedError):
                    sizes = (_evaluate(_stored_bytes(t), symbols) for t in tensors_of(node))
                    self.share.add(sum(sizes), is_ours=not isinstance(step, Node))
            if isinstance(step, Node):
                self._see(step.target, map_arg(step.args, value_of))
                continue
            works = self.works[step]
            costs: Sequence[Cost | None]
            try:
                self.sizes[step], costs = _costs_of(step, works, carved, symbols)
            except _UnboundedError:
                costs = [None] * len(works)
            for work, cost in zip(works, costs, strict=True):
                earlier = self.cost_of(work)
                self._costs[work] = earlier and cost and earlier + cost

    def _see(self, op: object, arguments: Any) -> None:
        if isinstance(op, OpOverload) and is_wait(op, arguments):
            is_on_gpu = any(getattr(leaf, "is_cuda", False) for leaf in tree_leaves(arguments))
            self._waits += is_on_gpu or self._target not in (None, "cpu")


def _symbols(fakes: Sequence[Any], reals: Sequence[Any]) -> Iterator[tuple[sympy.Symbol, int]]:
    for fake, real in zip(fakes, reals, strict=False):
        if isinstance(fake, Tensor) and isinstance(real, Tensor):
            yield from _symbols(fake.shape, real.shape)
        elif isinstance(fake, list | tuple):
            yield from _symbols(fake, real)
        elif isinstance(fake, SYMBOLIC) and fake.node.expr.is_Symbol and isinstance(real, int):
            yield fake.node.expr, real


def writes_values(op: object) -> bool:
    name = getattr(op, "__name__", "")
    return not (getattr(op, "is_view", False) or "empty" in name or "_unsafe_view" in name)


def computing(nodes: Sequence[Node]) -> list[Node]:
    """Those that are ops on tensors, other than views and allocations."""
    ops = (node for node in nodes if node is producer_of(node) and not is_view(node))
    return [node for node in ops if tensors_of(node) and writes_values(node.target)]


def _stored_bytes(tensor: Tensor) -> Any:
    return tensor.numel() * tensor.itemsize if tensor.layout is torch.strided else 0


def _evaluate(size: Any, symbols: Symbols, shapes: Any = None) -> int:
    """A size that the stretch itself reads from data counts as the largest that it can be."""
    if isinstance(size, int):
        return size
    if isinstance(size, SYMBOLIC):
        size, shapes = size.node.expr, size.node.shape_env
    expr = sympy.sympify(size.subs(symbols))
    largest = shapes.bound_sympy(sympy.sympify(expr.xreplace(shapes.backed_var_to_val))).upper
    if not isinstance(largest, sympy.Integer):
        raise _UnboundedError
    return int(largest)


def _costs_of(
    region: Region, works: list[Work], carved: Carved, symbols: Symbols
) -> tuple[dict[str, int], list[Cost]]:
    """Also gives the value of each of its sizes."""
    imported = region.imported
    shapes = tensors_of(next(iter(imported.results)))[0].fake_mode.shape_env  # type: ignore[attr-defined]
    evaluate = partial(_evaluate, symbols=symbols, shapes=shapes)
    dims: list[list[int]] = []
    strides: dict[int, list[int]] = {}
    recurring = set()
    for position, (node, order) in enumerate(imported.tensors.items()):
        fake = value_of(node)
        dims.append([evaluate(fake.shape[axis]) for axis in order])
        strides[position] = [evaluate(fake.stride(axis)) for axis in order]
        if storage_owner(node) in carved.recording.inputs:
            recurring.add(position)
    dims += [[] for _ in imported.numbers] + [[evaluate(size)] for size in imported.sizes]
    sizes = bound_sizes(zip(works[0].function.arguments, dims, strict=True))
    return sizes, steady_costs(works, sizes, strides, recurring)
