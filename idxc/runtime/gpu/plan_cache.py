"""Plans kept between calls, found without reading the index.

A plan is found by the index's storage and its place in that storage, so fresh views of one tensor
share it. The reference to the storage is weak: while it lives no other storage can have its
identity, and when it dies its plans go.

What is found is only a candidate, which kernels check and repair before its use. A sort is quicker
than a repair, so a plan is dropped when `_version` shows a write, or when repairs come often.
"""

from __future__ import annotations

import itertools
import os
import threading
import warnings
import weakref
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor, UntypedStorage

from idxc.errors import ToolchainError
from idxc.runtime.gpu.devices import is_in_graph_pool
from idxc.runtime.gpu.plans import Plan
from idxc.runtime.gpu.slots import Slot, repair_slot
from idxc.runtime.gpu.vendor import HostWords
from idxc.torch_private import version_of

_SHARE_OF_MEMORY = 8  # by default plans take up to an eighth of a GPU's memory
_FULL = 0.9  # of that memory
_SMALL_CACHE = 1 << 30
# The allocator rounds each of a plan's four tensors up to 512 bytes.
_LEAST_BYTES = 2048
# An index that needs two repairs within this many uses is not cached for the next FIRST_PAUSE
# uses. Each later pause is twice as long, so repairs stay rare however it behaves.
RARE_USES = 100
FIRST_PAUSE = 1000
_NOTICES = 4096
_HISTORIES = 4096  # for one storage

Key: TypeAlias = tuple[object, ...]

_numbers = itertools.count(1)


@cache
def _notices(device: torch.device) -> HostWords:
    """Where a repair leaves its index's number. Indices may share a word, which only delays it."""
    return HostWords(device, _NOTICES)


@dataclass(slots=True)
class _History:
    """What has happened to one index's plans."""

    number: int = field(default_factory=lambda: next(_numbers))
    uses: int = 0
    last_repair: int = -RARE_USES  # as a count of uses, like the next
    paused_until: int = 0
    pauses: int = 0
    evicted_version: int | None = None  # of the index, when its plan had to make room

    def note_repair(self) -> None:
        if self.uses - self.last_repair < RARE_USES:
            self.paused_until = self.uses + (FIRST_PAUSE << self.pauses)
            self.pauses += 1
        self.last_repair = self.uses

    @property
    def is_paused(self) -> bool:
        return self.uses < self.paused_until


@dataclass(eq=False, slots=True)
class Entry:
    plan: Plan
    record: Tensor  # a repair's state, and then the keys in the index's own order
    version: int
    owner: _Owner
    history: _History
    repair: Slot | None = None  # made when the plan is first used again

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + self.record.nbytes + _LEAST_BYTES

    def prepare_repair(self) -> None:
        number = self.history.number
        notice = self.owner.notices.address + 8 * (number % _NOTICES)
        self.repair = repair_slot(self.plan, self.record.data_ptr(), notice, number)

    def take_notice(self) -> bool:
        """Whether the device has repaired the plan since this was last asked."""
        words, number = self.owner.notices.words, self.history.number
        if words[number % _NOTICES] != number:
            return False
        words[number % _NOTICES] = 0
        return True


@dataclass(eq=False)
class _Owner:
    """A storage that plans were made from."""

    storage: weakref.ref[UntypedStorage]
    device: torch.device
    notices: HostWords
    keys: set[Key] = field(default_factory=set)
    histories: dict[Key, _History] = field(default_factory=dict)
    tracked_version: int | None = None

    def history(self, key: Key) -> _History:
        if key not in self.histories:
            if len(self.histories) >= _HISTORIES:
                del self.histories[next(iter(self.histories))]
            self.histories[key] = _History()
        return self.histories[key]


def key_of(index: Tensor, segments: int, wrap: bool, stream: int) -> Key:
    """Each stream has its own plans, so none is read before it is built or after it is freed."""
    storage, offset = id(index.untyped_storage()), index.storage_offset()
    return (storage, offset, index.shape, index.stride(), index.dtype, segments, wrap, stream)


def _version_of(tensor: Tensor) -> int:
    """An inference tensor counts no writes."""
    return -1 if tensor.is_inference() else version_of(tensor)


def limit_in_bytes(device: torch.device, held: int, added: int) -> int:
    """What plans may take on a device that holds some, and is about to be given more."""
    if text := os.environ.get("IDXC_PLAN_CACHE_MB"):
        if not (text.isascii() and text.isdigit()):
            raise ToolchainError(f"IDXC_PLAN_CACHE_MB must be a whole number, not {text!r}")
        return int(text) << 20
    if device.type == "cpu":  # under the interpreter or the emulator
        return _SMALL_CACHE
    total = _total_memory(device)
    limit = total // _SHARE_OF_MEMORY
    # When torch's own ops run out of memory idxc cannot make way, so a large cache stops growing
    # before that. The peak is slow to read.
    if held + added > _SMALL_CACHE and torch.cuda.max_memory_allocated(device) > _FULL * total:
        return min(limit, max(held, _SMALL_CACHE))
    return limit


