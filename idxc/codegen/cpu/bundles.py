"""The loop skeletons for many rows that share an index along their last axis, as in `x[:, i]`.

A thread takes four rows at a time and turns them side by side, so that an entry moves one vector
and not four elements. Each function here is the quicker way to run a kernel when `suits` holds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.cells import allocate
from idxc.codegen.cpu.reduction import Reduction
from idxc.codegen.cpu.rows import Loops, Map

BUNDLE_BLOCK = 128
MIN_ENTRIES = 32
MAX_TABLE = 1 << 15  # elements in a row; four such rows stay in the second-level cache
_EACH_LANE = "#pragma omp simd\nfor (int64_t lane = 0; lane < IDX_BUNDLE; ++lane)"


class _Bundles:
    """`axes` count the rows. Along the last of them `start_row` is a bundle's first."""

    def __init__(self, loops: Loops, axes: Sequence[int]) -> None:
        self.loops, self.code, self.body = loops, loops.code, loops.body
        *self.leading, self.axis = axes
        self.along = f"idx_ceil_div(n{self.axis}, IDX_BUNDLE)"
        self.count = " * ".join([*(f"n{axis}" for axis in self.leading), self.along])

    def ctype(self, n: int) -> str:
        return C_TYPES[self.loops.kernel.nodes[n].dtype]

    def suits(self) -> str:
        return f"n{self.axis} > 2 && {self.count} >= call->threads"

    def measure(self) -> None:
        """Each task starts with a pass over the index, so there are few."""
        tasks = f"call->threads * (1 + {self.count} / call->threads / 16)"
        self.code.line(f"call->most_tasks = {tasks}, call->partial_bytes = 0;")

    @contextmanager
    def each_bundle(self) -> Iterator[None]:
        first, last = (f"idx_share({self.count}, part{more}, parts)" for more in ("", " + 1"))
        with self.body.scope(f"for (int64_t row = {first}, last = {last}; row < last; ++row)"):
            self.loops.decode(f"row / {self.along}", self.leading)
            self.code.line(f"const int64_t start_row = row % {self.along} * IDX_BUNDLE;")
            yield

    @contextmanager
    def each_row(self, padded: bool) -> Iterator[None]:
        """Padding repeats the last row, which may be read again but not stored again."""
        count = "IDX_BUNDLE" if padded else f"idx_min(IDX_BUNDLE, n{self.axis} - start_row)"
        with self.body.scope(f"#pragma GCC unroll 1\nfor (int64_t j = 0; j < {count}; ++j)"):
            self.body.define(self.axis, f"idx_min(start_row + j, n{self.axis} - 1)")
            yield

    @contextmanager
    def each_block(self, extent: str) -> Iterator[None]:
        with self.body.scope(
            f"for (int64_t start = 0; start < {extent}; start += IDX_BUNDLE_BLOCK)"
        ):
            self.code.line(f"const int64_t count = idx_min({extent} - start, IDX_BUNDLE_BLOCK);")
            yield

    def declare_block(self, name: str, n: int) -> None:
        self.code.line(f"_Alignas(64) {self.ctype(n)} {name}{n}[IDX_BUNDLE][IDX_BUNDLE_BLOCK];")


