"""Transposes of the linear ops that JVP rules make. With those rules, this is reverse mode."""

from __future__ import annotations

import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Container, Sequence
from heapq import heappop, heappush

from xdsl.ir import Operation, SSAValue

from idxc.autodiff.cofactors import redirected
from idxc.autodiff.reductions import Reduction, flat_positions
from idxc.dialects import shapes
from idxc.dialects.builder import Builder
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterOp, SegmentReduceOp
from idxc.dialects.scan import CumsumOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, shape_of

MAX_INTERLEAVED = 4


def accumulate(
    b: Builder, cotangents: dict[SSAValue, SSAValue], value: SSAValue, cotangent: SSAValue
) -> None:
    earlier = cotangents.get(value)
    cotangents[value] = cotangent if earlier is None else b.apply("add", earlier, cotangent)


def pull_cotangents(
    b: Builder,
    ops: Sequence[Operation],
    linear: Container[SSAValue],
    cotangents: dict[SSAValue, SSAValue],
) -> None:
    """Extend `cotangents` from the results of `ops` back over their `linear` operands."""
    windows: dict[SSAValue, list[tuple[shapes.SliceOp, SSAValue]]] = defaultdict(list)
    lookups: dict[SSAValue, list[tuple[GatherOp, SSAValue]]] = defaultdict(list)
    for op in reversed(ops):
        b.location = op.location
        _add_lookups(b, cotangents, lookups.pop(op.results[0], []))
        _add_windows(b, cotangents, windows.pop(op.results[0], []))
        cotangent = cotangents.get(op.results[0])
        if cotangent is None:
            continue
        if isinstance(op, shapes.SliceOp):
            windows[op.source].append((op, cotangent))
        elif isinstance(op, GatherOp) and op.joined:
            lookups[op.source].append((op, cotangent))
        elif isinstance(op, shapes.ConcatOp):
            for piece, start in zip(op.pieces, _starts(op), strict=False):
                if piece in linear:
                    window = b.slice(cotangent, op.axis, start, shape_of(piece)[op.axis])
                    accumulate(b, cotangents, piece, window)
        elif isinstance(op, CofactorsOp):
            for number, direction in enumerate(op.directions):
                if direction in linear:
                    accumulate(b, cotangents, direction, redirected(b, op, number, cotangent))
        else:
            for position, operand in enumerate(op.operands):
                if operand in linear:
                    accumulate(b, cotangents, operand, transpose(b, op, position, cotangent))
    for gathers in lookups.values():
        _add_lookups(b, cotangents, gathers)
    for remaining in windows.values():
        _add_windows(b, cotangents, remaining)


def _add_lookups(
    b: Builder, cotangents: dict[SSAValue, SSAValue], lookups: Sequence[tuple[GatherOp, SSAValue]]
) -> None:
    """Transpose the joined gathers of one table, as one scatter for each axis that they index."""
    alike: dict[tuple[int, int], list[tuple[GatherOp, SSAValue]]] = defaultdict(list)
    for op, g in reversed(lookups):
        alike[op.axis, len(op.indices)].append((op, g))
    for (axis, count), members in alike.items():
        first, columns, updates = members[0][0], [], []
        for op, g in members:
            entries = product(shape_of(op.indices[0]))
            columns.append([b.reshape(b.cast(index, I64), [entries]) for index in op.indices])
            row = shapes.replaced(shape_of(op.source), axis, entries, count=count)
            updates.append(b.reshape(g, row))
        indices = [b.concat(column, 0) for column in zip(*columns, strict=True)]
        zeros, wrap = b.full_like(first.source, 0), any(op.wrap for op, _ in members)
        manner = wrap, first.origin, any(op.ordered for op, _ in members)
        total = b.scatter("add", zeros, indices, b.concat(updates, axis), axis, *manner)
        accumulate(b, cotangents, first.source, total)


def _add_windows(
    b: Builder,
    cotangents: dict[SSAValue, SSAValue],
    windows: Sequence[tuple[shapes.SliceOp, SSAValue]],
) -> None:
    """Transpose all the slices of one value. Those that lie side by side are concatenated, where
    padding each would cost the whole tensor for every slice.
    """
    chains: list[deque[tuple[shapes.SliceOp, SSAValue]]] = []
    starting: dict[tuple[int, Dim], list[int]] = defaultdict(list)  # chains, by axis and start
    for op, g in _add_interleaved(b, cotangents, windows):  # from the last slice to the first
        following = starting[op.axis, op.start + op.shape[op.axis]] if op.step == 1 else []
        number = heappop(following) if following else len(chains)
        if number == len(chains):
            chains.append(deque())
        chains[number].appendleft((op, g))
        if op.step == 1:
            heappush(starting[op.axis, op.start], number)
    for chain in chains:
        first = chain[0][0]
        joined, zeros = b.concat([g for _, g in chain], first.axis), b.full_like(first.source, 0)
        padded = b.update_slice(zeros, joined, first.axis, first.start, first.step)
        accumulate(b, cotangents, first.source, padded)


