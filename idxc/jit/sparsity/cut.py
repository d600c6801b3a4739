"""Cuts off the two ends of a linear program, at which its elements only meet and part."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np
from xdsl.ir import Operation, SSAValue

from idxc.autodiff.functions import is_float
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.indexing import GatherOp, ScatterOp
from idxc.dialects.shapes import BroadcastOp, ConcatOp, SliceOp, SumOp, UpdateSliceOp, ViewOp
from idxc.jit.sparsity.linear import Integers, Linear

MAX_TERMS = 32
MIN_SCATTERED = 8  # entries; fewer are the components of one element
NOWHERE = -1
MOVES = ViewOp | ConcatOp | UpdateSliceOp

Path = tuple[tuple[Operation, int], ...]  # from the result: each op, and the operand that is taken


@dataclass(frozen=True)
class Term:
    """Each element of `value` is scaled by the ops of `path`, and added to one row or to none."""

    value: SSAValue
    rows: Integers
    path: Path = ()


def sources_of(linear: Linear) -> dict[SSAValue, Integers]:
    """The values that are worth seeding in x's place, with the column that each element copies."""
    columns = {linear.seed: _positions(linear.shape(linear.seed))}
    sources = dict(columns)
    for op in linear.ops:
        data = [*filter(is_float, op.operands)]
        is_copy = all(value in columns or value not in linear.tangents for value in data)
        if is_copy and (isinstance(op, MOVES) or _is_fixed(linear, op, GatherOp)):
            nowhere = np.array(NOWHERE)
            result = op.results[0]
            columns[result] = linear.moved(op, {v: columns.get(v, nowhere) for v in data})
            if isinstance(op, GatherOp | SliceOp) or _is_long(linear, op, BroadcastOp):
                sources[result] = columns[result]
    return sources


def terms_of(linear: Linear) -> list[Term]:
    """The result as a sum, from as far back as its scatters and its long sums go."""
    gathering: set[SSAValue] = set()  # values that such an op leads to, one element to one
    for op in linear.ops:
        is_scatter = _is_fixed(linear, op, ScatterOp) and op.name == "idx.scatter_add"
        is_wide = is_scatter and math.prod(linear.shape(op.operands[-1])) >= MIN_SCATTERED
        is_passed = not gathering.isdisjoint(op.operands) and _is_narrow(linear, op)
        if is_wide or is_passed or _is_long(linear, op, SumOp):
            gathering.add(op.results[0])
    whole = Term(linear.result, _positions(linear.shape(linear.result)))
    pending, terms = deque([whole] * (linear.result in linear.tangents)), list[Term]()
    while pending:
        term = pending.popleft()
        if term.value not in gathering or len(terms) + len(pending) >= MAX_TERMS:
            terms.append(term)
            continue
        last = term.value.owner
        assert isinstance(last, Operation)
        for k, operand in enumerate(last.operands):
            if operand in linear.tangents:
                rows = _rows_of_operand(linear, last, k, term.rows)
                pending += [Term(operand, rows, (*term.path, (last, k)))] * bool((rows >= 0).any())
    return terms


def _positions(shape: tuple[int, ...]) -> Integers:
    return np.arange(math.prod(shape)).reshape(shape)


def _is_fixed(linear: Linear, op: Operation, kind: type[GatherOp | ScatterOp]) -> bool:
    return isinstance(op, kind) and linear.moving.isdisjoint(op.indices)


def _is_long(linear: Linear, op: Operation, kind: type[BroadcastOp | SumOp]) -> bool:
    if not isinstance(op, kind):
        return False
    shape = linear.shape(op.result if kind is BroadcastOp else op.source)
    return linear.is_long(math.prod(shape[axis] for axis in op.axes))


def _is_narrow(linear: Linear, op: Operation) -> bool:
    """Whether no element of an operand goes to two of the result."""
    if isinstance(op, BroadcastOp):
        return linear.shape(op.result).count(1) == len(op.shape)
    if isinstance(op, GatherOp):
        index = linear.flat_index(op)
        return index is not None and len(np.unique(index)) == index.size
    return isinstance(op, ElementwiseOp | SumOp | MOVES) or _is_fixed(linear, op, ScatterOp)


def _rows_of_operand(linear: Linear, op: Operation, k: int, rows: Integers) -> Integers:
    shape = linear.shape(op.operands[k])
    if isinstance(op, ElementwiseOp):
        mask = None if op.function in ("add", "sub") else _passing(linear, op, k)
        return rows if mask is None else np.where(mask, rows, NOWHERE)
    if isinstance(op, SumOp):
        return np.broadcast_to(np.expand_dims(rows, op.axes), shape)
    if isinstance(op, ScatterOp):
        return _rows_in_scatter(linear, op, k, rows).reshape(shape)
    if isinstance(op, ConcatOp):  # which may have one value twice
        start = sum(linear.shape(piece)[op.axis] for piece in op.pieces[:k])
        return rows.take(np.arange(start, start + shape[op.axis]), op.axis)
    labels = dict.fromkeys(filter(is_float, op.operands), np.array(NOWHERE))
    origins = linear.moved(op, labels | {op.operands[k]: _positions(shape)})
    found = np.full(math.prod(shape), NOWHERE)
    found[origins[origins >= 0]] = rows[origins >= 0]
    return found.reshape(shape)


def _passing(linear: Linear, op: ElementwiseOp, k: int) -> Integers | None:
    if op.function == "select":
        mask = linear.mask(op.inputs[0])
        return mask if mask is None or k == 1 else ~mask
    return linear.mask(op.inputs[1 - k]) if op.function == "mul" else None


def _rows_in_scatter(linear: Linear, op: ScatterOp, k: int, rows: Integers) -> Integers:
    index, end = linear.flat_index(op), op.axis + len(op.indices)
    assert index is not None
    parts = rows.shape[: op.axis], rows.shape[op.axis : end], rows.shape[end:]
    index, table = index.ravel(), rows.reshape([*map(math.prod, parts)])
    if op.kind == "add":
        return table[:, index] if k else table
    winners = np.full(table.shape[1], NOWHERE)
    np.maximum.at(winners, index, entries := np.arange(len(index)))
    if k:
        return np.where((winners[index] == entries)[:, None], table[:, index], NOWHERE)
    return np.where((winners < 0)[:, None], table, NOWHERE)
