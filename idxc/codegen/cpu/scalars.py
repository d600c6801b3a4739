"""Prints a stage's scalars, arrays and feature loops. In the last of those, `l` counts from the
start of the tile.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

from xdsl.ir import Operation, SSAValue

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.printer import StagePrinter, constant_of
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import BOOL, F32
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.schedule import accumulator_of, element_of


def ctype(value: SSAValue) -> str:
    return C_TYPES[element_of(value)]


def counting(
    variable: str, stop: object, vector: bool = False, unroll: int = 0, start: object = 0
) -> str:
    """The header of a loop."""
    pragma = "#pragma omp simd\n" if vector else f"#pragma GCC unroll {unroll}\n" if unroll else ""
    return f"{pragma}for (int64_t {variable} = {start}; {variable} < {stop}; ++{variable})"


def identity(array: SSAValue) -> str:
    return c_family.identity(accumulator_of(array).kind, element_of(array))


def combined(array: SSAValue, earlier: str, later: str) -> str:
    return c_family.combine(accumulator_of(array).kind, element_of(array), earlier, later)


def rounds(array: SSAValue) -> bool:
    """Whether it is a sum of floats, whose error grows with its length."""
    return accumulator_of(array).kind == "add" and element_of(array).is_float


def merging(array: SSAValue, total: str, chunk: str, lost: str) -> str:
    """The total with one more chunk in it. A sum of floats keeps what rounding takes in `lost`."""
    if not rounds(array):
        return combined(array, total, chunk)
    return f"idx_merge_{element_of(array).name}({total}, {chunk}, &{lost})"


def settled(array: SSAValue, total: str, lost: str) -> str:
    """The total, once all its chunks are in."""
    return f"idx_settle_{element_of(array).name}({total}, {lost})" if rounds(array) else total


class ScalarPrinter(StagePrinter):
    def __init__(self, layout: Layout, stage: sched.StageOp, out: Writer) -> None:
        super().__init__(layout.kernel, stage, out)
        self.layout, self.features = layout, stage.features
        self.texts: dict[SSAValue, str] = {}  # of positions, and of each array's current cell
        self.records: dict[SSAValue, str] = {}  # for an entry, where its words are in the plan
        # The axis of the innermost loop, its current range, and the most that can be in a row.
        self.vector = self.features[-1] if self.features else self.kernel.entry
        self.start, self.count = "0", f"n{self.vector}"
        self.room = math.prod(self.kernel.widths[axis] or 1 for axis in self.features)
        self.pieces: dict[int, range] = {}  # of the axes that are narrowed to one
        self.repeats_last = False  # whether a tile is always full, by repeating its last position

    def text(self, value: SSAValue) -> str:
        return self.texts.get(value) or self.names[value]

    def define(self, value: SSAValue, text: str) -> None:
        # A byte among floats would stop the loop from vectorising; a _Bool becomes a mask.
        kind = "_Bool" if element_of(value) == BOOL else ctype(value)
        self.out.line(f"const {kind} {self.text(value)} = {text};")

    def fix(self, position: SSAValue, axis: int, text: str) -> None:
        self.texts[position] = self.kernel.position(axis)
        is_looked_past = any(op.steps and axis in op.axes for op in self.all_of(sched.AheadOp))
        if position.first_use or (is_looked_past and axis != self.kernel.entry):
            self.define(position, text)

    def offset(self, op: sched.AccessOp) -> str:
        return self.layout.offset(op.buffer, list(map(self.text, op.coordinates)))

    def print_constant(self, op: ConstantOp) -> None:
        self.define(op.result, c_family.literal(op.value, op.dtype))

    def print_size(self, op: sched.SizeOp) -> None:
        self.texts[op.result] = f"n{op.number}"

    def print_segment_size(self, op: sched.SegmentSizeOp) -> None:
        self.define(op.result, "end - begin")

    def print_elementwise(self, op: ElementwiseOp) -> None:
        operands, power = list(map(self.text, op.operands)), constant_of(op.operands[-1])
        if op.function == "cast" and element_of(op.operands[0]) == BOOL:
            text = f"{operands[0]} ? {c_family.cast('1.0f', F32, op.dtype)} : 0"
        elif (
            op.function == "pow"
            and op.dtype == F32
            and power is not None
            and power in range(-63, 64)
        ):
            text = f"idx_whole_pow_f32({operands[0]}, {int(power)})"
        else:
            text = c_family.expression(op, operands)
        self.define(op.result, text)

    def print_check(self, op: sched.CheckOp) -> None:
        index, bound, name = map(self.text, (op.index, op.bound, op.result))
        text = f"{index} + ({index} < 0 ? {bound} : 0)" if op.wrap else index
        is_bad = f"(uint64_t){name} >= (uint64_t){bound}"
        if op.guard is not None:
            text, is_bad = (
                f"{self.text(op.guard)} ? {text} : 0",
                f"{self.text(op.guard)} && {is_bad}",
            )
        self.define(op.result, text)
        with self.out.braces(f"if (IDX_RARELY({is_bad}))"):
            self.out.line(f"idx_fail(call, {op.origin}, {index}, {bound});", "return;")

    def print_load(self, op: sched.LoadOp) -> None:
        text = f"{self.names[op.buffer]}[{self.offset(op)}]"
        if op.guard is not None:
            text = f"{self.text(op.guard)} ? {text} : 0"
        elif (column := op.column) >= 0:
            record = next(self.records[at] for at in op.coordinates if at in self.records)
            word = f"order[{record} + word{column}]"
            carried = f"idx_f32_from_bits({word})" if op.dtype == F32 else word
            text = f"word{column} ? ({ctype(op.result)}){carried} : {text}"
        self.define(op.result, text)

    def print_store(self, op: sched.StoreOp) -> None:
        name, value = self.names[op.buffer], self.text(op.value)
        if op.streams:
            self.out.line(
                f"{name}_to[l * {self.kernel.stride(op.buffer, len(op.at) - 1)}] = {value};"
            )
            return
        # Repeats of the last position must not be stored, since a result may replace its input.
        guard = f"if (start + l < n{self.vector}) " if self.repeats_last else ""
        self.out.line(f"{guard}{name}[{self.offset(op)}] = {value};")

    def print_prefetch(self, op: sched.PrefetchOp) -> None:
        guard = f"if (!word{op.column}) " if op.column >= 0 else ""
        self.out.line(
            f"{guard}idx_prefetch({self.names[op.buffer]}, {self.offset(op)}, {op.bytes});"
        )

    def is_row(self, array: SSAValue) -> bool:
        """Whether it has a cell for each feature."""
        made = accumulator_of(array)
        return not made.lanes and not set(self.features).isdisjoint(made.axes)

    def feature_position(self) -> str:
        """The place of the current features in a row's array."""
        position = "l"
        for depth, axis in enumerate(self.features[:-1]):
            inside = " * ".join(f"n{inner}" for inner in self.features[depth + 1 :])
            position = f"{self.kernel.position(axis)} * {inside} + {position}"
        return position

    def assign(self, array: SSAValue, left: str, right: str) -> None:
        """For each of the accumulator's features, or of its lanes until they are folded."""
        if self.text(array).endswith("[lane]"):
            lanes = accumulator_of(array).lanes
            self.out.line(f"{counting('lane', lanes, True)} {left} = {right};")
            return
        with ExitStack() as loops:
            for axis in self.features[:-1] if self.is_row(array) else ():
                loops.enter_context(
                    self.out.braces(counting(self.kernel.position(axis), f"n{axis}"))
                )
            is_short = (self.kernel.widths[self.vector] or 4) < 4 and not self.layout.merged
            header = counting("l", self.count, not (is_short or self.repeats_last)) + " "
            self.out.line(f"{header if self.is_row(array) else ''}{left} = {right};")

    def declare_like(self, array: SSAValue, name: str) -> str:
        """Declares a variable of the accumulator's shape, and gives its current cell."""
        lanes = accumulator_of(array).lanes
        if not lanes and not self.is_row(array):
            self.out.line(f"{ctype(array)} {name};")
            return name
        self.out.line(f"_Alignas(64) {ctype(array)} {name}[{lanes or self.room}];")
        return f"{name}[{'lane' if lanes else self.feature_position()}]"

    def print_accumulator(self, op: sched.AccumulatorOp) -> None:
        self.texts[op.result] = self.declare_like(op.result, self.names[op.result])
        self.assign(op.result, self.texts[op.result], identity(op.result))

    @contextmanager
    def in_runs(
        self, op: sched.ForOp, start: object, stop: object, step: int = 1
    ) -> Iterator[tuple[object, object]]:
        """Cuts the loop into runs, and gives the bounds of one. Its sums start each run from zero,
        so that no term is added to a total that dwarfs it. The last run may be twice as long.
        """
        length, own = op.run * step, {*sched.inside(op, sched.AccumulatorOp)}
        arrays = dict.fromkeys(each.array for each in sched.inside(op, sched.AccumulateOp))
        sums = [array for array in arrays if rounds(array) and array.owner not in own]
        if not (length and sums):
            yield start, stop
            return
        low, high = f"run{op.axes[0]}", f"run{op.axes[0]}_end"
        # A chunk's sums are still zero at its first run, which is the only run of most.
        test = f"if ({low} > {start})" if op.axes == (self.kernel.entry,) else ""
        with self.out.braces(
            f"for (int64_t {low} = {start}, {high}; {low} < {stop}; {low} = {high})"
        ):
            self.out.line(f"{high} = {stop} - {low} > {2 * length} ? {low} + {length} : {stop};")
            earlier = {a: self.declare_like(a, f"{self.names[a]}_earlier") for a in sums}
            with self.out.braces(test) if test else nullcontext():
                for array in sums:
                    self.assign(array, earlier[array], self.text(array))
                    self.assign(array, self.text(array), identity(array))
            yield low, high
            with self.out.braces(test) if test else nullcontext():
                for array in sums:
                    self.assign(array, self.text(array), f"{earlier[array]} + {self.text(array)}")

    def print_accumulate(self, op: sched.AccumulateOp) -> None:
        total, *terms = map(self.text, op.operands)
        step = combined(op.array, total, terms[0])
        if op.times is not None:
            step = f"idx_fma_{element_of(op.array).name}({terms[0]}, {terms[1]}, {total})"
        self.out.line(f"{total} = {step};")

    def print_fold(self, op: sched.FoldOp) -> None:
        """Combines the upper half of the lanes into the lower, until one is left."""
        for array in (array for array in op.arrays if accumulator_of(array).lanes):
            source, count = self.names[array], accumulator_of(array).lanes
            while count := count // 2:
                half = f"{self.names[array]}_{count}"
                step = combined(array, f"{source}[lane]", f"{source}[lane + {count}]")
                self.out.line(f"{ctype(array)} {half}[{count}];")
                self.out.line(f"{counting('lane', count, True)} {half}[lane] = {step};")
                source = half
            self.texts[array] = f"{source}[0]"

    def print_array(self, op: sched.ArrayOp) -> None:
        self.texts[op.result] = f"{self.names[op.result]}[l]"
        self.out.line(f"{ctype(op.result)} {self.names[op.result]}[{self.room}];")

    def print_read(self, op: sched.ReadOp) -> None:
        self.define(op.result, self.text(op.array))

    def print_write(self, op: sched.WriteOp) -> None:
        self.out.line(f"{self.text(op.array)} = {self.text(op.value)};")

    def print_piece(self, op: sched.PieceOp) -> None:
        outer, self.pieces = self.pieces, {**self.pieces, op.along: range(op.start, op.stop)}
        with self.out.braces():
            self.print_block(op.body)
        self.pieces = outer

    def print_for(self, op: sched.ForOp) -> None:
        [(axis, position)] = op.positions.items()
        piece = self.pieces.get(axis)
        start = piece.start if piece else 0
        if axis != self.vector:
            name = self.texts[position] = self.kernel.position(axis)
            with (
                self.in_runs(op, start, piece.stop if piece else f"n{axis}") as (low, high),
                self.out.braces(counting(name, high, start=low)),
            ):
                self.print_block(op.body)
            return
        lanes, width = op.lanes, self.kernel.widths[axis]
        with self._streaming(op):
            if not lanes:
                self._print_innermost(op, "l", piece.stop if piece else self.count, start=start)
            elif piece:
                self._print_lanes_of_piece(op, piece, lanes)
            else:
                whole = f"{self.count} / {lanes} * {lanes}"
                if width is None or width >= lanes:
                    self._print_blocks(op, 0, whole, lanes)
                if width is None or width % lanes:
                    self._print_innermost(op, "lane", f"{self.count} % {lanes}", whole)

    def _print_blocks(self, op: sched.ForOp, start: int, stop: object, lanes: int) -> None:
        with (
            self.in_runs(op, start, stop, lanes) as (low, high),
            self.out.braces(f"for (int64_t block = {low}; block < {high}; block += {lanes})"),
        ):
            self._print_innermost(op, "lane", lanes, "block")

    def _print_lanes_of_piece(self, op: sched.ForOp, piece: range, lanes: int) -> None:
        """A position has the lane that it would have without pieces, so a sum keeps its bits."""
        low = min(piece.start + -piece.start % lanes, piece.stop)
        high = max(piece.stop - piece.stop % lanes, low)
        if skipped := piece.start % lanes:
            block = piece.start - skipped
            self._print_innermost(op, "lane", low - block, str(block), skipped)
        if low < high:
            self._print_blocks(op, low, high, lanes)
        if high < piece.stop:
            self._print_innermost(op, "lane", piece.stop - high, str(high))

    def _print_innermost(
        self, op: sched.ForOp, variable: str, stop: object, first: str = "", start: int = 0
    ) -> None:
        position = "l" if self.start == "0" else f"{self.start} + l"
        if self.repeats_last:
            position = f"idx_min({position}, n{self.vector} - 1)"
        with self.out.braces(counting(variable, stop, op.vector, op.unroll, start)):
            if first:
                self.out.line(f"const int64_t l = {first} + lane;")
            self.fix(op.body.args[0], self.vector, position)
            self.print_block(op.body)

    @contextmanager
    def _streaming(self, loop: sched.ForOp) -> Iterator[None]:
        """When a launch writes more than the caches hold, each run is made in a small buffer and
        then written past them, which saves reading the old contents.
        """
        stores = streamed(loop.body.ops)
        for store in stores:
            name, kind = self.names[store.buffer], ctype(store.buffer)
            offset = self.layout.offset(store.buffer, [*map(self.text, store.at[:-1]), self.start])
            step = self.kernel.stride(store.buffer, len(store.at) - 1)
            self.out.line(
                f"_Alignas(64) {kind} {name}_run[{self.room}];",
                f"{kind} *const {name}_row = {name} + {offset};",
                f"{kind} *const {name}_to = streams && {step} == 1 ? {name}_run : {name}_row;",
            )
        yield
        piece = self.pieces.get(self.vector)
        skip = f" + {piece.start}" if piece else ""
        for name in (self.names[store.buffer] for store in stores):
            size = f"{len(piece) if piece else self.count} * sizeof *{name}_run"
            ends = f"{name}_row{skip}, {name}_run{skip}"
            self.out.line(f"if ({name}_to == {name}_run) idx_stream({ends}, {size});")

    def allocate(self, name: str, kind: str, count: str) -> None:
        memory = f"idx_scratch(call, {count}, sizeof({kind}))"
        self.out.line(
            f"{kind} *const {name} IDX_FREED_ON_RETURN = {memory};", f"if (!{name}) return;"
        )


def streamed(ops: Iterable[Operation]) -> list[sched.StoreOp]:
    return [op for op in ops if isinstance(op, sched.StoreOp) and op.streams]
