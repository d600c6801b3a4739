"""What every loop skeleton starts from, and the skeleton for kernels with no entry axis."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from idxc.codegen.cpu.body import Body
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.prefetch import write_prefetches
from idxc.codegen.cpu.schedule import LANES
from idxc.codegen.text import Writer
from idxc.dialects.elementwise import ELEMENTWISE

ROWS_PER_CHECK = 64
TILES = -1  # stands for the tiles of the last feature axis in a list of axes


class Loops:
    def __init__(self, code: Writer, layout: Layout) -> None:
        self.code, self.layout = code, layout
        self.kernel, self.schedule = layout.kernel, layout.schedule
        self.body = Body(code, layout)
        self.stores = [self.body.store(store) for store in self.kernel.stores]
        by_features = (n for n in self.kernel.reductions if not self.kernel.is_over_entries(n))
        self.lanes = self.body.lane_sinks(by_features)

    @contextmanager
    def function(self, name: str) -> Iterator[None]:
        parameters = "const idx_call *call, int64_t part, int64_t parts"
        with self.body.scope(f"\nstatic void {self.layout.name}_{name}({parameters})"):
            self.layout.write_sizes(self.code)
            self.layout.write_buffers(self.code)
            if any(store.streamed for store in self.stores):
                self.code.line("const int streams = call->streams;")
            yield

    def measure_output(self) -> None:
        for store in filter(self.body.can_stream, self.kernel.stores):
            axes = [axis for axis in sorted(store.axes) if axis in store.coordinates]
            size = self.kernel.buffers[store.buffer].dtype.itemsize
            extents = "".join(f" * n{axis}" for axis in axes)
            self.code.line(f"idx_note_output(call, {store.buffer}, {size}{extents});")

    def row_work(self) -> str:
        """Roughly the instructions for one row or entry, which decides how threads share them."""
        nodes, vector = self.kernel.nodes, self.layout.vector
        inner = [node for node in nodes if vector is None or vector in node.axes]
        cost = 1 + sum(ELEMENTWISE[node.op].cost if node.op in ELEMENTWISE else 1 for node in inner)
        if not self.schedule.features:
            return str(cost)
        width = " * ".join(f"n{axis}" for axis in self.schedule.features)
        width = f"idx_min({width}, {self.schedule.tile})" if self.schedule.tile else width
        is_scalar = self.schedule.bundled or any(node.op == "check" for node in inner)
        return f"(4 + {cost} * idx_ceil_div({width}, {2 if is_scalar else LANES}))"

    def decode(self, row: str, axes: list[int]) -> None:
        """Define the positions of `axes`, from their row-major number."""
        extents = ["tiles" if axis == TILES else f"n{axis}" for axis in axes]
        for depth, axis in enumerate(axes):
            inside = " * ".join(extents[depth + 1 :])
            position = f"{row} / ({inside})" if inside else row
            position += f" % {extents[depth]}" if depth else ""
            if axis != TILES:
                self.body.define(axis, position)
                continue
            tile, extent = self.schedule.tile, f"n{self.layout.vector}"
            self.code.line(f"const int64_t start = {position} * {tile};")
            count = tile if self.schedule.bundled else f"idx_min({extent} - start, {tile})"
            self.code.line(f"const int64_t count = {count};")

    def tiles(self) -> list[int]:
        return [TILES] * (self.schedule.tile is not None)


class Map(Loops):
    def measure(self) -> None:
        self.code.line(f"call->work = rows * {self.row_work()};")
        self.measure_output()
        rows, checks = self.schedule.rows, (n for n in self.kernel.nodes if n.op == "check")
        if rows and any(self.layout.vector in n.axes and rows[-1] not in n.axes for n in checks):
            # Each task checks these indices again, so it should have many rows to use them on.
            self.code.line(
                f"call->most_tasks = call->threads * (1 + rows / call->threads / {ROWS_PER_CHECK});"
            )

    def run(self) -> None:
        code, body, rows = self.code, self.body, list(self.schedule.rows)
        sinks = self.lanes + self.stores
        body.hoist(sinks)
        code.line("const int64_t last = idx_share(rows, part + 1, parts);")
        header = "for (int64_t row = idx_share(rows, part, parts); row < last;"
        if not rows:
            with body.scope(f"{header} ++row)"):
                self.decode("row", self.tiles())
                body.run(sinks)
            return
        axis = rows.pop()
        with body.scope(f"{header})"):
            self.decode(f"row / n{axis}", rows + self.tiles())
            code.line(f"const int64_t from = row % n{axis};")
            code.line(f"const int64_t to = idx_min(n{axis}, from + last - row);")
            body.hoist(sinks)
            body.stage_checks(sinks)
            with body.scope(f"for (int64_t v{axis} = from; v{axis} < to; ++v{axis})", axis):
                later = f"idx_min(v{axis} + {self.schedule.look_ahead}, n{axis} - 1)"
                write_prefetches(body, {axis: later})
                body.run(sinks)
            code.line("row += to - from;")
