"""Which plans are kept from call to call. It only offers candidates: the planner verifies them."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from idxc.runtime.cpu.plans import Plan

Key = tuple[int, int, int, int]  # entries, segments, a fingerprint, and the columns carried

MAX_BYTES = 1 << 30
MAX_PLANS = 4096
MAX_REMEMBERED = 8192


class PlanCache:
    """Least recently used out first, within `max_bytes`.

    A retired plan leaves its key behind. If that index comes back, its next plan is not retired:
    so a cycle through many graphs settles in the cache, and an endless stream never fills it.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self.max_bytes = max_bytes
        self.sorts = 0  # how many indices have been sorted in this process
        self.clear()

    def clear(self) -> None:
        self._lock = threading.Lock()
        self._plans: OrderedDict[Key, Plan] = OrderedDict()
        self._retired: OrderedDict[Key, None] = OrderedDict()
        self.find = self._plans.get
        self.nbytes = 0

    def note_use(self, key: Key) -> None:
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)

    def keep(self, key: Key, plan: Plan) -> None:
        with self._lock:
            self._drop(key)
            if plan.nbytes <= self.max_bytes:
                self._plans[key] = plan
                self.nbytes += plan.nbytes
            while self.nbytes > self.max_bytes or len(self._plans) > MAX_PLANS:
                self._drop(next(iter(self._plans)))

    def retire(self, key: Key) -> None:
        with self._lock:
            if key not in self._retired:
                self._drop(key)
                self._retired[key] = None
                if len(self._retired) > MAX_REMEMBERED:
                    self._retired.popitem(last=False)

    def _drop(self, key: Key) -> None:
        if plan := self._plans.pop(key, None):
            self.nbytes -= plan.nbytes


CACHE = PlanCache()
# Another thread may have held the lock, or been part-way through a change.
os.register_at_fork(after_in_child=CACHE.clear)
