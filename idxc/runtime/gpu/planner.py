"""Gives each request a plan: a cached one, checked and repaired on the device, or a new one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from idxc.program.artifact import PlanRequest
from idxc.runtime.events import event
from idxc.runtime.gpu.devices import allocate, current_stream, is_capturing
from idxc.runtime.gpu.errors import index_sites, poll
from idxc.runtime.gpu.plan_cache import PLANS, Key, key_of
from idxc.runtime.gpu.plans import Plan, empty_plans, key_type, sort_keys
from idxc.runtime.gpu.slots import (
    CHECK,
    REPAIR,
    STATE_BYTES,
    Index,
    Kernels,
    Slot,
    check_slot,
    launch_slots,
    verify_slot,
)
from idxc.runtime.gpu.small_sorts import is_small, sort_small, sorts_at_once


@dataclass(slots=True)
class _Job:
    """A request whose plan has to be made."""

    place: int  # among the requests
    index: Index
    is_sorted: bool
    key: Key | None  # under which its plan is kept
    record: Tensor | None = None  # a repair's state, and then the keys in the index's own order

    def make_record(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        self.record = allocate(STATE_BYTES // dtype.itemsize + self.index.count, dtype, device)
        return self.record


class GpuPlanner:
    def __init__(self, requests: Sequence[PlanRequest], kernels: Kernels) -> None:
        self._requests = [(request, index_sites([request.origin])) for request in requests]
        self._kernels = kernels

    def __call__(self, tensors: tuple[Tensor, ...], segments: tuple[int, ...]) -> list[Plan | None]:
        device = tensors[0].device
        indices, sizes = [], []
        for (request, sites), tensor, bound in zip(self._requests, tensors, segments, strict=False):
            indices.append(index := Index(tensor, bound, request.wrap, sites.on(device)))
            sizes.append((index.count, bound))
        # A kept plan costs two launches, which is more than some sorts do. A CUDA graph holds its
        # own sort: it outlives plans, and the host could not stop its repairs if the index changed
        # before every replay.
        may_cache = not (sorts_at_once(sizes) or is_capturing(device))
        stream = current_stream(device) if may_cache else 0
        plans: list[Plan | None] = []
        jobs, checks = [], []
        repairs: dict[Key, Slot] = {}  # one for each plan, even if two requests share it
        for (request, _), tensor, index in zip(self._requests, tensors, indices, strict=False):
            key = None
            # An index that is sorted by construction has no sort to save.
            if may_cache and request.cached and not request.is_sorted and index.count:
                key = key_of(tensor, index.segments, request.wrap, stream)
                if (found := PLANS.find(key, tensor, device)) is not None:
                    assert found.repair is not None
                    repairs[key] = found.repair
                    checks.append(verify_slot(index, found.plan.dtype, found.record.data_ptr()))
                    plans.append(found.plan)
                    continue
            jobs.append(_Job(len(plans), index, request.is_sorted, key))
            plans.append(None)
        if checks:
            launch_slots(CHECK, checks, self._kernels, device)
            launch_slots(REPAIR, [*repairs.values()], self._kernels, device)
            poll(device)
        for job, plan in self._make_plans(jobs, device) if jobs else ():
            plans[job.place] = plan
            if job.key is not None and job.record is not None:
                PLANS.keep(job.key, tensors[job.place], plan, job.record)
        return plans

    def _make_plans(self, jobs: Sequence[_Job], device: torch.device) -> list[tuple[_Job, Plan]]:
        small, large = list[_Job](), list[_Job]()
        for job in jobs:
            (small if is_small(job.index.count, job.index.segments) else large).append(job)
        plans = self._sort_small(small, device) if small else []
        plans += self._sort_large(large, device) if large else []
        return [*zip(small + large, plans, strict=True)]

    def _sort_small(self, jobs: Sequence[_Job], device: torch.device) -> list[Plan]:
        indices = [job.index for job in jobs]
        plans = empty_plans([(i.count, i.segments) for i in indices], torch.int32, device)
        states = [job.make_record(torch.int32, device).data_ptr() if job.key else 0 for job in jobs]
        with event("sort", [index.tensor for index in indices]):
            sort_small(indices, [plan.addresses for plan in plans], states, self._kernels, device)
        poll(device)
        return plans

    def _sort_large(self, jobs: Sequence[_Job], device: torch.device) -> list[Plan]:
        checks, vectors = [], []
        for job in jobs:
            dtype = key_type(job.index.count, job.index.segments)
            record = job.make_record(dtype, device)
            vectors.append(record[STATE_BYTES // dtype.itemsize :])
            state = record.data_ptr()
            checks.append(check_slot(job.index, dtype, state + STATE_BYTES, state))
        launch_slots(CHECK, checks, self._kernels, device)
        poll(device)
        plans = []
        for job, keys in zip(jobs, vectors, strict=True):
            with event("sort", [job.index.tensor]):
                plans.append(sort_keys(keys, job.index.segments, job.is_sorted))
        return plans
