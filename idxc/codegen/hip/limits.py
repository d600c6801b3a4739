"""The schedules that `ThreadPrinter` can print."""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import Operation, SSAValue

from idxc.codegen.hip.threads import is_run
from idxc.codegen.limits import StageLimits, require_one_store_each
from idxc.codegen.printer import KernelInfo, constant_of
from idxc.dialects import schedule as sched
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.schedule import axis_of, element_of, fixed_axes
from idxc.targets import HIP_MAX_LANES, HIP_THREADS, atomic_accumulator

_CHUNK = "parallel segments chunks"
_BODY = "parallel( team| segments( chunks( run)?)?)?"
_PLACES = {
    "parallel": "",
    "segments": "parallel",
    "chunks": "parallel segments",
    "run": _CHUNK,
    "team": "parallel",
    "across": f"{_CHUNK} run",
    "fold": f"parallel|{_CHUNK}",
    "save": _CHUNK,
    "merge": "parallel segments",
    "store": _BODY,
    **dict.fromkeys(("loop", "accumulator", "accumulate", "read"), f"{_BODY}( loop)*"),
    "segment_size": f"{_BODY}( loop)*",
}


def require_printable(kernel: KernelInfo) -> None:
    _Limits.require(kernel.op, not kernel.op.keyed, "with `keyed`")
    for stage in kernel.stages:
        _Limits(kernel, stage).check()
    for kind in ("main", "fix_up"):
        require_one_store_each(_Limits, [stage for stage in kernel.stages if stage.kind == kind])


