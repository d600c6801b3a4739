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
from torch.fx import Node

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


class Held:
    """What the backward passes from `roots` hold. `arrays_of` gives a tensor's plain parts."""

    def __init__(self, roots: Iterable[Tensor], arrays_of: Callable[[Any], list[Tensor]]) -> None:
        self._views: dict[int, list[Tensor]] = defaultdict(list)  # by storage
        pending: list[Any] = []
        for root in roots:
            with suppress(RuntimeError):  # a view that autograd refuses has no backward pass
                pending.append(root.grad_fn)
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
