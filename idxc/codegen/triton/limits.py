"""The schedules that `ProgramPrinter` can print."""

from __future__ import annotations

import math

from xdsl.ir import Operation

from idxc.codegen.limits import StageLimits, require_one_store_each
from idxc.codegen.printer import KernelInfo
from idxc.codegen.triton.programs import has_own_fix_up_blocks, kind_of
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import element_of
from idxc.targets import atomic_accumulator

MAX_BLOCK = 1 << 20  # elements: Triton's own limit
_ENTRIES_RUN = {("any", True), ("filled", True), ("empty", False)}
_ONE_TASK_RUNS = {("whole", True), ("first", True), ("empty", True), ("filled", False)}


def require_printable(kernel: KernelInfo) -> None:
    _Limits.require(kernel.op, not kernel.op.keyed, "with `keyed`")
    _Limits.require(
        kernel.op, kernel.features or not kernel.op.walked, "'walked', with no features"
    )
    for stage in kernel.stages:
        is_only = stage is kernel.stages[0] or stage.kind == "fix_up"
        _Limits.require(stage, is_only and stage.when == "always", "beside another main stage")
        _Limits(kernel, stage).check()
        require_one_store_each(_Limits, [stage])


class _Limits(StageLimits):
    TARGET = "triton"

    def word_of(self, op: Operation) -> str:
        is_entries = isinstance(op, sched.ForOp) and op.axes == (self.kernel.entry,)
        return "entries" if is_entries else super().word_of(op)

    def check(self) -> None:
        self.kind, is_main = kind_of(self.kernel), self.stage.kind == "main"
        self.is_chunked = is_main and self.kind in ("sorted", "dense")
        task = "parallel segments" + " chunks" * self.is_chunked
        body = "parallel( segments( chunks)?( entries)?)?"
        places = {
            "parallel": "",
            "segments": "parallel",
            "chunks": "parallel segments",
            "if": "(parallel( segments( chunks)?)?)?",
            "accumulate": f"{task} entries",
            **dict.fromkeys(("accumulator", "save" if is_main else "merge"), task),
            **dict.fromkeys(("entries", "fold") * is_main, task),
            **dict.fromkeys(("across", "read", "store", "segment_size"), body),
        }
        once = ("parallel", "segments", "save", "merge")
        self.require_places(places, once, unconditional=("parallel", "segments", "merge"))
        self.require_some("parallel")
        self.require_last(parallel := self.first_of("parallel"))
        self._check_blocks(parallel)
        for op in self.all_of("segments"):
            self.require(op, not op.merged, "with `merged`")
            self.require(op, op.chunk or self.kind == "last", "with no plan and no chunk")
        self._check_reductions(parallel)
        for op in self.all_of("store"):
            self._check_store(op)

    def _check_blocks(self, op: sched.ParallelOp) -> None:
        kernel = self.kernel
        is_whole = op.axes == kernel.outer + kernel.features and not op.tile
        self.require(op, is_whole, "but over all the outer and feature axes, with no tile")
        self.require(self.stage, self.stage.threads >= 32, "with fewer 'threads' than a warp")
        fits = len(op.blocks) == len(kernel.features[1:])
        self.require(op, fits, "unless 'blocks' has one for each feature axis but the last")
        is_dynamic = kernel.features and kernel.widths[-1] is None
        fits = 0 < len(op.rows) == len(op.widths) == len(op.least)
        self.require(op, fits, "unless 'rows', 'widths' and 'least' have one length, above 0")
        fits = is_dynamic or len(op.widths) == 1
        self.require(op, fits, "with several 'widths' for a width that is known")
        fits = {"map": op.lanes == 0, "last": op.lanes == 1}.get(self.kind, op.lanes > 0)
        self.require(op, fits, f"with {op.lanes} 'lanes' in this kind of kernel")
        largest = max(map(math.prod, zip(op.rows, op.widths, strict=True)))
        largest *= math.prod(op.blocks) * (op.lanes or 1)
        self.require(op, largest <= MAX_BLOCK, f"with a block of more than {MAX_BLOCK} elements")
        if self.stage.kind == "fix_up":
            main = next(sched.inside(kernel.op, sched.ParallelOp))
            is_alike = (main.blocks, main.widths, main.least) == (op.blocks, op.widths, op.least)
            fits = is_alike or has_own_fix_up_blocks(kernel)
            self.require(op, fits, "with other 'blocks', 'widths' or 'least' than the main stage")

    def _check_reductions(self, parallel: sched.ParallelOp) -> None:
        kernel = self.kernel
        for op in self.all_of("entries"):
            fits = op.final == (self.kind == "last")
            self.require(op, fits, "unless it is `final` exactly when segments have no chunks")
            fits = _ENTRIES_RUN.issuperset(_conditions(op))
            self.require(op, fits, "over entries, under this sched.if")
        for op in self.all_of("accumulator"):
            self.require(op, kernel.entry not in op.axes, "along the entries")
            users = {self.word_of(use.operation) for use in op.array.uses}
            self.require(op, users & {"fold", "merge"}, "that is neither folded nor merged")
        for op in self.all_of("save"):
            fits = _conditions(op)[-1:] == [("whole", False)]
            self.require(op, fits, "but in the `else` of `sched.if whole`")
        blocks = dict(zip(kernel.features, [*parallel.blocks, parallel.widths[0]], strict=False))
        for op in self.all_of("across"):
            is_held = all(blocks.get(a, 0) >= (kernel.widths[a] or math.inf) for a in op.axes)
            self.require(op, is_held, "over axes that one block does not hold")
            self.require(op, op.times is None and op.kind != "last", "with `times`, or of `last`")

    def _check_store(self, op: sched.StoreOp) -> None:
        kernel, dtype = self.kernel, element_of(op.buffer)
        axes = kernel.axes_of_store(op)
        fits = not op.atomic or atomic_accumulator(dtype) == dtype
        self.require(op, fits, f"with `atomic` on {dtype.name}")
        lacked = set(range(len(kernel.roles))) - axes - {kernel.entry}
        self.require(
            op, lacked <= set(self.stage.padded), "that lacks an axis which is not `padded`"
        )
        if self.nests[op].endswith("entries"):
            self.require(op, kernel.entry in axes, "in the loop over entries, but for each entry")
        elif self.kind != "map":
            self.require(op, "segments" in self.nests[op], "outside the stage's sched.segments")
            is_once = not self.is_chunked or _ONE_TASK_RUNS.intersection(_conditions(op))
            self.require(op, is_once, "that each chunk of a segment would repeat")


def _conditions(op: Operation) -> list[tuple[str, bool]]:
    return [(test.condition, holds) for test, holds in sched.branches_around(op).items()]
