"""Which seeded elements each element of a tangent depends on."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from scipy import sparse
from xdsl.ir import Operation, SSAValue

from idxc.autodiff.functions import is_float
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterOp
from idxc.dialects.scan import CumsumOp
from idxc.dialects.shapes import SumOp
from idxc.errors import UnsupportedError
from idxc.jit.sparsity.cut import MOVES
from idxc.jit.sparsity.linear import Integers, Linear


@dataclass(frozen=True)
class Sets:
    """Each element has a row of `table`. An axis along which that does not vary has size 1.

    So the thousand values within a finite element cost about as much as one.
    """

    ids: Integers
    table: Any


def incidence(rows: Integers, columns: Integers, shape: tuple[int, int]) -> Any:
    places = rows.ravel(), columns.ravel()
    return sparse.csr_array((np.ones(rows.size, bool), places), shape=shape)


def compact(ids: Integers) -> Integers:
    for axis in reversed(range(ids.ndim)):
        first = ids[(*[slice(None)] * axis, slice(1))]
        if ids.shape[axis] > 1 and (ids.strides[axis] == 0 or (ids == first).all()):
            ids = first
    return ids


class Propagation:
    """The sources' elements are numbered in order. One that copies no column is in no set."""

    def __init__(self, linear: Linear, sources: Mapping[SSAValue, Integers]) -> None:
        self.linear, self.sets = linear, dict[SSAValue, Sets]()
        self.count = count = sum(columns.size for columns in sources.values())
        self.nothing = sparse.csr_array((1, count), dtype=bool)
        # Two sets are taken as equal if their sums of these are: wrongly, once in 2^64.
        self.keys = np.random.default_rng(0).integers(1 << 64, size=count, dtype=np.uint64)
        first = 0
        for value, columns in sources.items():
            live = np.flatnonzero(columns >= 0)
            table = incidence(live, first + live, (columns.size, count))
            self.sets[value] = Sets(np.arange(columns.size).reshape(columns.shape), table)
            first += columns.size

    def run(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            shape = self.linear.shape(op.results[0])
            is_empty = 0 in shape or all(0 in self.linear.shape(v) for v in self._tangents(op))
            self.sets[op.results[0]] = self._empty(len(shape)) if is_empty else self._apply(op)

    def _tangents(self, op: Operation) -> list[SSAValue]:
        return [value for value in op.operands if value in self.linear.tangents]

    def _empty(self, rank: int) -> Sets:
        return Sets(np.zeros([1] * rank, np.int64), self.nothing)

    def _of(self, value: SSAValue) -> Sets:
        shape = self.linear.shape(value)
        return self.sets[value] if value in self.sets and all(shape) else self._empty(len(shape))

    def _apply(self, op: Operation) -> Sets:
        if isinstance(op, ElementwiseOp):
            return self._elementwise(op)
        if isinstance(op, MOVES):
            values = [*dict.fromkeys(filter(is_float, op.operands))]
            labels, table = self._together([*map(self._of, values)])
            ids = self.linear.moved(op, dict(zip(values, labels, strict=True)))
            return Sets(compact(ids), table)
        if isinstance(op, SumOp):
            summed = self._reduced(self._of(op.source), op.axes)
            return Sets(summed.ids.squeeze(op.axes), summed.table)
        if isinstance(op, GatherOp):
            return self._gathered(op)
        if isinstance(op, ScatterOp):
            return self._scattered(op)
        if isinstance(op, BmmOp) and op.plan is None:
            return self._multiplied(op)
        if isinstance(op, CumsumOp):
            return self._scanned(op)
        raise UnsupportedError(f"jacobian: sparse=True has no rule for the pattern of {op.name}")

    def _distinct(self, ids: Integers, table: Any) -> Sets:
        sums = table.astype(np.uint64) @ self.keys
        _, firsts, places = np.unique(sums, return_index=True, return_inverse=True)
        order = np.argsort(firsts)  # which keeps neighbours together
        return Sets(compact(np.asarray(np.argsort(order)[places][ids])), table[firsts[order]])

    def _together(self, operands: Sequence[Sets]) -> tuple[list[Integers], Any]:
        """Their ids, in one table."""
        tables = {id(sets.table): sets.table for sets in operands}
        starts = np.cumsum([0, *(table.shape[0] for table in tables.values())])
        shifts = dict(zip(tables, starts, strict=False))
        whole = sparse.vstack([*tables.values()], "csr") if len(tables) > 1 else operands[0].table
        return [np.asarray(sets.ids + shifts[id(sets.table)]) for sets in operands], whole

    def _union(self, a: Sets, b: Sets) -> Sets:
        if b.table is self.nothing or (a.table is b.table and np.array_equal(a.ids, b.ids)):
            return a
        if a.table is self.nothing:
            return b
        count = b.table.shape[0]
        pairs, ids = np.unique(both := a.ids * count + b.ids, return_inverse=True)
        table = a.table[pairs // count] + b.table[pairs % count]
        return self._distinct(ids.reshape(np.shape(both)), table)

    def _collected(self, sets: Sets, places: Integers, shape: Sequence[int]) -> Sets:
        """Each element's set is added to that at its place, in a tensor of this shape."""
        places, ids = np.broadcast_arrays(places, sets.ids)
        table = incidence(places, ids, (math.prod(shape), sets.table.shape[0])) @ sets.table
        return self._distinct(np.arange(math.prod(shape)).reshape(shape), table)

    def _reduced(self, sets: Sets, axes: Sequence[int]) -> Sets:
        shape = tuple(1 if axis in axes else n for axis, n in enumerate(sets.ids.shape))
        if shape == sets.ids.shape:
            return sets
        return self._collected(sets, np.arange(math.prod(shape)).reshape(shape), shape)

    def _masked(self, sets: Sets, mask: Integers | None) -> Sets:
        if mask is None or (mask := compact(np.asarray(mask))).all():
            return sets
        (ids, none), table = self._together([sets, self._empty(sets.ids.ndim)])
        return Sets(compact(np.where(mask, ids, none)), table)

    def _elementwise(self, op: ElementwiseOp) -> Sets:
        if op.function == "select":
            mask = self.linear.mask(op.inputs[0])
            chosen = self._masked(self._of(op.inputs[1]), mask)
            other = self._masked(self._of(op.inputs[2]), None if mask is None else ~mask)
            return self._union(chosen, other)
        sets = reduce(self._union, map(self._of, self._tangents(op)))
        if op.function == "mul":
            [factor] = (value for value in op.inputs if value not in self.linear.tangents)
            return self._masked(sets, self.linear.mask(factor))
        return sets

    def _gathered(self, op: GatherOp) -> Sets:
        indices, entries = self.linear.indices(op), self.linear.shape(op.indices[0])
        unknown = [axis for axis, index in enumerate(indices, op.axis) if index is None]
        sets = self._reduced(self._of(op.source), unknown)
        pairs, first = zip(indices, sets.ids.shape[op.axis :], strict=False), np.zeros(entries, int)
        at = [first if index is None or n == 1 else index for index, n in pairs]
        return Sets(compact(np.asarray(sets.ids[(*[slice(None)] * op.axis, *at)])), sets.table)

    def _scattered(self, op: ScatterOp) -> Sets:
        base, updates = self._of(op.base), self._of(op.updates)
        indices, entries = self.linear.indices(op), self.linear.shape(op.indices[0])
        if 0 in entries:
            return base
        bounds = self.linear.shape(op.base)[op.axis : op.axis + len(indices)]
        bounds = tuple(1 if index is None else n for index, n in zip(indices, bounds, strict=True))
        at = tuple(np.zeros(entries, int) if index is None else index for index in indices)
        outer, inner = updates.ids.shape[: op.axis], updates.ids.shape[op.axis + len(entries) :]
        if op.kind == "last" and (flat := self.linear.flat_index(op)) is not None:
            winners, order = np.full(math.prod(bounds), -1), np.arange(flat.size).reshape(entries)
            np.maximum.at(winners, flat, order)
            axes = [1] * len(outer), [1] * len(inner)
            base = self._masked(base, (winners < 0).reshape([*axes[0], *bounds, *axes[1]]))
            wins = np.asarray(winners[flat] == order)
            updates = self._masked(updates, wins.reshape([*axes[0], *entries, *axes[1]]))
        shape = (*outer, *bounds, *inner)
        places = np.arange(math.prod(shape)).reshape(shape)[(*[slice(None)] * op.axis, *at)]
        return self._union(base, self._collected(updates, places, shape))

    def _multiplied(self, op: BmmOp) -> Sets:
        side = int(op.rhs in self.linear.tangents)
        own, result = op.letters[side], op.letters[2]
        summed = [axis for axis, letter in enumerate(own) if letter not in result]
        sets, kept = self._reduced(self._of(op.operands[side]), summed), set(own) & set(result)
        order = [*(own.index(letter) for letter in result if letter in kept), *summed]
        shape = [sets.ids.shape[own.index(x)] if x in kept else 1 for x in result]
        return Sets(sets.ids.transpose(order).reshape(shape), sets.table)

    def _scanned(self, op: CumsumOp) -> Sets:
        sets, length = self._of(op.source), self.linear.shape(op.source)[op.axis]
        if sets.ids.shape[op.axis] == 1:
            return sets
        later, earlier = np.triu_indices(length) if op.reversed else np.tril_indices(length)
        places = np.arange(sets.ids.size).reshape(sets.ids.shape).take(later, op.axis)
        terms = Sets(sets.ids.take(earlier, op.axis), sets.table)
        return self._collected(terms, places, sets.ids.shape)
