"""Ids that come from offsets, and their plans, which need no sort. Neighbours share a launch."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from idxc.dialects.sizes import is_never_negative
from idxc.errors import ArgumentError, IdxcError
from idxc.program.artifact import Function, MakePlans, PlanRequest, SegmentIds
from idxc.runtime.gpu.devices import allocate
from idxc.runtime.gpu.errors import poll, sites_of
from idxc.runtime.gpu.plans import Plan, empty_plans, key_type
from idxc.runtime.gpu.slots import EXPAND, Kernels, Slot, launch_slots


class Expansion(NamedTuple):
    step: SegmentIds
    request: PlanRequest | None  # of a later step, which is served here


def expansions(function: Function) -> dict[int, list[Expansion]]:
    """Those that share each launch, by the number of the first one's step."""
    requests: dict[int, list[PlanRequest]] = {}
    for step in function.steps:
        for request in step.requests if isinstance(step, MakePlans) else ():
            if request.is_sorted:
                requests.setdefault(request.index.buffer, []).append(request)
    found: dict[int, list[Expansion]] = {}
    batch: list[Expansion] = []
    for number, step in enumerate(function.steps):
        if not isinstance(step, SegmentIds):
            batch = []
            continue
        if not batch or any(step.offsets.buffer == other.step.tensor.buffer for other in batch):
            batch = found[number] = []
        # With fewer segments than the offsets describe, the ids need the planner's check.
        own, last = requests.get(step.tensor.buffer, ()), step.offsets.shape[0] - 1
        fitting = (request for request in own if is_never_negative(request.segments - last))
        batch.append(Expansion(step, next(fitting, None)))
    return found


def _bad_offsets(origin: str, _: int, count: int) -> IdxcError:
    return ArgumentError(f"{origin}: offsets must start at 0, never decrease and end at {count}")


def expand_offsets(
    offsets: Sequence[Tensor],
    counts: Sequence[int],
    segments: Sequence[int],
    origins: Sequence[str],
    kernels: Kernels,
) -> tuple[list[Tensor], list[Plan]]:
    """The ids of each vector of offsets, and the plans of those whose `segments` are not -1."""
    for given, count, origin in zip(offsets, counts, origins, strict=True):
        if given.shape[0] < (2 if count else 1):
            raise _bad_offsets(origin, 0, count)
    device, dtype = offsets[0].device, key_type(max(counts), max(segments))
    sizes = [size for size in zip(counts, segments, strict=True) if size[1] >= 0]
    plans = empty_plans(sizes, dtype, device) if sizes else []
    found, slots, unused = [], [], iter(plans)
    for given, count, bound, origin in zip(offsets, counts, segments, origins, strict=True):
        found.append(ids := allocate(count, torch.int64, device))
        length, plan = given.shape[0], next(unused).addresses if bound >= 0 else (0, 0, 0)
        site = sites_of((_bad_offsets, origin)).on(device)
        words = (given.data_ptr(), ids.data_ptr(), *plan, *site, given.stride(0), length, count)
        slots.append(Slot((given.dtype, dtype), max(length, count, bound + 1), (*words, bound + 1)))
    launch_slots(EXPAND, slots, kernels, device)
    poll(device)
    return found, plans
