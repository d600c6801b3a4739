"""Plans kept between calls, found without reading the index.

A plan is found by the index's storage, its place in that storage and its `_version`, so fresh views
of one tensor share it. The reference to the storage is weak: while it lives no other storage can
have its identity, and when it dies its plans go. `_version` misses some writes, so each plan keeps
the keys that it was made from, and a kernel compares them on every use.
"""

from __future__ import annotations

import os
import threading
import weakref
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor, UntypedStorage

from idxc.errors import ToolchainError
from idxc.runtime.gpu.plans import Plan

DEFAULT_LIMIT_MB = 1024
# What a plan costs at the least: the allocator rounds each of its four tensors up to 512 bytes.
_LEAST_BYTES = 2048

Key: TypeAlias = tuple[object, ...]


@dataclass(frozen=True)
class Entry:
    plan: Plan
    keys: Tensor  # in the index's own order
    version: int
    owner: int

    @property
    def nbytes(self) -> int:
        return self.plan.nbytes + self.keys.nbytes + _LEAST_BYTES


@dataclass
class _Owner:
    """A storage that plans were made from."""

    storage: weakref.ref[UntypedStorage]
    keys: set[Key] = field(default_factory=set)
    tracked_version: int | None = None


def key_of(index: Tensor, segments: int, wrap: bool, stream: int) -> Key:
    """Each stream has its own plans, so none is read before it is built or after it is freed."""
    storage, offset = id(index.untyped_storage()), index.storage_offset()
    return (storage, offset, index.shape, index.stride(), index.dtype, segments, wrap, stream)


def limit_in_bytes() -> int:
    text = os.environ.get("IDXC_PLAN_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not (text.isascii() and text.isdigit()):
        raise ToolchainError(f"IDXC_PLAN_CACHE_MB must be a whole number, not {text!r}")
    return int(text) << 20


class PlanCache:
    """Drops the plans that have gone longest unused."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._entries: OrderedDict[Key, Entry] = OrderedDict()
        self._owners: dict[int, _Owner] = {}
        self._dead: list[int] = []
        self._lock = threading.Lock()

    def find(self, key: Key, index: Tensor) -> Entry | None:
        with self._lock:
            self._drop_dead()
            entry = self._entries.get(key)
            if entry is None or entry.version != index._version:
                return None
            self._entries.move_to_end(key)
            return entry

    def keep(self, key: Key, index: Tensor, plan: Plan, keys: Tensor) -> None:
        entry = Entry(plan, keys, index._version, id(index.untyped_storage()))
        limit = limit_in_bytes()
        with self._lock:
            owner = self._owner_of(index)
            self._drop(key)
            if entry.nbytes <= limit:
                self._entries[key] = entry
                owner.keys.add(key)
                self.nbytes += entry.nbytes
            while self.nbytes > limit:
                self._drop(next(iter(self._entries)))

    def forget(self, tensor: Tensor) -> None:
        """Drop the plans of this tensor's storage, for a writer that `_version` does not see."""
        with self._lock:
            if (owner := self._owners.get(id(tensor.untyped_storage()))) is not None:
                self._drop_all(owner)

    def track_version(self, tensor: Tensor) -> None:
        """Drop this storage's plans if the tensor has been written since it was last tracked.

        This is for callers that go on to pass aliases with version counters of their own.
        """
        version = None if tensor.is_inference() else tensor._version
        with self._lock:
            owner = self._owner_of(tensor)
            if version is None or version != owner.tracked_version:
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
            self._owners[identity] = _Owner(weakref.ref(storage, lambda _: self._bury(identity)))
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
            self._drop_all(self._owners[identity := self._dead.pop()])
            del self._owners[identity]

    def _drop_all(self, owner: _Owner) -> None:
        for key in list(owner.keys):
            self._drop(key)

    def _drop(self, key: Key) -> None:
        if (entry := self._entries.pop(key, None)) is not None:
            self._owners[entry.owner].keys.remove(key)
            self.nbytes -= entry.nbytes


PLANS = PlanCache()
forget_plans = PLANS.forget
track_version = PLANS.track_version
