"""Plans of only the occupied segments, on the CPU."""

from __future__ import annotations

import ctypes
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import torch
from torch import Tensor

from idxc.errors import IndexRangeError, UnsupportedError
from idxc.runtime.cpu.plans import MAX_NARROW, WIDE, Plan
from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import load_library
from idxc.runtime.events import event

_BAD_INDEX, _NO_MEMORY, _TOO_WIDE = 1, 2, 3
_WORDS = 10  # of a job in occupied.c


@cache
def _library(wide: bool) -> ctypes.CDLL:
    parts = (files(__package__) / name for name in ("plans.c", "occupied.c"))
    loaded = load_library("".join(p.read_text(encoding="utf-8") for p in parts), [WIDE] * wide)
    loaded.idx_occupy.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    return loaded


def _sort(
    indices: Sequence[Tensor],
    bounds: Sequence[int],
    origin: str,
    wrap: bool = False,
    firsts: int = 0,
) -> list[tuple[Tensor, Plan]]:
    indices = [index.long().contiguous() for index in indices]
    wide, words, found = max(map(len, indices)) > MAX_NARROW, array("q"), []
    for index, bound in zip(indices, bounds, strict=True):
        rows, plan = torch.empty_like(index), Plan(len(index), len(index), wide)
        words.extend((index.data_ptr(), len(index), bound, wrap, plan.copies, rows.data_ptr()))
        words.extend((firsts, 0, 0, 0))
        found.append((rows, plan))
    with event("sort", indices):
        _library(wide).idx_occupy(words.buffer_info()[0], len(found), thread_count())
    for number, ((_, plan), bound) in enumerate(zip(found, bounds, strict=True), 1):
        status, plan.segments, longest = words[number * _WORDS - 3 : number * _WORDS]
        if status == _BAD_INDEX:
            raise IndexRangeError.of(origin, longest, bound)
        if status == _NO_MEMORY:
            raise MemoryError("idxc could not allocate room to sort an index")
        if status == _TOO_WIDE:
            raise UnsupportedError(f"{origin}: {plan.entries} ids times {bound} rows exceed 2^64")
        plan.complete(longest, 0)
    return found


def occupied(
    indices: Sequence[Tensor], bounds: Sequence[int], origin: str, target: str
) -> list[tuple[Tensor, Plan]]:
    return [(rows[: plan.segments], plan) for rows, plan in _sort(indices, bounds, origin)]


def last_row(rows: Tensor, plan: Plan) -> int:
    return int(rows[-1]) if plan.segments else -1


def segments_of(plan: Plan) -> Tensor:
    return plan.memory[: plan.entries]


def leaders(index: Tensor, bound: int, wrap: bool, origin: str) -> tuple[Tensor, Tensor]:
    firsts = torch.empty(len(index), dtype=torch.int64, device=index.device)
    [(ids, _)] = _sort([index], [bound], origin, wrap, firsts.data_ptr())
    return ids, firsts
