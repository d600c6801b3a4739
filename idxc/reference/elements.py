"""Arithmetic on arrays, for tensor ops and kernel bodies alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from idxc.dialects.dtypes import BF16, DType
from idxc.dialects.functions import COMBINERS, FUNCTIONS
from idxc.errors import failed_check

Array: TypeAlias = NDArray[Any]


def storage_type(dtype: DType) -> np.dtype[Any]:
    """The NumPy type of the arrays that hold `dtype`."""
    return np.dtype("float32" if dtype == BF16 else dtype.torch_name)


def convert(values: ArrayLike, dtype: DType) -> Array:
    """What `idx.cast` does. Like torch, it reaches a half type by way of f32."""
    array = np.asarray(values)
    with np.errstate(all="ignore"):
        if dtype.is_half:
            array = array.astype(np.float32)
        elif dtype.is_integer and array.dtype.kind == "f":
            array = array.astype(np.int64)
        if dtype != BF16:
            return array.astype(storage_type(dtype), copy=False)
        bits = array.view(np.uint32)
        nearest_even = np.asarray((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000, np.uint32)
        return np.where(np.isnan(array), array, nearest_even.view(np.float32))


def widen(array: Array) -> Array:
    return array.astype(np.float64) if array.dtype.kind == "f" else array


def apply(function: str, inputs: Sequence[Array], dtype: DType) -> Array:
    return convert(FUNCTIONS[function].meaning(*map(widen, inputs)), dtype)


def _combiner(kind: str) -> np.ufunc:
    return cast(np.ufunc, FUNCTIONS[COMBINERS[kind]].meaning)


def reduce(kind: str, values: Array, axes: Sequence[int], dtype: DType) -> Array:
    """Reduce `axes` to length 1. `last` takes one axis."""
    if kind == "last":
        [axis] = axes
        if values.shape[axis]:
            return np.take(values, [-1], axis)
        kind = "add"  # which has the same identity
    total = _combiner(kind).reduce(
        widen(values), tuple(axes), keepdims=True, initial=dtype.identity(kind)
    )
    return convert(total, dtype)


def scatter(
    kind: str, base: Array, index: Array, updates: Array, axis: int, dtype: DType | None
) -> Array:
    """`base`, with slice e of `updates` along `axis` combined into slice `index[e]`. With no type
    to round to, floats stay in float64.
    """
    result = np.array(widen(base))
    rows, entries = np.moveaxis(result, axis, 0), np.moveaxis(widen(updates), axis, 0)
    if kind == "last":
        winners = np.full(len(rows), -1)
        np.maximum.at(winners, index, np.arange(len(index)))
        rows[winners >= 0] = entries[winners[winners >= 0]]
    else:
        _combiner(kind).at(rows, index, entries)
    return result if dtype is None else convert(result, dtype)


def check_index(
    index: Array, bound: int, wrap: bool, origin: str, guard: Array | None = None
) -> Array:
    """What `idx.check_index` does."""
    index = index.astype(np.int64)
    is_bad = (index < (-bound if wrap else 0)) | (index >= bound)
    if guard is not None:
        index, is_bad = np.where(guard, index, 0), is_bad & guard
    if is_bad.any():
        raise failed_check(origin, int(index[is_bad][0]), bound)
    return np.where(index < 0, index + bound, index)
