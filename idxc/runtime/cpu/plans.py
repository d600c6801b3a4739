"""Makes plans on the CPU, and finds them again by their index's contents.

Neither a tensor's identity nor its version proves it unchanged, so a plan keeps a copy of its
index and of its payload, and is compared with them on every use. That also finds an equal index in
a new tensor.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from idxc.errors import ArgumentError, IndexRangeError
from idxc.program.artifact import PlanRequest
from idxc.runtime.cpu.plan_cache import CACHE, Key
from idxc.runtime.cpu.threads import thread_count
from idxc.runtime.cpu.toolchain import load_library
from idxc.runtime.events import event

WIDE = "IDX_POSITION=int64_t"
MAX_NARROW = 2**31 - 1024  # entries or segments that int32 can count
# After this many new indices in a row, a call site is taken to see a stream of them.
STREAM = 3
# Without a sort every thread reads the whole index, so with more threads the sort is quicker.
MAX_UNSORTED_THREADS = 4
# Shorter columns stay in a core's own cache, where any order reads them quickly.
MIN_PAYLOAD_ENTRIES = 1 << 18

_TYPES = {torch.uint8: 0, torch.int8: 1, torch.int16: 2, torch.int32: 3, torch.int64: 4}
# Payload is moved as the integers that have its bits.
_PAYLOAD_TYPES = {**_TYPES, torch.bool: 0, torch.float16: 2, torch.bfloat16: 2, torch.float32: 3}
_PADDING, _MAX_COLUMNS = 64, 4
_BAD_INDEX, _NO_MEMORY, _WIDE_PAYLOAD = 1, 2, 3
_BLANK_REQUEST = array("q", [0] * (10 + 2 * _MAX_COLUMNS))
_pack_words = struct.Struct("4qi2B2x").pack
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
    """`copies`, `keys`, `order` and `offsets` are addresses in `memory`, as plans.c lays it out.
    `carried` has a bit for each of the request's columns of payload that it holds.
    """

    def __init__(self, entries: int, segments: int, wide: bool, carried: int = 0) -> None:
        self.entries, self.segments, self.wide, self.carried = entries, segments, wide, carried
        self.pitch = pitch = 1 + carried.bit_count()
        count, size = (2 * entries + _PADDING) * pitch + segments + 1, 8 if wide else 4
        self.memory = torch.empty(count, dtype=torch.int64 if wide else torch.int32, device=_CPU)
        self.nbytes = count * size
        self.copies = self.memory.data_ptr()
        self.order = self.copies + entries * pitch * size
        self.keys = self.order - entries * size
        self.offsets = self.order + (entries + _PADDING) * pitch * size

    def complete(self, longest: int, lowest: int) -> None:
        self.longest, self.lowest, size = longest, lowest, 8 if self.wide else 4
        self.words = _pack_words(
            self.order, self.offsets, longest, size, lowest < 0, self.pitch, self.carried
        )

    def widened(self) -> Plan:
        if self.wide:
            return self
        plan = Plan(self.entries, self.segments, True, self.carried)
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
            self.index.data_ptr(), 0, 0, self.index.element_size(), request.wrap, 1, 0
        )

    def widened(self) -> Unsorted:
        return self


class _Site:
    """One request, and what its earlier calls have shown."""

    def __init__(self, request: PlanRequest, is_optional: bool, first_column: int) -> None:
        self.request, self.is_optional, self.first_column = request, is_optional, first_column
        self.misses = 0
        self.latest: Key | None = None
        # A column that changes while the index does not is left out, as it would cost a sort.
        self.steady = (1 << min(len(request.payload), _MAX_COLUMNS)) - 1

    def payload(self, tensors: Sequence[Tensor], entries: int) -> dict[int, Tensor]:
        """The columns to carry, by their bit."""
        steady, given = self.steady, tensors[self.first_column :]
        return {
            1 << k: given[k].contiguous()
            for k in range(steady.bit_length())
            if steady >> k & 1 and given[k].numel() == entries and given[k].dtype in _PAYLOAD_TYPES
        }

    def make_room(self, key: Key) -> None:
        """A stream of new indices reuses one plan's memory, rather than flushing the cache."""
        self.misses += 1
        if self.misses > STREAM and self.latest is not None:
            CACHE.retire(self.latest)
        self.latest = key


