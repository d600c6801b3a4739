"""The words of the kernels that make, check and repair plans. One launch serves several indices.

Each index has a *slot* of words, whose last is the program at which its share of the grid ends.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, int32, int64

from idxc.runtime.gpu.plans import Plan

MAX_SLOTS = 32  # their words fit the 4 KB of an AMD launch
_FEWER_SLOTS = 16  # for kernels that Triton makes spill on AMD with more
MAX_DTYPES = 3


@dataclass(frozen=True, eq=False)
class Routine:
    """A kernel that each target has. An array has a fixed type, or one of its slot's `dtypes`."""

    name: str
    arrays: Mapping[str, torch.dtype | int]
    numbers: tuple[str, ...]
    most: int = MAX_SLOTS

    @property
    def words(self) -> tuple[str, ...]:
        return (*self.arrays, *self.numbers, "end")


# Turns a strided vector of indices into keys, and adds `base` to them. One that is out of range
# gets the key `segments`, and fails the check at `site` unless that is 0. Given a `ticket`, the
# keys are there already: only those that differ are written, and the ticket is then stored in the
# first word of `state`. It zeroes the first `clears` words of `state`.
CHECK = Routine(
    "check_keys",
    {"index": 0, "keys": 1, "state": int64, "errors": int64},
    ("site", "stride", "count", "segments", "lowest", "ticket", "clears", "base"),
)

# Sorts `keys` into a plan again. Program p takes the `span` segments from p * span, whose numbers
# differ in `bits` bits. It reads every key to find its own, so programs never wait for each other.
# Word 1 + p of `state` is the last ticket that it has served, so it nearly always returns at once.
# Having worked, it stores `number` at `notice`.
REPAIR = Routine(
    "repair",
    {"keys": 0, "order": 0, "sorted_keys": 0, "offsets": 0, "state": int64, "notice": int64},
    ("number", "count", "segments", "span", "bits"),
    most=_FEWER_SLOTS,
)
REPAIR_SHARE = 1 << 14  # the entries, or segments, that are worth one more program
STATE_WORDS = 128
STATE_BYTES = 8 * STATE_WORDS

# Checks an index as `CHECK` does, and sorts each `run` of its entries, which is a power of two. An
# entry's place is the count of those that go before it. Items from `count` on are segments, whose
# offsets are such counts too. Unless `clears` is 0, it zeroes that many words of `state`, and
# stores after them the keys in the index's own order.
RANK = Routine(
    "rank",
    dict(index=0, order=int32, sorted_keys=int32, offsets=int32, state=int64, errors=int64),
    ("site", "stride", "count", "segments", "lowest", "run", "items", "clears"),
    most=_FEWER_SLOTS,
)
RANK_COLUMNS = 512  # the entries that are compared with at once

# Merges sorted runs of `RUN` entries. An item's place is the sum of a bisection in each run.
MERGE = Routine(
    "merge",
    dict.fromkeys(("run_order", "run_keys", "order", "sorted_keys", "offsets"), int32),
    ("count", "items"),
)
RUN_BITS = 10
RUN = 1 << RUN_BITS
MERGE_WAYS = 4  # the runs that are bisected at once

# Turns `length` strided offsets into `count` ids, and checks them at `site`. Unless `bounds` is 0,
# it also makes their plan, with that many offsets. Whatever is given, the ids are sorted and in
# range, since they come from a bisection, and the plan is theirs, since it follows the same paths.
EXPAND = Routine(
    "expand_offsets",
    {"given": 0, "ids": int64, "order": 1, "keys": 1, "offsets": 1, "errors": int64},
    ("site", "stride", "length", "count", "bounds"),
    most=_FEWER_SLOTS,
)

# Makes a plan with a segment for each distinct key, from `count` sorted ones that lie at `start`
# among others. `changes[p]` is how often the keys change up to position p + 1. It takes `base` from
# keys, and `first` from entries. `found` gets the count of segments, and then the last key.
DISTINCT = Routine(
    "list_distinct",
    {"sorted_keys": 0, "sorted_order": 1, "changes": 2, "order": 2, "keys": 2, "offsets": 2}
    | {"rows": int64, "found": int64},
    ("start", "count", "base", "first"),
)

ROUTINES = (CHECK, REPAIR, RANK, MERGE, EXPAND, DISTINCT)


class SlotKernel(NamedTuple):
    launch: Callable[[int, list[int]], None]  # takes the count of programs, and every slot's words
    block: int  # the items of one program


# Takes a routine, a device, a count of slots, and their dtypes.
Kernels: TypeAlias = Callable[[Routine, torch.device, int, tuple[torch.dtype, ...]], SlotKernel]

_tickets = itertools.count(1)


class Slot(NamedTuple):
    dtypes: tuple[torch.dtype, ...]  # only slots with the same ones share a launch
    items: int
    words: Sequence[int]  # all but `end`


class Index:
    """An index as the kernels read it. It must live until they are launched."""

    __slots__ = ("address", "count", "dtype", "segments", "tensor", "words")

    def __init__(
        self, tensor: Tensor, segments: int, wrap: bool = False, site: tuple[int, int] = (0, 0)
    ) -> None:
        if tensor.is_contiguous():
            stride = 1
        else:
            tensor = tensor.reshape(-1)
            stride = tensor.stride(0)
        self.tensor, self.address, self.dtype = tensor, tensor.data_ptr(), tensor.dtype
        self.count, self.segments = tensor.numel(), segments
        self.words = (*site, stride, self.count, segments, -segments if wrap else 0)


def check_slot(index: Index, dtype: torch.dtype, keys: int, state: int = 0, base: int = 0) -> Slot:
    """For new keys."""
    words = (index.address, keys, state, *index.words, 0, state and STATE_WORDS, base)
    return Slot((index.dtype, dtype), index.count, words)


def verify_slot(index: Index, dtype: torch.dtype, state: int) -> Slot:
    """For the keys that are kept after a plan's state."""
    words = (index.address, state + STATE_BYTES, state, *index.words, next(_tickets), 0, 0)
    return Slot((index.dtype, dtype), index.count, words)


def repair_slot(plan: Plan, state: int, notice: int, number: int) -> Slot:
    distinct = plan.segments + 1  # an index out of range has a key too
    wanted = min(STATE_WORDS - 1, -(-max(plan.entries, distinct) // REPAIR_SHARE))
    span = -(-distinct // wanted)
    words = (state + STATE_BYTES, *plan.addresses, state, notice, number)
    numbers = (plan.entries, plan.segments, span, (span - 1).bit_length())
    return Slot((plan.dtype,), -(-distinct // span), (*words, *numbers))


def launch_slots(
    routine: Routine, slots: Sequence[Slot], kernels: Kernels, device: torch.device
) -> None:
    if len(slots) == 1:
        [(dtypes, items, words)] = slots
        launch, block = kernels(routine, device, 1, dtypes)
        programs = -(-items // block)
        return launch(programs, [*words, programs])
    alike: dict[tuple[torch.dtype, ...], list[Slot]] = {}
    for slot in slots:
        if slot.items:
            alike.setdefault(slot.dtypes, []).append(slot)
    for dtypes, same in alike.items():
        for start in range(0, len(same), routine.most):
            batch, programs, joined = same[start : start + routine.most], 0, list[int]()
            count = 1 << (len(batch) - 1).bit_length()
            launch, block = kernels(routine, device, count, dtypes)
            for _, items, words in batch:
                programs += -(-items // block)
                joined += words
                joined.append(programs)
            # Spare slots keep the variants few. They end where they start.
            joined += (*words, programs) * (count - len(batch))
            launch(programs, joined)
