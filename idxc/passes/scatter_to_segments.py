"""Turn each scatter that the target cannot do with atomics into a sort and a segmented reduce."""

from __future__ import annotations

from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.pattern_rewriter import (
    PatternRewriter,
    PatternRewriteWalker,
    RewritePattern,
    op_type_rewrite_pattern,
)

from idxc.dialects.builder import Builder
from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import product
from idxc.dialects.types import shape_of
from idxc.passes.base import IdxPass
from idxc.targets import Target

MAX_KEYED_BYTES = 32  # of one segment's sums: wider ones repay a sort
MIN_KEYED_ROWS = 8  # fewer are too few to share among threads


class ScatterToSegments(IdxPass):
    name = "scatter-to-segments"

    def run(self, module: ModuleOp, target: Target) -> None:
        PatternRewriteWalker(_SortScatter(target), apply_recursively=False).rewrite_module(module)


@dataclass
class _SortScatter(RewritePattern):
    target: Target

    @op_type_rewrite_pattern
    def match_and_rewrite(self, op: ScatterOp, rewriter: PatternRewriter) -> None:
        if needs_plan(op, self.target):
            rewriter.replace(op, [], [_by_segments(op)])


def needs_plan(op: ScatterOp, target: Target) -> bool:
    return not (op.has_one_entry or is_atomic(op, target) or is_keyed(op, target))


def is_atomic(op: ScatterOp, target: Target) -> bool:
    return not op.has_one_entry and op.kind == "add" and target.can_add_atomically(op.dtype)


def is_keyed(op: ScatterOp, target: Target) -> bool:
    """Where a thread is not a wave, it can own a row of narrow segments and add them up in turn."""
    if target.architecture.wave_width > 1 or not op.row_rank or op.has_one_entry:
        return False
    rows, width = op.shape[: op.axis + op.row_rank], op.shape[op.axis + len(op.indices) :]
    count, size = product(rows), product(width) * op.dtype.computed.itemsize
    is_narrow = isinstance(size, int) and 0 < size <= MAX_KEYED_BYTES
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