class _Job(NamedTuple):
    site: _Site
    plan: Plan
    values: Tensor
    payload: dict[int, Tensor]
    key: Key | None


class Planner:
    """One place in a program that needs plans."""

    def __init__(self, requests: Sequence[PlanRequest], optional: Sequence[bool]) -> None:
        starts = accumulate((len(request.payload) for request in requests), initial=len(requests))
        self.sites = list(map(_Site, requests, optional, starts))

    def plan(self, tensors: tuple[Tensor, ...], counts: tuple[int, ...]) -> list[Any]:
        threads, fingerprint = thread_count(), library().idx_fingerprint
        plans: list[Any] = []
        jobs: dict[bool, list[_Job]] = {}
        for site, given, segments in zip(self.sites, tensors, counts, strict=False):
            index, entries = given.contiguous(), given.numel()
            wide, key = entries > MAX_NARROW or segments > MAX_NARROW, None
            if site.is_optional and threads <= MAX_UNSORTED_THREADS and not wide:
                plans.append(Unsorted(index, site.request))
                continue
            payload = site.payload(tensors, entries) if entries > MIN_PAYLOAD_ENTRIES else {}
            if site.request.cached:
                mark = fingerprint(index.data_ptr(), _TYPES[index.dtype], entries)
                key = (entries, segments, mark, sum(payload))
                plan = CACHE.find(key)
                if plan and _is_copy(plan, plan.keys, index, threads):
                    if plan.lowest < 0 and not site.request.wrap:
                        raise IndexRangeError.of(site.request.origin, plan.lowest, segments)
                    if payload and (changed := _changed_columns(plan, payload, threads)):
                        site.steady &= ~changed
                        if site.latest and site.latest == key:
                            CACHE.retire(site.latest)
                        return self.plan(tensors, counts)
                    CACHE.note_use(key)
                    if key != site.latest:  # which equal layers find again in every minibatch
                        site.misses = 0
                    plans.append(plan)
                    continue
                site.make_room(key)
            plans.append(Plan(entries, segments, wide, sum(payload)))
            jobs.setdefault(wide, []).append(_Job(site, plans[-1], index, payload, key))
        for wide, batch in jobs.items():
            if not _sort(batch, library(wide), threads):
                return self.plan(tensors, counts)
        return plans


def _is_copy(plan: Plan, copy: int, tensor: Tensor, threads: int) -> bool:
    where = tensor.data_ptr(), _PAYLOAD_TYPES[tensor.dtype]
    return bool(library(plan.wide).idx_is_unchanged(*where, plan.entries, copy, threads))


def _changed_columns(plan: Plan, payload: dict[int, Tensor], threads: int) -> int:
    pairs = zip(payload.items(), range(plan.copies, plan.keys, plan.order - plan.keys), strict=True)
    return sum(bit for (bit, column), copy in pairs if not _is_copy(plan, copy, column, threads))


def _sort(batch: list[_Job], sorter: ctypes.CDLL, threads: int) -> bool:
    """Returns False if some payload did not fit, which its site will not try again."""
    words, fits = array("q"), True
    for site, plan, index, payload, _ in batch:
        words.extend((index.data_ptr(), _TYPES[index.dtype], plan.entries, plan.segments))
        words.extend((site.request.wrap, plan.copies, len(payload)))
        for column in payload.values():
            words.extend((column.data_ptr(), _PAYLOAD_TYPES[column.dtype]))
        words.extend(_BLANK_REQUEST[len(words) % len(_BLANK_REQUEST) :])
    with event("sort", [job.values for job in batch]):
        sorter.idx_sort(words.buffer_info()[0], len(batch), threads)
    CACHE.sorts += len(batch)
    for number, (site, plan, _, _, key) in enumerate(batch, 1):
        end = number * len(_BLANK_REQUEST)
        status, longest, lowest = words[end - 3 : end]
        if status == _BAD_INDEX:
            raise IndexRangeError.of(site.request.origin, lowest, plan.segments)
        if status == _NO_MEMORY:
            raise MemoryError("idxc could not allocate room to sort an index")
        if status == _WIDE_PAYLOAD:
            site.steady, fits = 0, False
            continue
        plan.complete(longest, lowest)
        if key is not None:
            CACHE.keep(key, plan)
    return fits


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
