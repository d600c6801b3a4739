"""The part of a GPU driver that does not depend on the language of its kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from idxc.artifact import PlanRequest
from idxc.errors import ArgumentError, IdxcError, IndexRangeError
from idxc.runtime.driver import Planner
from idxc.runtime.gpu.devices import is_capturing
from idxc.runtime.gpu.errors import Sites, poll, sites_of
from idxc.runtime.gpu.plan_cache import PLANS, Key, key_of
from idxc.runtime.gpu.plans import Plan, first_items, key_type, sort_key_rows, sort_keys

# Launches cost more than sorting this many entries, so such indices share a sort.
_SMALL = 1 << 16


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


@dataclass(slots=True)
class _Job:
    """One request in one call."""

    request: PlanRequest
    sites: Sites
    index: Tensor
    segments: int
    key: Key | None = None  # under which its plan is kept
    plan: Plan | None = None


class GpuDriver(ABC):
    @abstractmethod
    def check_keys(
        self,
        index: Tensor,
        keys: Tensor,
        segments: int,
        wrap: bool,
        verify: bool,
        errors: int,
        site: int,
    ) -> None:
        """Launch a kernel that turns a strided, non-empty vector of indices into `keys`.

        An index out of range fails check 0 and gets the key `segments`. Under `verify` nothing is
        written, and an entry whose key differs fails check 1, with its position and the bound 0.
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
        return partial(self._make_plans, requests, sites)

    def _make_plans(
        self,
        requests: Sequence[PlanRequest],
        sites: Sequence[Sites],
        indices: tuple[Tensor, ...],
        segments: tuple[int, ...],
    ) -> list[Plan | None]:
        jobs = list(map(_Job, requests, sites, indices, segments))
        # A CUDA graph must hold its own sort: it is replayed on new contents, and outlives plans.
        may_cache = not is_capturing(indices[0].device)
        batches: dict[tuple[int, int], list[_Job]] = {}
        for job in jobs:
            index, count = job.index, job.index.numel()
            # Inference tensors count no writes, so a lawful one would look like a stale plan.
            if may_cache and job.request.cached and count and not index.is_inference():
                job.key = key_of(index, job.segments, job.request.wrap)
                if (found := PLANS.find(job.key, index)) is not None:
                    self._check(job, found.keys, verify=True)
                    job.plan = found.plan
                    continue
            if job.request.is_sorted or not count or max(count, job.segments) > _SMALL:
                self._sort_one(job)
            else:
                batches.setdefault((count.bit_length(), job.segments.bit_length()), []).append(job)
        for batch in batches.values():
            self._sort_together(batch) if len(batch) > 1 else self._sort_one(batch[0])
        return [job.plan for job in jobs]

    def _sort_one(self, job: _Job) -> None:
        count = job.index.numel()
        keys = torch.empty(count, dtype=key_type(count, job.segments), device=job.index.device)
        if count:
            self._check(job, keys)
        _finish(job, sort_keys(keys, job.segments, job.request.is_sorted), keys)

    def _sort_together(self, jobs: Sequence[_Job]) -> None:
        counts, segments = [job.index.numel() for job in jobs], [job.segments for job in jobs]
        shape, device = (len(jobs), max(counts)), jobs[0].index.device
        keys = torch.full(shape, _SMALL + 1, dtype=torch.int32, device=device)
        rows = list(map(first_items, keys.unbind(), counts))
        for job, row in zip(jobs, rows, strict=True):
            self._check(job, row)
        for job, plan, row in zip(jobs, sort_key_rows(keys, counts, segments), rows, strict=True):
            _finish(job, plan, row)

    def _check(self, job: _Job, keys: Tensor, verify: bool = False) -> None:
        index = job.index if job.index.dim() == 1 else job.index.reshape(-1)
        device = index.device
        self.check_keys(index, keys, job.segments, job.request.wrap, verify, *job.sites.on(device))
        poll(device)


def _finish(job: _Job, plan: Plan, keys: Tensor) -> None:
    job.plan = plan
    if job.key is not None:
        PLANS.keep(job.key, job.index, plan, keys)
