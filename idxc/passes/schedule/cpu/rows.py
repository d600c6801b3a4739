"""The two general loop nests: a map, and a reduction over entries, segment by segment."""

from __future__ import annotations

from contextlib import nullcontext

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.elementwise import ConstantOp
from idxc.passes.schedule.cpu.body import Body, needs_of
from idxc.passes.schedule.cpu.choices import LANES, RUN, static_width
from idxc.passes.schedule.cpu.prefetch import write_prefetches
from idxc.passes.schedule.shared.nest import ChunkedReduction

ROWS_PER_CHECK = 64
PLAIN_NODES = 24  # a longer epilogue gets no second copy for empty segments
# A compiler unrolls the loops over a row this short, so its sums can stay in registers.
MAX_UNROLLED_WIDTH = 256


def write_map(body: Body) -> None:
    steps, rows = body.lanes + body.stores, body.tiling.rows
    checks = (node.axes for node in body.nodes if node.op == "check")
    # Each task checks such indices again, so it should have many rows to use them on.
    repeats_checks = rows and any(body.vector in axes and rows[-1] not in axes for axes in checks)
    with body.stage(grain=ROWS_PER_CHECK if repeats_checks else 0):
        body.hoist(steps)
        with body.parallel(rows[:-1]):
            if rows:
                body.hoist(steps)
                body.stage_checks(steps)
            with body.scope(sched.ParallelOp, axes=rows[-1:]) if rows else nullcontext():
                if rows:
                    write_prefetches(body, rows[-1:])
                body.run(steps)


class Reduction(ChunkedReduction):
    def __init__(self, body: Body) -> None:
        assert body.entry is not None and body.tiling.chunk
        self.body, self.entry = body, body.entry
        self.in_lanes = body.vector == body.entry
        self.steps = body.lanes + [step for step in body.stores if body.entry in step.axes]
        self.steps += [body.accumulation(n, self.in_lanes) for n in body.sums]
        self.width = static_width(body.fused, body.tiling)
        super().__init__(body, body.tiling.chunk if self.steps else 0)

    def write(self) -> None:
        body, everything = self.body, self.steps + self.body.epilogue
        with body.stage():
            body.hoist(everything)
            with body.parallel(body.tiling.rows):
                body.hoist(everything)
                with self.segments():
                    self._write_segment()
        if body.sums:
            with body.stage("fix_up"), body.parallel(body.tiling.rows):
                self.write_fix_up()

    def _write_segment(self) -> None:
        body = self.body
        if not self.steps:
            self.epilogue()
            return
        is_plain = len(body.fused.dependencies(needs_of(body.epilogue))) <= PLAIN_NODES
        rest = nullcontext()
        if body.fused.has_plan and self.width >= LANES and is_plain:
            # Most rows of a large table get nothing, and their epilogue folds to a fill or a copy.
            with body.scope(sched.IfOp, condition="empty") as test:
                for n in body.sums:
                    node = body.nodes[n]
                    identity = (float if node.dtype.is_float else int)(
                        node.dtype.identity(node.text)
                    )
                    body.values[n] = body.add(ConstantOp, node.dtype, value=identity).result
                self.epilogue()
            rest = body.otherwise(test)  # type: ignore[assignment]
        with rest:
            body.hoist(self.steps)
            self.write_chunks()

    def start(self, is_fix_up: bool) -> dict[int, SSAValue]:
        body = self.body
        if is_fix_up:
            return body.start(body.sums)
        if self.in_lanes:
            return body.start(body.sums, lanes=LANES)
        is_held = body.tiling.tile is None and self.width <= MAX_UNROLLED_WIDTH
        return body.start(body.sums, in_registers=is_held)

    def add_entries(self, totals: dict[int, SSAValue]) -> None:
        body = self.body
        if self.in_lanes:
            body.vector_loop(self.steps)
            body.totals(sched.FoldOp, totals.values())
            return
        with body.loop(self.entry, run=0 if body.fused.has_plan else RUN):
            if body.fused.has_plan:
                write_prefetches(body, [self.entry])
            else:  # Past the end of this row's entries come the next row's, as with bags of ids.
                write_prefetches(body, range(max(self.entry - 1, 0), self.entry + 1))
            for column, n in enumerate(body.fused.payload):
                if n is not None:
                    body.compute_ready(body.nodes[n].arguments)
                    at = [body.values[m] for m in body.nodes[n].arguments]
                    body.values[n] = body.load(n, at, column=column).result
            body.run(self.steps)

    def epilogue(self) -> None:
        self.body.run(self.body.epilogue)
