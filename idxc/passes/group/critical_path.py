"""A GPU's order: as few launches as the longest chain of kernels needs, while memory allows.

This is list scheduling. Each launch takes the kernels that head a longest chain, and with them
those that the program would have run by then. Nothing else runs early, since it would hold memory.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from xdsl.ir import Operation, SSAValue

from idxc.dialects.indexing import PlanOp, SegmentIdsOp
from idxc.dialects.kernels import FusedOp, GroupOp, ReduceOp, inputs_of
from idxc.dialects.launches import LAUNCHED, MADE_BY_RUNTIME
from idxc.dialects.shapes import RequireOp
from idxc.dialects.sizes import product
from idxc.dialects.types import dtype_of, is_tensor, shape_of
from idxc.dialects.typical import estimate
from idxc.targets import UNSPLIT_ENTRIES

# The memory that may be in use, as a share of the peak in the program's own order, and beyond that.
GROWTH = 1.2
SPARE_BYTES = 1 << 24

_RANKS: dict[type[Operation], int] = {RequireOp: 0, SegmentIdsOp: 2, PlanOp: 3}


def along_critical_path(
    ops: list[Operation], end: Operation, most: int
) -> Iterator[list[Operation]]:
    """Each list is one op, or the kernels of one launch."""
    graph = _Graph(ops)
    budget = GROWTH * _Memory(ops, end).peak(ops) + SPARE_BYTES
    memory = _Memory(ops, end)
    while graph.ready:
        for step in graph.free_steps() or _launches(graph, budget - memory.used, most):
            yield step
            graph.finish(step)
            memory.run(step)


class _Graph:
    def __init__(self, ops: list[Operation]) -> None:
        self.places = {op: place for place, op in enumerate(ops)}
        self.users: dict[Operation, list[Operation]] = defaultdict(list)
        self.waits = Counter[Operation]()
        for op in ops:
            for maker in {value.owner for value in inputs_of(op)}:
                if isinstance(maker, Operation) and maker in self.places:
                    self.users[maker].append(op)
                    self.waits[op] += 1
        self.ready = {op for op in ops if not self.waits[op]}
        self.heights: dict[Operation, int] = {}  # the kernels in the longest chain from each op
        for op in reversed(ops):
            below = max(map(self.heights.__getitem__, self.users[op]), default=0)
            self.heights[op] = below + isinstance(op, FusedOp | GroupOp)

    def in_order(self, ops: Iterable[Operation]) -> list[Operation]:
        return sorted(ops, key=self.places.__getitem__)

    def free_steps(self) -> list[list[Operation]]:
        """Tests of sizes come first. Plans wait for views, so that all of them are adjacent."""
        ops = self.in_order(op for op in self.ready if not isinstance(op, LAUNCHED))
        first = min((_RANKS.get(type(op), 1) for op in ops), default=0)
        return [[op] for op in ops if _RANKS.get(type(op), 1) == first]

    def finish(self, step: list[Operation]) -> None:
        self.ready.difference_update(step)
        for user in (user for op in step for user in self.users[op]):
            self.waits[user] -= 1
            if not self.waits[user]:
                self.ready.add(user)


def _launches(graph: _Graph, room: float, most: int) -> list[list[Operation]]:
    """A GEMM, which may ready more kernels for the next launch, or else that launch."""
    ready = graph.in_order(graph.ready)
    height = max(map(graph.heights.__getitem__, ready))
    critical = [op for op in ready if graph.heights[op] == height]
    overdue = [op for op in ready[: ready.index(critical[-1])] if graph.heights[op] < height]
    for op in graph.in_order([*critical, *overdue]):
        if not isinstance(op, FusedOp) and _bytes_made(op) <= room:
            return [[op]]
    # A fix-up is a launch of its own, so a kernel that has one waits for another that has.
    if not any(map(_has_fix_up, critical)):
        overdue = [op for op in overdue if not _has_fix_up(op)]
    chosen: list[Operation] = []
    for op in (*critical, *overdue):
        if isinstance(op, FusedOp) and _bytes_made(op) <= room and len(chosen) < most:
            chosen.append(op)
            room -= _bytes_made(op)
    return [graph.in_order(chosen) or ready[:1]]


def _has_fix_up(op: Operation) -> bool:
    if not isinstance(op, FusedOp) or not (entry := op.positions("entry")):
        return False
    if op.plan is None and estimate(op.extents[entry[0].index], op) <= UNSPLIT_ENTRIES:
        return False
    return any(isinstance(inner, ReduceOp) and inner.axes == entry for inner in op.body.ops)


def _buffers_made(op: Operation) -> list[SSAValue]:
    is_own = isinstance(op, LAUNCHED | MADE_BY_RUNTIME) and not getattr(op, "into", ())
    return [result for result in op.results if is_own and is_tensor(result)]


def _bytes_of(tensor: SSAValue) -> int:
    return estimate(product(shape_of(tensor)), tensor) * dtype_of(tensor).itemsize


def _bytes_made(op: Operation) -> int:
    return sum(map(_bytes_of, _buffers_made(op)))


class _Memory:
    """The bytes that a function's own buffers take as its ops run."""

    def __init__(self, ops: list[Operation], end: Operation) -> None:
        self.used = 0
        self.reads: dict[Operation, set[SSAValue]] = {}
        self.readers = Counter[SSAValue]()
        holds: dict[SSAValue, set[SSAValue]] = {}  # the buffers that each value lies in
        for op in (*ops, end):
            self.reads[op] = {buffer for v in inputs_of(op) for buffer in holds.get(v, ())}
            self.readers.update(self.reads[op])
            if made := _buffers_made(op):
                holds.update((buffer, {buffer}) for buffer in made)
            elif not isinstance(op, PlanOp):
                within = {buffer for value in op.operands for buffer in holds.get(value, ())}
                holds.update(dict.fromkeys(op.results, within))

    def run(self, step: list[Operation]) -> int:
        """Returns the bytes in use during the step."""
        self.used = during = self.used + sum(map(_bytes_made, step))
        for buffer in (buffer for op in step for buffer in self.reads[op]):
            self.readers[buffer] -= 1
            if not self.readers[buffer]:
                self.used -= _bytes_of(buffer)
        return during

    def peak(self, ops: list[Operation]) -> int:
        return max((self.run([op]) for op in ops), default=0)
