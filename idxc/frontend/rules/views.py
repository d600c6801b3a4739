"""Views, copies, slices and the assignments to slices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim, Size
from idxc.errors import UnsupportedError
from idxc.frontend.rules.registry import Call, OpClass, axis_of, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Operand, Term, apply, concat, where

VIEW, ELEMENTWISE = OpClass.VIEW, OpClass.ELEMENTWISE


@rule("alias clone lift_fresh lift_fresh_copy expand prims::view_of prims::clone", VIEW)
def same(call: Call, x: Term, *_: Any) -> Term:
    return x


@rule("detach", VIEW)
def detach(call: Call, x: Term) -> Term:
    return x.detached()


@rule(
    "view _unsafe_view _reshape_alias unsqueeze squeeze squeeze.dim squeeze.dims"
    " prims::squeeze prims::reshape prims::split_dim prims::collapse_view",
    VIEW,
)
def reshape(call: Call, x: Term, *_: Any) -> Term:
    return x.reshape(call.shape)


@rule("prims::broadcast_in_dim", VIEW)
def broadcast_in_dim(call: Call, x: Term, shape: Any, axes: Sequence[int]) -> Term:
    return x.reshape([x.shape[axes.index(a)] if a in axes else 1 for a in range(len(shape))])


@rule("permute prims::transpose", VIEW)
def permute(call: Call, x: Term, dims: Sequence[int]) -> Term:
    return x.permute([axis_of(dim, x.rank) for dim in dims])


@rule("t transpose.int", VIEW)
def transpose(call: Call, x: Term, first: int = 0, second: int = -1) -> Term:
    a, b = axis_of(first, x.rank), axis_of(second, x.rank)
    return x.permute([{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


def _wrapped(position: Any, size: Any) -> Any:
    if guard_or_false(position >= 0):
        return position
    if guard_or_false(position < 0):
        return position + size
    raise UnsupportedError("the sign of a position depends on data")


def _clamped(call: Call, position: Any, size: Any) -> Term:
    """An end of a Python slice, of which only the data tells where it falls."""
    place, length = call.symbols.integer(position), call.symbols.integer(size)
    return apply("minimum", apply("maximum", where(place < 0, place + length, place), 0), length)


def _start(call: Call, start: Any, size: Any) -> Dim:
    """Where a Python slice starts. The arguments are torch's, which knows most about them."""
    is_open = start is not None and call.symbols.is_from_data([start, size])
    if is_open and not (guard_or_false(start >= 0) and guard_or_false(start <= size)):
        return call.symbols.bind(_clamped(call, start, size), None, call.origin)
    start = _wrapped(0 if start is None else start, size)
    if not guard_or_false(start >= 0):
        start = 0 if guard_or_false(start < 0) else torch.sym_max(start, 0)
    if not guard_or_false(start <= size):
        start = size if guard_or_false(start > size) else torch.sym_min(start, size)
    return call.symbols.dim(start)


def _step(step: Any) -> int:
    if not isinstance(step, int):
        raise UnsupportedError("the step of a slice is not a constant")
    return step


@rule("slice.Tensor", VIEW)
def slice_(call: Call, x: Term, dim: int, start: Any, end: Any, step: Any) -> Term:
    axis = axis_of(dim, x.rank)
    size, (start, end) = call.fakes[0].shape[axis], call.fakes[2:4]
    first, length = _start(call, start, size), call.shape[axis]
    is_new = isinstance(length, Size) and length.name and length not in call.symbols.bound
    if is_new and call.symbols.is_from_data([start, end, size]):
        stop = _clamped(call, size if end is None else end, size)
        span = stop - _clamped(call, 0 if start is None else start, size)
        count = apply("floordiv", apply("maximum", span, 0) + (_step(step) - 1), step)
        call.symbols.bind(count, length, call.origin)
    return x.slice(axis, first, call.shape[axis], _step(step))


@rule("slice_scatter", ELEMENTWISE)
def slice_scatter(call: Call, x: Term, src: Term, dim: int, start: Any, _: Any, step: Any) -> Term:
    axis = axis_of(dim, x.rank)
    return x.updated(src, axis, _start(call, call.fakes[3], call.fakes[0].shape[axis]), _step(step))


@rule("slice_backward", ELEMENTWISE)
def slice_backward(call: Call, grad: Term, _: Any, dim: int, *window: Any) -> Term:
    axis = axis_of(dim, grad.rank)
    first = _start(call, call.fakes[3], call.fakes[1][axis])
    return call.full(0).updated(grad, axis, first, _step(window[2]))


def _row(call: Call, table: Term, axis: int, index: Term) -> Selection:
    return Selection.along(table.shape, axis, index, call.origin, wrap=True)


