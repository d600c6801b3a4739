"""The loop skeleton for kernels that reduce entries, segment by segment."""

from __future__ import annotations

from contextlib import ExitStack

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.body import Sink
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.prefetch import write_prefetches
from idxc.codegen.cpu.rows import Loops
from idxc.codegen.cpu.schedule import LANES, static_width
from idxc.codegen.text import Writer
from idxc.dialects.dtypes import F32

PLAIN_NODES = 24  # an epilogue of more is not worth compiling twice


class Reduction(Loops):
    """Threads share places: a segment has one for each of its entries, and one for itself. A chunk
    goes to whoever has its first place. A dense axis is the one segment of a trivial plan.
    """

    def __init__(self, code: Writer, layout: Layout) -> None:
        super().__init__(code, layout)
        kernel, body = self.kernel, self.body
        assert layout.entry is not None
        self.entry, self.chunk = layout.entry, self.schedule.chunk
        self.entries = f"n{self.entry}"
        self.segment = self.entry - 1 if kernel.axes_of("segment") else None
        self.segments = "1" if self.segment is None else f"n{self.segment}"
        self.sums = [n for n in kernel.reductions if kernel.is_over_entries(n)]
        self.width = static_width(kernel, self.schedule)
        self.in_lanes = layout.vector == self.entry
        self.steps = self.lanes + [sink for sink in self.stores if self.entry in sink.axes]
        if self.in_lanes:
            self.steps += body.lane_sinks(self.sums)
        else:
            self.steps += [body.accumulation(n, self.total(n)) for n in self.sums]
        self.epilogue = [sink for sink in self.stores if self.entry not in sink.axes]
        self.is_chunked = bool(self.steps)

    def is_row(self, n: int) -> bool:
        return bool(self.body.axes[n] & set(self.schedule.features))

    def total(self, n: int) -> str:
        return f"sum{n}[{self.body.feature_position()}]" if self.is_row(n) else f"sum{n}"

    def _partial(self, n: int) -> str:
        """Where a chunk's result for reduction `n` is kept."""
        ctype = C_TYPES[self.kernel.nodes[n].dtype]
        start = f"({ctype} *)(partial + {self._bytes(self.sums[: self.sums.index(n)])})"
        return f"({start})[{self.body.feature_position() if self.is_row(n) else 0}]"

    def _bytes(self, sums: list[int]) -> int:
        sizes = (self.kernel.nodes[n].dtype.itemsize * self.width ** self.is_row(n) for n in sums)
        return sum(-(-size // 8) * 8 for size in sizes)

    def assign(self, values: dict[int, tuple[str, str]]) -> None:
        """Write `left = right` for each reduction, over all its features."""
        statements = {n: f"{left} = {right};" for n, (left, right) in values.items()}
        self.body.run([Sink((), self.body.axes[n], text) for n, text in statements.items()])

    def start_sums(self) -> None:
        for n in self.sums:
            ctype = C_TYPES[self.kernel.nodes[n].dtype]
            row = f"_Alignas(64) {ctype} sum{n}[{self.width}];"
            self.code.line(row if self.is_row(n) else f"{ctype} sum{n};")
        self.assign({n: (self.total(n), self.body.identity(n)) for n in self.sums})

    def write_epilogue(self) -> None:
        self.body.arrays.update({n: self.total(n) for n in self.sums})
        self.body.run(self.epilogue)

    def _write_slots(self) -> None:
        self.code.line(f"const int64_t stretches = idx_ceil_div({self.entries}, {self.chunk});")

    def _find_partial(self) -> None:
        slot = f"row * 2 * stretches + idx_slot(low, begin, {self.chunk})"
        self.code.line(f"char *partial = call->partials + ({slot}) * {self._bytes(self.sums)};")

    def _write_plan(self) -> None:
        self._write_slots()
        if self.segment is not None:
            for name in ("order", "offsets"):
                address = f"(const idx_position *)call->plan->{name}"
                self.code.line(f"const idx_position *restrict {name} = {address};")
            pitch = "call->plan->pitch" if self.kernel.payload else 1
            self.code.line(f"const int64_t pitch = {pitch};")
            for column, n in enumerate(self.kernel.payload):
                if n is not None:
                    self.code.line(f"const int64_t word{n} = idx_word_of(call->plan, {column});")

    def _write_bounds(self) -> None:
        if self.segment is None:
            self.code.line(f"const int64_t begin = 0, end = {self.entries};")
        else:
            self.body.define(self.segment, "s")
            self.code.line("const int64_t begin = offsets[s], end = offsets[s + 1];")

    def _segment_at(self, weight: int, place: str) -> str:
        is_dense = self.segment is None
        return "0" if is_dense else f"idx_find_segment(offsets, {self.segments}, {weight}, {place})"

    def measure(self) -> None:
        places = f"{self.entries} / {LANES}" if self.in_lanes else self.entries
        places = f"({places} + {self.segments})" if self.is_chunked else self.segments
        self.code.line(f"call->work = rows * {places} * {self.row_work()};")
        self.measure_output()
        if self.is_chunked:
            self._write_slots()
            longest = self.entries if self.segment is None else "call->plan->longest"
            size = f"rows * 2 * stretches * {self._bytes(self.sums)} + 1"
            self.code.line(f"if (rows && {longest} > {self.chunk}) call->partial_bytes = {size};")

    def run(self) -> None:
        code, body = self.code, self.body
        self._write_plan()
        body.hoist(self.steps + self.epilogue)
        code.line(
            f"const int64_t places = {self.entries} + {self.segments};",
            "const int64_t first = idx_share(rows * places, part, parts);",
            "const int64_t last = idx_share(rows * places, part + 1, parts);",
        )
        with ExitStack() as loops:
            rows = "for (int64_t row = first / places; row * places < last; ++row)"
            loops.enter_context(body.scope(rows))
            self.decode("row", list(self.schedule.rows) + self.tiles())
            body.hoist(self.steps + self.epilogue)
            code.line("const int64_t from = first - row * places, to = last - row * places;")
            segments = f"for (int64_t s = {self._segment_at(1, 'from')}; s < {self.segments}; ++s)"
            loops.enter_context(body.scope(segments))
            self._write_bounds()
            code.line("if (begin + s >= to) break;")
            if self.is_chunked:
                self._write_chunks()
            else:
                code.line("if (begin + s < from) continue;")
                self.write_epilogue()

    def _write_chunks(self) -> None:
        code, body, chunk = self.code, self.body, self.chunk
        code.line("int64_t low = begin;")
        with code.braces("if (IDX_RARELY(begin + s < from))"):
            code.line(f"low += idx_ceil_div(from - s - begin, {chunk}) * {chunk};")
            code.line("if (low >= end || low + s >= to) continue;")
        if self.segment is not None and self.width >= LANES and self._has_plain_epilogue():
            # Most rows of a large table get nothing, and their epilogue folds to a fill or a copy.
            with body.scope("if (begin == end)"):
                body.arrays.update({n: body.identity(n) for n in self.sums})
                body.run(self.epilogue)
                code.line("continue;")
        body.hoist(self.steps)
        with body.scope("for (;;)"):
            code.line(f"const int64_t high = idx_min(end, low + {chunk});")
            self.start_sums()
            self._write_entries()
            with body.scope(f"if (!IDX_RARELY(end - begin > {chunk}))"):
                self.write_epilogue()
                code.line("break;")
            self._find_partial()
            self.assign({n: (self._partial(n), self.total(n)) for n in self.sums})
            code.line("low = high;", "if (low >= end || low + s >= to) break;")

    def _has_plain_epilogue(self) -> bool:
        return (
            len(self.kernel.dependencies(n for sink in self.epilogue for n in sink.needs))
            <= PLAIN_NODES
        )

    def _write_entries(self) -> None:
        body = self.body
        if self.in_lanes:
            body.start_lanes(self.sums)
            body.vector_loop(self.steps, "low", "(high - low)")
            self.assign({n: (self.total(n), body.fold_lanes(n)) for n in self.sums})
            return
        held = [n for n in self.sums if self.is_row(n) and self._is_unrolled()]
        hold, release = (
            [f"idx_{verb}(held{n}, sum{n}, {len(held)});" for n in held]
            for verb in ("hold", "release")
        )
        self.code.line(*(f"idx_register held{n}[24];" for n in held), *hold)
        with body.scope("for (int64_t place = low; place < high; ++place)"):
            self.code.line(*release)
            if self.segment is None:
                body.define(self.entry, "place")
                write_prefetches(body, self._dense_look_ahead())
            else:
                here, near, far = (self._at_place(k * self.schedule.look_ahead) for k in range(3))
                write_prefetches(body, near, far)
                for n, text in here.items():
                    body.define(n, text)
            body.run(self.steps)
            self.code.line(*hold)
        self.code.line(*release)

    def _is_unrolled(self) -> bool:
        """Whether the compiler will spell out the loops over a row, as it does the short ones."""
        return self.schedule.tile is None and self.width <= 256

    def _at_place(self, ahead: int) -> dict[int, str]:
        """The entry so many places ahead, and the loads that its payload can stand in for."""
        record = f"(place + {ahead}) * pitch" if ahead else "place * pitch"
        found = {self.entry: f"(int64_t)order[{record}]"}
        for n in filter(None, self.kernel.payload):
            load, word = self.kernel.nodes[n], f"order[{record} + word{n}]"
            at = [found[self.entry] if m == self.entry else "0" for m in load.arguments]
            carried = f"idx_f32_from_bits({word})" if load.dtype == F32 else word
            loaded = f"b{load.number}[{self.layout.offset(load.number, at)}]"
            found[n] = f"(word{n} ? ({C_TYPES[load.dtype]}){carried} : {loaded})"
        return found

    def _dense_look_ahead(self) -> dict[int, str]:
        """Past the end of this row's entries come the next row's, as with bags of ids."""
        entries, distance = self.entries, self.schedule.look_ahead
        if self.entry == 0:
            return {0: f"idx_min(place + {distance}, {entries} - 1)"}
        later, row = f"(place + idx_min({distance}, {entries}))", self.entry - 1
        return {
            row: f"idx_min(v{row} + ({later} >= {entries}), n{row} - 1)",
            self.entry: f"({later} - ({later} >= {entries} ? {entries} : 0))",
        }

    def finish(self) -> None:
        """A long segment is finished by whoever has the first stretch that starts inside it."""
        code, body, chunk = self.code, self.body, self.chunk
        self._write_plan()
        code.line("const int64_t last = idx_share(rows * stretches, part + 1, parts);")
        with body.scope(
            "for (int64_t k = idx_share(rows * stretches, part, parts); k < last; ++k)"
        ):
            code.line(f"const int64_t row = k / stretches, mark = k % stretches * {chunk};")
            code.line(f"const int64_t s __attribute__((unused)) = {self._segment_at(0, 'mark')};")
            self._write_bounds()
            code.line(f"if (end - begin <= {chunk} || mark - begin >= {chunk}) continue;")
            self.decode("row", list(self.schedule.rows) + self.tiles())
            self.start_sums()
            with body.scope(f"for (int64_t low = begin; low < end; low += {chunk})"):
                self._find_partial()
                nodes, steps = self.kernel.nodes, {}
                for n in self.sums:
                    pair = self.total(n), self._partial(n)
                    steps[n] = pair[0], c_family.combine(nodes[n].text, nodes[n].dtype, *pair)
                self.assign(steps)
            self.write_epilogue()
