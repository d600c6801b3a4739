"""Prints how threads share a stage, and their loops.

A thread finds its work in the digits of its number. In a stage with segments those are the row (the
outer axes), the item (a segment, a window or a chunk), the column (the features) and the strand,
slowest first. Strands are lanes that share the entries of one chunk.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from xdsl.ir import Operation, SSAValue

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.hip.arguments import PackedAccesses
from idxc.codegen.hip.packs import PackPrinter
from idxc.codegen.printer import KernelInfo
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import accumulator_of, element_of
from idxc.targets import HIP_THREADS

_THREAD = "i64 thread = idx_thread({});"


class ThreadPrinter(PackPrinter):
    def __init__(self, kernel: KernelInfo, stage: sched.StageOp, accesses: PackedAccesses) -> None:
        super().__init__(kernel, stage, accesses)
        self.parallel: sched.ParallelOp = self.first_of(sched.ParallelOp)
        self.by_segment: sched.SegmentsOp | None = self.first_of(sched.SegmentsOp)
        self.lanes, self.team = self.parallel.lanes, self.parallel.team
        # The axes that give a digit of the thread's number. A plan's entry brings its segment.
        implied = kernel.segment if kernel.entry in self.parallel.axes else None
        self.spread_axes = [a for a in self.parallel.axes if a not in self.team and a != implied]
        runs = list(filter(is_run, self.all_of(sched.ForOp)))
        self.has_strands = any(run.strands for run in runs)
        self.batch = max((run.batch for run in runs), default=1)
        self.kept = next((op.arrays for op in self.all_of(sched.SaveOp, sched.MergeOp)), ())
        if stage.kind == "fix_up":
            self.fix_up_lanes = self.first_of(sched.MergeOp).lanes
            self.batch = max(1, min(8, 128 // self.partial_bytes))
        self.over: Sequence[int] = ()  # the axes of the innermost loop

    def write_function(self, out: Writer, name: str) -> None:
        self.print_block(self.stage.body)
        with out.braces(
            f"\nIDX_DEVICE void {name}(const i64* header, const i64* words, i64 block)"
        ):
            out.line(
                f"enum {{ V = {self.vector}, U = {self.batch} }};",
                *self.arguments.declarations(),
                "",
            )
            out.line(self.out.text().rstrip())

    def _print_body(self, op: sched.ScopeOp) -> None:
        self.values.update((value, self.positions[axis]) for axis, value in op.positions.items())
        self.print_block(op.body)

    @contextmanager
    def _loop_over(self, axes: Sequence[int]) -> Iterator[None]:
        outer = self.positions, self.lives, self.firsts, self.vector_axis, self.over
        self.positions, self.firsts, self.over = {**self.positions}, {**self.firsts}, axes
        self.lives = [(limited.difference(axes), live) for limited, live in self.lives]
        yield
        self.positions, self.lives, self.firsts, self.vector_axis, self.over = outer

    def _digits(self, axis: int) -> str:
        """How many threads an axis is spread over."""
        extent = self.arguments.extent(axis)
        if axis != self.vector_axis:
            return extent
        return f"{extent} / V" if self.kernel.widths[axis] else f"({extent} + V - 1) / V"

    def _take(self, number: str, base: str, is_last: bool, guard: bool = True) -> str:
        """The next digit of `number`. The last needs no division, but ends the spare threads."""
        if not is_last:
            return f"idx_take({number}, {base})"
        if guard:
            self.out.line(f"if ({number} >= {base}) return;")
        return number

    def _spread(self, number: str, axes: Sequence[int], guard: bool) -> None:
        """Read the position along each of `axes` from the digits of `number`."""
        for axis in reversed(axes):
            digit = self._take(number, self._digits(axis), axis == axes[0], guard)
            if axis == self.kernel.entry and self.kernel.has_plan:
                plan = self.arguments.plan()
                self.out.line(f"const i64 position = {digit};")
                self.fix(self.kernel.segment, f"idx_plan_at({plan}.keys, position)")
                self.out.line(f"if (segment >= {plan}.segments) return;  // its index was bad")
                digit = f"idx_plan_at({plan}.order, position)"
            self.fix(axis, digit)

    def _vectors(self, axes: Sequence[int]) -> int:
        return math.prod(self.kernel.widths[axis] or 0 for axis in axes) // self.vector

    def _spread_team(self, axes: Sequence[int], vector: str) -> None:
        """Place a lane at one of the row's vectors. Spare lanes stay, masked, for the shuffles."""
        self.out.line(f"i64 vector = {vector};")
        if self._vectors(axes) % self.lanes:
            self.limit(axes, "in_row", "", f"vector < {self._vectors(axes)}")
        self._spread("vector", axes, guard=False)

    def print_parallel(self, op: sched.ParallelOp) -> None:
        if self.by_segment:
            self._place_chunk(self.by_segment)
        else:
            self.out.line(_THREAD.format("block"))
            if self.lanes:
                self.out.line(f"const int lane = idx_take(thread, {self.lanes});")
            if not self.spread_axes:
                self.out.line("if (thread) return;")
            self._spread("thread", self.spread_axes, guard=True)
        self._print_body(op)

    def print_segments(self, op: sched.ScopeOp) -> None:
        self._print_body(op)

    print_chunks = print_segments

    def _length(self, array: SSAValue) -> int:
        return self.vector if self.vector_axis in accumulator_of(array).axes else 1

    def _field_bytes(self, array: SSAValue) -> int:
        return self._length(array) * element_of(array).itemsize

    @property
    def partial_bytes(self) -> int:
        sizes = list(map(self._field_bytes, self.kept))
        alignment = min(16, max(sizes))
        return -(-sum(sizes) // alignment) * alignment

    def _place_chunk(self, op: sched.SegmentsOp) -> None:
        """Find the thread's run of entries, its slot of partial results, and its positions."""
        kernel, out, entries = self.kernel, self.out, self.arguments.extent(self.kernel.entry)
        outer = [axis for axis in self.spread_axes if axis in kernel.outer]
        features = [axis for axis in self.spread_axes if axis in kernel.features]
        # The largest field comes first, so that there are no holes.
        by_size = sorted(enumerate(self.kept), key=lambda field: -self._field_bytes(field[1]))
        fields = (
            f"Pack<{C_TYPES[element_of(a)]}, {self._length(a)}> total{n};" for n, a in by_size
        )
        out.line(f"struct Partial {{ {' '.join(fields)} }};")
        out.line(
            f'static_assert(sizeof(Partial) == {self.partial_bytes}, "the host allots this much");'
        )
        factors = [*(f"({self._digits(axis)})" for axis in features), str(self.lanes or "")]
        out.line(f"const i64 columns = {' * '.join(filter(None, factors)) or 1};")
        if kernel.has_plan:
            out.line(f"constexpr i64 CHUNK = {op.chunk};")
            out.line(f"const i64 slots = (uint64_t){entries} / CHUNK;")
        else:
            out.line(f"const i64 slots = {self.arguments.derived('chunks')};")
            out.line(f"const Run whole = {{0, 0, {entries}, slots}};")
        items, run = self._find_long_segment() if op.long else self._find_chunk()
        out.line("i64 column = idx_take(thread, columns);")
        out.line(f"[[maybe_unused]] const i64 item = {self._take('thread', items, not outer)};")
        out.line(f"const i64 row = {'thread' if outer else 0};")
        self._spread("thread", outer, guard=True)
        out.line(f"const Run run = {run};")
        if kernel.has_plan:
            out.line("if (!run.chunks) return;")
            self.fix(kernel.segment, "run.segment")
        scratch = f"(Partial*)(header[IDX_SCRATCH] + {self.arguments.derived('scratch')})"
        within = "(uint64_t)run.begin / CHUNK" if kernel.has_plan else "0" if op.long else "item"
        out.line(f"const i64 slot = row * slots + {within};")
        out.line(f"Partial* const partials = {scratch} + slot * columns + column;")
        if self.team:
            self._spread_team(self.team, f"idx_take(column, {self.lanes})")
        self._spread("column", features, guard=False)

    def _find_chunk(self) -> tuple[str, str]:
        """Starts on the thread's number. Gives the count of a row's items, and an item's run."""
        out, arguments = self.out, self.arguments
        if not self.kernel.has_plan:
            out.line(_THREAD.format("block"))
            if self.has_strands:
                out.line(f"const int strand = idx_take(thread, {arguments.derived('strands')});")
            return "slots", f"idx_chunk_of(whole, item, {arguments.derived('chunk')})"
        split = arguments.derived("split")
        out.line(f"const bool is_window = block < {split};  // hot chunks go first")
        out.line(_THREAD.format(f"is_window ? block : block - {split}"))
        hot, short = "idx_hot_chunk(plan, item, CHUNK)", "idx_short_segment(plan, item, CHUNK)"
        return f"(is_window ? slots : {arguments.plan()}.segments)", f"is_window ? {hot} : {short}"

    def _find_long_segment(self) -> tuple[str, str]:
        out, arguments, lanes = self.out, self.arguments, self.fix_up_lanes
        if self.kernel.has_plan:
            split = arguments.derived("split")
            out.line(f"const bool is_team = block < {split};")
            out.line(_THREAD.format(f"is_team ? block : block - {split}"))
            items = "(is_team ? slots / IDX_FEW : slots)"
            run = f"idx_hot_segment({arguments.plan()}, item, CHUNK, is_team)"
        else:
            out.line("const bool is_team = slots > IDX_FEW;", _THREAD.format("block"))
            items, run = "1", "whole"
        out.line(f"const int strands = is_team ? {lanes} : 1;")
        out.line(f"const int strand = is_team ? idx_take(thread, {lanes}) : 0;")
        return items, run

    def print_if(self, op: sched.IfOp) -> None:
        start = "idx_plan_at(plan.offsets, segment)" if self.kernel.has_plan else 0
        tests = {
            "empty": "run.begin == run.end",
            "filled": "run.begin < run.end",
            "first": f"run.begin == {start}",
            "whole": "run.chunks <= 1",
        }
        test = tests.get(op.condition) or f"{self.arguments.extent(self.kernel.entry)} > 0"
        c_family.write_if(self, op, test)

    @property
    def _has_vectors_of_entries(self) -> bool:
        return self.by_segment is not None and self.vector_axis == self.kernel.entry

    def print_accumulator(self, op: sched.AccumulatorOp) -> None:
        array, name = op.result, self.names[op.result]
        if self._has_vectors_of_entries and array in self.kept and self.stage.kind == "main":
            name, dims = f"{name}_parts", "v"
        else:
            dims = self.dims_along(op.axes)
        self.values[array] = self.start(name, op.kind, element_of(array), dims)

    def print_accumulate(self, op: sched.AccumulateOp) -> None:
        self.accumulate(
            self.values[op.array], accumulator_of(op.array).kind, op.operands[1:], self.over
        )

    def print_across(self, op: sched.AcrossOp) -> None:
        dims = self.dims_along(self.kernel.variation[op.result])
        total = self.values[op.result] = self.start(self.names[op.result], op.kind, op.dtype, dims)
        self.accumulate(total, op.kind, op.operands, op.axes)
        self.fold(total, op.kind, op.dtype, self.lanes)

    def print_fold(self, op: sched.FoldOp) -> None:
        lanes, lane = (
            ("strands" if self.has_strands else "", "strand")
            if self.by_segment
            else (self.lanes, "lane")
        )
        for array in op.arrays:
            kind, dtype = accumulator_of(array).kind, element_of(array)
            if self._has_vectors_of_entries:
                parts, total = self.values[array], self.start(self.names[array], kind, dtype, "")
                self.each(
                    "v", f"{total} = {c_family.combine(kind, dtype, str(total), str(parts))};"
                )
                self.values[array] = total
            if lanes:
                self.fold(self.values[array], kind, dtype, lanes)
        if lanes and not _has_another_pass(op):
            self.out.line(f"if ({lane}) return;")

    def print_for(self, op: sched.ForOp) -> None:
        with self._loop_over(op.axes):
            if is_run(op):
                self._print_run(op)
            elif op.lanes:
                steps = -(-self._vectors(op.axes) // self.lanes)
                with self.out.braces(
                    f"#pragma unroll 4\nfor (int step = 0; step < {steps}; ++step)"
                ):
                    self._spread_team(op.axes, f"step * {self.lanes} + lane")
                    self._print_body(op)
            else:
                self._print_own_loop(op)

    def _print_run(self, op: sched.ForOp) -> None:
        """The loop over a chunk, a batch of entries at a time."""
        first, step, dims, offset = "0", "", "u", ""
        if self._has_vectors_of_entries:
            step, dims, offset = " * V", "uv", " + v"
        if self.has_strands:
            first, step = f"strand{step}", f" * strands{step}"
        self.out.line("const int length = run.end - run.begin;", "#pragma unroll 1")
        with self.out.braces(f"for (int at = {first}; at < length; at += U{step})"):
            position = f"at + u{step}{offset}"
            live = self.limit(op.axes, "in_run", dims, f"{position} < length")
            position = f"run.begin + {position}"
            entry = (
                f"idx_plan_at(plan.order, {position}, {live})"
                if self.kernel.has_plan
                else f"idx_number({position})"
            )
            self.positions[self.kernel.entry] = self.let("entry", "i64", dims, entry)
            self._print_body(op)

    def _print_own_loop(self, op: sched.ForOp) -> None:
        self.vector_axis = None if self.vector_axis in op.axes else self.vector_axis
        with ExitStack() as loops:
            for axis in op.axes:
                step, first, end = f"step{axis}", "0", self.arguments.extent(axis)
                at = step
                if axis == self.kernel.entry and self.kernel.has_plan:
                    plan = self.arguments.plan()
                    first, end = (
                        f"idx_plan_at({plan}.offsets, {s})" for s in ("segment", "segment + 1")
                    )
                    at = f"idx_plan_at({plan}.order, {step})"
                loops.enter_context(
                    self.out.braces(f"for (i64 {step} = {first}; {step} < {end}; ++{step})")
                )
                self.fix(axis, at)
            self._print_body(op)

    def print_save(self, op: sched.SaveOp) -> None:
        for number, array in enumerate(op.arrays):
            total = self.values[array]
            function = "idx_write_pack" if total.dims else "idx_write"
            self.out.line(f"{function}(partials->total{number}.item, {total.name});")

    def print_merge(self, op: sched.MergeOp) -> None:
        out, lanes = self.out, self.fix_up_lanes

        def read(array: SSAValue, chunk: object) -> str:
            function = "idx_read_pack<V>" if self._length(array) > 1 else "idx_read"
            return f"{function}(partials[{chunk} * columns].total{op.arrays.index(array)}.item)"

        kinds = {array: accumulator_of(array).kind for array in op.arrays}
        for array in (array for array, kind in kinds.items() if kind == "last"):
            out.line(f"{self.values[array].name} = {read(array, '(run.chunks - 1)')};")
        if combined := [array for array, kind in kinds.items() if kind != "last"]:
            out.line("const int length = run.chunks;", "#pragma unroll 1")
            with out.braces("for (int at = strand; at < length; at += U * strands)"):
                live = self.let("in_run", "bool", "u", "at + u * strands < length")
                chunk = self.let("chunk", "uint32_t", "u", f"{live} ? at + u * strands : at")
                for array in combined:
                    total, dtype = self.values[array], element_of(array)
                    partial = self.declare(
                        f"{total.name}_partial", C_TYPES[dtype], "u" + total.dims
                    )
                    self.each("u", f"{partial.whole} = {read(array, chunk)};")
                    both = c_family.combine(kinds[array], dtype, str(total), str(partial))
                    self.each(partial.dims, f"if ({live}) {total} = {both};")
            with out.braces("if (is_team)"):
                for array in combined:
                    self.fold(
                        self.values[array],
                        kinds[array],
                        element_of(array),
                        None if lanes == HIP_THREADS else lanes,
                    )
        out.line("if (strand) return;")


def is_run(loop: sched.ForOp) -> bool:
    """Whether it is the loop over a chunk's entries."""
    parent = loop.parent_op()
    while isinstance(parent, sched.IfOp):
        parent = parent.parent_op()
    return isinstance(parent, sched.ChunksOp) and loop.axes == loop.kernel.axes_of("entry")


def _has_another_pass(fold: Operation) -> bool:
    """Whether the team's lanes are needed again, to go along the row or for another fold."""
    op = fold.next_op
    while op is not None:
        if isinstance(op, sched.FoldOp) or (isinstance(op, sched.ForOp) and op.lanes):
            return True
        op = op.next_op
    return False
