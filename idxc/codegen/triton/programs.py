"""Prints how programs share a stage, and their loops over entries and over partial results.

The chunks of long segments are found from the plan alone. Cut the sorted positions into windows as
long as a chunk. At most one long segment starts in a window, and it holds the window's last
position. At most one later chunk starts in it, and its segment holds the window's first position.
So each window has one task and two slots of scratch, and chunk `j` of a segment lies `j` windows
after its first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from textwrap import wrap

from xdsl.ir import Block, SSAValue

from idxc.codegen.printer import KernelInfo
from idxc.codegen.text import Writer
from idxc.codegen.triton import scalars
from idxc.codegen.triton.blocks import BlockPrinter, BlockValue, both, spanned
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import accumulator_of, element_of
from idxc.targets import lane_type


def call_lines(head: str, items: list[str], tail: str) -> list[str]:
    """`head(items)tail`, on as many lines as it takes."""
    if len(whole := f"{head}({', '.join(items)}){tail}") <= 92:
        return [whole]
    joined = ", ".join(item.replace(" ", "\0") for item in items) + ","
    lines = wrap(joined, 88, break_long_words=False, break_on_hyphens=False)
    return [f"{head}(", *("    " + line.replace("\0", " ") for line in lines), f"){tail}"]


def kind_of(kernel: KernelInfo) -> str:
    """A map; dense (rows of equal length); sorted (by a plan); or last (one entry a segment)."""
    segments = next(sched.inside(kernel.stages[0], sched.SegmentsOp), None)
    if segments is None:
        return "map"
    return "dense" if not kernel.has_plan else "sorted" if segments.chunk else "last"


def has_own_fix_up_blocks(kernel: KernelInfo) -> bool:
    """Whether it sums the columns of one matrix. Any other fix-up has its main stage's blocks."""
    is_static = bool(kernel.features) and all(kernel.widths[axis] for axis in kernel.features)
    return is_static and not kernel.outer and kind_of(kernel) == "dense"


@contextmanager
def suite(out: Writer, header: str) -> Iterator[None]:
    """Python needs a statement under each header."""
    with out.indented(header):
        start = len(out.lines)
        yield
        if all(line.lstrip().startswith("#") for line in out.lines[start:]):
            out.line("pass")


def partial_axes(kernel: KernelInfo, array: SSAValue) -> list[int]:
    """A partial result is a dense array over these feature axes."""
    return [axis for axis in kernel.features if axis in accumulator_of(array).axes]


