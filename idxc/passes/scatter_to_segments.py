"""Turn each scatter that the target cannot do with atomics into a sort and a segmented reduce."""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder, functions
from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.shapes import replaced
from idxc.sizes import product
from idxc.targets import Target


def run(module: ModuleOp, target: Target) -> None:
    for function in functions(module):
        for op in list(function.body.block.ops):
            if isinstance(op, ScatterOp) and needs_plan(op, target):
                Rewriter.replace_op(op, [], [_by_segments(op)])


def needs_plan(op: ScatterOp, target: Target) -> bool:
    return not op.has_one_entry and not (op.kind == "add" and target.can_add_atomically(op.dtype))


def _by_segments(op: ScatterOp) -> SSAValue:
    build = Builder.before(op)
    bounds = op.shape[op.axis : op.axis + len(op.indices)]
    index, wrap = op.indices[0], op.wrap
    if len(bounds) > 1:
        # Several indices make one key. Each is checked first, or it could spill into the next.
        index, *rest = (
            build.check_index(part, bound, wrap, op.label)
            for part, bound in zip(op.indices, bounds, strict=True)
        )
        for part, bound in zip(rest, bounds[1:], strict=True):
            index = build.apply("add", build.apply("mul", index, bound), part)
        wrap = False
    base = build.reshape(op.base, replaced(op.shape, op.axis, product(bounds), count=len(bounds)))
    plan = build.plan(index, product(bounds), wrap, op.label)
    reduction = SegmentReduceOp.make(
        base.type,
        kind=op.kind,
        base=base,
        plan=plan,
        updates=op.updates,
        axis=op.axis,
        index=index if len(bounds) == 1 else None,
    )
    return build.reshape(build.insert(reduction), op.shape)
