"""`idx.argsort` on the CPU, by sort.c."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import c_int, c_int64, c_void_p
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import load_library
from idxc.runtime.dtypes import FROM_TORCH

_TYPES = ("f16", "bf16", "f32", "f64", "ui8", "i8", "i16", "i32", "i64")  # in sort.c's order
_NO_MEMORY, _HAS_TIES = 1, 2


@cache
def routine() -> Callable[..., int]:
    source = files(__package__).joinpath("sort.c").read_text(encoding="utf-8")
    function = load_library(source).idx_argsort
    function.argtypes = (*[c_void_p] * 3, *[c_int64] * 3, *[c_int] * 3)
    return function


def argsort(source: Tensor, kept: int, descending: bool, as_topk: bool = False) -> Tensor:
    """With `as_topk`, torch sorts again the lines in which equal elements decide the result."""
    source, lines = source.detach().contiguous(), source.shape[:-1]
    result = torch.empty((*lines, kept), dtype=torch.int64, device=source.device)
    tied = torch.empty(lines, dtype=torch.bool, device=source.device) if as_topk else None
    arrays = source.data_ptr(), result.data_ptr(), None if tied is None else tied.data_ptr()
    sizes, kind = (lines.numel(), source.shape[-1], kept), FROM_TORCH[source.dtype].name
    status = routine()(*arrays, *sizes, _TYPES.index(kind), descending, thread_count())
    if status & _NO_MEMORY:
        raise MemoryError("idxc could not allocate room to sort")
    if status & _HAS_TIES:
        result[tied] = source[tied].topk(kept, largest=descending).indices
    return result
