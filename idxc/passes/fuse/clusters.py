"""Decides which stored values share a kernel.

Values join when they run over the same axes and read the same data, and a pointwise use of a
reduction joins as its epilogue. Shapes and axes here leave out every axis of size 1.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import count, islice, takewhile
from math import gcd

from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import is_static_width
from idxc.dialects.launches import LAUNCHED
from idxc.dialects.shapes import BroadcastOp, DenseReduceOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, is_tensor, shape_of
from idxc.passes.fuse.materialise import (
    MAX_INLINED_OPS,
    Storage,
    inputs_of,
    is_narrow,
    is_pointwise,
    squeezed,
)
from idxc.passes.fuse.prepare import trailing_axes
from idxc.targets import Architecture

MAX_MEMBERS = 8
MAX_MEMBERS_WITH_ROWS = 16  # a norm's gradient has several sums along its rows, and down them
MIN_DENSE_ENTRIES = 1024
MAX_OPS = 2 * MAX_INLINED_OPS
MAX_DELAY = 8  # launches, for which all that the waiting ones read stays in memory
WAVE_LANES, LANE_ELEMENTS = 32, 8
RECENT_READERS = 4  # how many earlier readers of a tensor a value may join


class Level(Enum):
    """Where in a kernel a value is computed."""

    POINT = auto()  # at every point of the domain
    ROW = auto()  # once the entries are reduced
    HEAD = auto()  # once the last feature axes are reduced


@dataclass(frozen=True)
class Key:
    """An index that gives each entry its segment, with no plan."""

    index: SSAValue
    segments: Dim
    wrap: bool


@dataclass(frozen=True)
class Entries:
    """The axes that are reduced entry by entry, and the plan or the key that segments them."""

    axes: tuple[int, ...]
    first_feature: int
    plan: SSAValue | None = None
    key: Key | None = None


@dataclass(frozen=True)
class Domain:
    shape: tuple[Dim, ...]
    entries: Entries | None = None
    reduced_features: int = 0
    is_atomic: bool = False
    revisits_rows: bool = False  # a reduction of features is used along those features

    def joined(self, other: Domain, fewest: int) -> Domain | None:
        """One domain that serves both, if there is one and it makes neither slower."""
        if self.shape != other.shape or self.is_atomic or other.is_atomic:
            return None
        entries = self.entries or other.entries
        reduced = self.reduced_features or other.reduced_features
        if other.entries not in (None, entries) or other.reduced_features not in (0, reduced):
            return None
        if entries and self.entries != other.entries:
            # Work for each entry would now go in the plan's order, which only wide rows repay.
            features = self.shape[entries.first_feature :]
            if is_narrow(features) or (
                entries.plan is None and not self._has_chunks(entries, fewest)
            ):
                return None
            if reduced and (reduced > len(features) or not is_static_width(features)):
                return None
        revisits = self.revisits_rows or other.revisits_rows
        if entries and revisits and not _fits_a_wave(self.shape[-reduced:]):
            return None
        return Domain(self.shape, entries, reduced, revisits_rows=revisits)

    def _has_chunks(self, entries: Entries, fewest: int) -> bool:
        """Whether a dense sum, such as a bias's gradient, leaves threads enough to share."""
        length = product([self.shape[axis] for axis in entries.axes])
        is_long = not isinstance(length, int) or length >= fewest
        return entries.key is None and is_long


# Each value in memory, with the count of last axes along which it is repeated: 0 if it is read
# pointwise, and None if it is read in any other way.
Reads = dict[SSAValue, int | None]


@dataclass
class Unit:
    """What one stored value asks of a kernel."""

    value: SSAValue
    domain: Domain
    level: Level
    reads: Reads
    row_reads: Reads  # of a scatter's base, which joins after the reduction
    ops: int
    needs_lanes: bool = False  # too much arithmetic to do one element at a time


