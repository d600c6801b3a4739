"""Which tensors eager's backward pass would hold, read from the graph that autograd made of fakes.

A program may change any other tensor before that pass, so no compiled gradient may hold one.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from operator import getitem
from typing import Any, NamedTuple

import sympy
from torch import SymInt, Tensor
from torch.fx import Graph, Node

from idxc import torch_private as private
from idxc.frontend.strides import repeated_axes


class _Extent(NamedTuple):
    """Equal for views of the same elements, as far as that shows without a guard."""

    offset: sympy.Expr
    elements: sympy.Expr
    span: sympy.Expr


def _extent(fake: Tensor) -> _Extent:
    def formula(number: int | SymInt) -> sympy.Expr:
        return sympy.sympify(number.node.expr if isinstance(number, SymInt) else number)

    repeated = repeated_axes(fake)
    axes = [axis for axis in range(fake.dim()) if axis not in repeated]
    sizes = [formula(fake.shape[axis]) for axis in axes]
    steps = ((size - 1) * formula(fake.stride(a)) for size, a in zip(sizes, axes, strict=True))
    parts = formula(fake.storage_offset()), sympy.Mul(*sizes), sympy.Add(*steps)
    return _Extent(*map(sympy.expand, parts))


class Holds:
    """A tensor counts as held only if each backward pass that could read it holds it. A program may
    run the pass from one result, and change what only another's would have read.

    Each root is a fake and its node. `arrays_of` gives a tensor's plain parts.
    """

    def __init__(
        self,
        graph: Graph,
        roots: Iterable[tuple[Tensor, Node]],
        arrays_of: Callable[[Any], list[Tensor]],
    ) -> None:
        self._passes: list[_Held] = []
        self._readers: dict[Node, int] = defaultdict(int)  # a bit for each pass
        for fake, node in roots:
            with suppress(RuntimeError):  # a view that autograd refuses has no backward pass
                if fake.grad_fn is not None:
                    self._readers[node] |= 1 << len(self._passes)
                    self._passes.append(_Held(fake.grad_fn, arrays_of))
        for node in reversed(graph.nodes):
            for operand in node.all_input_nodes:
                self._readers[operand] |= self._readers[node]

    def _by_all(self, node: Node, holds: Callable[[_Held], bool]) -> bool:
        own = [each for k, each in enumerate(self._passes) if self._readers[node] >> k & 1]
        return all(map(holds, own)) if own else any(map(holds, self._passes))

    def result(self, fake: Tensor, node: Node) -> bool:
        return self._by_all(node, lambda held: held.covers(fake))

    def uses_of(self, node: Node) -> bool:
        return self._by_all(node, lambda held: held.covers_uses(node))


class _Held:
    """What the backward pass from one node of autograd's holds."""

    def __init__(self, start: Any, arrays_of: Callable[[Any], list[Tensor]]) -> None:
        self._views: dict[int, list[Tensor]] = defaultdict(list)  # by storage
        pending = [start]
        seen: set[Any] = {None}
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                pending += [earlier for earlier, _ in node.next_functions]
                # A traced call of a module says for itself.
                for fake in arrays_of(
                    node.held if hasattr(node, "held") else private.saved_by(node)
                ):
                    self._views[id(fake.untyped_storage())].append(fake)

    def covers(self, fake: Tensor) -> bool:
        """Whether all its elements are held, by one view or by several that lie end to end."""
        if not (views := self._views.get(id(fake.untyped_storage()))):
            return False
        own, held = _extent(fake), set(map(_extent, views))
        runs = {e.offset: e.elements for e in held if e.elements == e.span + 1}
        end = own.offset
        while end in runs and end != own.offset + own.span + 1:
            end += runs.pop(end)
        return own in held or bool(end == own.offset + own.span + 1)

    def covers_uses(self, node: Node) -> bool:
        """Whether all the elements that the graph reads through this node are held."""
        fake = node.meta["val"]
        if isinstance(fake, Tensor) and self.covers(fake):
            return True
        views = (
            user.target is getitem or getattr(user.target, "is_view", False) for user in node.users
        )
        return bool(node.users) and all(views) and all(map(self.covers_uses, node.users))
