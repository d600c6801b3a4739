"""Launches a fused op or a group. A call whose numbers have been seen only gathers addresses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import add, itemgetter, or_
from typing import Any, NamedTuple

import torch
from torch import Tensor

from idxc.dialects.dtypes import I64
from idxc.program.artifact import Kernel, Launch
from idxc.runtime.gpu import Plan, allocate, index_sites, poll, require_reproducible
from idxc.runtime.triton.geometry import Function, Layout, Shape, Work
from idxc.runtime.triton.variants import Run, Variant, constant, number, pointer

_REMEMBERED = 64
_address_of = Tensor.data_ptr


@dataclass(frozen=True)
class _Member:
    function: Function
    numbers: slice
    plan: int | None
    # Places in the list of a call's addresses: the tensors', each plan's three, the scratch's.
    addresses: list[int]
    first_check: int


@dataclass(frozen=True)
class _Entry:
    """One kernel of the file."""

    details: dict[str, Any]
    sharing: dict[Function, list[int]]  # the members that each function serves
    pick: Callable[[list[int]], Sequence[int]]
    runs: dict[tuple[object, ...], Run] = field(default_factory=dict)


class _Prepared(NamedTuple):
    run: Run
    programs: int
    pick: Callable[[list[int]], Sequence[int]]
    offsets: list[int]  # in bytes, of each pointer
    rest: list[int]


class _Measured(NamedTuple):
    work: Work
    layout: Layout
    offsets: list[int]
    numbers: list[int]


def _picker(places: Sequence[int]) -> Callable[[list[int]], Sequence[int]]:
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class FusedLauncher:
    def __init__(
        self, build: Callable[[Variant, torch.device], Run], kernel: Kernel, launch: Launch
    ) -> None:
        self._build, self._kernel = build, kernel
        functions = [Function(details) for details in kernel.details["functions"]]
        self._is_racy = any(f.details["adds_floats_atomically"] for f in functions)
        self._sites = index_sites([origin for m in launch.members for origin in m.origins])
        self._members: list[_Member] = []
        self._remembered: dict[tuple[object, ...], tuple[int, list[_Prepared]]] = {}
        all_tensors, walked = sum(len(member.views) for member in launch.members), list[int]()
        tensors = numbers = plans = checks = 0
        for member, n in zip(launch.members, kernel.details["members"], strict=True):
            function, has_plan = functions[n], member.plan is not None
            addresses = list(range(tensors, tensors + len(member.views)))
            walked += [addresses[buffer] for buffer, _ in function.walked]
            addresses += [all_tensors + 3 * plans + part for part in range(3 * has_plan)]
            addresses += [-1] * len(function.partials)
            own = slice(numbers, numbers + function.number_count)
            self._members.append(
                _Member(function, own, plans if has_plan else None, addresses, checks)
            )
            tensors, numbers = tensors + len(member.views), own.stop
            plans, checks = plans + has_plan, checks + len(member.origins)
        self._pick_walked = _picker(walked)
        self._entries = [self._entry(details) for details in kernel.details["kernels"]]

    def _entry(self, details: dict[str, Any]) -> _Entry:
        sharing: dict[Function, list[int]] = {}
        for n in details["members"]:
            sharing.setdefault(self._members[n].function, []).append(n)
        places = [place for n in details["members"] for place in self._members[n].addresses]
        return _Entry(details, sharing, _picker(places))

    def __call__(
        self, tensors: tuple[Tensor, ...], numbers: tuple[int, ...], plans: tuple[Plan, ...]
    ) -> None:
        if self._is_racy:
            require_reproducible(self._kernel.name)
        addresses, device = list(map(_address_of, tensors)), tensors[0].device
        is_aligned = not reduce(or_, self._pick_walked(addresses), 0) & 15
        key = (numbers, is_aligned, device)
        if (found := self._remembered.get(key)) is None:
            if len(self._remembered) >= _REMEMBERED:
                self._remembered.clear()
            found = self._remembered[key] = self._prepare(numbers, plans, is_aligned, device)
        scratch_bytes, launches = found
        for plan in plans:
            addresses += plan.addresses
        if scratch_bytes:
            scratch = allocate(scratch_bytes, torch.uint8, device)
        addresses.append(scratch.data_ptr() if scratch_bytes else 0)
        for run, programs, pick, offsets, rest in launches:
            run(programs, [*map(add, pick(addresses), offsets), *rest])
        poll(device)

    def _prepare(
        self, numbers: Sequence[int], plans: Sequence[Plan], is_aligned: bool, device: torch.device
    ) -> tuple[int, list[_Prepared]]:
        errors, site = self._sites.on(device)
        scratch_bytes, measured = 0, []
        for member in self._members:
            function, own = member.function, numbers[member.numbers]
            work = function.work(own)
            is_wide = member.plan is not None and plans[member.plan].is_wide
            pairs = zip(function.offsets, function.dtypes, strict=True)
            offsets = [own[place] * dtype.itemsize for place, dtype in pairs]
            offsets += [0, 0, 0] * (member.plan is not None)
            for size in function.partial_bytes(work):
                offsets.append(scratch_bytes)
                scratch_bytes += size
            passed = [own[place] for place in function.passed]
            passed += [site + 2 * member.first_check] * function.details["has_checks"]
            layout = function.layout(own, is_aligned, is_wide)
            measured.append(_Measured(work, layout, offsets, [*passed, *work.numbers]))
        launches = [self._prepare_entry(entry, measured, errors, device) for entry in self._entries]
        return scratch_bytes, [launch for launch in launches if launch is not None]

    def _prepare_entry(
        self, entry: _Entry, measured: list[_Measured], errors: int, device: torch.device
    ) -> _Prepared | None:
        is_fix_up, is_interpreted = entry.details["is_fix_up"], device.type == "cpu"
        programs, offsets, rest, shapes, layouts = 0, [], [errors], [], []
        for function, members in entry.sharing.items():
            shape = function.shape([measured[n].work for n in members], is_fix_up, is_interpreted)
            shapes.append(shape)
            for n in members:
                work, layout, own_offsets, numbers = measured[n]
                programs += function.programs(work, shape, is_fix_up)
                offsets += own_offsets
                rest += [*numbers, programs]
                layouts.append(layout)
        if not programs:
            return None
        key = (device, *shapes, *layouts)
        if key not in entry.runs:
            entry.runs[key] = self._build(self._variant(entry, layouts, shapes), device)
        rest += [length for shape in shapes for length in shape]
        return _Prepared(entry.runs[key], programs, entry.pick, offsets, rest)

    def _variant(self, entry: _Entry, layouts: list[Layout], shapes: list[Shape]) -> Variant:
        details, pointers, numbers = entry.details, [], []
        for n, layout in zip(details["members"], layouts, strict=True):
            own_pointers, own_numbers = self._members[n].function.parameters(layout)
            pointers += own_pointers
            numbers += [*own_numbers, number()]
        constants = [constant(length) for shape in shapes for length in shape]
        parameters = (*pointers, pointer(I64), *numbers, *constants)
        name, threads = details["name"], details["threads"]
        return Variant(self._kernel.code, name, parameters, threads, spends_registers=True)