class BundledGather(_Bundles):
    """Applies if `loads` is not empty."""

    def __init__(self, loops: Map) -> None:
        super().__init__(loops, loops.schedule.rows)
        self.sinks = loops.stores
        self.loads: dict[int, int] = {}  # each with the dimension that it gathers along
        nodes, vector = loops.kernel.nodes, loops.layout.vector
        if (loops.kernel.widths[-1] or MIN_ENTRIES) >= MIN_ENTRIES:
            self.loads = dict(filter(None, map(self._gathered, range(len(nodes)))))
        covered = {nodes[n].arguments[dimension] for n, dimension in self.loads.items()}
        checks = {n for n, node in enumerate(nodes) if node.op == "check" and vector in node.axes}
        if checks != covered:
            self.loads = {}

    def _gathered(self, n: int) -> tuple[int, int] | None:
        nodes, vector = self.loops.kernel.nodes, self.loops.layout.vector
        load = nodes[n]
        if load.op != "load" or load.guard is not None or self.axis not in load.axes:
            return None
        moving = [d for d, at in enumerate(load.arguments) if vector in nodes[at].axes]
        index = nodes[load.arguments[moving[0]]] if len(moving) == 1 else None
        is_shared = index and index.op == "check" and index.guard is None and index.axes == {vector}
        return (n, moving[0]) if is_shared and load.dtype.itemsize == 4 else None

    def _index(self, n: int) -> int:
        return self.loops.kernel.nodes[n].arguments[self.loads[n]]

    def _bound(self, n: int) -> str:
        nodes = self.loops.kernel.nodes
        return f"n{nodes[nodes[self._index(n)].arguments[1]].number}"

    def suits(self) -> str:
        """A row is read whole, so much of it must be wanted."""
        layout = self.loops.layout
        tests = [super().suits(), f"n{layout.vector} >= {MIN_ENTRIES}"]
        for n, dimension in self.loads.items():
            stride = layout.stride(self.loops.kernel.nodes[n].number, dimension)
            most = f"idx_min(2 * n{layout.vector}, {MAX_TABLE})"
            tests.append(f"{stride} == 1 && {self._bound(n)} <= {most}")
        return " && ".join(tests)

    def run(self) -> None:
        code, body, layout = self.code, self.body, self.loops.layout
        assert layout.vector is not None
        entries = f"n{layout.vector}"
        body.hoist(self.sinks)
        for index in dict.fromkeys(map(self._index, self.loads)):
            allocate(code, f"keys{index}", "int32_t", entries)
            with body.scope(f"for (int64_t e = 0; e < {entries}; ++e)"):
                body.define(layout.vector, "e")
                body.define_ready([index])
                code.line(f"keys{index}[e] = (int32_t)v{index};")
        for n in self.loads:
            allocate(code, f"table{n}", self.ctype(n), f"{self._bound(n)} * IDX_BUNDLE")
        with self.each_bundle():
            body.hoist(self.sinks)
            for n in self.loads:
                self._zip_table(n)
            with self.each_block(entries):
                for n in self.loads:
                    self.declare_block("got", n)
                    keys = f"keys{self._index(n)}"
                    code.line(f"idx_unzip(got{n}, table{n}, {keys} + start, count, 4);")
                    body.arrays.update({n: f"got{n}[j][l]", self._index(n): f"{keys}[start + l]"})
                with self.each_row(padded=False):
                    body.run(self.sinks)

    def _zip_table(self, n: int) -> None:
        load, index = self.loops.kernel.nodes[n], self._index(n)
        self.code.line(f"const void *rows{n}[IDX_BUNDLE];")
        with self.each_row(padded=True):
            self.body.define_ready(at for at in load.arguments if at != index)
            at = ["0" if m == index else f"v{m}" for m in load.arguments]
            self.code.line(
                f"rows{n}[j] = b{load.number} + {self.loops.layout.offset(load.number, at)};"
            )
        self.code.line(f"idx_zip(table{n}, rows{n}, {self._bound(n)}, 4);")