@cache
def _total_memory(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).total_memory)


class PlanCache:
    """On each device, drops the plans that have gone longest unused."""

    def __init__(self) -> None:
        self._entries: dict[torch.device, OrderedDict[Key, Entry]] = defaultdict(OrderedDict)
        self._nbytes: dict[torch.device, int] = defaultdict(int)
        self._owners: dict[int, _Owner] = {}
        self._dead: list[int] = []
        self._lock = threading.Lock()
        self._has_warned = False

    @property
    def nbytes(self) -> int:
        return sum(self._nbytes.values())

    def find(self, key: Key, index: Tensor, device: torch.device) -> Entry | None:
        with self._lock:
            self._drop_dead()
            entries = self._entries[device]
            if (entry := entries.get(key)) is None:
                return None
            if entry.take_notice():
                entry.history.note_repair()
            if entry.history.is_paused or entry.version != _version_of(index):
                self._drop(key, device)
                return None
            if entry.repair is None:
                entry.prepare_repair()
            entry.history.uses += 1
            entries.move_to_end(key)
            return entry

    def keep(self, key: Key, index: Tensor, plan: Plan, record: Tensor) -> None:
        device, version = record.device, _version_of(index)
        if is_in_graph_pool(device):
            return
        with self._lock:
            owner = self._owner_of(index)
            history = owner.history(key)
            history.uses += 1
            if history.is_paused:
                return
            self._drop(key, device)
            entry, entries = Entry(plan, record, version, owner, history), self._entries[device]
            limit = limit_in_bytes(device, self._nbytes[device], entry.nbytes)
            warns = history.evicted_version == version and limit > 0 and not self._has_warned
            self._has_warned |= warns
            entries[key] = entry
            owner.keys.add(key)
            self._nbytes[device] += entry.nbytes
            history.evicted_version = None
            if entry.nbytes > limit:
                self._evict(key, device)
            while self._nbytes[device] > limit:
                self._evict(next(iter(entries)), device)
        if warns:
            warnings.warn(
                f"idxc is sorting an unchanged index of {plan.entries:,} entries again, because "
                f"{device} had no room to keep its plan of {entry.nbytes / 2**20:,.1f} MiB. Plans "
                f"may take {limit >> 20:,} MiB in all, and are dropped when memory runs out: "
                "raise IDXC_PLAN_CACHE_MB, or free some memory. This is said only once.",
                stacklevel=1,
            )

    def release_memory(self) -> bool:
        """Drop every plan because memory has run out. False if there was none."""
        with self._lock:
            held = [(key, device) for device, own in self._entries.items() for key in own]
            for key, device in held:
                self._evict(key, device)
        return bool(held)

    def forget(self, tensor: Tensor) -> None:
        """Drop this storage's plans. A caller that knows of a write saves a repair by this."""
        with self._lock:
            if (owner := self._owners.get(id(tensor.untyped_storage()))) is not None:
                self._drop_all(owner)

    def track_version(self, tensor: Tensor) -> None:
        """Drop this storage's plans if the tensor has been written since it was last tracked.

        This is for callers that go on to pass aliases with version counters of their own.
        """
        version = _version_of(tensor)
        with self._lock:
            owner = self._owner_of(tensor)
            if version != owner.tracked_version:
                self._drop_all(owner)
            owner.tracked_version = version

    def clear(self) -> None:
        with self._lock:
            for owner in self._owners.values():
                self._drop_all(owner)

    def _owner_of(self, tensor: Tensor) -> _Owner:
        self._drop_dead()
        storage = tensor.untyped_storage()
        identity = id(storage)
        if identity not in self._owners:
            reference = weakref.ref(storage, lambda _: self._bury(identity))
            self._owners[identity] = _Owner(reference, tensor.device, _notices(tensor.device))
        return self._owners[identity]

    def _bury(self, identity: int) -> None:
        # A storage can die in any thread, even in one that holds the lock.
        self._dead.append(identity)
        if self._lock.acquire(blocking=False):
            try:
                self._drop_dead()
            finally:
                self._lock.release()

    def _drop_dead(self) -> None:
        while self._dead:
            self._drop_all(self._owners.pop(self._dead.pop()))

    def _drop_all(self, owner: _Owner) -> None:
        for key in list(owner.keys):
            self._drop(key, owner.device)

    def _evict(self, key: Key, device: torch.device) -> None:
        entry = self._entries[device][key]
        entry.history.evicted_version = entry.version
        self._drop(key, device)

    def _drop(self, key: Key, device: torch.device) -> None:
        if (entry := self._entries[device].pop(key, None)) is not None:
            entry.owner.keys.remove(key)
            self._nbytes[device] -= entry.nbytes


PLANS = PlanCache()
forget_plans = PLANS.forget
track_version = PLANS.track_version
