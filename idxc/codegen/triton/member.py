"""The device functions of one fused op: its loops, around the scalars that `Body` writes."""

from __future__ import annotations

from contextlib import nullcontext
from textwrap import wrap

from idxc.codegen.gpu_schedule import Phases, fused_product, is_scattered, walked_dimensions
from idxc.codegen.kernel import Fused
from idxc.codegen.text import Writer
from idxc.codegen.triton import scalars
from idxc.codegen.triton.body import Body, Value, both, buffer_name, spanned
from idxc.codegen.triton.schedule import Schedule


def call_lines(head: str, items: list[str], tail: str) -> list[str]:
    """`head(items)tail`, on as many lines as it takes."""
    if len(whole := f"{head}({', '.join(items)}){tail}") <= 92:
        return [whole]
    joined = ", ".join(item.replace(" ", "\0") for item in items) + ","
    lines = wrap(joined, 88, break_long_words=False, break_on_hyphens=False)
    return [f"{head}(", *("    " + line.replace("\0", " ") for line in lines), f"){tail}"]


class Member:
    """Its functions take the program's number, and then its pointers, numbers and constants."""

    def __init__(self, fused: Fused, schedule: Schedule) -> None:
        self.fused, self.schedule, self.phases = fused, schedule, Phases.of(fused)
        self.outer, self.features = fused.axes_of("outer"), fused.axes_of("feature")
        self.has_checks = any(node.op == "check" for node in fused.nodes)
        # Where each element has an index of its own, vectors would only be taken apart again.
        has_vectors = self.features and not is_scattered(fused)
        self.walked = sorted(walked_dimensions(fused)) if has_vectors else []
        self.partials = self.phases.reductions if schedule.fix_up_lanes else ()
        # Axes that some store skips, so that it must run even if they are empty.
        every = frozenset(range(len(fused.roles)))
        self.skipped = frozenset[int]().union(*(every - store.axes for store in fused.stores))
        self.sizes = [
            n for n in range(fused.size_count) if n >= len(every) or fused.widths[n] is None
        ]
        buffers = [buffer_name(fused, n) for n in range(len(fused.buffers))]
        self.pointers = buffers + ["order", "keys", "offsets"] * fused.has_plan
        self.pointers += [f"partial{n}" for n in self.partials]
        self.numbers = [
            f"{name}_stride{dimension}"
            for name, buffer in zip(buffers, fused.buffers, strict=True)
            for dimension in range(buffer.rank)
        ]
        self.numbers += [f"n{n}" for n in self.sizes] + ["site"] * self.has_checks
        self.numbers += {"sorted": ["windows"], "dense": ["chunk", "chunks"]}.get(schedule.kind, [])

    def partial_axes(self, reduction: int) -> list[int]:
        """A partial result is a dense array over these feature axes."""
        return [axis for axis in self.features if axis in self.fused.nodes[reduction].axes]

    def write(self, out: Writer, name: str, is_fix_up: bool) -> None:
        parameters = ["program", *self.pointers, *self.numbers, "errors"]
        parameters += ["ROWS: tl.constexpr", "WIDTH: tl.constexpr"]
        *head, last = call_lines(f"def {name}", parameters, ":")
        out.line("", "", "@triton.jit", *head)
        with out.indented(last):
            function = _Function(self, out, is_fix_up)
            if is_fix_up:
                out.line('"""Combines the partial results of rows that had several chunks."""')
                function.write_fix_up()
            else:
                out.line(*wrap(f'"""{self.schedule}"""', 92))
                function.write_main()


