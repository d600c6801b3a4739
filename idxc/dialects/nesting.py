"""Where an op may stand in a `sched.kernel`, so that the kernel means one thing on every target.

These are the kernel's constraints C4 to C8. An error names the op at fault.

C4: a `fix_up` stage follows a main stage, and neither has `when`. Some stage has no `when`.
C5: a choice names only axes, buffers and dimensions that exist.
C6: an op stands inside the loops that give it a meaning, and uses only values that still hold.
C7: one thread writes an array, and has finished before it is read.
C8: what is stored does not depend on how segments are cut, nor on which stage runs.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence

from xdsl.ir import Block, Operation, SSAValue
from xdsl.traits import OpTrait

from idxc.dialects import schedule as sched
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.schedule import Axes, fixed_axes, require_of, scopes_around, scopes_between
from idxc.dialects.stored_values import verify_stored_values

_SHARED = sched.ParallelOp | sched.SegmentsOp | sched.ChunksOp


class WellNested(OpTrait):
    def verify(self, op: Operation) -> None:
        assert isinstance(op, sched.KernelOp)
        op.verify_fields()
        op.check(operator.eq)
        _verify_stages(op)
        _verify_choices(op)
        nest = _Nest(op)
        for stage in op.stages:
            nest.verify_block(stage.body, {*op.buffers}, Axes())
            for array in sched.inside(stage, sched.ArrayOp | sched.AccumulatorOp):
                _verify_array(array, stage, nest.variation)
        verify_stored_values(op)


def _verify_stages(kernel: sched.KernelOp) -> None:
    for stage in kernel.stages:
        if stage.kind == "fix_up":
            main = stage.prev_op
            follows = isinstance(main, sched.StageOp) and main.kind == "main"
            follows = follows and {main.when, stage.when} == {"always"}  # type: ignore[union-attr]
            require_of(
                stage, follows, 4, "a fix_up must follow a main stage, and neither has `when`"
            )
    has_general = any(stage.when == "always" for stage in kernel.stages)
    require_of(kernel, has_general, 4, "needs a stage that has no `when`")


def _verify_choices(kernel: sched.KernelOp) -> None:
    def require_axes(op: Operation, name: str, axes: Sequence[int]) -> None:
        exist = len(set(axes)) == len(axes) and set(axes) <= set(range(len(kernel.roles)))
        require_of(op, exist, 5, f"{name!r} must name distinct axes of the kernel")

    ranks = map(sched.rank_of, kernel.buffers)
    dimensions = {(buffer, d) for buffer, rank in enumerate(ranks) for d in range(rank)}
    for name, pairs in (("unit_strides", kernel.unit_strides), ("walked", kernel.walked)):
        exist = len(pairs) % 2 == 0 and dimensions >= {*zip(pairs[::2], pairs[1::2], strict=True)}
        require_of(kernel, exist, 5, f"{name!r} must hold pairs of a buffer and its dimension")
    require_axes(kernel, "merged", kernel.merged)
    for op in sched.inside(kernel, sched.StageOp | sched.ParallelOp | sched.AccessOp):
        if isinstance(op, sched.StageOp):
            require_axes(op, "padded", op.padded)
            require_axes(op, "features", op.features)
            require_axes(op, "along", [op.along] * (op.along >= 0))
        elif isinstance(op, sched.ParallelOp):
            require_of(op, set(op.team) <= set(op.axes), 5, "'team' must name some of its axes")
        else:
            exists = op.walks < sched.rank_of(op.buffer)
            require_of(op, exists, 5, "'walks' must name a dimension of its buffer")


class _Nest:
    """C6."""

    def __init__(self, kernel: sched.KernelOp) -> None:
        self.kernel, self.variation = kernel, sched.variation(kernel)
        self.segment, self.entry = (Axes(kernel.axes_of(role)) for role in ("segment", "entry"))
        self.early: set[SSAValue] = set()  # values of a later position, which only prefetch

    def verify_block(self, block: Block, known: set[SSAValue], fixed: Axes) -> None:
        known = {*known, *block.args}
        for op in block.ops:
            require_of(op, known.issuperset(op.operands), 6, "uses a value that does not hold here")
            is_early = not self.early.isdisjoint(op.operands)
            if is_early or isinstance(op, sched.AheadOp):
                may_be = isinstance(
                    op, sched.AheadOp | ElementwiseOp | sched.LoadOp | sched.PrefetchOp
                )
                require_of(op, may_be, 6, "what sched.ahead gives may only lead to a prefetch")
                self.early.update(op.results)
            if complaint := self._misplaced(op, fixed):
                require_of(op, False, 6, complaint)
            if isinstance(op, sched.ScopeOp):
                again = fixed.intersection(op.positions)
                held = {v for v in known if again.isdisjoint(self.variation.get(v, ()))}
                for region in op.regions:
                    self.verify_block(region.block, held, fixed | op.fixes)
            known.update(op.results)

    def _misplaced(self, op: Operation, fixed: Axes) -> str | None:
        if isinstance(op, sched.ScopeOp):
            return self._misplaced_scope(op, fixed)
        needed = Axes()
        match op:
            case sched.ReadOp() | sched.WriteOp() | sched.AccumulateOp():
                needed = self.variation[op.array]
            case sched.AcrossOp():
                needed = Axes(op.axes)
            case sched.AheadOp() if op.steps < 0 or not op.axes:
                return "needs an axis, and steps that go forward"
            case sched.AheadOp() if op.steps:
                needed = Axes(op.axes)
            case sched.SegmentSizeOp() if not self.segment:
                return "the kernel has no segments"
            case sched.SegmentSizeOp():
                needed = self.segment
            case sched.StoreOp() if op.atomic:
                needed = Axes(range(len(self.kernel.roles)))
            case sched.SaveOp() | sched.MergeOp():
                return _misplaced_partials(op)
        return f"must stand in a loop over axis {min(needed - fixed)}" if needed - fixed else None

    def _misplaced_scope(self, op: sched.ScopeOp, fixed: Axes) -> str | None:
        axes, around = list(op.positions), scopes_around(op)
        segments = next((each for each in around if isinstance(each, sched.SegmentsOp)), None)
        has_chunk = any(isinstance(each, sched.ChunksOp) for each in around)
        if axes != sorted(set(axes)):
            return "axes must increase"
        if not isinstance(op, sched.ForOp) and not fixed.isdisjoint(op.fixes):
            return f"axis {min(fixed & op.fixes)} is already fixed"
        if self.kernel.has_plan and self.entry & op.fixes and not self.segment <= fixed | op.fixes:
            return "a plan's entries need their segment"
        match op:
            case sched.ParallelOp() if not op.tile and op.along < 0:
                pass
            case sched.ParallelOp() | sched.TilesOp() | sched.PieceOp():
                if op.along not in set(range(len(self.kernel.roles))) - fixed - op.fixes:
                    return "must go along an axis that is not yet fixed"
                if not isinstance(op, sched.PieceOp) and op.tile < 1:
                    return "needs a tile of at least 1"
                cutting = sched.ParallelOp | sched.TilesOp | sched.PieceOp
                if any(isinstance(each, cutting) and each.along == op.along for each in around):
                    return f"axis {op.along} is already cut"
            case sched.SegmentsOp():
                if segments or self.kernel.keyed or not self.entry - fixed:
                    return "needs entries that no loop or key has yet divided"
                if Axes(axes) != self.segment or op.chunk < 0:
                    return "needs the kernel's segment axis, and a chunk that is not negative"
                if op.long != (around[0].kind == "fix_up"):  # type: ignore[attr-defined]
                    return "is `long` in a fix_up stage, and nowhere else"
            case sched.ChunksOp():
                if not segments or not segments.chunk or segments.long:
                    return "must stand in a main stage's sched.segments that has a chunk"
                if has_chunk or self.entry <= fixed:
                    return "the segment's entries are already divided"
            case sched.InSegmentOp() if not (self.kernel.keyed and self.entry <= fixed):
                return "must stand in a keyed kernel's loop over entries"
            case sched.IfOp(condition="first" | "whole") if not has_chunk:
                return f"`{op.condition}` must stand in sched.chunks"
            case sched.IfOp(condition="empty" | "filled") if not segments:
                return f"`{op.condition}` must stand in sched.segments"
            case sched.IfOp(condition="any") if not self.entry:
                return "`any` needs an entry axis"
        return None


def _misplaced_partials(op: sched.SaveOp | sched.MergeOp) -> str | None:
    home = sched.ChunksOp if isinstance(op, sched.SaveOp) else sched.SegmentsOp
    loops = [each for each in scopes_around(op)[1:] if not isinstance(each, sched.IfOp)]
    if not (loops and isinstance(loops[-1], home) and all(isinstance(a, _SHARED) for a in loops)):
        return f"must stand in {home.name}, and in no loop of a thread's own"
    if len(set(op.arrays)) != len(op.arrays) or not op.arrays:
        return "needs distinct accumulators"
    if not all(loops[-1].is_ancestor(sched.accumulator_of(array)) for array in op.arrays):
        return f"its accumulators must be made in that {home.name}"
    return None


def _verify_array(
    made: sched.ArrayOp | sched.AccumulatorOp, stage: sched.StageOp, variation: dict[SSAValue, Axes]
) -> None:
    """C7."""
    users = {use.operation for use in made.array.uses}
    writing: set[Operation] = set()  # the writes so far, and the loops around them
    is_read = False
    for op in filter(users.__contains__, sched.inside(stage, Operation)):
        between = scopes_between(made, op)
        loops = [each for each in between if not isinstance(each, sched.IfOp | sched.PieceOp)]
        if isinstance(op, sched.AccumulateOp | sched.MergeOp | sched.WriteOp):
            require_of(op, not is_read, 7, "comes after its array was folded or read")
            is_shared = any(isinstance(each, _SHARED) for each in between)
            require_of(op, not is_shared, 7, "several threads would write one array")
            if isinstance(op, sched.WriteOp):
                is_whole = not writing and all(isinstance(each, sched.ForOp) for each in between)
                is_whole = is_whole and isinstance(made, sched.ArrayOp)
                require_of(op, is_whole, 7, "must be a sched.array's one write, under no condition")
            if isinstance(op, sched.AccumulateOp):
                along = Axes(made.axes).union(*(loop.fixes for loop in loops))
                along |= fixed_axes(made).intersection(made.kernel.axes_of("segment"))
                fits = all(variation[term] <= along for term in op.operands[1:])
                require_of(op, fits, 7, "its term varies along an axis that the accumulator lacks")
            writing.update([op, *loops])
            continue
        require_of(op, writing.isdisjoint(loops), 7, "stands in a loop that still writes its array")
        if isinstance(op, sched.FoldOp):
            is_first = not (is_read or between) and op.arrays.count(made.array) == 1
            require_of(op, is_first, 7, "must stand beside its accumulator, once, before any read")
        is_written = writing or isinstance(made, sched.AccumulatorOp)
        require_of(op, is_written, 7, "reads an array that nothing has written")
        is_read = True
