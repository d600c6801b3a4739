"""The part of a GPU driver that does not depend on the language of its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from idxc.artifact import PlanRequest
from idxc.errors import ArgumentError, IdxcError, IndexRangeError
from idxc.runtime.driver import Planner
from idxc.runtime.gpu.devices import allocate, current_stream, is_capturing
from idxc.runtime.gpu.errors import Sites, poll, sites_of
from idxc.runtime.gpu.plan_cache import PLANS, Key, key_of
from idxc.runtime.gpu.plans import Plan, first_items, key_type, sort_key_rows, sort_keys

# Launches cost more than sorting this many entries, so such indices share a sort.
_SMALL = 1 << 16

KEY_WORDS = ("index", "keys", "errors", "site", "stride", "count", "segments", "lowest", "end")
KEY_SLOTS = 32  # their words fit the 4 KB of an AMD launch
KEY_BLOCK = 1024
# Takes the count of programs, and the words of every slot.
KeyChecker: TypeAlias = Callable[[int, list[int]], None]


def _stale_plan(origin: str, entry: int, _: int) -> IdxcError:
    PLANS.clear()
    return ArgumentError(
        f"{origin}: the cached plan is stale, since entry {entry} of its index was changed by a "
        "write that torch does not count (through .data, NumPy, DLPack or a custom kernel). "
        "That call's results are wrong, and the next will sort again. After such a write, call "
        "torch.autograd.graph.increment_version(index)"
    )


def _bad_offsets(origin: str, _: int, count: int) -> IdxcError:
    return ArgumentError(f"{origin}: offsets must start at 0, never decrease and end at {count}")


class _Check(NamedTuple):
    """Indices, and the keys that are to be made from them or compared with them."""

    indices: Tensor  # not empty
    keys: Tensor
    segments: int
    wrap: bool
    sites: Sites


@dataclass(slots=True)
class _Job:
    """A request whose plan has to be made."""

    place: int  # among the requests
    request: PlanRequest
    sites: Sites
    index: Tensor
    segments: int
    key: Key | None  # under which its plan is kept

    def check(self, keys: Tensor) -> _Check:
        return _Check(self.index, keys, self.segments, self.request.wrap, self.sites)


class GpuDriver(ABC):
    def __init__(self) -> None:
        self._key_checkers: dict[tuple[object, ...], KeyChecker] = {}

    @abstractmethod
    def key_checker(
        self, index: torch.dtype, keys: torch.dtype, slots: int, verify: bool, device: torch.device
    ) -> KeyChecker:
        """A kernel that turns `slots` strided vectors of indices into keys.

        Each slot is the words `KEY_WORDS`, and has the programs up to its `end`, which take
        `KEY_BLOCK` entries each. An index out of range fails check 0 and gets the key `segments`.
        Under `verify` nothing is written, and an entry whose key differs fails check 1, with its
        position and the bound 0.
        """

    @abstractmethod
    def check_offsets(self, offsets: Tensor, count: int, errors: int, site: int) -> None:
        """Launch a kernel that fails check 0, with the bound `count`, unless these contiguous
        int64 offsets start at 0, never decrease and end at `count`.
        """

    def segment_ids(self, offsets: Tensor, count: int, origin: str) -> Tensor:
        if offsets.shape[0] < (2 if count else 1):
            raise _bad_offsets(origin, 0, count)
        device, offsets = offsets.device, offsets.to(torch.int64).contiguous()
        self.check_offsets(offsets, count, *sites_of((_bad_offsets, origin)).on(device))
        poll(device)
        # Whatever the offsets hold, a search of the inner ones gives sorted ids that are in range.
        return torch.searchsorted(offsets[1:-1], torch.arange(count, device=device), right=True)

    def planner(self, requests: Sequence[PlanRequest]) -> Planner:
        sites = [
            sites_of((IndexRangeError.of, request.origin), (_stale_plan, request.origin))
            for request in requests
        ]
        return partial(self._find_plans, requests, sites)

    def verify_plans(self, unverified: Sequence[_Check]) -> None:
        """Compare the indices of reused plans with the keys that those were made from."""
        self._check_keys(unverified, verify=True)

    def _find_plans(
        self,
        requests: Sequence[PlanRequest],
        sites: Sequence[Sites],
        indices: tuple[Tensor, ...],
        segments: tuple[int, ...],
        unverified: list[_Check] | None = None,
    ) -> list[Plan | None]:
        """Whoever gives `unverified` passes it to `verify_plans` before the indices change."""
        device = indices[0].device
        # A CUDA graph must hold its own sort: it is replayed on new contents, and outlives plans.
        may_cache, stream = not is_capturing(device), current_stream(device)
        reused = [] if unverified is None else unverified
        plans: list[Plan | None] = []
        jobs = []
        for request, own_sites, index, bound in zip(
            requests, sites, indices, segments, strict=False
        ):
            key = None
            # Inference tensors count no writes, so a lawful one would look like a stale plan.
            if may_cache and request.cached and index.numel() and not index.is_inference():
                key = key_of(index, bound, request.wrap, stream)
                if (found := PLANS.find(key, index)) is not None:
                    reused.append(_Check(index, found.keys, bound, request.wrap, own_sites))
                    plans.append(found.plan)
                    continue
            jobs.append(_Job(len(plans), request, own_sites, index, bound, key))
            plans.append(None)
        if reused and unverified is None:
            self.verify_plans(reused)
        for job, plan, keys in self._make_plans(jobs, device) if jobs else ():
            plans[job.place] = plan
            if job.key is not None:
                PLANS.keep(job.key, job.index, plan, keys)
        return plans

    def _make_plans(
        self, jobs: Sequence[_Job], device: torch.device
    ) -> Iterator[tuple[_Job, Plan, Tensor]]:
        batches: dict[object, list[_Job]] = {}
        for job in jobs:
            count = job.index.numel()
            is_alone = job.request.is_sorted or not count or max(count, job.segments) > _SMALL
            size = (count.bit_length(), job.segments.bit_length())
            batches.setdefault(job.place if is_alone else size, []).append(job)
        tables = [(batch, *_key_table(batch, device)) for batch in batches.values()]
        checks = [
            job.check(row)
            for batch, _, rows in tables
            for job, row in zip(batch, rows, strict=True)
            if row.shape[0]
        ]
        self._check_keys(checks, verify=False)
        for batch, table, rows in tables:
            segments = [job.segments for job in batch]
            if len(batch) > 1:
                plans = sort_key_rows(table, [row.shape[0] for row in rows], segments)
            else:
                plans = [sort_keys(table, segments[0], batch[0].request.is_sorted)]
            yield from zip(batch, plans, rows, strict=True)

    def _check_keys(self, checks: Sequence[_Check], verify: bool) -> None:
        """Indices of one type share a launch."""
        if len(checks) == 1:
            return self._launch_checks(checks, verify)
        alike: dict[object, list[_Check]] = {}
        for check in checks:
            alike.setdefault((check.indices.dtype, check.keys.dtype), []).append(check)
        for same in alike.values():
            for start in range(0, len(same), KEY_SLOTS):
                self._launch_checks(same[start : start + KEY_SLOTS], verify)

    def _launch_checks(self, checks: Sequence[_Check], verify: bool) -> None:
        device, programs = checks[0].keys.device, 0
        words: list[int] = []
        vectors = []  # a copy must live until the launch
        for index, keys, segments, wrap, sites in checks:
            if index.dim() != 1:
                vectors.append(index := index.reshape(-1))
            count = index.numel()
            programs += -(-count // KEY_BLOCK)
            words += (index.data_ptr(), keys.data_ptr(), *sites.on(device), index.stride(0))
            words += (count, segments, -segments if wrap else 0, programs)
        # Spare slots keep the variants few. They end where they start.
        slots = 1 << (len(checks) - 1).bit_length()
        words += words[-len(KEY_WORDS) :] * (slots - len(checks))
        kind = (index.dtype, keys.dtype, slots, verify, device)
        if (launch := self._key_checkers.get(kind)) is None:
            launch = self._key_checkers[kind] = self.key_checker(*kind)
        launch(programs, words)
        poll(device)


def _key_table(batch: Sequence[_Job], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """What one sort takes, and each job's part of it."""
    counts, segments = [job.index.numel() for job in batch], max(job.segments for job in batch)
    dtype = key_type(max(counts), segments)
    if len(batch) == 1:
        keys = allocate(counts[0], dtype, device)
        return keys, [keys]
    table = torch.full((len(batch), max(counts)), segments + 1, dtype=dtype, device=device)
    return table, list(map(first_items, table.unbind(), counts))
