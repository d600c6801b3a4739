"""Attention divides by its softmax's total once for each segment, after the weighted sum.

The weighted sum then needs no pass that makes the shares, and the gradient finds the softmax's
correction from the segments' results rather than from their entries. It fires only where each
segment's largest score was subtracted, so every weight is at most 1 and their total at least 1.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeGuard, TypeVar

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, functions
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.indexing import GatherOp, IndexedOp, ScatterAddOp, ScatterMaxOp
from idxc.dialects.shapes import BroadcastOp, ViewOp
from idxc.dialects.types import shape_of
from idxc.passes.base import IdxPass, replace_function
from idxc.passes.gemm_views import Atom, Side, flatten, replace
from idxc.passes.instrumentation import applied, missed
from idxc.passes.move_products.factors import indexed_shape, one_axis_each
from idxc.passes.simplify import simplify
from idxc.targets import Target

MAX_PATH = 16  # ops between the division and the scatter
Indexed = TypeVar("Indexed", bound=IndexedOp)


class DeferSoftmax(IdxPass):
    name = "defer-softmax"
    summary = "Divide attention by its softmax's total after the weighted sum"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            replace_function(function, with_deferred_softmax(function))


def with_deferred_softmax(function: FuncOp) -> FuncOp:
    """A copy, or `function` itself if it has no such attention."""
    ops = function.body.block.ops
    if not any(isinstance(op, ScatterMaxOp) for op in ops) or not any(
        _inputs(result, "exp") for op in ops for result in op.results
    ):
        return function
    changed = function.clone()
    simplify(changed)
    scatters = [op for op in changed.body.block.ops if isinstance(op, ScatterAddOp)]
    if not sum(map(_defer, scatters)):
        return function
    simplify(changed)
    return changed


def _defer(op: ScatterAddOp) -> bool:
    groups = [[Atom(size)] if size != 1 else [] for size in shape_of(op.updates)]
    span = _entry_axes(op)
    for shares in _factors(Side(op.updates, groups), 0):
        if found := _softmax_parts(shares.value, op):
            weights, spread = found
            own = _entry_axes(spread)
            if [*map(flatten, zip(shares.groups[own]))] == [*map(flatten, zip(groups[span]))]:
                break
    else:
        missed(op, "its updates are no multiple of a softmax by its index that nothing else uses")
        return False
    if op.dtype.is_half:
        missed(op, f"in {op.dtype} a later division would round at other places")
        return False
    applied(op, "the softmax's total divides each segment's sum, and not each entry")
    build, segments = Builder.before(op), [Atom(size) for size in indexed_shape(op)]
    # An empty segment has no total to divide by.
    divisor = build.apply("select", build.apply("eq", spread.source, 0), 1, spread.source)
    axes = [*shares.groups[: own.start], *one_axis_each(segments), *shares.groups[own.stop :]]
    wanted = [*flatten(groups[: span.start]), *segments, *flatten(groups[span.stop :])]
    divisor = build.reshape(Side(divisor, axes).arranged(build, wanted), op.shape)
    replace(shares.value, weights)
    zeros = build.full_like(op.base, 0)
    sums = build.scatter("add", zeros, op.indices, op.updates, op.axis, *op.manner)
    mean = build.apply("div", sums, divisor)
    replace(op.result, mean if _constant(op.base) == 0 else build.apply("add", op.base, mean))
    return True


def _factors(side: Side, depth: int) -> Iterator[Side]:
    """The values that this one is a multiple of, and that nothing else uses."""
    if not side.value.has_one_use() or depth == MAX_PATH:
        return
    yield side
    source = Side(side.value, side.groups)
    if source.step_to_source():
        yield from _factors(source, depth + 1)
    for value in _inputs(side.value, "mul") or _inputs(side.value, "div")[:1]:
        yield from _factors(Side(value, side.groups), depth + 1)


def _softmax_parts(shares: SSAValue, op: IndexedOp) -> tuple[SSAValue, GatherOp] | None:
    """The exponentials, and the gather of their totals that they are divided by."""
    if not (parts := _inputs(shares, "div")):
        return None
    weights, spread = parts[0], parts[1].owner
    if not _is_alike(spread, GatherOp, op):
        return None
    sums, exponents = spread.source.owner, _inputs(weights, "exp")
    if not _is_alike(sums, ScatterAddOp, op) or sums.axis != spread.axis:
        return None
    if sums.wrap and op.wrap and not spread.wrap:  # the gather alone refuses a negative index
        return None
    epsilon = _constant(sums.base)
    is_total = sums.updates is weights and epsilon is not None and epsilon >= 0
    is_softmax = is_total and exponents and _is_below_peak(exponents[0], spread)
    return (weights, spread) if is_softmax else None


def _is_below_peak(value: SSAValue, op: IndexedOp) -> bool:
    """Whether it is `score - largest score of its segment`."""
    if not (parts := _inputs(value, "sub")):
        return False
    scores, spread = parts[0], _undetached(parts[1]).owner
    if not _is_alike(spread, GatherOp, op) or spread.axis != op.axis:
        return False
    peaks = _undetached(spread.source)
    if (chosen := _inputs(peaks, "select")) and _is_occupancy(chosen[0], spread):
        peaks = _undetached(chosen[1])
    largest = peaks.owner
    return (
        _is_alike(largest, ScatterMaxOp, op)
        and largest.axis == op.axis
        and _undetached(largest.updates) is _undetached(scores)
        and _constant(largest.base) == -float("inf")
    )


def _is_occupancy(mask: SSAValue, op: IndexedOp) -> bool:
    """Whether it holds in every segment that has an entry."""
    if isinstance(repeated := mask.owner, BroadcastOp):
        indexed = range(op.axis, op.axis + len(op.indices))
        if [axis for axis in range(len(repeated.shape)) if axis not in repeated.axes] != [*indexed]:
            return False
        mask = repeated.source
    parts = _inputs(mask, "gt") or _inputs(mask, "ne")
    if not parts or _constant(parts[1]) != 0:
        return False
    counts = parts[0].owner
    return (
        _is_alike(counts, ScatterAddOp, op)
        and counts.shape == indexed_shape(op)
        and (_constant(counts.base), _constant(counts.updates)) == (0, 1)
    )


def _is_alike(op: object, kind: type[Indexed], other: IndexedOp) -> TypeGuard[Indexed]:
    """Whether it is of that kind, and gives each entry the same segment."""
    return (
        isinstance(op, kind)
        and tuple(op.indices) == tuple(other.indices)
        and indexed_shape(op) == indexed_shape(other)
    )


def _entry_axes(op: IndexedOp) -> slice:
    return slice(op.axis, op.axis + len(shape_of(op.indices[0])))


def _inputs(value: SSAValue, function: str) -> list[SSAValue]:
    op = value.owner
    return [*op.inputs] if isinstance(op, ElementwiseOp) and op.function == function else []


def _undetached(value: SSAValue) -> SSAValue:
    while inputs := _inputs(value, "stop_gradient") or _inputs(value, "no_tie"):
        [value] = inputs
    return value


def _constant(value: SSAValue) -> float | None:
    while isinstance(op := _undetached(value).owner, ViewOp):
        value = op.source
    return op.value if isinstance(op, ConstantOp) else None
