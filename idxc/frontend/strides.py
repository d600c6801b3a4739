"""How a tensor lies in memory, which decides how it crosses the edge of a function."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true


def _stand_in(number: int | torch.SymInt) -> int:
    """Strides are products of sizes, so any value for each symbol orders and compares them."""
    if isinstance(number, int):
        return number
    expr = number.node.expr
    return int(expr.subs(dict.fromkeys(expr.free_symbols, 64)))


def _stride(tensor: torch.Tensor, axis: int) -> int:
    return _stand_in(tensor.stride(axis))


def repeated_axes(tensor: torch.Tensor) -> list[int]:
    """The axes of stride 0, where there is surely a first element to read."""
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if _stride(tensor, axis) == 0 and statically_known_true(size > 1)
    ]


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the largest stride to the smallest. Those with no say keep their places."""
    strides = {
        axis: stride
        for axis, size in enumerate(tensor.shape)
        if (stride := _stride(tensor, axis)) != 0 and not statically_known_true(size <= 1)
    }
    ordered = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in strides else axis for axis in range(tensor.dim()))


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill their memory, in some order, with no gap and no repeat."""
    covered = 1
    for axis in reversed(memory_order(tensor)):
        size = _stand_in(tensor.shape[axis])
        if size != 1 and _stride(tensor, axis) != covered:
            return False
        covered *= max(size, 1)
    return True


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))