class BundledScatter(_Bundles):
    """Adds the entries up in their own order, to the sorted schedule's bits."""

    def __init__(self, loops: Reduction) -> None:
        super().__init__(loops, loops.kernel.axes_of("outer"))
        self.reduction = loops
        self.steps = [
            self.body.accumulation(n, f"sum{n}[k * IDX_BUNDLE + lane]") for n in loops.sums
        ]

    def run(self) -> None:
        code, body, loops = self.code, self.body, self.reduction
        allocate(code, "cell", "idx_position", loops.entries)
        sizes = f"{loops.entries}, {loops.segments}, {loops.chunk}"
        code.line(
            f"const int64_t cells = idx_number_cells(call->plan, {sizes}, cell);",
            "const idx_position *order = (const idx_position *)call->plan->order;",
            f"const idx_position *keys = order - {loops.entries};",
            "const idx_position *offsets = (const idx_position *)call->plan->offsets;",
        )
        for n in loops.sums:
            allocate(code, f"sum{n}", self.ctype(n), "cells * IDX_BUNDLE")
        with self.each_bundle():
            body.hoist(self.steps + loops.epilogue)
            for n in loops.sums:
                with code.braces("for (int64_t k = 0; k < cells * IDX_BUNDLE; ++k)"):
                    code.line(f"sum{n}[k] = {body.identity(n)};")
            with self.each_block(loops.entries):
                self._add_block()
            self._combine_chunks()
            with self.each_block(loops.segments):
                self._deliver_block()

    def _each_position(self, needs: Sequence[int]) -> str:
        is_scalar = any(
            self.loops.kernel.nodes[n].op == "check" for n in self.loops.kernel.dependencies(needs)
        )
        return "#pragma omp simd\n" * (not is_scalar) + "for (int64_t l = 0; l < count; ++l)"

    def _add_block(self) -> None:
        code, body, loops = self.code, self.body, self.reduction
        assert loops.segment is not None
        terms = sorted({n for step in self.steps for n in step.needs} - body.known)
        for n in terms:
            self.declare_block("terms", n)
            self.declare_block("zipped", n)
        with self.each_row(padded=True):
            body.hoist(self.steps)
            with body.scope(self._each_position(terms)):
                key = "keys[start + l]"
                body.define(loops.segment, f"{key} + ({key} < 0 ? {loops.segments} : 0)")
                body.define(loops.entry, "start + l")
                body.hoist(self.steps)
                code.line(*(f"terms{n}[j][l] = v{n};" for n in terms))
        for n in terms:
            rows = ", ".join(f"terms{n}[{j}]" for j in range(4))
            code.line(f"idx_zip(zipped{n}, (const void *[]){{{rows}}}, count, sizeof **terms{n});")
        with body.scope("#pragma GCC unroll 4\nfor (int64_t l = 0; l < count; ++l)"):
            code.line("const int64_t k = cell[start + l];")
            with body.scope(_EACH_LANE):
                for n in terms:
                    body.define(n, f"(({self.ctype(n)} *)zipped{n})[l * IDX_BUNDLE + lane]")
                code.line(*(step.statement for step in self.steps))

    def _combine_chunks(self) -> None:
        code, loops = self.code, self.reduction
        with code.braces(f"for (int64_t s = 0, k = {loops.segments}; k < cells; ++s)"):
            code.line("const int64_t size = offsets[s + 1] - offsets[s];")
            chunks = f"size > {loops.chunk} && done < size; done += {loops.chunk}, ++k"
            with code.braces(f"for (int64_t done = 0; {chunks})"), code.braces(_EACH_LANE):
                for n in loops.sums:
                    node = loops.kernel.nodes[n]
                    total, part = (f"sum{n}[{cell} * IDX_BUNDLE + lane]" for cell in "sk")
                    code.line(f"{total} = {c_family.combine(node.text, node.dtype, total, part)};")

    def _deliver_block(self) -> None:
        code, body, loops = self.code, self.body, self.reduction
        assert loops.segment is not None
        for n in loops.sums:
            self.declare_block("totals", n)
            code.line(
                f"idx_unzip(totals{n}, sum{n} + start * IDX_BUNDLE, 0, count, sizeof *sum{n});"
            )
        with self.each_row(padded=False):
            body.hoist(loops.epilogue)
            with body.scope(
                self._each_position([n for sink in loops.epilogue for n in sink.needs])
            ):
                body.define(loops.segment, "start + l")
                code.line("const int64_t begin = offsets[start + l], end = offsets[start + l + 1];")
                body.arrays.update({n: f"totals{n}[j][l]" for n in loops.sums})
                body.run(loops.epilogue)
