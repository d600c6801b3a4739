"""Prints the stages that add entries up in their own order, in scratch memory with a cell for each
segment. `k` counts from the first segment that the thread owns, and `owned` is how many it owns.
"""

from __future__ import annotations

from functools import cached_property

from xdsl.ir import SSAValue

from idxc.codegen.cpu.scalars import counting, ctype, identity, merging, settled
from idxc.codegen.cpu.tasks import TaskPrinter
from idxc.dialects import schedule as sched


class CellPrinter(TaskPrinter):
    """With a chunk, a cell counts its entries, and sets its sums aside after each whole chunk."""

    @cached_property
    def sums(self) -> list[SSAValue]:
        return [op.result for op in self.all_of(sched.AccumulatorOp)]

    def suits(self) -> str:
        if self.kernel.has_plan:
            return "!call->plan->offsets"
        return f"{self.entries} <= {self.stage.most_entries}"

    def measure(self) -> None:
        entries, segments, line = self.entries, self.segments, self.out.line
        if self.kernel.has_plan:
            line(f"call->work = ({entries} + {segments}) * {self.row_work()};")
            line(
                f"call->most_tasks = idx_min(call->threads, {segments} + 1);",
                "call->partial_bytes = 0;",
            )
        elif self.stage.when == "always":
            work = f"{entries} * {self.row_work()} + {segments} * {self.room} / 2 + 1"
            line(f"call->work = rows * ({work}), call->most_tasks = rows;")
            self.measure_output()

    def _total(self, array: SSAValue, cell: str = "cells[k]") -> str:
        name, features = self.names[array], self.feature_position()
        if self.chunk:
            return f"{cell}.{name}[{features}]" if self.is_row(array) else f"{cell}.{name}"
        return f"{name}[k * {self.room} + {features}]" if self.is_row(array) else f"{name}[k]"

    def run(self) -> None:
        out, first, end = self.out, "0", self.segments
        if self.kernel.has_plan:
            first, end = (
                f"idx_share({self.segments}, {part}, parts)" for part in ("part", "part + 1")
            )
        out.line(f"const int64_t first = {first}, owned = {end} - first;")
        if self.chunk:
            out.line("enum { IDX_LONG = 1 << 16 };")
            with out.indented("typedef struct {", "} cell;"):
                for array in self.sums:
                    row = f"[{self.room}]" if self.is_row(array) else ""
                    out.line(f"{ctype(array)} {self.names[array]}{row};")
                out.line(
                    "uint32_t size; /* of the current chunk, plus IDX_LONG if there were others */"
                )
            self.allocate("cells", "cell", "3 * owned")
            out.line("/* These two are touched only for long segments. */")
            out.line("cell *const aside = cells + owned, *const lost = aside + owned;")
        for array in () if self.chunk else self.sums:
            count = f"owned * {self.room}" if self.is_row(array) else "owned"
            self.allocate(self.names[array], ctype(array), count)
        self.print_block(self.stage.body)

    def print_accumulator(self, op: sched.AccumulatorOp) -> None:
        self.texts[op.result] = self._total(op.result)

    def _reset(self, cell: str) -> None:
        for array in self.sums:
            self.assign(array, self._total(array, cell), identity(array))
        if self.chunk:
            self.out.line(f"{cell}.size = 0;")

    def _set_chunk_aside(self) -> None:
        for array in self.sums:
            total, chunk, lost = (self._total(array, f"{c}[k]") for c in ("aside", "cells", "lost"))
            self.assign(array, total, merging(array, total, chunk, lost))

    def _count_entry(self) -> None:
        out = self.out
        if not self.chunk:
            return
        with out.braces(f"if (IDX_RARELY((uint16_t)++cells[k].size > {self.chunk}))"):
            with out.braces("if (cells[k].size < IDX_LONG)"):
                self._reset("aside[k]")
                self._reset("lost[k]")
            self._set_chunk_aside()
            out.line("++aside[k].size; /* in chunks */")
            self._reset("cells[k]")
            out.line("cells[k].size = IDX_LONG + 1, any_long = 1;")

    def print_for(self, op: sched.ForOp) -> None:
        if self.kernel.entry in op.axes:
            self._print_entries(op)
        elif op.axes == (self.kernel.segment,):
            self._print_segments(op)
        else:
            super().print_for(op)

    def _print_entries(self, op: sched.ForOp) -> None:
        out, entries, positions = self.out, self.entries, op.body.args
        if self.chunk:
            out.line("int any_long = 0;")
        with out.braces(counting("k", "owned")):
            self._reset("cells[k]")
        if not self.kernel.has_plan:
            self.texts[positions[0]] = "entry"
            with out.braces(counting("entry", entries, unroll=op.unroll)):
                self.print_block(op.body)
            return
        segments = self.segments
        out.line("idx_picks picks;")
        with out.braces(f"for (int64_t from = 0; from < {entries}; from += IDX_PICKS)"):
            out.line(
                f"const int64_t to = idx_min(from + IDX_PICKS, {entries});",
                f"const int found = idx_pick(call, from, to, {segments}, first, owned, &picks);",
                "if (found < 0) return;",
            )
            with out.braces("for (int pick = 0; pick < found; ++pick)"):
                out.line("const int64_t k = picks.cell[pick];")
                self.fix(positions[0], self.kernel.segment, "first + k")
                self.fix(positions[1], self.kernel.entry, "from + picks.entry[pick]")
                out.line("idx_prefetch(cells, (int64_t)picks.cell[pick + 16], 1);")
                self._count_entry()
                self.print_block(op.body)

    def print_in_segment(self, op: sched.InSegmentOp) -> None:
        self.out.line(f"const int64_t k = {self.text(op.segment)};")
        self._count_entry()
        self.print_block(op.body)

    def _print_segments(self, op: sched.ForOp) -> None:
        out = self.out
        if self.chunk:
            with out.braces("for (int64_t k = 0; any_long && k < owned; ++k)"):
                out.line("if (cells[k].size < IDX_LONG) continue;")
                self._set_chunk_aside()
                for array in self.sums:
                    parts = (self._total(array, cell) for cell in ("aside[k]", "lost[k]"))
                    self.assign(array, self._total(array), settled(array, *parts))
        with out.braces(counting("k", "owned", op.vector)):
            self.fix(op.body.args[0], self.kernel.segment, "first + k")
            if self.chunk:  # only their difference counts, as the segment's size
                earlier = f"cells[k].size < IDX_LONG ? 0 : -(int64_t)aside[k].size * {self.chunk}"
                out.line(f"const int64_t begin = {earlier}, end = (uint16_t)cells[k].size;")
            self.print_block(op.body)
