"""Runs a variant on CPU memory under Triton's interpreter, with the types that a GPU would see."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime.interpreter import (
    InterpretedFunction,
    InterpreterBuilder,
    TensorHandle,
    interpreter_builder,
)
from triton.runtime.jit import JITFunction

from idxc.dialects.functions import FUNCTIONS
from idxc.runtime.gpu import poll
from idxc.runtime.gpu.kernels import Loaded, through_python
from idxc.runtime.triton.kernels import TritonKernel
from idxc.runtime.triton.variants import Parameter, Variant, load_source

_lock = threading.Lock()  # the interpreter keeps its state in globals


class Kernel(TritonKernel):
    def __init__(self, variant: Variant, device: torch.device) -> None:
        super().__init__(variant, device)
        self.is_built = True

    def builder(self) -> Callable[[], object]:
        return partial(function_of, self.variant)

    def rounds_as(self, other: Kernel) -> bool:
        return "tl.dot(" not in self.variant.source  # NumPy's order follows the tile's shape

    def grid(self, blocks: int) -> tuple[int, int]:
        return blocks, 1

    def load(self) -> Loaded:
        function = function_of(self.variant)

        def run(grid: tuple[int, int], stream: int, words: list[int]) -> None:
            values = list(map(_typed, self.variant.parameters, self.arguments(words)))
            with _lock:
                with _interpreting():
                    function[grid](*values)
                poll(self.device)  # before another thread can take this one's error

        return through_python(run, sum(self.is_passed))


def function_of(variant: Variant) -> Any:
    module = load_source(variant.source, True)
    # The interpreter patches the modules that it finds here, and Triton's functions use `tl.core`.
    vars(module).update(libdevice=_LIBDEVICE, range=_range, core=tl.core)
    return getattr(module, variant.function)


def _typed(parameter: Parameter, argument: int) -> Any:
    if parameter.type == "constexpr":
        return tl.constexpr(parameter.value)
    # A GPU would fault, or read the wrong elements, where the interpreter would not notice.
    assert argument % parameter.divisor == 0, "a launcher broke its promise of alignment"
    kind = tl.str_to_ty(parameter.type, None)
    data = np.array([argument], np.uint64 if kind.is_ptr() else np.int64)
    return tl.tensor(TensorHandle(data, kind), kind)


@cache
def _rewritten(function: Callable[..., Any]) -> Any:
    return InterpretedFunction(function).rewrite()


def _call(callee: Any, *arguments: Any, **named: Any) -> Any:
    return _rewritten(callee.fn)(*arguments, **named)


def _splat(builder: Any, kind: Any, scalar: Any) -> Any:
    return TensorHandle(np.full(kind.shape, scalar.data.reshape(())), kind.scalar)


# In place only during a launch.
_REPAIRS = (
    # Triton's own functions are compiled ones if it was imported before the variable was set.
    (JITFunction, "__call__", _call),
    # The original patches the whole language again at each call, and never undoes it.
    (InterpretedFunction, "__call__", _call),
    # The original gives a comparison of scalars the type of its operands.
    (InterpreterBuilder, "create_splat", _splat),
    # As in a build. The original repeats all integer arithmetic in 64 bits, and ignores the result.
    (interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False)),
)


@contextmanager
def _interpreting() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name, repaired in _REPAIRS:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, repaired)
        with np.errstate(all="ignore"):  # masked lanes may overflow, or divide by zero
            yield


def _range(*bounds: Any) -> range:
    """Triton 3.6 cannot turn its scalars into ints under NumPy 2.4."""
    return range(*(b.handle.data.item() if isinstance(b, tl.tensor) else b for b in bounds))


def _on_blocks(function: Callable[..., Any]) -> Callable[..., Any]:
    def apply(*blocks: Any) -> Any:
        arrays = [block.handle.data for block in blocks]
        data = function(*arrays).astype(arrays[0].dtype, copy=False)
        dtype = blocks[0].dtype
        is_block = any(block.type.is_block() for block in blocks)
        kind = tl.block_type(dtype, list(data.shape)) if is_block else dtype
        return tl.tensor(TensorHandle(data, dtype), kind)

    return apply


# The interpreter has no libdevice, so each function's meaning stands in.
_LIBDEVICE = SimpleNamespace(**{name: _on_blocks(f.meaning) for name, f in FUNCTIONS.items()})
