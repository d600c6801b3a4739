"""Facts about the layout of a fake tensor, found without adding guards."""

from __future__ import annotations

from collections.abc import Sequence

from torch import SymInt, Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _equal(left: int | SymInt, right: int | SymInt) -> bool:
    return statically_known_true(left == right)


def _nonzero(size: int | SymInt) -> object:
    """A size as torch writes it in a stride, where it may stand as `max(1, size)`."""
    if isinstance(size, int):
        return size
    from torch.utils._sympy.functions import Max

    def is_floor(expression: object) -> bool:
        return isinstance(expression, Max) and len(expression.args) == 2 and 1 in expression.args

    return size.node.expr.replace(is_floor, lambda e: next(a for a in e.args if a != 1)).expand()


def memory_order(tensor: Tensor) -> tuple[int, ...] | None:
    """The axes longer than 1, outermost first, or None unless the tensor is dense."""
    remaining = [axis for axis, size in enumerate(tensor.shape) if not _equal(size, 1)]
    order: list[int] = []
    covered: int | SymInt = 1
    while remaining:
        wanted = _nonzero(covered)
        fitting = [axis for axis in remaining if _nonzero(tensor.stride(axis)) == wanted]
        if not fitting:
            return None
        order.insert(0, fitting[-1])
        remaining.remove(fitting[-1])
        covered = covered * tensor.size(fitting[-1])
    return tuple(order)


def is_row_major(tensor: Tensor) -> bool:
    order = memory_order(tensor)
    return order is not None and list(order) == sorted(order)


def same_sizes(left: Sequence[int | SymInt], right: Sequence[int | SymInt]) -> bool:
    return len(left) == len(right) and all(map(_equal, left, right))
