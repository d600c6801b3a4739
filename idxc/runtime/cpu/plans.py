"""Makes plans on the CPU, and finds them again by their index's contents.

Neither a tensor's identity nor its version proves it unchanged, so a plan keeps a copy of its
index and is compared with it on every use. That also finds an equal index in a new tensor.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from idxc.artifact import PlanRequest
from idxc.errors import ArgumentError, IndexRangeError
from idxc.runtime.cpu.plan_cache import CACHE, Key
from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import load_library

WIDE = "IDX_POSITION=int64_t"
MAX_NARROW = 2**31 - 1024  # entries or segments that int32 can count
# After this many new indices in a row, a call site is taken to see a stream of them.
STREAM = 3
# Without a sort every thread reads the whole index, so with more threads the sort is quicker.
MAX_UNSORTED_THREADS = 4

_TYPES = {torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4}
_PADDING = 64
_BAD_INDEX, _NO_MEMORY = 1, 2
_REQUEST_WORDS = 9
_pack_words = struct.Struct("5q").pack
_CPU = torch.device("cpu")


@cache
def library(wide: bool = False) -> ctypes.CDLL:
    source = files(__package__).joinpath("plans.c").read_text(encoding="utf-8")
    loaded, word, count = load_library(source, [WIDE] * wide), ctypes.c_int64, ctypes.c_int
    loaded.idx_fingerprint.argtypes = [word, word, word]
    loaded.idx_fingerprint.restype = loaded.idx_segment_ids.restype = word
    loaded.idx_is_unchanged.argtypes = [word, word, word, word, count]
    loaded.idx_sort.argtypes = [word, count, count]
    loaded.idx_segment_ids.argtypes = [word, word, word, word, count]
    return loaded


class Plan:
    """`keys`, `order` and `offsets` are addresses in `memory`."""

    def __init__(self, entries: int, segments: int, wide: bool) -> None:
        self.entries, self.segments, self.wide = entries, segments, wide
        count, size = 2 * entries + _PADDING + segments + 1, 8 if wide else 4
        self.memory = torch.empty(count, dtype=torch.int64 if wide else torch.int32, device=_CPU)
        self.nbytes = count * size
        self.keys = self.memory.data_ptr()
        self.order = self.keys + entries * size
        self.offsets = self.order + (entries + _PADDING) * size

    def complete(self, longest: int, lowest: int) -> None:
        self.longest, self.lowest = longest, lowest
        self.words = _pack_words(
            self.order, self.offsets, longest, 8 if self.wide else 4, lowest < 0
        )

    def widened(self) -> Plan:
        if self.wide:
            return self
        plan = Plan(self.entries, self.segments, True)
        plan.memory.copy_(self.memory)
        plan.complete(self.longest, self.lowest)
        return plan


class Unsorted:
    """Stands in for a plan where the kernels add narrow rows up in place, to the same bits."""

    wide = False

    def __init__(self, index: Tensor, request: PlanRequest) -> None:
        self.index = index if index.element_size() >= 4 else index.int()
        self.origin = request.origin
        self.words = _pack_words(
            self.index.data_ptr(), 0, 0, self.index.element_size(), request.wrap
        )

    def widened(self) -> Unsorted:
        return self


class Planner:
    """One place in a program that needs plans."""

    def __init__(self, requests: Sequence[PlanRequest], optional: Sequence[bool]) -> None:
        self.requests, self.optional = requests, optional
        self.misses = [0] * len(requests)
        self.latest: list[Key | None] = [None] * len(requests)

    def plan(self, indices: tuple[Tensor, ...], counts: tuple[int, ...]) -> list[Any]:
        threads, fingerprint = thread_count(), library().idx_fingerprint
        plans: list[Any] = []
        jobs: dict[bool, list[tuple[int, Tensor, Key | None]]] = {}
        for number, request in enumerate(self.requests):
            index, segments = indices[number].contiguous(), counts[number]
            address, kind, entries = index.data_ptr(), _TYPES[index.dtype], index.numel()
            wide, key = entries > MAX_NARROW or segments > MAX_NARROW, None
            if self.optional[number] and threads <= MAX_UNSORTED_THREADS and not wide:
                plans.append(Unsorted(index, request))
                continue
            if request.cached:
                key = (entries, segments, fingerprint(address, kind, entries))
                plan = CACHE.find(key)
                if plan and library(plan.wide).idx_is_unchanged(
                    address, kind, entries, plan.keys, threads
                ):
                    if plan.lowest < 0 and not request.wrap:
                        raise IndexRangeError.of(request.origin, plan.lowest, segments)
                    CACHE.note_use(key)
                    self.misses[number] = 0
                    plans.append(plan)
                    continue
                self._make_room(number, key)
            plans.append(Plan(entries, segments, wide))
            jobs.setdefault(wide, []).append((number, index, key))
        for wide, batch in jobs.items():
            self._sort(batch, plans, library(wide), threads)
        return plans

    def _make_room(self, number: int, key: Key) -> None:
        """A stream of new indices reuses one plan's memory, rather than flushing the cache."""
        self.misses[number] += 1
        if self.misses[number] > STREAM and (latest := self.latest[number]) is not None:
            CACHE.retire(latest)
        self.latest[number] = key

    def _sort(
        self,
        batch: list[tuple[int, Tensor, Key | None]],
        plans: list[Plan],
        sorter: ctypes.CDLL,
        threads: int,
    ) -> None:
        words = array("q")
        for number, index, _ in batch:
            plan, wrap = plans[number], self.requests[number].wrap
            where = index.data_ptr(), _TYPES[index.dtype]
            words.extend((*where, plan.entries, plan.segments, wrap, plan.keys, 0, 0, 0))
        sorter.idx_sort(words.buffer_info()[0], len(batch), threads)
        CACHE.sorts += len(batch)
        for job, (number, _, key) in enumerate(batch, 1):
            status, longest, lowest = words[job * _REQUEST_WORDS - 3 : job * _REQUEST_WORDS]
            plan = plans[number]
            if status == _BAD_INDEX:
                raise IndexRangeError.of(self.requests[number].origin, lowest, plan.segments)
            if status == _NO_MEMORY:
                raise MemoryError("idxc could not allocate room to sort an index")
            plan.complete(longest, lowest)
            if key is not None:
                CACHE.keep(key, plan)


def segment_ids(offsets: Tensor, count: int, origin: str) -> Tensor:
    if len(offsets) == 0:
        raise ArgumentError(f"{origin}: there must be at least one offset")
    offsets = offsets.to(torch.int64).contiguous()
    ids = torch.empty(count, dtype=torch.int64, device=_CPU)
    wrong = library().idx_segment_ids(
        offsets.data_ptr(), len(offsets) - 1, ids.data_ptr(), count, thread_count()
    )
    if wrong >= 0:
        raise ArgumentError(
            f"{origin}: offsets must start at 0, never decrease, and end at {count}, "
            f"but offset {wrong} is {int(offsets[wrong])}"
        )
    return ids
