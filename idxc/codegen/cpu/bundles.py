"""Prints the stages in which a thread takes a bundle of rows, transposed. `j` counts its rows
from `start_row`, and `l` counts within a block of entries or segments.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from xdsl.ir import SSAValue

from idxc.codegen.cpu.scalars import counting, ctype, identity, merging, rounds, settled
from idxc.codegen.cpu.tasks import TaskPrinter
from idxc.dialects import schedule as sched

_EACH_LANE = counting("lane", "IDX_BUNDLE", vector=True)


class BundlePrinter(TaskPrinter):
    is_in_block = False

    @property
    def row(self) -> int:
        """The axis along which rows are bundled."""
        return self.shared[0].along

    @cached_property
    def bundles(self) -> str:
        leading = (f"n{axis}" for axis in self.shared[0].axes)
        return " * ".join([*leading, f"idx_ceil_div(n{self.row}, IDX_BUNDLE)"])

    def suits(self) -> str:
        tests = [f"n{self.row} > 2", f"{self.bundles} >= call->threads"]
        for table in self.all_of(sched.TableOp):
            wanted, stride = (
                f"n{self.vector}",
                self.layout.number(table.first.buffer, table.dimension),
            )
            most = f"idx_min(2 * {wanted}, {self.stage.longest_row})"
            tests += [f"{wanted} >= {self.stage.least_entries}", f"{stride} == 1"]
            tests.append(f"n{table.length.owner.number} <= {most}")
        return " && ".join(dict.fromkeys(tests))

    def measure(self) -> None:
        """Few tasks, since each starts with a pass over the whole index."""
        tasks = f"call->threads * (1 + {self.bundles} / call->threads / 16)"
        self.out.line(f"call->most_tasks = {tasks}, call->partial_bytes = 0;")

    def write_rows(self) -> None:
        self.out.line(f"const int64_t rows = {self.bundles};")

    def run(self) -> None:
        if self.kernel.has_plan:
            self.allocate("cell", "idx_position", self.entries)
            sizes = f"{self.entries}, {self.segments}, {self.chunk}"
            self.out.line(
                f"const int64_t cells = idx_number_cells(call->plan, {sizes}, cell);",
                "const idx_position *order = (const idx_position *)call->plan->order;",
                f"const idx_position *keys = order - {self.entries};",
                "const idx_position *offsets = (const idx_position *)call->plan->offsets;",
            )
        for op in self.all_of(sched.AccumulatorOp):
            self.allocate(self.names[op.result], ctype(op.result), "cells * IDX_BUNDLE")
        for op in self.all_of(sched.TableOp):
            count = f"n{op.length.owner.number} * IDX_BUNDLE"
            self.allocate(self.names[op.result], ctype(op.result), count)
        self.print_block(self.stage.body)

    def print_parallel(self, op: sched.ParallelOp) -> None:
        along = f"idx_ceil_div(n{self.row}, IDX_BUNDLE)"
        self.out.line("const int64_t last = idx_share(rows, part + 1, parts);")
        with self.out.braces("for (int64_t row = idx_share(rows, part, parts); row < last; ++row)"):
            self.decode(op, f"row / {along}", with_tiles=False)
            self.out.line(f"const int64_t start_row = row % {along} * IDX_BUNDLE;")
            self.print_block(op.body)

    def print_tiles(self, op: sched.TilesOp) -> None:
        extent = f"n{op.along}"
        self.start, self.count, self.room, self.is_in_block = "start", "count", op.tile, True
        with self.out.braces(
            f"for (int64_t start = 0; start < {extent}; start += IDX_BUNDLE_BLOCK)"
        ):
            self.out.line(f"const int64_t count = idx_min({extent} - start, IDX_BUNDLE_BLOCK);")
            self.print_block(op.body)

    @contextmanager
    def _each_row(self, position: SSAValue, repeats_last: bool) -> Iterator[None]:
        """A repeat of the last row may be read, but not stored."""
        count = "IDX_BUNDLE" if repeats_last else f"idx_min(IDX_BUNDLE, n{self.row} - start_row)"
        with self.out.braces(counting("j", count, unroll=1)):
            self.fix(position, self.row, f"idx_min(start_row + j, n{self.row} - 1)")
            yield

    def print_for(self, op: sched.ForOp) -> None:
        kernel, positions = self.kernel, op.body.args
        if op.axes == (self.row,):
            rows = self._each_row(positions[0], op.repeats_last)
            with self.out.braces(_EACH_LANE) if op.vector else rows:
                self.print_block(op.body)
        elif kernel.segment in op.axes:
            with self.out.braces(counting("l", "count", op.vector, op.unroll)):
                if kernel.entry in op.axes:
                    key = "keys[start + l]"
                    self.fix(
                        positions[0], kernel.segment, f"{key} + ({key} < 0 ? {self.segments} : 0)"
                    )
                    self.fix(positions[1], kernel.entry, "start + l")
                    if any(sched.inside(op, sched.AccumulateOp)):
                        self.out.line("const int64_t k = cell[start + l];")
                else:
                    self.fix(positions[0], kernel.segment, "start + l")
                    self.out.line(
                        "const int64_t begin = offsets[start + l], end = offsets[start + l + 1];"
                    )
                self.print_block(op.body)
        else:
            super().print_for(op)

    def _declare_block(self, array: SSAValue) -> str:
        name = self.names[array]
        self.out.line(f"_Alignas(64) {ctype(array)} {name}[IDX_BUNDLE][IDX_BUNDLE_BLOCK];")
        self.texts[array] = f"{name}[j][l]"
        return name

    def print_array(self, op: sched.ArrayOp) -> None:
        if self.row in op.axes:
            self._declare_block(op.result)
        elif self.is_in_block:
            super().print_array(op)
        else:  # of checked indices, which are short enough for 32 bits
            self.allocate(self.names[op.result], "int32_t", f"n{self.vector}")

    def text(self, value: SSAValue) -> str:
        if isinstance(value.owner, sched.ArrayOp) and value not in self.texts:
            return f"{self.names[value]}[{self.start} + l]"
        return super().text(value)

    def print_table(self, op: sched.TableOp) -> None:
        name, load = self.names[op.result], op.first
        self.out.line(f"const void *{name}_rows[IDX_BUNDLE];")
        with self._each_row(op.body.args[0], repeats_last=True):
            self.print_ops(inner for inner in op.body.ops if inner is not load)
            self.out.line(f"{name}_rows[j] = {self.names[load.buffer]} + {self.offset(load)};")
        self.out.line(f"idx_zip({name}, {name}_rows, {self.text(op.length)}, 4);")

    def print_lookup(self, op: sched.LookupOp) -> None:
        found, table, keys = (
            self._declare_block(op.result),
            self.names[op.table],
            self.names[op.keys],
        )
        self.out.line(f"idx_unzip({found}, {table}, {keys} + start, count, 4);")

    def print_transpose(self, op: sched.TransposeOp) -> None:
        name, source = self._declare_block(op.result), self.names[op.array]
        if isinstance(op.array.owner, sched.AccumulatorOp):
            self.out.line(
                f"idx_unzip({name}, {source} + start * IDX_BUNDLE, 0, count, sizeof *{source});"
            )
            return
        rows = ", ".join(f"{source}[{j}]" for j in range(self.tile))
        self.out.line(f"idx_zip({name}, (const void *[]){{{rows}}}, count, sizeof **{source});")
        self.texts[op.result] = f"(({ctype(op.result)} *){name})[l * IDX_BUNDLE + lane]"

    def print_accumulator(self, op: sched.AccumulatorOp) -> None:
        name = self.names[op.result]
        self.texts[op.result] = f"{name}[k * IDX_BUNDLE + lane]"
        self.out.line(f"{counting('k', 'cells * IDX_BUNDLE')} {name}[k] = {identity(op.result)};")

    def print_fold(self, op: sched.FoldOp) -> None:
        """Each chunk of a long segment has had a cell of its own."""
        out, chunk = self.out, self.chunk
        with out.braces(f"for (int64_t s = 0, k = {self.segments}; k < cells; ++s)"):
            out.line("const int64_t size = offsets[s + 1] - offsets[s];")
            out.line(f"if (size <= {chunk}) continue;")
            totals = {array: f"{self.names[array]}[s * IDX_BUNDLE + lane]" for array in op.arrays}
            for array in filter(rounds, op.arrays):
                out.line(f"{ctype(array)} {self.names[array]}_lost[IDX_BUNDLE] = {{0}};")
            chunks = f"for (int64_t done = 0; done < size; done += {chunk}, ++k)"
            with out.braces(chunks), out.braces(_EACH_LANE):
                for array, total in totals.items():
                    name = self.names[array]
                    part, lost = f"{name}[k * IDX_BUNDLE + lane]", f"{name}_lost[lane]"
                    out.line(f"{total} = {merging(array, total, part, lost)};")
            for array in filter(rounds, op.arrays):
                whole = settled(array, totals[array], f"{self.names[array]}_lost[lane]")
                out.line(f"{_EACH_LANE} {totals[array]} = {whole};")