def _add_interleaved(
    b: Builder,
    cotangents: dict[SSAValue, SSAValue],
    windows: Sequence[tuple[shapes.SliceOp, SSAValue]],
) -> list[tuple[shapes.SliceOp, SSAValue]]:
    """Stacks those that take every few elements of a whole axis, and returns the others.

    Padding one would have each element divide its position by the step.
    """
    others, stacks = [], dict[tuple[int, int], dict[Dim, SSAValue]]()
    for op, g in windows:
        is_whole = op.step * op.shape[op.axis] == shape_of(op.source)[op.axis]
        if is_whole and 1 < op.step <= MAX_INTERLEAVED and op.start in range(op.step):
            phases = stacks.setdefault((op.axis, op.step), {})
            phases[op.start] = b.apply("add", phases[op.start], g) if op.start in phases else g
        else:
            others.append((op, g))
    for (axis, step), phases in stacks.items():
        source, like = windows[0][0].source, next(iter(phases.values()))
        shape = shapes.replaced(shape_of(like), axis + 1, 1, count=0)
        pieces = [phases[k] if k in phases else b.full_like(like, 0) for k in range(step)]
        stack = b.concat([b.reshape(piece, shape) for piece in pieces], axis + 1)
        accumulate(b, cotangents, source, b.reshape(stack, shape_of(source)))
    return others


# The cotangent of operand `k` of an op on `inputs`, given the cotangent `g` of its result.
_ELEMENTWISE: dict[str, Callable[[Builder, Sequence[SSAValue], int, SSAValue], SSAValue]] = {
    "add": lambda b, inputs, k, g: g,
    "stored": lambda b, inputs, k, g: b.apply("stored", g),
    "sub": lambda b, inputs, k, g: b.apply("neg", g) if k else g,
    "neg": lambda b, inputs, k, g: b.apply("neg", g),
    "mul": lambda b, inputs, k, g: b.apply("mul", g, inputs[1 - k]),
    "div": lambda b, inputs, k, g: b.apply("div", g, inputs[1]),
    "cast": lambda b, inputs, k, g: b.cast(g, dtype_of(inputs[0])),
    "select": lambda b, inputs, k, g: b.apply("select", inputs[0], *((g, 0) if k == 1 else (0, g))),
}


def _starts(op: shapes.ConcatOp) -> list[Dim]:
    return [*itertools.accumulate((shape_of(piece)[op.axis] for piece in op.pieces), initial=0)]


def transpose(b: Builder, op: Operation, position: int, g: SSAValue) -> SSAValue:
    """The cotangent of one operand, given the result's."""
    operand = op.operands[position]
    shape = shape_of(operand)
    match op:
        case ElementwiseOp():
            return _ELEMENTWISE[op.function](b, op.inputs, position, g)
        case shapes.PermuteOp():
            return b.permute(g, [op.order.index(axis) for axis in range(len(shape))])
        case shapes.ReshapeOp():
            return b.reshape(g, shape)
        case shapes.BroadcastOp():
            return b.reduce("add", g, op.axes)
        case shapes.SumOp():
            return b.broadcast(g, shape, op.axes)
        case CumsumOp():
            return b.cumsum(g, op.axis, not op.reversed)
        case shapes.SliceOp():
            return b.update_slice(b.full_like(operand, 0), g, op.axis, op.start, op.step)
        case shapes.ConcatOp():
            return b.slice(g, op.axis, _starts(op)[position], shape[op.axis])
        case shapes.UpdateSliceOp() if position == 0:
            return b.update_slice(g, b.full_like(op.update, 0), op.axis, op.start, op.step)
        case shapes.UpdateSliceOp():
            return b.slice(g, op.axis, op.start, shape[op.axis], op.step)
        case GatherOp():
            zeros = b.full_like(operand, 0)
            return b.scatter("add", zeros, op.indices, g, op.axis, *op.manner)
        case ScatterOp(kind="add") | SegmentReduceOp(kind="add"):
            return Reduction(b, op).spread(g)[1] if position else g
        case ScatterOp(kind="last") | SegmentReduceOp(kind="last"):
            if position == 0:
                return Reduction(b, op).reduce("last", [g, None])
            return _winners_only(b, op, g)
        case BmmOp():
            lhs, rhs, result = op.letters
            if position == 0:
                return b.bmm(g, op.rhs, f"{result},{rhs}->{lhs}", op.plan, op.pairing)
            return b.bmm(op.lhs, g, f"{lhs},{result}->{rhs}", op.plan, op.pairing)
    raise AssertionError(f"a JVP rule made {op.name}, which is not linear")


def _winners_only(b: Builder, op: ScatterOp | SegmentReduceOp, g: SSAValue) -> SSAValue:
    """The cotangent of an overwriting scatter's updates: an overwritten duplicate gets none."""
    reduction = Reduction(b, op)
    gathered, entries = reduction.spread(g)[1], reduction.entry_shape
    if product(entries) == 1:
        return gathered
    # Who wins depends on the index alone, so it is found without the other axes.
    table = op.shape[op.axis : op.axis + (len(op.indices) if isinstance(op, ScatterOp) else 1)]
    positions = flat_positions(b, entries, range(len(entries)))
    winners = reduction.reduce("last", [b.constant(-1, table, I64), positions], axis=0)
    wins = b.apply("eq", reduction.spread(winners, axis=0)[1], positions)
    shape = shape_of(gathered)
    others = [axis for axis in range(len(shape)) if not 0 <= axis - op.axis < len(entries)]
    return b.apply("select", b.broadcast(wins, shape, others), gathered, 0)
