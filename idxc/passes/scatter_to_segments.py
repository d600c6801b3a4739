"""Give each scatter its schedule: a sort and a segmented reduce, or else atomics.

Where the target has atomics, a scatter is still sorted if that costs no sort of its own, or if the
sort is repaid: see `_is_better_sorted`.
"""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, SSAValue
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder, functions
from idxc.dialects.indexing import PlanOp, ScatterOp, SegmentIdsOp, SegmentReduceOp
from idxc.dialects.shapes import ViewOp, replaced
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import plan_type_of, shape_of
from idxc.passes.base import IdxPass
from idxc.passes.cache_plans import narrowest_index, number_contents
from idxc.passes.instrumentation import applied, missed
from idxc.targets import Target

MAX_UNSORTED_BYTES = 32  # of one segment's sums: wider ones repay a sort
MIN_KEYED_ROWS = 8  # fewer are too few to share among threads


class ScatterToSegments(IdxPass):
    name = "scatter-to-segments"
    summary = "Turn a scatter into a sort and a segmented reduce, unless atomics suit it"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            for op in _to_sort(function.body.block, target):
                Rewriter.replace_op(op, [], [_by_segments(op)])


def _to_sort(block: Block, target: Target) -> list[ScatterOp]:
    scatters = [op for op in block.ops if isinstance(op, ScatterOp)]
    atomic = {op for op in scatters if is_atomic(op, target) and not _is_better_sorted(op, target)}
    sorts = {op for op in scatters if op not in atomic and not _needs_neither(op, target)}
    if atomic:
        contents = number_contents(block)

        def plan_of(op: ScatterOp | PlanOp) -> Hashable:
            if isinstance(op, PlanOp):
                return contents[narrowest_index(op.index)], plan_type_of(op.result).segments
            return *(contents[narrowest_index(index)] for index in op.indices), _segments(op)

        plans = (op for op in block.ops if isinstance(op, PlanOp))
        planned = {*map(plan_of, sorts), *map(plan_of, plans)}
        sorts |= {op for op in atomic if plan_of(op) in planned}
    for op in scatters:
        if op in sorts:
            applied(op, f"sorted, as {_why_sorted(op, target)}")
        else:
            missed(op, f"not sorted, as {_why_unsorted(op, target)}")
    return [op for op in scatters if op in sorts]


def _why_sorted(op: ScatterOp, target: Target) -> str:
    if not target.can_add_atomically(op.dtype):
        return f"this target may not add {op.dtype} atomically"
    if not is_atomic(op, target):
        return "its bits must not vary" if op.kind == "add" else f"{op.kind} has no atomic form"
    if _is_better_sorted(op, target):
        return "its ids are in order already, or recur and lead to more rows than the cache holds"
    return "another op needs the plan of its index anyway"


def _why_unsorted(op: ScatterOp, target: Target) -> str:
    if op.has_one_entry:
        return "each row has one entry, so none can collide"
    if is_keyed(op, target):
        return "each thread owns whole rows"
    return "atomic adds cost less than a sort that nothing else needs"


def _segments(op: ScatterOp) -> Dim:
    return product(op.shape[op.axis : op.axis + len(op.indices)])


def _is_better_sorted(op: ScatterOp, target: Target) -> bool:
    """Ids that come from offsets are sorted already. Beyond the cache, each atomic add is a trip to
    memory and back, which a plan saves once it is kept: that takes an index that recurs.
    """
    if len(op.indices) == 1 and isinstance(narrowest_index(op.indices[0]).owner, SegmentIdsOp):
        return True
    size, entries = product(op.shape) * op.dtype.computed.itemsize, product(shape_of(op.indices[0]))
    if not (isinstance(size, int) and isinstance(entries, int)):
        return False  # a count that changes comes with a new index
    # With fewer entries than rows, as in a minibatch of lookups, the atomics are the lesser work.
    segments = _segments(op)
    is_dense = isinstance(segments, int) and entries >= segments
    is_given = len(op.indices) == 1 and _is_argument(op.indices[0])
    return size > target.architecture.cache_bytes and is_dense and is_given


def _is_argument(index: SSAValue) -> bool:
    while isinstance((index := narrowest_index(index)).owner, ViewOp):
        index = index.owner.source
    return isinstance(index, BlockArgument)


def _needs_neither(op: ScatterOp, target: Target) -> bool:
    return op.has_one_entry or is_keyed(op, target)


def needs_plan(op: ScatterOp, target: Target) -> bool:
    return not (is_atomic(op, target) or _needs_neither(op, target))


def is_atomic(op: ScatterOp, target: Target) -> bool:
    """Whether it may be. Integers add up alike in any order."""
    may_reorder = op.kind == "add" and not (op.ordered and op.dtype.is_float)
    return may_reorder and not op.has_one_entry and target.can_add_atomically(op.dtype)


def is_keyed(op: ScatterOp, target: Target) -> bool:
    """Where a thread is not a wave, it can own a row of narrow segments and add them up in turn."""
    if target.architecture.wave_width > 1 or not op.row_rank or op.has_one_entry:
        return False
    rows, width = op.shape[: op.axis + op.row_rank], op.shape[op.axis + len(op.indices) :]
    count, size = product(rows), product(width) * op.dtype.computed.itemsize
    is_narrow = isinstance(size, int) and 0 < size <= MAX_UNSORTED_BYTES
    return is_narrow and not (isinstance(count, int) and count < MIN_KEYED_ROWS)


def merge_indices(build: Builder, op: ScatterOp, first: int) -> tuple[SSAValue, SSAValue, bool]:
    """The indices from `first` on as one, the base with their axes merged, and whether it wraps."""
    parts, axis = op.indices[first:], op.axis + first
    bounds = op.shape[axis : axis + len(parts)]
    if len(parts) == 1:
        return parts[0], op.base, op.wrap
    # Each is checked first, or it could spill into the next.
    index, *rest = (
        build.check_index(part, bound, op.wrap, op.label)
        for part, bound in zip(parts, bounds, strict=True)
    )
    for part, bound in zip(rest, bounds[1:], strict=True):
        index = build.apply("add", build.apply("mul", index, bound), part)
    merged = replaced(op.shape, axis, product(bounds), count=len(bounds))
    return index, build.reshape(op.base, merged), False


def _by_segments(op: ScatterOp) -> SSAValue:
    build = Builder.before(op)
    index, base, wrap = merge_indices(build, op, 0)
    plan = build.plan(index, shape_of(base)[op.axis], wrap, op.label)
    reduction = SegmentReduceOp.make(
        base.type,
        kind=op.kind,
        base=base,
        plan=plan,
        updates=op.updates,
        axis=op.axis,
        index=index if len(op.indices) == 1 else None,
    )
    return build.reshape(build.insert(reduction), op.shape)
