"""Writes a kernel's scalars, each in the outermost loop where it can stand, and its feature loops.

Node 7 is the variable `v7`, so an axis's position has the axis's number. In the vectorised loop
`l` counts from the start of the tile.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.schedule import LANES, LINE, static_width
from idxc.codegen.kernel import Node, Store
from idxc.codegen.text import Writer
from idxc.dialects.dtypes import BOOL, F32
from idxc.dialects.elementwise import ELEMENTWISE

# With more arithmetic than this, a loop that gathers is split so that the arithmetic vectorises.
MAX_SCALAR_COST = 4


@dataclass(frozen=True)
class Sink:
    """A statement that runs at each point of `axes`, once the nodes `needs` are known."""

    needs: tuple[int, ...]
    axes: frozenset[int]
    statement: str
    lanes_of: int | None = None  # the reduction whose lanes it adds to
    streamed: Store | None = None  # the store, if it writes whole runs that can bypass the caches


class Body:
    def __init__(self, code: Writer, layout: Layout) -> None:
        self.code, self.layout, self.kernel = code, layout, layout.kernel
        self.features = layout.schedule.features
        self.axes = self._variation()
        self.known: set[int] = set()
        self.arrays: dict[int, str] = {}  # nodes that are read back from where they were put

    def _variation(self) -> list[frozenset[int]]:
        """As the nodes say, except that a reduction varies along all that its variable does."""
        kernel, found = self.kernel, list[frozenset[int]]()
        for n, node in enumerate(kernel.nodes):
            axes = node.axes.union(*(found[m] for m in node.inputs))
            if node.op == "reduce" and not kernel.is_over_entries(n):
                axes = frozenset(range(node.number))
            elif node.op == "reduce":
                has_features = bool(axes & set(self.features))
                axes = frozenset(range(len(kernel.roles))) - {node.number}
                axes -= set() if has_features else set(self.features)
            found.append(axes)
        return found

    @contextmanager
    def scope(self, header: str = "", *axes: int) -> Iterator[None]:
        """A C block, in which the caller has defined the positions of `axes`."""
        known, arrays = set(self.known), dict(self.arrays)
        with self.code.braces(header):
            self.known.update(axes)
            yield
        self.known, self.arrays = known, arrays

    def _missing(self, roots: Iterable[int]) -> list[int]:
        """The nodes still to be written for `roots`, in order."""
        found, pending = set[int](), list(roots)
        while pending:
            if (n := pending.pop()) not in found and n not in self.known:
                found.add(n)
                if n not in self.arrays and self.kernel.nodes[n].op != "reduce":
                    pending += self.kernel.nodes[n].inputs
        return sorted(found)

    def hoist(self, sinks: Iterable[Sink]) -> None:
        """Write whatever the sinks need that can be known here."""
        self.define_ready(n for sink in sinks for n in sink.needs)

    def define_ready(self, roots: Iterable[int]) -> None:
        for n in self._missing(roots):
            node = self.kernel.nodes[n]
            if not self.axes[n] <= self.known or node.op == "axis":
                continue
            if n in self.arrays:
                self.define(n, self.arrays[n])
            elif node.op != "reduce" and self.known.issuperset(node.inputs):
                self._compute(n)

    def define(self, n: int, text: str) -> None:
        # A byte among floats would stop the loop from vectorising; a _Bool becomes a mask.
        dtype = self.kernel.nodes[n].dtype
        self.code.line(f"const {'_Bool' if dtype == BOOL else C_TYPES[dtype]} v{n} = {text};")
        self.known.add(n)

    def _compute(self, n: int) -> None:
        node = self.kernel.nodes[n]
        arguments = [f"v{m}" for m in node.arguments]
        if node.op == "size":
            text = f"n{node.number}"
        elif node.op == "segment_size":
            text = "end - begin"
        elif node.op == "load":
            text = f"b{node.number}[{self.layout.offset(node.number, arguments)}]"
        elif node.op == "cast" and self.kernel.nodes[node.arguments[0]].dtype == BOOL:
            one = c_family.cast("1.0f", F32, node.dtype)
            text = f"{arguments[0]} ? {one} : 0"
        elif (power := self._whole_power(node)) is not None:
            text = f"idx_whole_pow_f32({arguments[0]}, {power})"
        elif node.op == "check":
            index, bound = arguments
            text = f"{index} + ({index} < 0 ? {bound} : 0)" if node.text else index
        else:
            dtypes = [self.kernel.nodes[m].dtype for m in node.arguments]
            text = c_family.expression(node, arguments, dtypes)
        self.define(n, text if node.guard is None else f"v{node.guard} ? {text} : 0")
        if node.op == "check":
            guard = "" if node.guard is None else f"v{node.guard} && "
            with self.code.braces(f"if (IDX_RARELY({guard}(uint64_t)v{n} >= (uint64_t){bound}))"):
                self.code.line(f"idx_fail(call, {node.number}, {index}, {bound});", "return;")

    def _whole_power(self, node: Node) -> int | None:
        if node.op != "pow" or node.dtype != F32:
            return None
        power = self.kernel.nodes[node.arguments[1]]
        is_whole = power.op == "constant" and power.value in range(-63, 64)
        return int(power.value) if is_whole else None

    def store(self, store: Store) -> Sink:
        needs = (*store.coordinates, store.value)
        offset = self.layout.offset(store.buffer, [f"v{n}" for n in store.coordinates])
        axes = store.axes.union(*(self.axes[n] for n in needs))
        if self.can_stream(store):
            return Sink(
                needs,
                axes,
                f"to{store.buffer}[l * step{store.buffer}] = v{store.value};",
                streamed=store,
            )
        # A bundle's repeats of the last row must not be stored: a result may replace its input.
        guard = f"if (start + l < n{self.layout.vector}) " * self.layout.schedule.bundled
        return Sink(needs, axes, f"{guard}b{store.buffer}[{offset}] = v{store.value};")

    def can_stream(self, store: Store) -> bool:
        if not self.features or self.layout.schedule.bundled:
            return False
        vector, at = self.features[-1], store.coordinates
        size = (self.kernel.widths[vector] or LINE) * self.kernel.buffers[
            store.buffer
        ].dtype.itemsize
        is_run = at[-1:] == (vector,) and not any(vector in self.axes[n] for n in at[:-1])
        fills_lines = size % LINE == 0 or size >= 16 * LINE
        return is_run and (fills_lines or self.layout.schedule.tile is not None)

    @contextmanager
    def _streaming(self, sinks: Sequence[Sink], start: str, count: str) -> Iterator[None]:
        """When a launch writes more than the caches hold, each run is made in a small buffer and
        then written past them, which saves reading the old contents.
        """
        stores = [sink.streamed for sink in sinks if sink.streamed]
        room = self.layout.schedule.tile or static_width(self.kernel, self.layout.schedule)
        for store in stores:
            b, ctype = store.buffer, C_TYPES[self.kernel.buffers[store.buffer].dtype]
            offset = self.layout.offset(b, [*(f"v{n}" for n in store.coordinates[:-1]), start])
            self.code.line(
                f"_Alignas(64) {ctype} run{b}[{room}];",
                f"const int64_t step{b} = s{b}_{len(store.coordinates) - 1};",
                f"{ctype} *const row{b} = b{b} + {offset};",
                f"{ctype} *const to{b} = streams && step{b} == 1 ? run{b} : row{b};",
            )
        yield
        for b in (store.buffer for store in stores):
            self.code.line(
                f"if (to{b} == run{b}) idx_stream(row{b}, run{b}, {count} * sizeof *run{b});"
            )

    def accumulation(self, n: int, variable: str, in_lanes: bool = False) -> Sink:
        """One step of the reduction `n`. A product is added with a single rounding."""
        node = self.kernel.nodes[n]
        term = self.kernel.nodes[node.arguments[0]]
        if node.text == "add" and term.op == "mul" and node.dtype.is_float:
            needs = term.arguments
            step = f"idx_fma_{node.dtype.name}(v{needs[0]}, v{needs[1]}, {variable})"
        else:
            needs = node.arguments
            step = c_family.combine(node.text, node.dtype, variable, f"v{needs[0]}")
        reduced = range(node.number, len(self.kernel.roles) if in_lanes else node.number + 1)
        axes = self.axes[n].union(reduced)
        return Sink(needs, axes, f"{variable} = {step};", n if in_lanes else None)

    def lane_sinks(self, reductions: Iterable[int]) -> list[Sink]:
        return [self.accumulation(n, f"lanes{n}[lane]", in_lanes=True) for n in reductions]

    def identity(self, n: int) -> str:
        node = self.kernel.nodes[n]
        return c_family.literal(node.dtype.identity(node.text), node.dtype)

    def feature_position(self) -> str:
        """The place of the current features in a row's array."""
        position = "l"
        for depth, axis in enumerate(self.features[:-1]):
            inside = " * ".join(f"n{inner}" for inner in self.features[depth + 1 :])
            position = f"v{axis} * {inside} + {position}"
        return position

    def run(self, sinks: Sequence[Sink], depth: int = 0) -> None:
        """Write the sinks, within loops over the feature axes from `depth` on."""
        self.hoist(sinks)
        inner = [sink for sink in sinks if sink.axes & set(self.features[depth:])]
        if inner:
            axis = self.features[depth]
            starting = [
                sink.lanes_of
                for sink in inner
                if sink.lanes_of is not None and self.kernel.nodes[sink.lanes_of].number == axis
            ]
            self.start_lanes(starting)
            if axis != self.features[-1]:
                with self.scope(f"for (int64_t v{axis} = 0; v{axis} < n{axis}; ++v{axis})", axis):
                    self.run(inner, depth + 1)
            else:
                self.vector_loop(inner, *self.tile())
            for n in starting:
                self.define(n, self.fold_lanes(n))
            self.hoist(sinks)
        self.code.line(*(sink.statement for sink in sinks if sink not in inner))

    def tile(self) -> tuple[str, str]:
        """Where the vectorised feature loop starts, and how long it is."""
        return ("start", "count") if self.layout.schedule.tile else ("0", f"n{self.features[-1]}")

    def _position(self, start: str) -> str:
        """A bundle is always full: past the end it repeats the last row."""
        if self.layout.schedule.bundled:
            return f"idx_min({start} + l, n{self.layout.vector} - 1)"
        return "l" if start == "0" else f"{start} + l"

    def _lane_count(self) -> int:
        width = self.kernel.widths[self.features[-1]] if self.features else None
        return LANES if width is None else min(LANES, 1 << (width - 1).bit_length())

    def _simd(self, variable: str, count: object) -> str:
        return f"#pragma omp simd\nfor (int64_t {variable} = 0; {variable} < {count}; ++{variable})"

    def start_lanes(self, reductions: Iterable[int]) -> None:
        for n in reductions:
            count = self._lane_count()
            self.code.line(f"_Alignas(64) {C_TYPES[self.kernel.nodes[n].dtype]} lanes{n}[{count}];")
            self.code.line(f"{self._simd('lane', count)} lanes{n}[lane] = {self.identity(n)};")

    def fold_lanes(self, n: int) -> str:
        """Combine the upper half of the lanes into the lower, until one is left."""
        node, source, count = self.kernel.nodes[n], f"lanes{n}", self._lane_count()
        while count := count // 2:
            half = f"lanes{n}_{count}"
            step = c_family.combine(
                node.text, node.dtype, f"{source}[lane]", f"{source}[lane + {count}]"
            )
            self.code.line(f"{C_TYPES[node.dtype]} {half}[{count}];")
            self.code.line(f"{self._simd('lane', count)} {half}[lane] = {step};")
            source = half
        return f"{source}[0]"

    def _checks(self, sinks: Iterable[Sink]) -> list[int]:
        missing = self._missing(n for sink in sinks for n in sink.needs)
        return [n for n in missing if self.kernel.nodes[n].op == "check" and n not in self.arrays]

    def stage_checks(self, sinks: Iterable[Sink]) -> None:
        """Check a tile's indices here, once, for all the rows that will use them."""
        if len(self.features) == 1:
            bound = self.known | set(self.features)
            self._stage([n for n in self._checks(sinks) if self.axes[n] <= bound], *self.tile())

    def _stage(self, nodes: Sequence[int], start: str, count: str) -> None:
        if not nodes:
            return
        vector, schedule = self.layout.vector, self.layout.schedule
        assert vector is not None
        room = static_width(self.kernel, schedule) if self.features else schedule.chunk
        for n in nodes:
            self.code.line(f"{C_TYPES[self.kernel.nodes[n].dtype]} staged{n}[{room}];")
        with self.scope(f"for (int64_t l = 0; l < {count}; ++l)"):
            self.define(vector, self._position(start))
            self.define_ready(nodes)
            self.code.line(*(f"staged{n}[l] = v{n};" for n in nodes))
        self.arrays.update({n: f"staged{n}[l]" for n in nodes})

    def _stage_gathers(self, sinks: Sequence[Sink], start: str, count: str) -> None:
        nodes, needs = self.kernel.nodes, [n for sink in sinks for n in sink.needs]
        missing, gathered = self._missing(needs), set(self._checks(sinks))
        if not gathered or self._cost(missing) <= MAX_SCALAR_COST:
            return
        indexed = set(gathered)
        for n in missing:
            if indexed.intersection(nodes[n].inputs):
                indexed.add(n)
                gathered.update([n] if nodes[n].op == "load" else [])
        if any(nodes[n].op == "reduce" for n in self.kernel.dependencies(gathered)):
            return
        outer, self.arrays = self.arrays, {**self.arrays, **dict.fromkeys(gathered, "")}
        wanted = [n for n in self._missing(needs) if n in gathered]
        self.arrays = outer
        self._stage(wanted, start, count)

    def _only_gathers(self, sinks: Sequence[Sink]) -> bool:
        """Building a vector from scattered elements costs more than moving them one by one."""
        missing = self._missing(n for sink in sinks for n in sink.needs)
        is_staged = any(self.kernel.nodes[n].op == "check" for n in missing)
        return is_staged and self._cost(missing) <= MAX_SCALAR_COST

    def _cost(self, nodes: Iterable[int]) -> int:
        functions = (self.kernel.nodes[n].op for n in nodes)
        return sum(ELEMENTWISE[function].cost for function in functions if function in ELEMENTWISE)

    def vector_loop(self, sinks: Sequence[Sink], start: str, count: str) -> None:
        vector = self.layout.vector
        assert vector is not None

        def loop(variable: str, length: object, place: str = "") -> None:
            header = self._simd(variable, length)
            # A loop that can fail part-way cannot be a vector loop, a bundle is too strided to
            # gain by one, and the shortest loops are better unrolled.
            is_short = (self.kernel.widths[vector] or LANES) < 4 and not self.layout.schedule.merged
            is_scalar = self._checks(sinks) or self.layout.schedule.bundled or is_short
            if is_scalar:
                header = header.split("\n")[1]
            elif self._only_gathers(sinks):
                header = header.replace("omp simd", "GCC unroll 4")
            with self.scope(header):
                self.code.line(*[f"const int64_t l = {place} + lane;"] * bool(place))
                self.define(vector, self._position(start))
                self.hoist(sinks)
                self.code.line(*(sink.statement for sink in sinks))

        with self.scope(), self._streaming(sinks, start, count):
            self._stage_gathers(sinks, start, count)
            if all(sink.lanes_of is None for sink in sinks):
                loop("l", count)
                return
            width = self.kernel.widths[vector]
            whole = f"{count} / {LANES} * {LANES}"
            if width is None or width >= LANES:
                with self.scope(f"for (int64_t block = 0; block < {whole}; block += {LANES})"):
                    loop("lane", LANES, "block")
            if width is None or width % LANES:
                loop("lane", f"{count} % {LANES}", whole)
