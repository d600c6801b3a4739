"""Decides which stored values share a kernel.

Values join when they run over the same axes and read the same data, and a pointwise use of a
reduction joins as its epilogue. Shapes and axes here leave out every axis of size 1.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto

from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import is_static_width
from idxc.dialects.shapes import DenseReduceOp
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

MAX_MEMBERS = 8
MIN_DENSE_ENTRIES = 1024
MAX_OPS = 2 * MAX_INLINED_OPS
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

    def joined(self, other: Domain) -> Domain | None:
        """One domain that serves both, if there is one and it makes neither slower."""
        if self.shape != other.shape or self.is_atomic or other.is_atomic:
            return None
        entries = self.entries or other.entries
        count = self.reduced_features or other.reduced_features
        if other.entries not in (None, entries) or other.reduced_features not in (0, count):
            return None
        if entries and self.entries != other.entries:
            # Work for each entry would now go in the plan's order, which only wide rows repay.
            features = self.shape[entries.first_feature :]
            if is_narrow(features) or (entries.plan is None and not self._has_chunks(entries)):
                return None
            if count and (count > len(features) or not is_static_width(features)):
                return None
        return Domain(self.shape, entries, count)

    def _has_chunks(self, entries: Entries) -> bool:
        """Whether a dense sum, such as a bias's gradient, leaves threads enough to share."""
        count = product([self.shape[axis] for axis in entries.axes])
        is_long = not isinstance(count, int) or count >= MIN_DENSE_ENTRIES
        return entries.key is None and is_long


Reads = dict[SSAValue, bool]  # each value in memory, and whether it is read only pointwise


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
    place: Operation  # the kernel goes before it
    levels: dict[SSAValue, Level] = field(default_factory=dict)
    wanted: set[SSAValue] = field(default_factory=set)  # by anything outside
    ops: int = 0

    @property
    def stored(self) -> list[SSAValue]:
        return [value for value in self.levels if value in self.wanted]

    def admit(self, unit: Unit) -> tuple[Domain, Level] | None:
        if len(self.levels) >= MAX_MEMBERS or self.ops + unit.ops > MAX_OPS:
            return None
        read, row_read = self._levels_in(unit.reads), self._levels_in(unit.row_reads)
        is_map = unit.level == Level.POINT and not unit.domain.is_atomic
        for level in (Level.ROW, Level.HEAD):
            if is_map and read == {level}:
                entries = self.domain.entries
                features = self.domain.shape[entries.first_feature :] if entries else ()
                is_scalar = level == Level.HEAD or not features
                return None if is_scalar and unit.needs_lanes else (self.domain, level)
        domain = self.domain.joined(unit.domain)
        if domain and read <= {Level.POINT} and row_read <= {Level.ROW}:
            return domain, unit.level
        return None

    def _levels_in(self, reads: Reads) -> set[Level | None]:
        return {
            self.levels[value] if pointwise else None
            for value, pointwise in reads.items()
            if value in self.levels
        }


def form_clusters(block: Block, storage: Storage) -> list[Cluster]:
    position = {op: number for number, op in enumerate(block.ops)}
    clusters: list[Cluster] = []
    home: dict[SSAValue, Cluster] = {}
    readers: dict[SSAValue, list[Cluster]] = defaultdict(list)

    def ready_at(value: SSAValue) -> int:
        op = home[value].place if value in home else value.owner
        return position[op] if isinstance(op, Operation) else -1

    def want(values: Iterable[SSAValue], reader: Cluster | None) -> None:
        for value in values:
            if value in home and home[value] is not reader:
                home[value].wanted.add(value)

    def join(unit: Unit, op: Operation, inputs: list[SSAValue]) -> Cluster | None:
        producers = sorted((v for v in inputs if v in home), key=ready_at, reverse=True)
        # Sharing only an index saves wide rows nothing, and would keep their results for longer.
        shared = filter(_has_rows, inputs) if _is_wide(unit.domain.shape) else inputs
        siblings = [cluster for value in shared for cluster in readers[value][-RECENT_READERS:]]
        for cluster in dict.fromkeys([*(home[value] for value in producers), *siblings]):
            admitted = cluster.admit(unit)
            if admitted is None:
                continue
            outside = (value for value in inputs if value not in cluster.levels)
            if any(ready_at(value) >= position[cluster.place] for value in outside):
                if cluster.wanted:
                    continue
                cluster.place = op  # nothing has read it yet, so it can wait for this unit
            cluster.domain, cluster.levels[unit.value] = admitted
            return cluster
        return None

    for op in block.ops:
        if op in storage.kept:
            want(inputs_of(op), None)
        elif op.results and op.results[0] in storage.roots:
            unit = _unit_of(op, storage)
            plan = unit.domain.entries and unit.domain.entries.plan
            inputs = [*([plan] if plan else []), *unit.reads, *unit.row_reads]
            cluster = join(unit, op, inputs)
            if cluster is None:
                cluster = Cluster(unit.domain, op, {unit.value: unit.level})
                clusters.append(cluster)
            cluster.ops += unit.ops
            home[unit.value] = cluster
            want(inputs, cluster)
            want(storage.urgent & {unit.value}, None)
            for value in inputs:
                readers[value].append(cluster)
    return [cluster for cluster in clusters if cluster.wanted]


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
    pending = [(value, pointwise) for value in values]
    seen = set(pending)
    while pending:
        value, pointwise = pending.pop()
        if value in storage.in_memory:
            found[value] = pointwise and found.get(value, True)
            continue
        op = value.owner
        assert isinstance(op, Operation)
        for operand in op.operands:
            if (item := (operand, pointwise and is_pointwise(op))) not in seen:
                seen.add(item)
                pending.append(item)
    return found
