"""Views as offsets and strides, worked out at compile time."""

from __future__ import annotations

from dataclasses import replace

from idxc.dialects.shapes import BroadcastOp, PermuteOp, SliceOp, ViewOp, replaced
from idxc.dialects.sizes import Dim, Shape, dense_strides, product
from idxc.program.artifact import View


def whole(buffer: int, shape: Shape) -> View:
    return View(buffer, 0, shape, dense_strides(shape))


def window(view: View, axis: int, start: Dim, length: Dim, step: int = 1) -> View:
    stride = view.strides[axis]
    shape, strides = replaced(view.shape, axis, length), replaced(view.strides, axis, stride * step)
    return View(view.buffer, view.offset + start * stride, shape, strides)


def view_after(op: ViewOp, view: View) -> View | None:
    """None for a reshape that these strides are not known to allow."""
    if isinstance(op, PermuteOp):
        return replace(view, shape=op.shape, strides=tuple(view.strides[a] for a in op.order))
    if isinstance(op, BroadcastOp):
        old = iter(view.strides)
        strides = tuple(0 if axis in op.axes else next(old) for axis in range(len(op.shape)))
        return replace(view, shape=op.shape, strides=strides)
    if isinstance(op, SliceOp):
        return window(view, op.axis, op.start, op.shape[op.axis], op.step)
    return _reshaped(view, op.shape)


def _reshaped(view: View, shape: Shape) -> View | None:
    if 0 in shape:
        return replace(view, shape=shape, strides=dense_strides(shape))
    # The old axes, innermost last, with those that follow one another in memory merged.
    runs: list[tuple[Dim, Dim]] = []
    for dim, stride in zip(view.shape, view.strides, strict=True):
        if dim != 1:
            merges = bool(runs) and runs[-1][1] == dim * stride
            runs.append((runs.pop()[0] * dim if merges else dim, stride))
    strides: list[Dim] = []
    taken: list[Dim] = []
    for dim in reversed(shape):
        if not runs:
            strides.insert(0, 1)
            continue
        strides.insert(0, runs[-1][1] * product(taken))
        taken.append(dim)
        if product(taken) == runs[-1][0]:
            runs.pop()
            taken.clear()
    return None if runs else replace(view, shape=shape, strides=tuple(strides))