@rule("select.int", VIEW)
def select(call: Call, x: Term, dim: int, index: Operand) -> Term:
    axis = axis_of(dim, x.rank)
    if isinstance(index, Term):
        return _row(call, x, axis, index).gather(x)
    return x.at(axis, call.symbols.dim(_wrapped(call.fakes[2], call.fakes[0].shape[axis])))


def _set_row(call: Call, x: Term, row: Term, axis: int, index: Operand, size: Any) -> Term:
    if isinstance(index, Term):
        return _row(call, x, axis, index).scatter("last", x, row.to(x.dtype))
    return x.updated(row.unsqueeze(axis), axis, call.symbols.dim(_wrapped(call.fakes[3], size)))


@rule("select_scatter", ELEMENTWISE)
def select_scatter(call: Call, x: Term, src: Term, dim: int, index: Operand) -> Term:
    axis = axis_of(dim, x.rank)
    return _set_row(call, x, src, axis, index, call.fakes[0].shape[axis])


@rule("select_backward", ELEMENTWISE)
def select_backward(call: Call, grad: Term, _: Any, dim: int, index: Operand) -> Term:
    axis = axis_of(dim, len(call.shape))
    return _set_row(call, call.full(0), grad, axis, index, call.fakes[1][axis])


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes", VIEW)
def split(call: Call, x: Term, sizes: Any, dim: int) -> list[Term]:
    axis, pieces = axis_of(dim, x.rank), []
    start: Dim = 0
    for shape in call.shapes:
        pieces.append(x.slice(axis, start, shape[axis]))
        start += shape[axis]
    return pieces


@rule("unbind.int", VIEW)
def unbind(call: Call, x: Term, dim: int) -> list[Term]:
    return [x.at(axis_of(dim, x.rank), position) for position in range(len(call.shapes))]


@rule("cat prims::cat", ELEMENTWISE)
def cat(call: Call, pieces: Sequence[Term], dim: int) -> Term:
    # Torch skips empty vectors, whatever the rank of the others.
    kept = [piece.to(call.dtype) for piece in pieces if piece.shape != (0,)]
    return concat(kept, axis_of(dim, len(call.shape))) if kept else call.full(0)


@rule("stack", ELEMENTWISE)
def stack(call: Call, pieces: Sequence[Term], dim: int) -> Term:
    axis = axis_of(dim, len(call.shape))
    return concat([piece.to(call.dtype).unsqueeze(axis) for piece in pieces], axis)


@rule("copy", ELEMENTWISE, reads_first=False)
def copy(call: Call, _: Term, src: Term, *__: Any) -> Term:
    return src


@rule("repeat", ELEMENTWISE)
def repeat(call: Call, x: Term, counts: Sequence[Dim]) -> Term:
    dims = (1,) * (len(counts) - x.rank) + x.shape
    spaced = x.reshape([size for dim in dims for size in (1, dim)])
    tiled = spaced.expand([size for pair in zip(counts, dims, strict=True) for size in pair])
    return tiled.reshape(call.shape)


@rule("constant_pad_nd", ELEMENTWISE)
def constant_pad(call: Call, x: Term, pads: Sequence[Dim], value: Operand) -> Term:
    for number in range(len(pads) // 2):
        axis = x.rank - 1 - number
        before, after = (
            pad if guard_or_false(call.fakes[1][2 * number + side] < 0) else 0
            for side, pad in enumerate(pads[2 * number : 2 * number + 2])
        )
        x = x.slice(axis, -before, x.shape[axis] + before + after)
        padded = call.full(value, replaced(x.shape, axis, call.shape[axis]))
        x = padded.updated(x, axis, pads[2 * number] - before)
    return x


def _diagonal(call: Call, table: Term, length: Dim, offset: int, *dims: int) -> Selection:
    first, second = (axis_of(dim, table.rank) for dim in dims)
    others = [axis for axis in range(table.rank) if axis not in (first, second)]
    frame = (*(table.shape[axis] for axis in others), length)
    position = call.iota(frame, len(others))
    indices = {first: position + max(-offset, 0), second: position + max(offset, 0)}
    return Selection(frame, indices, {a: k for k, a in enumerate(others)}, call.origin)


@rule("diagonal", OpClass.OTHER)
def diagonal(call: Call, x: Term, *options: int) -> Term:
    return _diagonal(call, x, call.shape[-1], *options).gather(x)


@rule("diagonal_scatter", OpClass.OTHER)
def diagonal_scatter(call: Call, x: Term, src: Term, *options: int) -> Term:
    return _diagonal(call, x, src.shape[-1], *options).scatter("last", x, src.to(x.dtype))


@rule("diagonal_backward", OpClass.OTHER)
def diagonal_backward(call: Call, grad: Term, _: Any, *options: int) -> Term:
    return diagonal_scatter(call, call.full(0), grad, *options)


@rule("alias_copy", OpClass.VIEW)
def alias_copy(call: Call, x: Term) -> Term:
    """Unlike `clone`, it is really written, with its axes in this order."""
    return apply("stored", x)