class ProgramPrinter(BlockPrinter):
    """A block is lanes x rows x features. Lanes hold successive entries of one row."""

    def __init__(self, kernel: KernelInfo, stage: sched.StageOp, out: Writer) -> None:
        super().__init__(kernel, stage, out)
        parallel: sched.ParallelOp = self.first_of(sched.ParallelOp)
        self.kind = kind_of(kernel)
        self.lanes, self.spreads_lanes = parallel.lanes, parallel.spreads_lanes
        if self.lanes:
            self.shape = (
                ["ROWS", str(self.lanes)] if self.spreads_lanes else [str(self.lanes), "ROWS"]
            )
        elif kernel.outer:
            self.shape = ["ROWS"]
        self.lane = int(self.spreads_lanes)
        self.rows = frozenset(n for n, length in enumerate(self.shape) if length == "ROWS")
        last = "WIDTH" if kernel.widths[-1:] == [None] else str(parallel.widths[0])
        self.blocks = dict(zip(kernel.features, [*map(str, parallel.blocks), last], strict=False))
        for axis, block in self.blocks.items():
            if block != "1":
                self.dimension_of[axis] = len(self.shape)
                self.shape.append(block)

    def print_block(self, block: Block) -> None:
        if isinstance(loop := block.parent_op(), sched.ScopeOp):
            self.values.update((v, self.positions[axis]) for axis, v in loop.positions.items())
        super().print_block(block)
        self.report()

    def _extent(self, axis: int) -> str:
        return str(self.kernel.widths[axis] or f"n{axis}")

    def _span(self, axis: int) -> str:
        return f"tl.maximum(n{axis}, 1)" if axis in self.stage.padded else f"n{axis}"

    def _place_features(self) -> None:
        """Feature blocks vary fastest from one program to the next, and then blocks of rows."""
        features = self.kernel.features
        for axis in reversed(features):
            width, block, name = (
                self.kernel.widths[axis],
                self.blocks[axis],
                self.kernel.position(axis),
            )
            if width is None:
                count = f"tl.maximum((n{axis} + {block} - 1) // {block}, 1)"
            else:
                count = str(-(-width // int(block)))
            terms = []
            if count != "1" and axis == features[0] and not self.rows:
                terms = [f"program * {block}"]
            elif count != "1":
                count = self.let(f"blocks{axis}", count).text if width is None else count
                terms = [f"program % {count} * {block}"]
            dimensions = [self.dimension_of[axis]] if axis in self.dimension_of else []
            terms += [f"{self.arange(dimension)}.to(tl.int64)" for dimension in dimensions]
            position = " + ".join(terms) or "tl.full([], 0, tl.int64)"
            self.positions[axis] = self.let(name, position, dimensions)
            if width is None or width % int(block):
                self.masks[axis] = self.let(
                    f"{name}_ok", f"{name} < {self._extent(axis)}", dimensions
                )
            if count != "1" and (self.rows or axis != features[0]):
                self.let("program", f"program // {count}")

    def _place_rows(self, tasks: str) -> None:
        """Splits each row into the outer axes, which together are `outer`, and then `task`."""
        outer, [dimension] = self.kernel.outer, self.rows
        spans = [self._span(axis) for axis in outer]
        self.let("row", f"program * ROWS + {self.arange(dimension)}")
        live = self.let("live", f"row < {' * '.join(filter(None, [*spans, tasks]))}", self.rows)
        rest = "row"
        if tasks and outer:
            rest = self.let("outer", f"row // {tasks}").text
            self.let("task", f"row - outer * {tasks}")
        elif tasks:
            self.let("task", "row")
        for axis, span in reversed(list(zip(outer, spans, strict=True))):
            name, position = (
                self.kernel.position(axis),
                rest if axis == outer[0] else f"{rest} % {span}",
            )
            self.positions[axis], self.masks[axis] = self.let(name, position, self.rows), live
            if axis in self.stage.padded:
                self.masks[axis] = self.let(f"{name}_ok", f"live & (n{axis} > 0)", self.rows)
            rest = f"{rest} // {span}"

    def _tasks(self) -> str:
        """How many tasks a row has."""
        if self.stage.kind == "fix_up":
            return "windows" if self.kind == "sorted" else "" if self.kernel.outer else "1"
        segments = self._span(self.kernel.segment)
        if self.kind == "sorted":
            return self.let("tasks", f"windows + {segments}").text
        return {"map": "", "dense": "chunks", "last": segments}[self.kind]

    def print_parallel(self, op: sched.ParallelOp) -> None:
        self._place_features()
        if self.rows:
            self._place_rows(self._tasks())
        elif self.kernel.widths == [None] and self.kernel.op.walked:
            # Triton vectorises no masked access of unknown length, so full blocks get no mask.
            mask = self.masks.pop(0)
            with suite(self.out, "if (program + 1) * WIDTH <= n0:"):
                self.print_block(op.body)
            self.masks[0] = mask
            with suite(self.out, "else:"):
                self.print_block(op.body)
            return
        self.print_block(op.body)

    def print_segments(self, op: sched.SegmentsOp) -> None:
        """Defines each row's `start` and `count`, of entries or of partial results."""
        kernel, line = self.kernel, self.out.line
        entries, segments = f"n{kernel.entry}", f"n{kernel.segment}"
        if self.kind == "dense" and op.long:
            line("count = tl.where(live, chunks, 0).to(tl.int32)")
        elif self.kind == "dense":
            line("slot = row", "start = task * chunk")
            line(f"count = tl.where(live, tl.minimum({entries} - start, chunk), 0).to(tl.int32)")
        elif self.kind == "last":
            line("segment = task")
        elif op.long:
            arguments = ["keys", "offsets", "task", "live", entries, segments, "chunk"]
            line(*call_lines("segment, size, count = find_long_segment", arguments, ""))
        else:
            arguments = ["keys", "offsets", "task", "live", "windows", segments, "chunk"]
            line(
                *call_lines(
                    "segment, size, start, count, slot, finishes = find_chunk", arguments, ""
                )
            )
            if kernel.outer and len(kernel.stages) > 1:
                line("slot += outer * 2 * windows")
        if kernel.has_plan:
            self.positions[kernel.segment] = BlockValue("segment", self.rows)
            self.masks[kernel.segment] = self.let(
                "segment_ok", f"live & (segment < {segments})", self.rows
            )
        if self.kind == "last":
            line("first, size = find_segment(offsets, segment, segment_ok)")
            if any(sched.inside(op, sched.ForOp | sched.IfOp)):
                line("count = tl.minimum(size, 1).to(tl.int32)", "start = first + size - count")
        if not op.long:
            self.print_block(op.body)
            return
        line("longest = tl.max(count)")
        with (
            self.out.indented("if longest > 0:"),
            self._only(self.let("finishes", "count > 0", self.rows)),
        ):
            self.print_block(op.body)

    def print_chunks(self, op: sched.ChunksOp) -> None:
        self.print_block(op.body)

    @contextmanager
    def _only(self, rows: BlockValue) -> Iterator[None]:
        outer, self.active = self.active, both(filter(None, [self.active, rows]))
        yield
        self.active = outer

    def _rows_where(self, condition: str, holds: bool) -> BlockValue:
        is_dense = self.kind == "dense"
        if condition == "whole":
            if holds:
                return BlockValue("finishes", self.rows)
            name, test = "is_partial", "(count > 0) & (finishes == 0)"
        elif condition == "first" and holds:
            name, test = "is_first", f"live & (task {'== 0' if is_dense else '>= windows'})"
        elif condition == "first":
            name, test = "is_later", f"(count > 0) & (task {'> 0' if is_dense else '< windows'})"
        elif holds == (condition == "filled"):
            name, test = "has_entries", "count > 0"
        else:
            name, test = (
                "is_empty",
                f"live & ({f'n{self.kernel.entry}' if is_dense else 'size'} == 0)",
            )
        return self.let(name, test, self.rows)

    def print_if(self, op: sched.IfOp) -> None:
        """A program holds several rows, so a test that differs between them is a mask."""
        has_entries = f"if n{self.kernel.entry} > 0:"
        if op.condition == "any":
            self.report()
            for header, region in zip((has_entries, "else:"), op.regions, strict=False):
                with suite(self.out, header):
                    self.print_block(region.block)
            return
        if op.condition == "whole" and self.kind == "dense":
            self.let("finishes", "live & (chunks == 1)")
        for holds, region in reversed([*zip((True, False), op.regions, strict=False)]):
            # A mask cannot stop a load that all rows share, and with no entries it may be invalid.
            if (op.condition, holds) in (("filled", True), ("empty", False)):
                self.report()
                with suite(self.out, has_entries), self._only(self._rows_where("filled", True)):
                    self.print_block(region.block)
            else:
                with self._only(self._rows_where(op.condition, holds)):
                    self.print_block(region.block)

    def print_accumulator(self, op: sched.AccumulatorOp) -> None:
        array, dtype = op.result, element_of(op.result)
        dimensions = spanned(self.positions[axis] for axis in partial_axes(self.kernel, array))
        dimensions |= {self.lane, *self.rows}
        identity, wide = (
            scalars.literal(dtype.identity(op.kind)),
            scalars.type_name(lane_type(dtype)),
        )
        self.define(array, f"tl.full({self.shape_of(dimensions)}, {identity}, {wide})", dimensions)

    def print_for(self, op: sched.ForOp) -> None:
        self.report()
        entry, dimensions = self.kernel.entry, {self.lane, *self.rows}
        outer, self.active = self.active, None  # a row with no entries has no lane to mask
        self.let("lane", self.arange(self.lane))
        with self.out.indented(
            f"for step in range(0, {1 if op.final else 'tl.max(count)'}, {self.lanes}):"
        ):
            self.let("item", "step + lane")
            self.item_ok = self.masks[entry] = self.let("item_ok", "item < count", dimensions)
            place = "start + item"
            if not self.spreads_lanes:
                # Spare lanes repeat the row's last entry. With a mask for each lane, the assembler
                # runs short of predicates and waits for one lane's loads before the next's.
                place = "start + tl.minimum(item, count - 1)"
                self.masks[entry] = self.let("busy", "step < count", self.rows)
            if self.kernel.has_plan:
                place = (
                    f"tl.load(order + {place}, mask={self.masks[entry].text}, other=0).to(tl.int64)"
                )
            self.positions[entry] = self.let("entry", place, dimensions)
            self.print_block(op.body)
        self.active = outer

    def print_store(self, op: sched.StoreOp) -> None:
        if isinstance(op.parent_op(), sched.ForOp):
            self.masks[self.kernel.entry] = self.item_ok  # a spare lane may load, but not store
        super().print_store(op)

    def _take(self, array: SSAValue, term: str, updated: str = "") -> None:
        """Takes in a term of the accumulator's type, for each lane that has an `item`."""
        name, kind = self.names[array], accumulator_of(array).kind
        if kind == "last":
            self.out.line(f"{name} = tl.where(item == count - 1, {term}, {name})")
            return
        updated = updated or scalars.combine(kind, name, term, lane_type(element_of(array)))
        self.out.line(f"{name} = tl.where(item_ok, {updated}, {name})")

    def print_accumulate(self, op: sched.AccumulateOp) -> None:
        (total, *terms), dtype = (self.values[value] for value in op.operands), element_of(op.array)
        factors = ", ".join(self.spread(term, total.dimensions) for term in terms)
        updated = "" if op.times is None else f"tl.fma({factors}, {total.text})"
        self._take(op.array, scalars.cast(terms[0].text, dtype, lane_type(dtype)), updated)

    def print_fold(self, op: sched.TotalsOp) -> None:
        for array in op.arrays:
            lanes, text = self.values[array], self.names[array]
            if self.lanes > 1:
                text = scalars.fold(
                    accumulator_of(array).kind, text, self.lane, lane_type(element_of(array))
                )
            self.values[array] = self.let(
                f"{lanes.text}_total", text, lanes.dimensions - {self.lane}
            )

    def print_read(self, op: sched.ReadOp) -> None:
        total = self.values[op.array]
        self.values[op.result] = BlockValue(
            scalars.cast(total.text, lane_type(op.dtype), op.dtype), total.dimensions
        )

    def _partials(
        self, arrays: Sequence[SSAValue], mask: BlockValue
    ) -> list[tuple[SSAValue, str, str]]:
        """Each accumulator, with the address and the mask of its partial result in `slot`."""
        found = []
        for number, array in enumerate(arrays):
            offset, axes = "slot", partial_axes(self.kernel, array)
            for axis in axes:
                offset = f"({offset})" if axis != axes[0] else offset
                offset += f" * {self._extent(axis)} + {self.positions[axis].text}"
            masks = [mask, *(self.masks[axis] for axis in axes if axis in self.masks)]
            found.append((array, f"partial{number} + {offset}", both(masks).text))
        return found

    def print_save(self, op: sched.SaveOp) -> None:
        for array, address, mask in self._partials(op.arrays, BlockValue("is_partial")):
            self.out.line(f"tl.store({address}, {self.values[array].text}, mask={mask})")

    def print_merge(self, op: sched.MergeOp) -> None:
        slot = (
            "2 * (row + item) + tl.minimum(item, 1)"
            if self.kernel.has_plan
            else "row * chunks + item"
        )
        self.let("lane", self.arange(self.lane))
        with self.out.indented(f"for step in range(0, longest, {self.lanes}):"):
            self.out.line("item = step + lane", "item_ok = item < count", f"slot = {slot}")
            for array, address, mask in self._partials(op.arrays, BlockValue("item_ok")):
                self._take(
                    array,
                    self.let(f"{self.names[array]}_part", f"tl.load({address}, mask={mask})").text,
                )
        self.print_fold(op)
