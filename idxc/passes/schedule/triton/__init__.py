"""Schedules for Triton: a program holds a block of rows and features, and loops over entries."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.passes.schedule.shared.gpu import Phases, is_scattered, vector_length, walked_dimensions
from idxc.passes.schedule.shared.kernel import Fused
from idxc.passes.schedule.shared.nest import ChunkedReduction, Nest
from idxc.passes.schedule.triton.choices import FIX_UP_THREADS, choose, wanted_threads

__all__ = ["schedule", "wanted_threads"]


def schedule(threads: int, fused: Fused, name: str) -> sched.KernelOp:
    program = _Program(fused, threads)
    program.write()
    # Where each element has an index of its own, vectors would only be taken apart again.
    has_vectors = "feature" in fused.roles and not is_scattered(fused)
    walked = [n for pair in sorted(walked_dimensions(fused)) for n in pair] if has_vectors else []
    return program.nest.kernel(name, vector=vector_length(fused), walked=tuple(walked))


class _Blocks(Nest):
    def reduce_here(self, n: int) -> SSAValue:
        """Triton folds a block of terms, so a product is rounded first."""
        return self.across(n, self.nodes[n].arguments)


class _Program(ChunkedReduction):
    def __init__(self, fused: Fused, threads: int) -> None:
        self.fused, self.chosen, self.phases = fused, choose(fused, threads), Phases.of(fused)
        super().__init__(_Blocks(fused), self.chosen.chunk)

    def _stage(self, kind: str) -> AbstractContextManager[Any]:
        """An axis that some store lacks is padded, since that store runs even if it is empty."""
        every, threads = range(len(self.fused.roles)), self.chosen.threads
        padded = tuple(a for a in every if any(a not in store.axes for store in self.fused.stores))
        threads = max(threads, FIX_UP_THREADS) if kind == "fix_up" else threads
        return self.nest.scope(sched.StageOp, kind=kind, padded=padded, threads=threads)

    def _parallel(self, is_fix_up: bool) -> AbstractContextManager[Any]:
        chosen, tiles = self.chosen, self.chosen.tiles
        blocks, widths = chosen.blocks, [tile.width for tile in tiles]
        if is_fix_up and chosen.fix_up_blocks:
            blocks, widths = chosen.fix_up_blocks[:-1], [chosen.fix_up_blocks[-1]]
        return self.nest.scope(
            sched.ParallelOp,
            axes=self.fused.axes_of("outer") + self.fused.axes_of("feature"),
            blocks=blocks,
            rows=[tile.fix_up_rows if is_fix_up else tile.rows for tile in tiles],
            widths=widths,
            least=[tile.least_width for tile in tiles],
            lanes=chosen.fix_up_lanes if is_fix_up else chosen.lanes,
            spreads_lanes=chosen.spreads_lanes,
        )

    def write(self) -> None:
        with self._stage("main"), self._parallel(is_fix_up=False):
            if self.chosen.kind == "map":
                self.epilogue()
            else:
                least, most = self.chosen.least_chunk, self.chosen.most_chunks
                with self.segments(least_chunk=least, most_chunks=most):
                    self._write_segment()
        if self.chosen.fix_up_lanes:
            with self._stage("fix_up"), self._parallel(is_fix_up=True):
                self.write_fix_up()

    def _write_segment(self) -> None:
        if self.chosen.kind != "last":
            self.write_chunks()
            return
        if self.phases.has_loop:
            self.add_entries(totals := self.start(is_fix_up=False))
            self.nest.arrays.update(totals)
        self.epilogue()

    def start(self, is_fix_up: bool) -> dict[int, SSAValue]:
        return {
            n: self.nest.accumulator(n, self.fused.nodes[n].axes) for n in self.phases.reductions
        }

    def add_entries(self, totals: dict[int, SSAValue]) -> None:
        nest, phases = self.nest, self.phases
        prologue = {self.fused.nodes[n].op for n in phases.prologue}
        # What the loop would load need not exist where it has no entries. But an index is checked
        # for every row, as long as there are entries at all.
        test = nest.scope(sched.IfOp, condition="any" if "check" in prologue else "filled")
        with test if "load" in prologue else nullcontext():
            nest.compute(phases.prologue)
            axes, is_final = self.fused.axes_of("entry"), self.chosen.kind == "last"
            with nest.scope(sched.ForOp, axes=axes, final=is_final):
                nest.compute(phases.per_entry)
                for store in phases.entry_stores:
                    nest.store(store)
                for n, total in totals.items():
                    nest.accumulate(n, total)
        nest.totals(sched.FoldOp, totals.values())

    def epilogue(self) -> None:
        self.nest.compute([*self.phases.reductions, *self.phases.epilogue])
        for store in self.phases.final_stores:
            self.nest.store(store)
