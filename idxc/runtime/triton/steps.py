"""The launches of a Triton file: the variant of each of its kernels, and that one's arguments."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from idxc.dialects.dtypes import I64
from idxc.program.artifact import Kernel
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.gpu.launcher import Address, Call, Choice, Member, Step, all_fit
from idxc.runtime.triton.geometry import Geometry, Layout, Work
from idxc.runtime.triton.variants import Parameter, Variant, constant, number, pointer

_FEWEST_THREADS, _MOST_THREADS = 64, 512


class _Measured(NamedTuple):
    function: Geometry
    work: Work
    layout: Layout
    pointers: list[Address]
    numbers: list[int]


def _is_near(call: Call, member: Member, extents: Sequence[int]) -> bool:
    """Whether every tensor, plan and partial result lies within 2 GiB of its start."""
    if call.device.type == "cuda" and not torch.version.hip:
        return False  # only AMD's compiler asks
    plan_bytes = [8 * extent + 8 for extent in extents] if member.plan else []
    return all_fit([*member.reaches(), *plan_bytes, call.scratch_bytes], 31)


def _choices(threads: int, can_halve: bool) -> list[Choice]:
    """Blocks of twice and half the size, with as many elements to a thread or as many threads."""
    choices: list[Choice] = [(("block_percent", 200),)]
    if 2 * threads <= _MOST_THREADS:
        choices.append((("block_percent", 200), ("threads", 2 * threads)))
    if can_halve:
        choices.append((("block_percent", 50),))
    if can_halve and threads // 2 >= _FEWEST_THREADS:
        choices.append((("block_percent", 50), ("threads", threads // 2)))
    if not torch.version.hip:
        choices.append((("spends_registers", 0),))
    return choices


class TritonSteps:
    def __init__(
        self, build: Callable[[Variant, torch.device], DeviceKernel], kernel: Kernel
    ) -> None:
        self._build, self._kernel = build, kernel
        functions = [Geometry(details) for details in kernel.details["functions"]]
        self._functions = [functions[n] for n in kernel.details["members"]]
        self.adds_floats = any(f.details["adds_floats_atomically"] for f in functions)

    def __call__(self, call: Call) -> Iterator[Step]:
        pairs = zip(self._functions, call.members, strict=True)
        measured = [self._measure(call, function, member) for function, member in pairs]
        for details in self._kernel.details["kernels"]:
            if step := self._step(call, details, [measured[n] for n in details["members"]]):
                yield step

    def _measure(self, call: Call, function: Geometry, member: Member) -> _Measured:
        work = function.work(member.numbers)
        pointers = [*member.buffers, *member.plan, *map(call.reserve, function.partial_bytes(work))]
        numbers = [member.numbers[place] for place in function.passed]
        if function.details["has_checks"]:
            numbers.append(member.site)
        layout = function.layout(member, call.has_wide_plans)
        return _Measured(function, work, layout, pointers, [*numbers, *work.numbers])

    def _step(self, call: Call, details: dict[str, Any], members: list[_Measured]) -> Step | None:
        is_fix_up, is_interpreted = details["is_fix_up"], call.device.type == "cpu"
        shapes = {
            f: f.shape([m.work for m in members if m.function is f], is_fix_up, is_interpreted)
            for f in dict.fromkeys(member.function for member in members)
        }
        choice = {} if is_fix_up else call.choice
        shapes = {
            f: f.scaled(shape, choice.get("block_percent", 100)) for f, shape in shapes.items()
        }
        programs, numbers = 0, list[int]()
        pointer_types, number_types = list[Parameter](), list[Parameter]()
        for function, work, layout, _, own in members:
            programs += function.programs(work, shapes[function], is_fix_up)
            numbers += [*own, programs]
            own_pointers, own_numbers = function.parameters(layout)
            pointer_types += own_pointers
            number_types += [*own_numbers, number()]
        if not programs:
            return None
        # Several members choose among their pointers, which a buffer load cannot follow.
        first = call.members[details["members"][0]]
        if len(members) == 1 and _is_near(call, first, members[0].work.extents):
            pointer_types = [each._replace(is_near=True) for each in pointer_types]
        lengths = [length for shape in shapes.values() for length in shape]
        parameters = (*pointer_types, pointer(I64), *number_types, *map(constant, lengths))
        threads = choice.get("threads", details["threads"])
        spends_registers = bool(choice.get("spends_registers", True))
        variant = Variant(
            self._kernel.code, details["name"], parameters, threads, 1, spends_registers
        )
        if not (is_fix_up or call.choices):
            call.choices += _choices(threads, all(f.scaled(s, 50) != s for f, s in shapes.items()))
        pointers = (address for member in members for address in member.pointers)
        return Step(self._build(variant, call.device), programs, [*pointers, call.errors, *numbers])


def launches_of(kernel: Kernel) -> Iterator[tuple[bool, list[int]]]:
    """For each launch that a call may make: whether it is a fix-up, and its members."""
    return ((launch["is_fix_up"], launch["members"]) for launch in kernel.details["kernels"])
