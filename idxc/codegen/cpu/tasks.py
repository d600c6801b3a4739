"""Prints how threads share a stage: by rows, or by the chunks of segments.

A stage is a function that does one of `parts` equal shares. With segments it shares places: a
segment has one for each of its entries and one for itself, and a chunk goes to whoever has its
first place.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.ir import SSAValue

from idxc.codegen.c_family import write_if
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.scalars import ScalarPrinter, ctype, merging, rounds, settled, streamed
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import accumulator_of, axis_of, element_of


class TaskPrinter(ScalarPrinter):
    def __init__(self, layout: Layout, stage: sched.StageOp, out: Writer) -> None:
        super().__init__(layout, stage, out)
        kernel = self.kernel
        self.shared: list[sched.ParallelOp] = self.all_of(sched.ParallelOp)
        self.tile = self.shared[0].tile if self.shared else 0
        self.by_segment: sched.SegmentsOp | None = self.first_of(sched.SegmentsOp)
        self.chunk = self.by_segment.chunk if self.by_segment else stage.chunk
        self.entries = f"n{kernel.entry}"
        self.segments = "1" if kernel.segment < 0 else f"n{kernel.segment}"
        self.in_lanes = not self.features and kernel.segment < 0 <= kernel.entry
        if not self.features and not self.in_lanes:
            self.vector = -1

    def write_rows(self) -> None:
        extents = [f"n{axis}" for op in self.shared for axis in op.axes]
        if self.tile:
            self.out.line(
                f"const int64_t tiles = idx_ceil_div(n{self.shared[0].along}, {self.tile});"
            )
            extents.append("tiles")
        self.out.line(f"const int64_t rows = {' * '.join(extents) or 1};")

    def row_work(self) -> str:
        """Roughly the instructions for one row or entry."""
        cost = self.stage.cost
        if not self.features:
            return str(cost)
        width = " * ".join(f"n{axis}" for axis in self.features)
        width = f"idx_min({width}, {self.tile})" if self.tile else width
        return f"(4 + {cost} * idx_ceil_div({width}, {self.stage.step}))"

    def measure_output(self) -> None:
        for buffer, store in {op.buffer: op for op in streamed(self.all_of(sched.StoreOp))}.items():
            axes = sorted(axis for axis in set(map(axis_of, store.at)) if axis is not None)
            size = "".join([str(element_of(buffer).itemsize), *(f" * n{axis}" for axis in axes)])
            self.out.line(f"idx_note_output(call, {self.kernel.buffers.index(buffer)}, {size});")

    def measure(self) -> None:
        """Sets the work, and the bytes of output and of partial results."""
        line, places = self.out.line, ""
        if self.chunk:
            loop = self.first_of(sched.ForOp)
            lanes = loop.lanes or 1 if self.in_lanes and loop else 1
            places = f" * ({self.entries} / {lanes} + {self.segments})"
        elif self.by_segment:
            places = f" * {self.segments}"
        line(f"call->work = rows{places} * {self.row_work()};")
        self.measure_output()
        if grain := self.stage.grain:
            line(f"call->most_tasks = call->threads * (1 + rows / call->threads / {grain});")
        if saved := self._saved():
            longest = "call->plan->longest" if self.kernel.has_plan else self.entries
            slots = f"2 * idx_ceil_div({self.entries}, {self.chunk})"
            size = f"rows * {slots} * {self._bytes(saved)}"
            line(f"if (rows && {longest} > {self.chunk}) call->partial_bytes = {size};")

    def _saved(self) -> Sequence[SSAValue]:
        save = self.first_of(sched.SaveOp)
        return save.arrays if save else ()

    def run(self) -> None:
        line = self.out.line
        if self.chunk:
            line(f"const int64_t stretches = idx_ceil_div({self.entries}, {self.chunk});")
        if self.kernel.has_plan:
            for name in ("order", "offsets"):
                address = f"(const idx_position *)call->plan->{name}"
                line(f"const idx_position *restrict {name} = {address};")
            pitch = "call->plan->pitch" if self.kernel.op.payload else 1
            line(f"const int64_t pitch = {pitch};")
            columns = {op.column for op in self.all_of(sched.LoadOp, sched.PrefetchOp)}
            for column in sorted(columns - {-1}):
                line(f"const int64_t word{column} = idx_word_of(call->plan, {column});")
        self.print_block(self.stage.body)

    def decode(self, op: sched.ParallelOp, row: str, with_tiles: bool = True) -> None:
        """Fix the op's axes and its tile, from their row-major number."""
        extents = [f"n{axis}" for axis in op.axes]
        if op.tile and with_tiles:
            extents.append("tiles")
        digits = []
        for depth, extent in enumerate(extents):
            inside = " * ".join(extents[depth + 1 :])
            digit = f"{row} / ({inside})" if inside else row
            digits.append(f"{digit} % {extent}" if depth else digit)
        for (axis, position), digit in zip(op.positions.items(), digits, strict=False):
            self.fix(position, axis, digit)
        if op.tile and with_tiles:
            self.start, self.count, self.room = "start", "count", op.tile
            self.repeats_last = op.repeats_last
            count = op.tile if self.repeats_last else f"idx_min(n{op.along} - start, {op.tile})"
            self.out.line(f"const int64_t start = {digits[-1]} * {op.tile}, count = {count};")

    def print_parallel(self, op: sched.ParallelOp) -> None:
        out = self.out
        if op is not self.shared[0]:
            [(axis, position)] = op.positions.items()
            name = self.texts[position] = self.kernel.position(axis)
            with out.braces(f"for (int64_t {name} = from; {name} < to; ++{name})"):
                self.print_block(op.body)
        elif self.by_segment is None:
            self._print_rows(op)
        elif self.by_segment.long:
            self._print_long_segments(op)
        else:
            out.line(
                f"const int64_t places = {self.entries} + {self.segments};",
                "const int64_t first = idx_share(rows * places, part, parts);",
                "const int64_t last = idx_share(rows * places, part + 1, parts);",
            )
            with out.braces("for (int64_t row = first / places; row * places < last; ++row)"):
                self.decode(op, "row")
                self.print_block(op.body)

    def _print_rows(self, op: sched.ParallelOp) -> None:
        """A parallel loop inside this one takes a run of consecutive rows."""
        out, header = self.out, "for (int64_t row = idx_share(rows, part, parts); row < last;"
        out.line("const int64_t last = idx_share(rows, part + 1, parts);")
        if len(self.shared) == 1:
            with out.braces(f"{header} ++row)"):
                self.decode(op, "row")
                self.print_block(op.body)
            return
        extent = f"n{self.shared[1].axes[0]}"
        with out.braces(f"{header})"):
            self.decode(op, f"row / {extent}")
            out.line(
                f"const int64_t from = row % {extent}, to = idx_min({extent}, from + last - row);"
            )
            self.print_block(op.body)
            out.line("row += to - from;")

    def _print_long_segments(self, op: sched.ParallelOp) -> None:
        """The sorted entries are cut into stretches, each a chunk long, which threads share. A long
        segment is merged by the thread that has the first stretch to start inside it.
        """
        out, chunk = self.out, self.chunk
        out.line("const int64_t last = idx_share(rows * stretches, part + 1, parts);")
        with out.braces(
            "for (int64_t k = idx_share(rows * stretches, part, parts); k < last; ++k)"
        ):
            out.line(f"const int64_t row = k / stretches, mark = k % stretches * {chunk};")
            out.line(f"const int64_t s __attribute__((unused)) = {self._segment_at(0, 'mark')};")
            self._write_bounds()
            out.line(f"if (end - begin <= {chunk} || mark - begin >= {chunk}) continue;")
            self.decode(op, "row")
            self.print_block(op.body)

    def _segment_at(self, weight: int, place: str) -> str:
        found = f"idx_find_segment(offsets, {self.segments}, {weight}, {place})"
        return found if self.kernel.has_plan else "0"

    def _write_bounds(self) -> None:
        assert self.by_segment
        begin, end = ("offsets[s]", "offsets[s + 1]") if self.kernel.has_plan else (0, self.entries)
        self.out.line(f"const int64_t begin = {begin}, end = {end};")
        for axis, position in self.by_segment.positions.items():
            self.fix(position, axis, "s")

    def print_segments(self, op: sched.SegmentsOp) -> None:
        out, chunk = self.out, self.chunk
        if op.long:
            self.print_block(op.body)
            return
        out.line("const int64_t from = first - row * places, to = last - row * places;")
        with out.braces(
            f"for (int64_t s = {self._segment_at(1, 'from')}; s < {self.segments}; ++s)"
        ):
            self._write_bounds()
            out.line("if (begin + s >= to) break;")
            if chunk:
                out.line("int64_t low = begin;")
                with out.braces("if (IDX_RARELY(begin + s < from))"):
                    out.line(f"low += idx_ceil_div(from - s - begin, {chunk}) * {chunk};")
                    out.line("if (low >= end || low + s >= to) continue;")
            else:
                out.line("if (begin + s < from) continue;")
            self.print_block(op.body)

    def print_chunks(self, op: sched.ChunksOp) -> None:
        if self.in_lanes:
            self.start, self.count, self.room = "low", "(high - low)", self.chunk
        with self.out.braces("for (;;)"):
            self.out.line(f"const int64_t high = idx_min(end, low + {self.chunk});")
            self.print_block(op.body)
            self.out.line("low = high;", "if (low >= end || low + s >= to) break;")

    def print_if(self, op: sched.IfOp) -> None:
        tests = {
            "any": f"{self.entries} > 0",
            "empty": "begin == end",
            "filled": "begin < end",
            "first": "low == begin",
            "whole": f"!IDX_RARELY(end - begin > {self.chunk})",
        }
        # A whole segment has no next chunk, which a C compiler cannot work out.
        is_last = op.next_op is None and isinstance(op.parent_op(), sched.ChunksOp)
        ends_segment = is_last and op.condition == "whole"
        write_if(self, op, tests[op.condition], *["break;"] * ends_segment)

    def print_for(self, op: sched.ForOp) -> None:
        if op.axes != (self.kernel.entry,) or self.in_lanes:
            super().print_for(op)
            return
        arrays = dict.fromkeys(step.array for step in sched.inside(op, sched.AccumulateOp))
        in_registers = (array for array in arrays if accumulator_of(array).in_registers)
        held = {self.names[a]: self._vector_bytes(a) for a in in_registers if self.is_row(a)}
        hold, release = (
            [f"idx_{verb}({name}_held, {name}, {len(held)});" for name in held]
            for verb in ("hold", "release")
        )
        entry = op.body.args[0]
        with self.in_runs(op, "low", "high") as (low, high):
            self.out.line(*(f"IDX_HELD({n}) {name}_held[24];" for name, n in held.items()), *hold)
            with self.out.braces(f"for (int64_t place = {low}; place < {high}; ++place)"):
                self.out.line(*release)
                self.fix(entry, self.kernel.entry, self._entry_at(entry, "place"))
                self.print_block(op.body)
                self.out.line(*hold)
            self.out.line(*release)

    def _vector_bytes(self, array: SSAValue) -> int:
        """The widest vector that the innermost loop can add to a row of sums."""
        joined = (*self.layout.merged, self.vector)
        size = element_of(array).itemsize * math.prod(self.kernel.widths[a] or 1 for a in joined)
        return size if size in (16, 32) else 64

    def _entry_at(self, entry: SSAValue, place: str) -> str:
        self.records[entry] = f"{place} * pitch"
        return f"order[{place} * pitch]" if self.kernel.has_plan else place

    def print_ahead(self, op: sched.AheadOp) -> None:
        """A plan's order is padded, so that it can be read past its end."""
        axis, steps, entries = op.axes[0], op.steps, self.entries
        here = "place" if axis == self.kernel.entry else self.kernel.position(axis)
        if not steps:
            self.texts[op.result] = self.start if axis == self.vector else "0"
        elif axis == self.kernel.entry and self.kernel.has_plan:
            self.define(op.result, self._entry_at(op.result, f"(place + {steps})"))
        elif len(op.axes) == 1:
            self.define(op.result, f"idx_min({here} + {steps}, n{axis} - 1)")
        else:
            later = f"(place + idx_min({steps}, {entries}))"
            self.define(op.results[0], f"idx_min({here} + ({later} >= {entries}), n{axis} - 1)")
            self.define(op.results[1], f"{later} - ({later} >= {entries} ? {entries} : 0)")

    def _bytes(self, arrays: Sequence[SSAValue]) -> int:
        room = self.tile or self.room
        sizes = (
            element_of(array).itemsize * (room if self.is_row(array) else 1) for array in arrays
        )
        return sum(-(-size // 8) * 8 for size in sizes)

    def _partials(self, arrays: Sequence[SSAValue]) -> list[tuple[SSAValue, str]]:
        """Each accumulator, with where the chunk at `low` keeps its current cell."""
        slot = f"row * 2 * stretches + idx_slot(low, begin, {self.chunk})"
        self.out.line(f"char *partial = call->partials + ({slot}) * {self._bytes(arrays)};")
        found = []
        for number, array in enumerate(arrays):
            start = f"({ctype(array)} *)(partial + {self._bytes(arrays[:number])})"
            found.append(
                (array, f"({start})[{self.feature_position() if self.is_row(array) else 0}]")
            )
        return found

    def print_save(self, op: sched.SaveOp) -> None:
        for array, partial in self._partials(op.arrays):
            self.assign(array, partial, self.text(array))

    def print_merge(self, op: sched.MergeOp) -> None:
        lost = {a: self.declare_like(a, f"{self.names[a]}_lost") for a in op.arrays if rounds(a)}
        for array, cell in lost.items():
            self.assign(array, cell, "0")
        with self.out.braces(f"for (int64_t low = begin; low < end; low += {self.chunk})"):
            for array, partial in self._partials(op.arrays):
                total = self.text(array)
                self.assign(array, total, merging(array, total, partial, lost.get(array, "")))
        for array, cell in lost.items():
            self.assign(array, self.text(array), settled(array, self.text(array), cell))