class _Function:
    def __init__(self, member: Member, out: Writer, is_fix_up: bool) -> None:
        self.member, self.out = member, out
        self.fused, self.schedule, self.phases = member.fused, member.schedule, member.phases
        schedule, roles = self.schedule, self.fused.roles
        self.lanes = schedule.fix_up_lanes if is_fix_up else schedule.lanes
        self.entry = roles.index("entry") if "entry" in roles else -1
        self.segment = roles.index("segment") if "segment" in roles else -1
        shape = [str(self.lanes)] * bool(self.lanes) + ["ROWS"] * bool(self.lanes or member.outer)
        if schedule.spreads_lanes:
            shape.reverse()
        self.lane = int(schedule.spreads_lanes)
        self.rows = frozenset(n for n, length in enumerate(shape) if length == "ROWS")
        last = str(schedule.tiles[0].width) if self.fused.widths[-1:] != (None,) else "WIDTH"
        self.blocks = dict(zip(member.features, [*map(str, schedule.blocks), last], strict=False))
        dimension_of = {}
        for axis, block in self.blocks.items():
            if block != "1":
                dimension_of[axis] = len(shape)
                shape.append(block)
        self.body = Body(self.fused, out, shape, dimension_of)
        self.totals: dict[int, Value] = {}

    def _extent(self, axis: int) -> str:
        return str(self.fused.widths[axis] or f"n{axis}")

    def _span(self, axis: int) -> str:
        return f"tl.maximum(n{axis}, 1)" if axis in self.member.skipped else f"n{axis}"

    def _place_features(self) -> None:
        """Feature blocks vary fastest from one program to the next, and then blocks of rows."""
        body, features = self.body, self.member.features
        for axis in reversed(features):
            width, block = self.fused.widths[axis], self.blocks[axis]
            if width is None:
                count = f"tl.maximum((n{axis} + {block} - 1) // {block}, 1)"
            else:
                count = str(-(-width // int(block)))
            terms = []
            if count != "1" and axis == features[0] and not self.rows:
                terms = [f"program * {block}"]
            elif count != "1":
                count = body.let(f"blocks{axis}", count).text if width is None else count
                terms = [f"program % {count} * {block}"]
            dimensions = [body.dimension_of[axis]] if axis in body.dimension_of else []
            terms += [f"{body.arange(dimension)}.to(tl.int64)" for dimension in dimensions]
            position = " + ".join(terms) or "tl.full([], 0, tl.int64)"
            body.values[axis] = body.let(f"f{axis}", position, dimensions)
            if width is None or width % int(block):
                inside = f"f{axis} < {self._extent(axis)}"
                body.masks[axis] = body.let(f"f{axis}_ok", inside, dimensions)
            if count != "1" and (self.rows or axis != features[0]):
                body.let("program", f"program // {count}")

    def _place_rows(self, tasks: str = "") -> Value:
        """Splits each row into the outer axes, which together are `outer`, and then `task`."""
        body, outer = self.body, self.member.outer
        [dimension] = self.rows
        spans = [self._span(axis) for axis in outer]
        body.let("row", f"program * ROWS + {body.arange(dimension)}")
        live = body.let(
            "live", f"row < {' * '.join([*spans, tasks] if tasks else spans)}", self.rows
        )
        rest = "row"
        if tasks and outer:
            rest = body.let("outer", f"row // {tasks}").text
            body.let("task", f"row - outer * {tasks}")
        elif tasks:
            body.let("task", "row")
        for axis, span in reversed(list(zip(outer, spans, strict=True))):
            position = rest if axis == outer[0] else f"{rest} % {span}"
            body.values[axis] = body.let(f"o{axis}", position, self.rows)
            body.masks[axis] = live
            if axis in self.member.skipped:
                body.masks[axis] = body.let(f"o{axis}_ok", f"live & (n{axis} > 0)", self.rows)
            rest = f"{rest} // {span}"
        return live

    def _place_segment(self) -> None:
        body, axis = self.body, self.segment
        body.values[axis] = Value("segment", self.rows)
        body.masks[axis] = body.let("segment_ok", f"live & (segment < n{axis})", self.rows)

    def write_main(self) -> None:
        self._place_features()
        if self.schedule.kind == "map":
            self._write_map()
            return
        body = self.body
        finishes = self._find_tasks()
        if self.phases.has_loop:
            self._write_loop()
        if self.member.partials:
            is_partial = body.let("is_partial", "(count > 0) & (finishes == 0)", self.rows)
            for n in self.member.partials:
                address, mask = self._partial(n, is_partial)
                self.out.line(f"tl.store({address}, {self.totals[n].text}, mask={mask})")
        self._write_epilogue(finishes)

    def _write_map(self) -> None:
        body, features = self.body, self.member.features
        if self.rows:
            self._place_rows()
        elif self.fused.widths == (None,) and self.member.walked:
            # Its length is a count, of which nothing is known: a mask would forbid vectors.
            with self.out.indented(f"if (program + 1) * WIDTH <= n{features[0]}:"):
                mask = body.masks.pop(features[0])
                self._write_epilogue()
            with self.out.indented("else:"):
                body.masks[features[0]] = mask
                self._write_epilogue()
            return
        self._write_epilogue()

    def _find_tasks(self) -> Value | None:
        """Defines each row's `start` and `count`. Returns which rows go on to the epilogue."""
        body, line, segments = self.body, self.out.line, f"n{self.segment}"
        if self.schedule.kind == "dense":
            self._place_rows("chunks")
            line("slot = row", "start = task * chunk")
            line(
                f"count = tl.where(live, tl.minimum(n{self.entry} - start, chunk), 0).to(tl.int32)"
            )
            return body.let("finishes", "live & (chunks == 1)", self.rows)
        if self.schedule.kind == "last":
            self._place_rows(self._span(self.segment))
            line("segment = task")
            self._place_segment()
            line("first, size = find_segment(offsets, segment, segment_ok)")
            if self.phases.has_loop:
                line("count = tl.minimum(size, 1).to(tl.int32)", "start = first + size - count")
            return None
        self._place_rows(body.let("tasks", f"windows + {self._span(self.segment)}").text)
        arguments = [
            "keys",
            "offsets",
            "task",
            "live",
            "windows",
            segments,
            str(self.schedule.chunk),
        ]
        line(*call_lines("segment, size, start, count, slot, finishes = find_chunk", arguments, ""))
        if self.member.outer and self.member.partials:
            line("slot += outer * 2 * windows")
        self._place_segment()
        return Value("finishes", self.rows)

    def _start_accumulators(self) -> dict[int, Value]:
        body, accumulators = self.body, {}
        for n in self.phases.reductions:
            node = self.fused.nodes[n]
            dimensions = spanned(body.values[axis] for axis in self.member.partial_axes(n))
            dimensions |= {self.lane, *self.rows}
            identity = scalars.literal(node.dtype.identity(node.text))
            wide = scalars.type_name(scalars.accumulator_type(node.dtype))
            start = f"tl.full({body.shape_of(dimensions)}, {identity}, {wide})"
            accumulators[n] = body.let(f"acc{n}", start, dimensions)
        body.let("lane", body.arange(self.lane))
        return accumulators

    def _accumulate(self, n: int, term: str, updated: str = "") -> None:
        """Takes in a term of the accumulator's type, for each lane that has an `item`."""
        node = self.fused.nodes[n]
        if node.text == "last":
            self.out.line(f"acc{n} = tl.where(item == count - 1, {term}, acc{n})")
            return
        wide = scalars.accumulator_type(node.dtype)
        updated = updated or scalars.combine(node.text, f"acc{n}", term, wide)
        self.out.line(f"acc{n} = tl.where(item_ok, {updated}, acc{n})")

    def _fold_lanes(self, accumulators: dict[int, Value]) -> None:
        for n, accumulator in accumulators.items():
            node, text = self.fused.nodes[n], accumulator.text
            wide = scalars.accumulator_type(node.dtype)
            folded = scalars.fold(node.text, text, self.lane, wide) if self.lanes > 1 else text
            total = self.totals[n] = self.body.let(
                f"total{n}", folded, accumulator.dimensions - {self.lane}
            )
            self.body.values[n] = Value(
                scalars.cast(total.text, wide, node.dtype), total.dimensions
            )

    def _write_loop(self) -> None:
        body, phases, nodes, out = self.body, self.phases, self.fused.nodes, self.out
        accumulators = self._start_accumulators()
        prologue = {nodes[n].op for n in phases.prologue}
        # With no entries at all, what the loop would have loaded need not exist.
        with out.indented(f"if n{self.entry} > 0:") if "load" in prologue else nullcontext():
            if "load" in prologue and "check" not in prologue:
                body.active = body.let("has_entries", "count > 0", self.rows)
            body.compute(phases.prologue)
            body.report()
            body.active = None
            longest = "1" if self.schedule.kind == "last" else "tl.max(count)"
            with out.indented(f"for step in range(0, {longest}, {self.lanes}):"):
                self._write_step(accumulators)
        self._fold_lanes(accumulators)

    def _write_step(self, accumulators: dict[int, Value]) -> None:
        body, nodes, dimensions = self.body, self.fused.nodes, {self.lane, *self.rows}
        body.let("item", "step + lane")
        item_ok = body.let("item_ok", "item < count", dimensions)
        entry = "start + item"
        body.masks[self.entry] = item_ok
        if not self.schedule.spreads_lanes:
            # Spare lanes repeat the row's last entry. With a mask for each lane, the assembler runs
            # short of predicates and waits for one lane's loads before it starts the next's.
            entry = "start + tl.minimum(item, count - 1)"
            body.masks[self.entry] = body.let("busy", "step < count", self.rows)
        if self.fused.has_plan:
            mask = body.masks[self.entry].text
            entry = f"tl.load(order + {entry}, mask={mask}, other=0).to(tl.int64)"
        body.values[self.entry] = body.let("entry", entry, dimensions)
        body.compute(self.phases.per_entry)
        body.masks[self.entry] = item_ok
        for store in self.phases.entry_stores:
            body.store(store)
        for n, accumulator in accumulators.items():
            dtype, updated = nodes[n].dtype, ""
            if factors := fused_product(self.fused, n):
                texts = [body.spread(body.values[f], accumulator.dimensions) for f in factors]
                updated = f"tl.fma({', '.join(texts)}, {accumulator.text})"
            term = body.values[nodes[n].arguments[0]].text
            self._accumulate(n, scalars.cast(term, dtype, scalars.accumulator_type(dtype)), updated)
        body.report()

    def _partial(self, n: int, mask: Value) -> tuple[str, str]:
        """The address and the mask of a reduction's partial result in `slot`."""
        body, offset, axes = self.body, "slot", self.member.partial_axes(n)
        for axis in axes:
            offset = f"({offset})" if axis != axes[0] else offset
            offset += f" * {self._extent(axis)} + {body.values[axis].text}"
        masks = [mask, *(body.masks[axis] for axis in axes if axis in body.masks)]
        return f"partial{n} + {offset}", both(masks).text

    def _write_epilogue(self, finishes: Value | None = None) -> None:
        self.body.active = finishes
        self.body.compute(self.phases.epilogue)
        for store in self.phases.final_stores:
            self.body.store(store)
        self.body.report()

    def write_fix_up(self) -> None:
        body, out = self.body, self.out
        self._place_features()
        if self.schedule.kind == "dense":
            self._place_rows("" if self.member.outer else "1")
            out.line("count = tl.where(live, chunks, 0).to(tl.int32)")
            slot = "row * chunks + item"
        else:
            self._place_rows("windows")
            sizes = [f"n{self.entry}", f"n{self.segment}", str(self.schedule.chunk)]
            arguments = ["keys", "offsets", "task", "live", *sizes]
            out.line(*call_lines("segment, size, count = find_long_segment", arguments, ""))
            self._place_segment()
            slot = "2 * (row + item) + tl.minimum(item, 1)"
        out.line("longest = tl.max(count)")
        with out.indented("if longest > 0:"):
            accumulators = self._start_accumulators()
            with out.indented(f"for step in range(0, longest, {self.lanes}):"):
                out.line("item = step + lane", "item_ok = item < count", f"slot = {slot}")
                for n in accumulators:
                    address, mask = self._partial(n, Value("item_ok"))
                    self._accumulate(
                        n, body.let(f"part{n}", f"tl.load({address}, mask={mask})").text
                    )
            self._fold_lanes(accumulators)
            self._write_epilogue(body.let("finishes", "count > 0", self.rows))