@dataclass(eq=False)
class Cluster:
    domain: Domain
    levels: dict[SSAValue, Level] = field(default_factory=dict)
    wanted: set[SSAValue] = field(default_factory=set)  # by anything outside
    ops: int = 0

    @property
    def stored(self) -> list[SSAValue]:
        return [value for value in self.levels if value in self.wanted]

    def admit(self, unit: Unit, holds_rows: bool) -> tuple[Domain, Level] | None:
        """Threads that hold a whole row can go along it again, with the row's own sum in hand."""
        most = MAX_MEMBERS_WITH_ROWS if holds_rows else MAX_MEMBERS
        if len(self.levels) >= most or self.ops + unit.ops > MAX_OPS:
            return None
        read, row_read = self._levels_in(unit.reads), self._levels_in(unit.row_reads)
        is_map = unit.level == Level.POINT and not unit.domain.is_atomic
        for level in (Level.ROW, Level.HEAD):
            if is_map and read == {level}:
                entries = self.domain.entries
                features = self.domain.shape[entries.first_feature :] if entries else ()
                is_scalar = level == Level.HEAD or not features
                return None if is_scalar and unit.needs_lanes else (self.domain, level)
        asked = unit.domain
        if holds_rows and self._revisits(unit.reads):
            read, asked = read - {None}, replace(asked, revisits_rows=True)
        # So few rows take a GPU less time than the launch does, however they are shared out.
        domain = self.domain.joined(asked, 0 if holds_rows else MIN_DENSE_ENTRIES)
        if domain and read <= {Level.POINT} and row_read <= {Level.ROW}:
            return domain, unit.level
        return None

    def _levels_in(self, reads: Reads) -> set[Level | None]:
        return {self.levels[v] if k == 0 else None for v, k in reads.items() if v in self.levels}

    def _revisits(self, reads: Reads) -> bool:
        """Whether all that is not read pointwise is a row's own sum, or comes from that."""
        spread = {(self.levels[v], k) for v, k in reads.items() if v in self.levels and k != 0}
        return spread == {(Level.HEAD, self.domain.reduced_features)}


Step = Cluster | Operation  # a kernel, or an op that outlives the pass


def form_clusters(block: Block, storage: Storage, machine: Architecture) -> list[Step]:
    """The kernels and the kept ops, in the order in which they run.

    A kernel waits for a later value that can join it. On a GPU the readers of its results wait too.
    """
    steps = _Steps(machine)
    for op in block.ops:
        if op in storage.kept:
            steps.add(op, inputs_of(op), op.results)
        elif op.results and op.results[0] in storage.roots:
            steps.place(_unit_of(op, storage), is_urgent=op.results[0] in storage.urgent)
    return [step for step in steps.times if not isinstance(step, Cluster) or step.wanted]


class _Steps:
    def __init__(self, machine: Architecture) -> None:
        self.machine, self.clock = machine, count()
        self.times: dict[Step, int] = {}  # in order
        self.stage_start = 0  # no earlier kernel can be joined
        self.makers: dict[SSAValue, Step] = {}
        self.followers: dict[Step, list[Step]] = defaultdict(list)
        self.readers: dict[SSAValue, list[Cluster]] = defaultdict(list)

    def add(self, step: Step, inputs: Iterable[SSAValue], results: Iterable[SSAValue]) -> None:
        self.times.setdefault(step, next(self.clock))
        if isinstance(step, BindSizeOp):
            self.stage_start = self.times[step]
        for value in inputs:
            if (maker := self.makers.get(value, step)) is not step:
                self.followers[maker].append(step)
                if isinstance(maker, Cluster):
                    maker.wanted.add(value)
        self.makers.update(dict.fromkeys(results, step))

    def place(self, unit: Unit, is_urgent: bool) -> None:
        plan = unit.domain.entries and unit.domain.entries.plan
        inputs = [*([plan] if plan else []), *unit.reads, *unit.row_reads]
        cluster = self._join(unit, inputs) or Cluster(unit.domain, {unit.value: unit.level})
        cluster.ops += unit.ops
        self.add(cluster, inputs, [unit.value])
        if is_urgent:
            cluster.wanted.add(unit.value)
        for value in inputs:
            self.readers[value].append(cluster)

    def _join(self, unit: Unit, inputs: list[SSAValue]) -> Cluster | None:
        makers = [self.makers[value] for value in inputs if value in self.makers]
        producers = (maker for maker in makers if isinstance(maker, Cluster))
        # Sharing only an index saves wide rows nothing, and would keep their results for longer.
        shared = filter(_has_rows, inputs) if _is_wide(unit.domain.shape) else inputs
        siblings = [other for value in shared for other in self.readers[value][-RECENT_READERS:]]
        latest_first = sorted(producers, key=self.times.__getitem__, reverse=True)
        for cluster in dict.fromkeys([*latest_first, *siblings]):
            admitted = cluster.admit(unit, holds_rows=self.machine.wave_width > 1)
            if admitted is None or self.times[cluster] < self.stage_start:
                continue
            others = [maker for maker in makers if maker is not cluster]
            is_early = any(self.times[maker] > self.times[cluster] for maker in others)
            if is_early and not self._delay(cluster, others):
                continue
            cluster.domain, cluster.levels[unit.value] = admitted
            return cluster
        return None

    def _delay(self, cluster: Cluster, awaited: list[Step]) -> bool:
        """Moves it to the end, with all that follows from it, unless that holds what it awaits."""
        delayed: list[Step] = [cluster]
        if cluster.wanted:
            later = takewhile(lambda step: step is not cluster, reversed(self.times))
            launches = (step for step in later if isinstance(step, Cluster | LAUNCHED))
            if not self.machine.pays_for_launches or any(islice(launches, MAX_DELAY, None)):
                return False
            for step in delayed:
                delayed += set(self.followers[step]).difference(delayed)
            if not set(delayed).isdisjoint(awaited):
                return False
        for step in sorted(delayed, key=self.times.__getitem__):
            del self.times[step]
            self.times[step] = next(self.clock)
        return True


