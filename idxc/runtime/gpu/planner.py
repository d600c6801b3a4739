"""Gives each request a plan: a cached one, checked and repaired on the device, or a new one."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from idxc.program.artifact import PlanRequest
from idxc.runtime.events import event
from idxc.runtime.gpu.devices import allocate, current_stream, is_capturing
from idxc.runtime.gpu.errors import Sites, index_sites, poll
from idxc.runtime.gpu.plan_cache import PLANS, Key, key_of
from idxc.runtime.gpu.plans import Plan, first_items, key_type, sort_key_rows, sort_keys
from idxc.runtime.gpu.slots import MAX_REPAIR_SLOTS, Slot, SlotKernel, check_slot, launch_slots

# Launches cost more than sorting this many entries, so such indices share a sort.
_SMALL = 1 << 16


@dataclass(slots=True)
class _Job:
    """A request whose plan has to be made."""

    place: int  # among the requests
    request: PlanRequest
    sites: Sites
    index: Tensor
    segments: int
    key: Key | None  # under which its plan is kept


class GpuPlanner:
    """`checker` and `repairer` give kernels, as `GpuDriver`'s methods of those names do."""

    def __init__(
        self,
        requests: Sequence[PlanRequest],
        checker: Callable[..., SlotKernel],
        repairer: Callable[..., SlotKernel],
    ) -> None:
        self._requests = [(request, index_sites([request.origin])) for request in requests]
        self._checker, self._repairer = checker, repairer

    def __call__(self, indices: tuple[Tensor, ...], segments: tuple[int, ...]) -> list[Plan | None]:
        device = indices[0].device
        # A CUDA graph holds its own sort. It outlives plans, and the host could not stop its
        # repairs if the index changed before every replay.
        may_cache, stream = not is_capturing(device), current_stream(device)
        plans: list[Plan | None] = []
        jobs, checks = [], []
        repairs: dict[Key, Slot] = {}  # one for each plan, even if two requests share it
        for (request, sites), index, bound in zip(self._requests, indices, segments, strict=False):
            key = None
            # An index that is sorted by construction has no sort to save.
            if may_cache and request.cached and not request.is_sorted and index.numel():
                key = key_of(index, bound, request.wrap, stream)
                if (found := PLANS.find(key, index, device)) is not None:
                    assert found.repair is not None
                    state, repairs[key] = found.repair.tensor.data_ptr(), found.repair
                    checks.append(check_slot(index, found.keys, bound, request.wrap, sites, state))
                    plans.append(found.plan)
                    continue
            jobs.append(_Job(len(plans), request, sites, index, bound, key))
            plans.append(None)
        if checks:
            launch_slots(checks, partial(self._checker, device, True))
            launch_slots([*repairs.values()], partial(self._repairer, device), MAX_REPAIR_SLOTS)
            poll(device)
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
            size = shared_sort(job.index.numel(), job.segments, job.request.is_sorted)
            batches.setdefault(size or job.place, []).append(job)
        tables = [(batch, *_key_table(batch, device)) for batch in batches.values()]
        checks = [
            check_slot(job.index, row, job.segments, job.request.wrap, job.sites)
            for batch, _, rows in tables
            for job, row in zip(batch, rows, strict=True)
            if row.shape[0]
        ]
        launch_slots(checks, partial(self._checker, device, False))
        poll(device)
        for batch, table, rows in tables:
            segments = [job.segments for job in batch]
            with event("sort", [job.index for job in batch]):
                if len(batch) > 1:
                    plans = sort_key_rows(table, [row.shape[0] for row in rows], segments)
                else:
                    plans = [sort_keys(table, segments[0], batch[0].request.is_sorted)]
            yield from zip(batch, plans, rows, strict=True)


def shared_sort(entries: int, segments: int, is_sorted: bool) -> tuple[int, int] | None:
    """Equal for the indices that share a sort, and None for one that shares none."""
    is_alone = is_sorted or not entries or max(entries, segments) > _SMALL
    return None if is_alone else (entries.bit_length(), segments.bit_length())


def _key_table(batch: Sequence[_Job], device: torch.device) -> tuple[Tensor, list[Tensor]]:
    """What one sort takes, and each job's part of it."""
    counts, segments = [job.index.numel() for job in batch], max(job.segments for job in batch)
    dtype = key_type(max(counts), segments)
    if len(batch) == 1:
        keys = allocate(counts[0], dtype, device)
        return keys, [keys]
    table = torch.full((len(batch), max(counts)), segments + 1, dtype=dtype, device=device)
    return table, list(map(first_items, table.unbind(), counts))
