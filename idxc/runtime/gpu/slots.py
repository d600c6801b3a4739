"""The words of the kernels that check and repair plans. One launch serves several indices.

Each index has a *slot* of words, whose last is the program at which its share of the grid ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from idxc.runtime.gpu.errors import Sites
from idxc.runtime.gpu.plans import Plan

MAX_SLOTS = 32  # their words fit the 4 KB of an AMD launch
MAX_REPAIR_SLOTS = 16  # with more, Triton's kernel spills on AMD

# Turns a strided vector of indices into keys. One that is out of range fails the check at `site`,
# and gets the key `segments`. Under `verify` the keys are there already: only those that differ
# are written, and `ticket` is then stored in the first word of `state`.
CHECK_WORDS = (
    *("index", "keys", "errors", "state"),
    *("site", "stride", "count", "segments", "lowest", "ticket", "end"),
)
CHECK_BLOCK = 1024  # entries for each program

# Sorts `keys` into a plan again. Program p takes the `span` segments from p * span, whose numbers
# differ in `bits` bits. It reads every key to find its own, so programs never wait for each other.
# Word 1 + p of `state` is the last ticket that it has served, so it nearly always returns at once.
# Having worked, it stores `number` at `notice`.
REPAIR_WORDS = (
    *("keys", "order", "sorted_keys", "offsets", "state", "notice"),
    *("number", "count", "segments", "span", "bits", "end"),
)
REPAIR_SHARE = 1 << 14  # the entries, or segments, that are worth one more program
_REPAIR_PROGRAMS = 127  # so that `state` fills 1 KB

# Takes the count of programs, and the words of every slot.
SlotKernel: TypeAlias = Callable[[int, list[int]], None]

_tickets = itertools.count(1)


class Slot(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # only slots with the same ones share a launch
    programs: int
    words: Sequence[int]  # all but `end`
    tensor: Tensor  # that must live until the launch


def check_slot(
    index: Tensor, keys: Tensor, segments: int, wrap: bool, sites: Sites, state: int = 0
) -> Slot:
    """`index` is not empty."""
    if index.dim() != 1:
        index = index.reshape(-1)
    count, (errors, site) = index.numel(), sites.on(keys.device)
    words = (index.data_ptr(), keys.data_ptr(), errors, state, site, index.stride(0), count)
    lowest, programs = -segments if wrap else 0, -(-count // CHECK_BLOCK)
    return Slot(
        (index.dtype, keys.dtype), programs, (*words, segments, lowest, next(_tickets)), index
    )


def repair_slot(plan: Plan, keys: Tensor, notice: int, number: int) -> Slot:
    """Its tensor is its `state`."""
    distinct = plan.segments + 1  # an index out of range has a key too
    wanted = min(_REPAIR_PROGRAMS, -(-max(plan.entries, distinct) // REPAIR_SHARE))
    span = -(-distinct // wanted)
    state = torch.zeros(1 + _REPAIR_PROGRAMS, dtype=torch.int64, device=keys.device)
    words = (keys.data_ptr(), *plan.addresses, state.data_ptr(), notice, number)
    numbers = (plan.entries, plan.segments, span, (span - 1).bit_length())
    return Slot((keys.dtype,), -(-distinct // span), (*words, *numbers), state)


def launch_slots(
    slots: Sequence[Slot], kernel_for: Callable[..., SlotKernel], most: int = MAX_SLOTS
) -> None:
    """`kernel_for` takes a count of slots, and their dtypes."""
    if len(slots) == 1:
        [(dtypes, programs, words, _)] = slots
        return kernel_for(1, *dtypes)(programs, [*words, programs])
    alike: dict[tuple[torch.dtype, ...], list[Slot]] = {}
    for slot in slots:
        alike.setdefault(slot.dtypes, []).append(slot)
    for dtypes, same in alike.items():
        for start in range(0, len(same), most):
            batch, programs, joined = same[start : start + most], 0, list[int]()
            for slot in batch:
                programs += slot.programs
                joined += (*slot.words, programs)
            # Spare slots keep the variants few. They end where they start.
            count = 1 << (len(batch) - 1).bit_length()
            joined += (*slot.words, programs) * (count - len(batch))
            kernel_for(count, *dtypes)(programs, joined)
