"""`grid_sample`, as one gather of each point's corners and their weighted sum."""

from __future__ import annotations

import torch
from torch import Tensor

_CUBIC = -0.75  # Keys's parameter, as torch has it
_stored = torch.alias_copy  # which no kernel computes again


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
    # Points are the last axis, and each axis of the image adds one of taps at the front.
    positions = _stored(grid.flatten(1, -2).permute(2, 0, 1))
    place = torch.arange(batch, device=grid.device)[:, None]
    weight, is_inside = grid.new_ones(()), grid.new_ones((), dtype=torch.bool)
    for axis, size in enumerate(sizes):
        position = positions[len(sizes) - 1 - axis]
        taps, shares = _taps(position, size, mode, padding_mode, bool(align_corners))
        taps, shares = (_stored(t)[(slice(None), *[None] * axis)] for t in (taps, shares))
        fits = (taps >= 0) & (taps < size)
        place = place * size + torch.where(fits, taps, 0).long()
        weight, is_inside = weight * shares, is_inside & fits
    # With the channels last a corner is one row. What lies outside reads a row of zeros.
    rows = input.flatten(2).mT.flatten(0, 1)
    table = _stored(torch.cat([rows, rows.new_zeros(1, channels)]))
    place = torch.where(is_inside, place, rows.shape[0])
    place, weight = (_stored(t.flatten(0, -3)).permute(1, 2, 0) for t in (place, weight))
    sums = (torch.embedding(table, place) * weight[..., None]).sum(2)
    return _stored(sums).mT.contiguous().view(batch, channels, *points)


def _taps(x: Tensor, size: int, mode: str, padding: str, aligned: bool) -> tuple[Tensor, Tensor]:
    """The pixels that each coordinate reads, along a new first axis, and their weights."""
    x = ((x + 1) * ((size - 1) / 2) if aligned else (x + 1) * (size / 2) - 0.5)[None]
    if mode == "nearest":
        # The gradient by the grid is zeros, and not absent.
        weight = torch.where(torch.zeros_like(x, dtype=torch.bool), x, 1)
        return _padded(x, size, padding, aligned).detach().round(), weight
    x = _padded(x, size, padding, aligned) if mode == "bilinear" else x
    low = x.detach().floor()
    first, last = (0, 1) if mode == "bilinear" else (-1, 2)
    steps, past = (
        torch.arange(first, last + 1, dtype=x.dtype, device=x.device)[:, None, None],
        x - low,
    )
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
