"""The CPU's order: the program's own, so that a kernel finds its operands in the cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

from idxc.dialects.indexing import PlanOp
from idxc.dialects.kernels import FusedOp, inputs_of
from idxc.dialects.launches import LAUNCHED, MADE_BY_RUNTIME
from idxc.dialects.shapes import RequireOp

# A kernel moves up past at most this many launches, since its results then live longer.
REACH = 2
_ORDER: dict[type[Operation], int] = {RequireOp: 0, PlanOp: 2}


def with_neighbours(ops: list[Operation], end: Operation, most: int) -> Iterator[list[Operation]]:
    """Ops go into numbered rounds: first what costs no launch, then plans, then one launch."""
    launches: list[list[Operation]] = []
    before: dict[int, list[Operation]] = defaultdict(list)
    ready: dict[SSAValue, int] = {}  # the first round that can use a value

    def can_join(op: Operation, launch: list[Operation]) -> bool:
        return isinstance(op, FusedOp) and isinstance(launch[0], FusedOp) and len(launch) < most

    for op in ops:
        earliest = max((ready.get(value, 0) for value in inputs_of(op)), default=0)
        if isinstance(op, LAUNCHED | MADE_BY_RUNTIME):
            rounds = range(max(earliest, len(launches) - REACH), len(launches))
            chosen = next((n for n in rounds if can_join(op, launches[n])), len(launches))
            if chosen == len(launches):
                launches.append([])
            launches[chosen].append(op)
            earliest = chosen + 1
        else:
            before[earliest].append(op)
        ready.update(dict.fromkeys(op.results, earliest))
    for number in range(len(launches) + 1):
        yield from ([op] for op in sorted(before[number], key=lambda op: _ORDER.get(type(op), 1)))
        yield from launches[number : number + 1]
