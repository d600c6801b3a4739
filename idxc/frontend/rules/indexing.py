"""The spellings of gather and scatter. Negative indices wrap only where torch wraps them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from idxc.dialects.dtypes import BOOL, I32, I64, U8
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Shape, format_shape, is_never_negative, product
from idxc.errors import UnsupportedError
from idxc.frontend.rules.masks import positions
from idxc.frontend.rules.registry import Call, OpClass, axis_of, check, rule
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Operand, Term, apply, where

INDEXING = OpClass.INDEXING
MASK_COMPLAINT = "a boolean mask selects a number of elements that depends on data"


def check_index_type(index: Term) -> Term:
    check(index.dtype in (I32, I64), f"an index must be int32 or int64, not {index.dtype}")
    return index


def _vector(x: Term) -> Term:
    return x if x.rank else x.reshape([1])


def _rows(call: Call, x: Term, dim: int, index: Term, wrap: bool = False) -> Selection:
    check(index.rank <= 1, f"the index must be a vector, but has rank {index.rank}")
    rows = _vector(check_index_type(index))
    return Selection.along(_vector(x).shape, axis_of(dim, x.rank), rows, call.origin, wrap)


def _row_updates(rows: Selection, source: Term) -> Term:
    source = _vector(source)
    fits = source.rank == len(rows.frame) and not any(
        isinstance(a - b, int) and a != b for a, b in zip(source.shape, rows.frame, strict=True)
    )
    wanted, got = format_shape(rows.frame), format_shape(source.shape)
    check(fits, f"the source must have the shape {wanted}, but has {got}")
    return source


@rule("index_select", INDEXING)
def index_select(call: Call, x: Term, dim: int, index: Term) -> Term:
    count = product(index.shape)
    is_one = count == 1 or not isinstance(count, int)  # Otherwise it is tested at run time.
    check(x.rank or is_one, "a scalar can be indexed by only one value")
    return _rows(call, x, dim, index).gather(_vector(x)).reshape(call.shape)


@rule("index_add", INDEXING)
def index_add(call: Call, x: Term, dim: int, index: Term, source: Term, alpha: Operand) -> Term:
    rows = _rows(call, x, dim, index)
    if alpha != 1:
        x, source = x.widened(), source.widened()
        source = source * source.filled(alpha)
    return rows.scatter("add", _vector(x), _row_updates(rows, source)).reshape(x.shape)


@rule("index_copy", INDEXING)
def index_copy(call: Call, x: Term, dim: int, index: Term, source: Term) -> Term:
    rows = _rows(call, x, dim, index)
    return rows.scatter("last", _vector(x), _row_updates(rows, source)).reshape(x.shape)


@rule("index_fill.int_Scalar index_fill.int_Tensor", INDEXING)
def index_fill(call: Call, x: Term, dim: int, index: Term, value: Operand) -> Term:
    rows = _rows(call, x, dim, index, wrap=True)
    return rows.scatter("last", _vector(x), call.full(value, ())).reshape(x.shape)


@rule("index_reduce", INDEXING)
def index_reduce(
    call: Call, x: Term, dim: int, index: Term, source: Term, name: str, include_self: bool
) -> Term:
    rows = _rows(call, x, dim, index)
    return rows.reduce(name, _vector(x), _row_updates(rows, source), include_self).reshape(x.shape)


def _check_covers(what: str, tensor: Term, index: Term, but: int | None = None) -> None:
    fits = tensor.rank == index.rank and not any(
        axis != but and is_never_negative(index.shape[axis] - tensor.shape[axis] - 1)
        for axis in range(index.rank)
    )
    shapes = f"{format_shape(index.shape)} does not fit in {what} of {format_shape(tensor.shape)}"
    check(fits, f"an index of the shape {shapes}")


def _elements(call: Call, x: Term, dim: int, index: Term) -> Selection:
    axis, index = axis_of(dim, x.rank), _vector(check_index_type(index))
    _check_covers("a tensor", _vector(x), index, but=axis)
    return Selection.per_element(axis, index, call.origin)


@rule("gather", INDEXING)
def gather(call: Call, x: Term, dim: int, index: Term, sparse_grad: bool) -> Term:
    if 0 in index.shape:
        return call.full(0)
    return _elements(call, x, dim, index).gather(_vector(x)).reshape(call.shape)


@rule("scatter_reduce.two", INDEXING)
def scatter_reduce(
    call: Call, x: Term, dim: int, index: Term, src: Term, name: str, include_self: bool = True
) -> Term:
    if 0 in index.shape:
        return x
    elements, src = _elements(call, x, dim, index), _vector(src)
    _check_covers("a source", src, _vector(index))
    for axis, length in enumerate(elements.frame):
        src = src.slice(axis, 0, length)
    if name == "last":
        return elements.scatter(name, _vector(x), src).reshape(x.shape)
    return elements.reduce(name, _vector(x), src, include_self).reshape(x.shape)


@rule("scatter_add", INDEXING)
def scatter_add(call: Call, x: Term, dim: int, index: Term, src: Term) -> Term:
    return scatter_reduce(call, x, dim, index, src, "sum")


@rule("scatter.src scatter.reduce", INDEXING)
def scatter(call: Call, x: Term, dim: int, index: Term, src: Term, name: str = "last") -> Term:
    return scatter_reduce(
        call, x, dim, index, src, {"add": "sum", "multiply": "prod"}.get(name, name)
    )


@rule("scatter.value scatter.value_reduce", INDEXING)
def scatter_value(call: Call, x: Term, dim: int, index: Term, value: Operand, *name: str) -> Term:
    return scatter(call, x, dim, index, call.full(value, index.shape), *name)


def _is_mask(index: Term | None) -> bool:
    return index is not None and index.dtype in (BOOL, U8)


def _unmasked(
    call: Call, x: Term, indices: Sequence[Term | None], rows: Shape
) -> list[Term | None]:
    """With each mask as its positions. `rows` is the shape of what is read or written."""
    if not call.symbols.can_bind:
        raise UnsupportedError(MASK_COMPLAINT)
    spans = [index.rank if index and _is_mask(index) else 1 for index in indices]
    starts = [sum(spans[:k]) for k in range(len(spans))]
    given = [k for k, index in enumerate(indices) if index]
    # As in `Selection.advanced`, indices that are not adjacent put their axes first.
    is_adjacent = given[-1] - given[0] + 1 == len(given)
    after = x.rank - sum(spans[k] for k in given) - starts[given[0]] * is_adjacent
    lengths = [index.shape[-1] for index in indices if index and index.rank and not _is_mask(index)]
    count = next((n for n in (*rows[::-1][after : after + 1], *lengths) if n != 1), None)
    found: list[Term | None] = []
    for start, index in zip(starts, indices, strict=True):
        if index and _is_mask(index):
            found += positions(call, index.expand(x.shape[start : start + index.rank]), count)
        else:
            found.append(index)
    return found


def _advanced(call: Call, x: Term, indices: Sequence[Term | None], rows: Shape) -> Selection:
    if any(map(_is_mask, indices)):
        indices = _unmasked(call, x, indices, rows)
    checked = [index and check_index_type(index) for index in indices]
    return Selection.advanced(x.shape, checked, call.origin, wrap=True).in_order()


@rule("index.Tensor _unsafe_index.Tensor", INDEXING)
def index(call: Call, x: Term, indices: Sequence[Term | None]) -> Term:
    return _advanced(call, x, indices, call.shape).gather(x)


@rule("index_put _index_put_impl _unsafe_index_put", INDEXING)
def index_put(
    call: Call, x: Term, indices: Sequence[Term | None], values: Term, accumulate: bool, *_: Any
) -> Term:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    is_masked = len(given) == 1 and _is_mask(given[0][1])
    if is_masked and (put := _masked_put(x, *given[0], values, accumulate)):
        return put
    selection = _advanced(call, x, indices, values.shape)
    while values.rank > len(selection.frame) and values.shape[0] == 1:
        values = values.at(0, 0)
    return selection.scatter("add" if accumulate else "last", x, values)


def _masked_put(x: Term, axis: int, mask: Term, values: Term, accumulate: bool) -> Term | None:
    """`x[mask] = values` needs no count where every selected position gets the same values."""
    trailing = x.rank - axis - mask.rank
    shape = (1,) * (axis + 1 + trailing - values.rank) + values.shape
    position = len(shape) - trailing - 1
    if shape[position] != 1:
        return None
    values = values.reshape(replaced(shape, position, *[1] * mask.rank)[-x.rank :]).to(x.dtype)
    chosen = mask.to(BOOL).reshape(mask.shape + (1,) * trailing)
    return where(chosen, x + values if accumulate else values, x)


def _clamped(x: Term, indices: Sequence[Term | None]) -> list[Term | None]:
    return [
        index and apply("maximum", apply("minimum", index, size - 1), -size)
        for index, size in zip(indices, x.shape, strict=False)
    ]


@rule("_unsafe_masked_index", INDEXING)
def masked_index(
    call: Call, x: Term, mask: Term, indices: Sequence[Term | None], fill: Any
) -> Term:
    if 0 in x.shape:
        return call.full(fill)
    return where(mask, index(call, x, _clamped(x, indices)), fill)


@rule("_unsafe_masked_index_put_accumulate", INDEXING)
def masked_index_put(
    call: Call, x: Term, mask: Term, indices: Sequence[Term | None], values: Term
) -> Term:
    if 0 in x.shape:
        return x
    return index_put(call, x, _clamped(x, indices), where(mask, values, 0), True)


def _flat(call: Call, x: Term, index: Term) -> Selection:
    return Selection.along((product(x.shape),), 0, check_index_type(index), call.origin, wrap=True)


@rule("take", INDEXING)
def take(call: Call, x: Term, index: Term) -> Term:
    return _flat(call, x, index).gather(x.flatten())


@rule("put", INDEXING)
def put(call: Call, x: Term, index: Term, source: Term, accumulate: bool) -> Term:
    kind = "add" if accumulate else "last"
    return (
        _flat(call, x, index)
        .scatter(kind, x.flatten(), source.reshape(index.shape))
        .reshape(x.shape)
    )


@rule("flip prims::rev", INDEXING)
def flip(call: Call, x: Term, dims: Sequence[int]) -> Term:
    for axis in {axis_of(dim, x.rank) for dim in dims} & set(x.axes):
        backwards = apply("sub", x.shape[axis] - 1, call.iota([x.shape[axis]], 0))
        x = Selection.along(x.shape, axis, backwards, call.origin).gather(x)
    return x
