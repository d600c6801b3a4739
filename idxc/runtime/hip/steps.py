"""The launches of a HIP file: the variant of each entry point, and the words that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

from idxc.program.artifact import Kernel
from idxc.runtime.gpu.launcher import Address, Call, Member, Step, all_fit
from idxc.runtime.hip.geometry import FIX_UP, MAIN, Grid, Part
from idxc.runtime.hip.modules import entry
from idxc.targets import HIP_THREADS

_HEADER_WORDS = 4  # IDX_DIRECTORY


class _Task(NamedTuple):
    """A part of one member."""

    number: int  # of the part
    part: Part
    member: Member
    grids: dict[str, Grid]
    scratch: Address


class _Share(NamedTuple):
    part: Part
    member: int


T = TypeVar("T", _Task, _Share)


class HipSteps:
    def __init__(self, kernel: Kernel) -> None:
        self._kernel, self.adds_floats = kernel, kernel.details["adds_floats"]
        self._parts = [Part(**part) for part in kernel.details["parts"]]

    def __call__(self, call: Call) -> Iterator[Step]:
        tasks, threads = [], {MAIN: call.choice.get("threads", HIP_THREADS), FIX_UP: HIP_THREADS}
        call.choices += [(("threads", other),) for other in (HIP_THREADS // 2, 2 * HIP_THREADS)]
        for m, n in self._kernel.details["tasks"]:
            main, fix_up, scratch = self._parts[n].measure(call.members[m].numbers)
            if call.choice:
                main = self._parts[n].measure(call.members[m].numbers, threads[MAIN])[0]
            grids = {MAIN: main, FIX_UP: fix_up}
            tasks.append(_Task(n, self._parts[n], call.members[m], grids, call.reserve(scratch)))
        launches = [
            (name, *_words(call, name, batch))
            for name in (MAIN, FIX_UP)
            for batch in _fit(tasks, name, self._kernel.details["capacities"].get(name, 0))
        ]
        numbers = [number for member in call.members for number in member.numbers]
        numbers += [blocks * threads[name] for name, blocks, _ in launches]
        defines = {
            "IDX_UNPACKED": _unpacked(tasks),
            "IDX_WIDE_NUMBERS": int(not all_fit(numbers, 32)),
            "IDX_WIDE_PLANS": int(call.has_wide_plans),
        }
        variant, code = tuple(d for d in defines.items() if d[1]), self._kernel.code
        for name, blocks, words in launches:
            if blocks:
                capacity = self._kernel.details["capacities"][name]
                own = (("IDX_THREADS", threads[name]),) * (threads[name] != HIP_THREADS)
                kernel = entry(code, name, call.device, threads[name], capacity, variant + own)
                yield Step(kernel, blocks, words)


def _unpacked(tasks: Sequence[_Task]) -> int:
    """A bit for each access whose strides or alignment rule out a vector."""
    bits = 0
    for task in tasks:
        member, own = task.member, 0
        for bit, buffer, alignment, walked, *others in task.part.packed:
            is_misaligned = member.misalignment(buffer) % (alignment * member.item_sizes[buffer])
            strides = (member.numbers[stride] for stride in others)
            if is_misaligned or member.numbers[walked] != 1 or any(s % alignment for s in strides):
                own |= 1 << bit
        if own and task.grids[MAIN].blocks:
            bits |= own
    return bits


def _words(call: Call, name: str, tasks: Sequence[_Task]) -> tuple[int, list[Address | int]]:
    """One launch's blocks and words, as `fused.h` reads them."""
    blocks, directory, words = 0, list[int](), list[Address | int]()
    for task in tasks:
        member, grid = task.member, task.grids[name]
        directory.append(blocks << 32 | task.number << 16 | _HEADER_WORDS + len(tasks) + len(words))
        sources: dict[str, Sequence[Address | int]] = {
            "buffer": member.buffers,
            "plan": member.plan,
            "number": member.numbers,
            "site": [member.site],
            "scratch": [task.scratch.offset],
            "split": [grid.split],
            "strands": [grid.strands],
            "chunk": [grid.chunk],
            "chunks": [grid.chunks],
        }
        words += [sources[source][n] for source, n in task.part.words[name]]
        blocks += grid.blocks
    return blocks, [call.errors, call.scratch, blocks, len(tasks), *directory, *words]


def _fit(tasks: Sequence[T], name: str, capacity: int) -> Iterator[list[T]]:
    """The tasks of a pass, in as few launches as will hold their words."""
    batch: list[T] = []
    used = _HEADER_WORDS
    for task in (task for task in tasks if name in task.part.words):
        length = 1 + len(task.part.words[name])
        if used + length > capacity:
            yield batch
            batch, used = [], _HEADER_WORDS
        batch.append(task)
        used += length
    if batch:
        yield batch


def launches_of(kernel: Kernel) -> Iterator[tuple[bool, list[int]]]:
    """For each launch that a call may make: whether it is a fix-up, and its members."""
    parts = [Part(**part) for part in kernel.details["parts"]]
    shares = [_Share(parts[n], member) for member, n in kernel.details["tasks"]]
    for name in (MAIN, FIX_UP):
        for batch in _fit(shares, name, kernel.details["capacities"].get(name, 0)):
            yield name == FIX_UP, [share.member for share in batch]