class _Limits(StageLimits):
    TARGET = "hip"

    def word_of(self, op: Operation) -> str:
        if isinstance(op, sched.ForOp) and op.axes and not op.final:
            return "run" if is_run(op) else "team" if op.lanes else "loop"
        return super().word_of(op)

    def check(self) -> None:
        stage = self.stage
        self.require(stage, stage.when == "always" and not stage.padded, "with `when` or `padded`")
        self.require_places(
            _PLACES,
            once=("parallel", "segments", "chunks", "run", "save", "merge"),
            unconditional=("parallel", "segments", "team", "fold", "merge"),
        )
        self.require_some("parallel")
        self.parallel: sched.ParallelOp = self.first_of("parallel")
        self.segments: sched.SegmentsOp | None = self.first_of("segments")
        self.require_last(self.parallel)
        self.require(self.parallel, not self.parallel.tile, "with a tile")
        is_team = self.parallel.lanes <= HIP_MAX_LANES
        self.require(self.parallel, is_team, f"with more 'lanes' than {HIP_MAX_LANES}")
        if self.segments:
            self._check_segments(self.segments)
        else:
            self._check_map()
        for op in self.all_of("loop"):
            is_planned = self.kernel.segment in op.axes
            is_cut = self.segments and self.kernel.entry in op.axes
            self.require(op, not (is_planned or is_cut), "over segments, or over a whole segment")
        for op in self.all_of("accumulator"):
            self._check_accumulator(op)
        for op in self.all_of("load", "store"):
            self._check_access(op)

    def _check_vector(self, axis: int) -> None:
        """Only `axis` could be held in vectors."""
        stage = self.stage
        if stage.vector > 1 or stage.along >= 0:
            fits = stage.vector > 1 and 0 <= stage.along == axis
            fits = fits and (self.kernel.widths[axis] or 0) % stage.vector == 0
            self.require(stage, fits, "with this 'vector' 'along' this axis")

    def _check_team(self, op: Operation, axes: Sequence[int]) -> None:
        is_row = all(self.kernel.widths[axis] and axis in self.kernel.features for axis in axes)
        is_row = is_row and self.stage.along in (-1, *axes[-1:])
        self.require(op, is_row, "with a team, but along a whole row of a known width")

    def _check_map(self) -> None:
        kernel, parallel, teams = self.kernel, self.parallel, self.all_of("team")
        self.require(parallel, not parallel.team, "with a 'team' and no sched.segments")
        last = max([-1, *parallel.axes, *(axis for op in teams for axis in op.axes)])
        self._check_vector(-1 if kernel.has_plan and last <= kernel.entry else last)
        for op in teams:
            self.require(op, op.lanes == parallel.lanes, "with other 'lanes' than sched.parallel")
            self.require(op, set(parallel.axes).isdisjoint(op.axes), "over an axis that is fixed")
            self._check_team(op, op.axes)

    def _check_segments(self, op: sched.SegmentsOp) -> None:
        kernel, stage, parallel, team = self.kernel, self.stage, self.parallel, self.parallel.team
        self.require(op, op.merged, "unless it is `merged`")
        self.require(op, self.all_of("save", "merge"), "with nothing to save or merge")
        self.require(op, not (op.least_chunk and kernel.has_plan), "with a plan and 'least_chunk'")
        self.require_last(op)
        for inner in self.all_of("team", "fold", "store", "accumulator"):
            self.require(inner, op.is_ancestor(inner), "outside the stage's sched.segments")
        for fold in self.all_of("fold")[1:]:
            self.require(fold, False, "twice in one chunk")
        self.require(parallel, bool(team) == bool(parallel.lanes), "with 'lanes' or 'team' alone")
        features = [axis for axis in parallel.axes if axis in kernel.features]
        self._check_vector(features[-1] if features else -1 if kernel.has_plan else kernel.entry)
        if team:
            self._check_team(parallel, team)
            self.require(parallel, list(team) == features[-len(team) :], "with this 'team'")
            vectors = math.prod(kernel.widths[axis] or 0 for axis in team) // stage.vector
            self.require(parallel, vectors <= parallel.lanes, "with too few 'lanes' for its 'team'")
        for across in self.all_of("across"):
            fits = team and across.axes == team and across.kind != "last"
            self.require(across, fits, "but over its 'team', in any order")
        for run in self.all_of("run"):
            fits = not (run.strands and (kernel.has_plan or team))
            self.require(run, fits, "with 'strands', and a plan or a 'team'")
        for merge in self.all_of("merge"):
            fits = merge.lanes <= HIP_MAX_LANES or merge.lanes == HIP_THREADS
            self.require(merge, fits, "with 'lanes' that are neither a team nor a block")
            main = stage.prev_op
            assert isinstance(main, sched.StageOp)
            saving = next(sched.inside(main, sched.ParallelOp))
            is_alike = (main.vector, main.along) == (stage.vector, stage.along)
            is_alike = is_alike and (saving.lanes, saving.team) == (parallel.lanes, team)
            self.require(merge, is_alike, "with other vectors or teams than saved its results")

    def _check_accumulator(self, op: sched.AccumulatorOp) -> None:
        self.require(op, fixed_axes(op).issuperset(op.axes), "along an axis that is not fixed")
        words = {self.word_of(use.operation) for use in op.array.uses}
        loops = set[str]()
        for term in (use.operation for use in op.array.uses):
            if isinstance(term, sched.AccumulateOp):
                between = [s for s in sched.scopes_between(op, term) if isinstance(s, sched.ForOp)]
                self.require(term, len(between) == 1, "but in one loop beside its accumulator")
                loops.add(self.word_of(between[0]))
                is_spread = between[0].strands or self.stage.along == self.kernel.entry >= 0
                is_spread = "team" in loops or ("run" in loops and is_spread)
                self.require(term, op.kind != "last" or not is_spread, "of `last` in several lanes")
        self.require(op, "run" not in loops or "save" in words, "of entries, that is not saved")
        needs_fold = "team" in loops or "save" in words
        is_own = "loop" in loops or (self.segments and not needs_fold)
        fits = not is_own if "fold" in words else not needs_fold
        self.require(op, fits, "unless it is folded exactly when several lanes add to it")

    def _check_access(self, op: sched.LoadOp | sched.StoreOp) -> None:
        if isinstance(op, sched.StoreOp) and op.atomic:
            dtype = element_of(op.buffer)
            self.require(op, atomic_accumulator(dtype) == dtype, f"with `atomic` on {dtype.name}")
            self.require(op, not self.parallel.lanes, "with `atomic` in a team")
        if op.walks >= 0 and self.stage.along >= 0:
            slopes = [self._slope(at) for at in op.coordinates]
            fits = slopes == [int(d == op.walks) for d in range(len(slopes))]
            self.require(op, fits, "whose vector does not lie where 'walks' says")

    def _slope(self, value: SSAValue) -> float | None:
        """How much it grows with each step along the vector, if that is a constant."""
        if self.stage.along not in self.kernel.variation[value]:
            return 0
        if not isinstance(op := value.owner, ElementwiseOp):
            return 1 if axis_of(value) == self.stage.along else None
        if op.function not in ("add", "sub", "mul"):
            return None
        left, right = map(self._slope, op.operands)
        if left is None or right is None:
            return None
        if op.function != "mul":
            return left + right if op.function == "add" else left - right
        factor = constant_of(op.operands[1 if left else 0])
        return None if factor is None else (left or right) * factor
