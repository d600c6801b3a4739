"""Traces a frame once for sizes of 0, 1 and more, which Dynamo would compile apart.

Torch then takes a size to be neither 0 nor 1 wherever that changes only strides, and guards on the
others. The few ops that it gets wrong so are for the backend to guard.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sympy

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.frames import History
from idxc.torch_private.dynamo.patch import replacing

# It is tried once a frame is compiled for this many choices of small sizes.
CHOICES_APART = 3
_FREE = "do_not_specialize_zero_one"
_traces: list[None] = []  # Dynamo's lock guards it.


class CompileApart(Exception):
    """A backend raises it to have the frame traced again, with sizes of 0 and 1 as constants."""


def is_trying_any_size() -> bool:
    return bool(_traces)


def is_worth_trying(history: History) -> bool:
    return len(history.compilations) >= CHOICES_APART


@contextmanager
def tracing_for_any_size(history: History) -> Iterator[None]:
    with (
        replacing("symbol_for", _freeing_small_axes(history, names.symbol_for)),
        replacing("strides_of", _as_when_empty(names.strides_of)),
        names.shape_config.patch(backed_size_oblivious=True, use_duck_shape=False),
    ):
        _traces.append(None)
        try:
            yield
        finally:
            _traces.pop()


def _was_small(history: History, source: Any) -> bool:
    return (getattr(source, "base", None), getattr(source, "idx", None)) in history.small_axes


def _freeing_small_axes(history: History, original: Callable[..., Any]) -> Callable[..., Any]:
    """An axis that has never been small is still known to have at least 2, and guarded on that."""

    def symbol_for(env: Any, value: Any, source: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get(_FREE) and kwargs.get("positive", True):  # as for a tensor's size
            if value in (0, 1) or _was_small(history, source):
                with replacing("make_symbol", _allowing_zero(names.make_symbol)):
                    return original(env, value, source, *args, **kwargs)
            kwargs[_FREE] = False
        return original(env, value, source, *args, **kwargs)

    return symbol_for


def _allowing_zero(original: Callable[..., Any]) -> Callable[..., Any]:
    """Torch still tells SymPy that a size is positive, so that `n == 0` would fold to false."""

    def make_symbol(*args: Any, positive: bool | None = None, **facts: Any) -> Any:
        return original(*args, **facts, **{"nonnegative": True} if positive else {})

    return make_symbol


def _as_when_empty(original: Callable[..., Any]) -> Callable[..., Any]:
    """A contiguous tensor's strides count an empty axis as 1, and its guards have to allow that."""

    def strides_of(
        env: Any, source: Any, size: Any, ex_size: Any, ex_stride: Any, *others: Any
    ) -> Any:
        if list(ex_stride) == _contiguous(ex_size, max):
            return [*map(sympy.sympify, _contiguous(size, names.Max))]
        return original(env, source, size, ex_size, ex_stride, *others)

    return strides_of


def _contiguous(sizes: Sequence[Any], larger: Callable[[Any, Any], Any]) -> list[Any]:
    strides = [1] * len(sizes)
    for axis in reversed(range(1, len(sizes))):
        strides[axis - 1] = strides[axis] * larger(1, sizes[axis])
    return strides


def probe() -> bool:
    size = _allowing_zero(names.make_symbol)(names.SIZE_SYMBOL, 0, positive=True, integer=True)
    settings = names.shape_config.backed_size_oblivious, names.shape_config.use_duck_shape
    parameters = names.strides_of.__code__.co_varnames[2:5]
    is_as_known = parameters == ("size", "ex_size", "ex_stride") and set(settings) <= {True, False}
    is_as_known &= {_FREE, "positive"} <= set(inspect.signature(names.symbol_for).parameters)
    return is_as_known and size.is_nonnegative and not size.is_positive
