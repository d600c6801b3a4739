"""Counts idxc's functions from their IR, as `explain` does, and runs no kernel.

The front end, the derivatives and every pass are the real ones. A later size may depend on an
integer result, so the reference interpreter computes those. Every float result is a constant.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc import reference
from idxc.autodiff.functions import restrict, results_of
from idxc.bench.counts.tally import TALLY, Seen
from idxc.dialects.sizes import substitute
from idxc.dialects.types import dtype_of, is_tensor
from idxc.jit.compiled import load_function, load_kernels
from idxc.program.artifact import PlanSlot, SizeSlot, Slot, TensorSlot, bound_sizes, dims_of
from idxc.report import gpu_steps
from idxc.report.work import Index, Work, works_of
from idxc.runtime.autograd import Run
from idxc.runtime.gpu import Plan, occupied
from idxc.runtime.gpu.plans import sort_keys
from idxc.targets import HOST, Target
from idxc.torch_private import version_of

_FLOAT = 0.01


class _Plan(NamedTuple):
    entries: int
    segments: int


@dataclass
class _Kept:
    index: Tensor  # so that no other tensor gets its address
    version: int


_kept: dict[Hashable, _Kept] = {}


def install() -> None:
    os.environ["IDXC_CACHE_PROGRAMS"] = "0"  # A program from the cache would really run.
    _replace(load_kernels, partial(_load_kernels, load_kernels))
    _replace(load_function, partial(_load_function, load_function))
    _replace(occupied.occupied, _count_occupied)


def forget_plans() -> None:
    _kept.clear()


def _replace(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    for name, module in list(sys.modules.items()):
        is_user = name.startswith("idxc.") and name != __name__
        if is_user and vars(module).get(function.__name__) is function:
            setattr(module, function.__name__, replacement)


def _load_kernels(real: Callable[..., Run], module: ModuleOp, target: Target) -> Run:
    if target.architecture is HOST:
        return real(module, target)
    [work] = works_of(module, target)
    return partial(_count_call, work)


def _count_call(work: Work, *given: Any, donated: Sequence[Any] | None = None) -> tuple[Any, ...]:
    function, arguments = work.function, given or tuple(donated or ())
    sizes = bound_sizes(zip(function.arguments, map(_dims, arguments), strict=True))
    strides = {k: value.stride() for k, value in enumerate(arguments) if isinstance(value, Tensor)}
    pairs = zip(function.arguments, arguments, strict=True)
    tensors = {slot.buffer: value for slot, value in pairs if isinstance(slot, TensorSlot)}

    def result(slot: Slot) -> Any:
        dims: list[Any] = [substitute(dim, sizes) for dim in dims_of(slot)]
        if isinstance(slot, SizeSlot | PlanSlot):
            return dims[0] if isinstance(slot, SizeSlot) else _Plan(*dims)
        if slot.buffer not in tensors:
            value, dtype = _FLOAT * slot.dtype.is_float, getattr(torch, slot.dtype.torch_name)
            tensors[slot.buffer] = torch.full(dims, value, dtype=dtype)
        return tensors[slot.buffer]

    with TALLY.seeing(Seen.NONE):
        results = tuple(map(result, function.results))
        cost = work.cost(sizes, strides, lambda index: _is_kept(index, tensors.get(index.buffer)))
    TALLY.add(f"idxc {function.name}", cost)
    return results


def _dims(argument: Any) -> Sequence[int]:
    if isinstance(argument, Tensor):
        return argument.shape
    return (argument,) if isinstance(argument, int) else (argument.entries, argument.segments)


def _is_kept(index: Index, tensor: Tensor | None) -> bool:
    """As a GPU's plan cache does, it knows an index by its place in memory and its version."""
    if tensor is None:
        return False
    address = tensor.data_ptr() + index.offset * tensor.itemsize
    key = address, index.memory, index.segments, index.wrap
    if (kept := _kept.get(key)) is None or kept.version != version_of(tensor):
        _kept[key] = _Kept(tensor, version_of(tensor))
        return False
    return True


def _count_occupied(indices: Sequence[Tensor], *_: object) -> list[tuple[Tensor, Plan]]:
    TALLY.add("idxc distinct ids", gpu_steps.occupied([*map(len, indices)]))
    found = []
    with TALLY.seeing(Seen.NONE):
        for index in indices:
            rows, segments = index.unique(return_inverse=True)
            found.append((rows, plan := sort_keys(segments.int(), len(rows))))
            plan.last_row = int(rows[-1]) if len(rows) else -1
    return found


def _load_function(real: Callable[..., Run], function: FuncOp, target: Target) -> Run:
    results = results_of(function)
    exact = [k for k, r in enumerate(results) if is_tensor(r) and not dtype_of(r).is_float]
    if target.architecture is HOST or not exact:
        return real(function, target)
    integers = restrict(function, function.args, [results[k] for k in exact])
    counted = real(function, target)

    def run(*given: Any, donated: Sequence[Any] | None = None) -> tuple[Any, ...]:
        arguments = given or tuple(donated or ())
        made = counted(*arguments)
        with TALLY.seeing(Seen.NONE):
            arrays = reference.interpret(integers, [*map(_for_interpreter, arguments)])
            for k, array in zip(exact, arrays, strict=True):
                made[k].numpy()[...] = array
        return made

    return run


def _for_interpreter(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return (argument.float() if argument.dtype == torch.bfloat16 else argument).detach().numpy()
    if isinstance(argument, int):
        return argument
    return reference.Plan(np.zeros(argument.entries, np.int64), argument.segments)
