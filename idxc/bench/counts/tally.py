"""The running count of a step, to which eager torch, Inductor and idxc all add."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum, auto

from idxc.report.cost import Cost


class Seen(Enum):
    """Which of the ATen ops that run now would also run on a GPU."""

    ALL = auto()
    FALLBACKS = auto()  # in a graph of Inductor's, which has made kernels of the others
    NONE = auto()


class Tally:
    def __init__(self) -> None:
        self.costs: dict[str, Cost] | None = None  # by who ran what, while a step is counted
        self.seen = Seen.ALL

    def add(self, label: str, cost: Cost) -> None:
        if self.costs is not None and cost != Cost():
            self.costs[label] += cost

    @contextmanager
    def counting(self) -> Iterator[dict[str, Cost]]:
        self.costs = defaultdict(Cost)
        try:
            yield self.costs
        finally:
            self.costs = None

    @contextmanager
    def seeing(self, seen: Seen) -> Iterator[None]:
        before, self.seen = self.seen, seen
        try:
            yield
        finally:
            self.seen = before


TALLY = Tally()