def _fits_a_wave(row: tuple[Dim, ...]) -> bool:
    """Whether each lane needs only one vector of it, so that it can also sum over the entries."""
    width, last = product(row), row[-1]
    assert isinstance(width, int) and isinstance(last, int)
    return width <= WAVE_LANES * gcd(last, LANE_ELEMENTS)


def _is_wide(shape: tuple[Dim, ...]) -> bool:
    return not is_narrow((product(shape[1:]),))


def _has_rows(value: SSAValue) -> bool:
    return is_tensor(value) and dtype_of(value).is_float and len(squeezed(shape_of(value))) > 1


def _unit_of(op: Operation, storage: Storage) -> Unit:
    value = op.results[0]
    if isinstance(op, SegmentReduceOp):
        shape = shape_of(op.updates)
        first = len(squeezed(shape[: op.axis]))
        end = first + len(squeezed(op.entry_shape))
        domain = Domain(squeezed(shape), Entries(tuple(range(first, end)), end, op.plan))
        reads, ops = _reads([op.updates], True, storage), storage.work(op.updates).ops
        return Unit(value, domain, Level.ROW, reads, _reads([op.base], True, storage), ops)
    if isinstance(op, ScatterOp) and op in storage.keyed:
        shape, index, axis = shape_of(op.updates), op.indices[-1], op.axis + op.row_rank
        first, end = (len(squeezed(shape[:n])) for n in (axis, op.axis + len(shape_of(index))))
        key = Key(index, op.shape[axis], op.wrap)
        domain = Domain(squeezed(shape), Entries(tuple(range(first, end)), end, key=key))
        reads = _reads([op.updates, index], False, storage)
        ops = storage.work(op.updates).ops + storage.work(index).ops
        return Unit(value, domain, Level.ROW, reads, _reads([op.base], True, storage), ops)
    if isinstance(op, DenseReduceOp):
        shape = shape_of(op.source)
        axes = tuple(len(squeezed(shape[:axis])) for axis in op.axes if shape[axis] != 1)
        if len(trailing_axes(shape, op.axes)) == len(axes):
            domain, level = Domain(squeezed(shape), reduced_features=len(axes)), Level.HEAD
        else:
            domain, level = Domain(squeezed(shape), Entries(axes, axes[-1] + 1)), Level.ROW
        reads = _reads([op.source], True, storage)
        return Unit(value, domain, level, reads, {}, storage.work(op.source).ops)
    is_atomic = isinstance(op, ScatterOp) and not op.has_one_entry
    space = op.updates if isinstance(op, ScatterOp) and is_atomic else value
    domain = Domain(squeezed(shape_of(space)), is_atomic=is_atomic)
    ops = 1 + sum(storage.work(operand).ops for operand in op.operands)
    cost = sum(work.cost for work in storage.parts.get(value, {}).values())
    reads = _reads(op.operands, is_pointwise(op), storage)
    return Unit(value, domain, Level.POINT, reads, {}, ops, cost > storage.max_scalar_cost)


def _reads(values: Iterable[SSAValue], pointwise: bool, storage: Storage) -> Reads:
    found: Reads = {}
    pending = [(value, 0 if pointwise else None) for value in values]
    seen = set(pending)
    while pending:
        value, repeats = pending.pop()
        if value in storage.in_memory:
            found[value] = repeats if found.get(value, repeats) == repeats else None
            continue
        op = value.owner
        assert isinstance(op, Operation)
        for operand in op.operands:
            if (item := (operand, _repeats_after(op, repeats))) not in seen:
                seen.add(item)
                pending.append(item)
    return found


def _repeats_after(op: Operation, repeats: int | None) -> int | None:
    """As in `Reads`, for the operands of an op whose result is read so."""
    if repeats is None or is_pointwise(op):
        return repeats
    if not isinstance(op, BroadcastOp):
        return None
    is_new = [axis in op.axes for axis, dim in enumerate(op.shape) if dim != 1]
    return repeats + sum(is_new) if any(is_new) and is_new == sorted(is_new) else None
