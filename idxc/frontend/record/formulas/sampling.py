"""`grid_sample`, as one gather of each point's corners and their weighted sum."""

from __future__ import annotations

import torch
from torch import Tensor

_CUBIC = -0.75  # Keys's parameter, as torch has it


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor | None:
    if input.dtype not in (torch.float32, torch.float64) or grid.dtype != input.dtype:
        return None
    (batch, channels, *sizes), points = input.shape, grid.shape[1:-1]
    places, weights, inside = [], [], []
    for axis, size in enumerate(sizes):
        position = grid.flatten(1, -2)[..., len(sizes) - 1 - axis]
        taps, weight = _taps(position, size, mode, padding_mode, bool(align_corners))
        # Each axis of the image gets an axis of taps.
        shape = [batch, *(taps.shape[1] if k == axis else 1 for k in range(len(sizes))), -1]
        shape[-1] = position.shape[1]
        inside.append(((taps >= 0) & (taps < size)).view(shape))
        places.append(torch.where(inside[-1], taps.view(shape), 0).long())
        weights.append(weight.view(shape))
    place, weight, is_inside = places[0], weights[0], inside[0]
    for axis in range(1, len(sizes)):
        place = place * sizes[axis] + places[axis]
        weight, is_inside = weight * weights[axis], is_inside & inside[axis]
    place, weight, is_inside = (t.flatten(1, -2)[:, None] for t in (place, weight, is_inside))
    index = place.flatten(2).expand(-1, channels, -1)
    corners = input.flatten(2).gather(2, index).unflatten(2, place.shape[2:])
    sums = (torch.where(is_inside, corners, 0) * weight).sum(2)
    return sums.contiguous().view(batch, channels, *points)


def _taps(x: Tensor, size: int, mode: str, padding: str, aligned: bool) -> tuple[Tensor, Tensor]:
    """The pixels that each coordinate reads, along a second axis, and their weights."""
    x = ((x + 1) * ((size - 1) / 2) if aligned else (x + 1) * (size / 2) - 0.5)[:, None]
    if mode == "nearest":
        # The gradient by the grid is zeros, and not absent.
        weight = torch.where(torch.zeros_like(x, dtype=torch.bool), x, 1)
        return _padded(x, size, padding, aligned).detach().round(), weight
    x = _padded(x, size, padding, aligned) if mode == "bilinear" else x
    low = x.detach().floor()
    first, last = (0, 1) if mode == "bilinear" else (-1, 2)
    steps, past = torch.arange(first, last + 1, dtype=x.dtype, device=x.device)[:, None], x - low
    gap = torch.where(steps > 0, steps - past, past - steps)
    if mode == "bilinear":
        return low + steps, torch.where(steps > 0, past, 1 - past)
    near = ((_CUBIC + 2) * gap - (_CUBIC + 3)) * gap * gap + 1
    far = _CUBIC * (((gap - 5) * gap + 8) * gap - 4)
    is_near = (steps == 0) | (steps == 1)
    return _padded(low + steps, size, padding, aligned), torch.where(is_near, near, far)


def _padded(x: Tensor, size: int, padding: str, aligned: bool) -> Tensor:
    if padding == "zeros":
        return x
    if padding == "reflection":
        start, span = (0, torch.sym_max(size - 1, 1)) if aligned else (-0.5, size)
        x = (x - start).abs()
        turns = (x.detach() / span).floor()
        rest = x - turns * span
        x = torch.where(turns % 2 == 0, rest, span - rest) + start
    # On the border itself the slope is 0, which `clamp` would not give.
    return torch.where(x > 0, torch.where(x < size - 1, x, x.new_full((), size - 1)), 0)
