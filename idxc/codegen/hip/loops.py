"""The three loop skeletons: a map, a reduction over entries, and that reduction's fix-up."""

from __future__ import annotations

from collections.abc import Sequence

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.hip.schedule import THREADS, Part, Runs, Team, roots_of
from idxc.codegen.hip.scope import Scope, Value
from idxc.codegen.kernel import Fused, Store

_THREAD = "i64 thread = idx_thread({});"


def _digits(scope: Scope, axis: int) -> str:
    """How many threads an axis is spread over."""
    width = scope.fused.widths[axis]
    if axis != scope.vector_axis:
        return scope.arguments.extent(axis)
    return f"({scope.arguments.extent(axis)} + V - 1) / V" if width is None else f"{width} / V"


def _take(scope: Scope, number: str, base: str, is_last: bool, guard: bool = True) -> str:
    """The next digit of `number`. The last needs no division, but ends the spare threads."""
    if not is_last:
        return f"idx_take({number}, {base})"
    if guard:
        scope.out.line(f"if ({number} >= {base}) return;")
    return number


def _spread(scope: Scope, number: str, axes: Sequence[int], guard: bool) -> None:
    """Read the position along each of `axes` from the digits of `number`."""
    for axis in reversed(axes):
        digit = _take(scope, number, _digits(scope, axis), axis == axes[0], guard)
        if scope.fused.roles[axis] == "entry" and scope.fused.has_plan:
            plan, segment = scope.arguments.plan(), scope.axis_name(axis - 1)
            scope.out.line(f"const i64 position = {digit};")
            scope.bind_axis(axis - 1, f"idx_plan_at({plan}.keys, position)")
            scope.out.line(f"if ({segment} >= {plan}.segments) return;  // its index was bad")
            digit = f"idx_plan_at({plan}.order, position)"
        scope.bind_axis(axis, digit)


def _spread_team(scope: Scope, team: Team, vector: str) -> None:
    """Place a lane at one of the row's vectors. Spare lanes stay, masked, for the shuffles."""
    scope.out.line(f"i64 vector = {vector};")
    if team.vectors != team.lanes * team.steps:
        scope.limit(team.axes, "in_row", "", f"vector < {team.vectors}")
    _spread(scope, "vector", team.axes, guard=False)


def spread_axes(fused: Fused, part: Part) -> list[int]:
    """The axes that give a digit of the thread's number, apart from a team's and a run's."""
    taken = set(part.team.axes if part.team else ())
    if part.runs or not set(fused.axes_of("entry")).isdisjoint(part.axes):
        taken.update(fused.axes_of("segment"))
    return [axis for axis in part.axes if axis not in taken]


def write_map(scope: Scope) -> None:
    out, part, team = scope.out, scope.part, scope.part.team
    out.line(_THREAD.format("block"))
    if team:
        out.line(f"const int lane = idx_take(thread, {team.lanes});")
    if not (axes := spread_axes(scope.fused, part)):
        out.line("if (thread) return;")
    _spread(scope, "thread", axes, guard=True)
    inside = [store for store in part.stores if team and not store.axes.isdisjoint(team.axes)]
    if team:
        operands = [n for reduction in team.reductions for n in scope.operands_of(reduction)]
        scope.compute([*operands, *roots_of(inside)], except_along=team.axes)
        totals = {n: scope.start(n, "") for n in team.reductions}
        out.line("#pragma unroll 4")
        with out.braces(f"for (int step = 0; step < {team.steps}; ++step)"):
            body = scope.inner()
            _spread_team(body, team, f"step * {team.lanes} + lane")
            for n, total in totals.items():
                body.accumulate(n, total, team.axes)
            body.compute(roots_of(inside))
            for store in inside:
                body.store(store)
        for n, total in totals.items():
            scope.fold(n, total, "idx_fold", str(team.lanes))
        scope.values.update(totals)
        out.line("if (lane) return;")
    _write_stores(scope, [store for store in part.stores if store not in inside])


def _write_stores(scope: Scope, stores: Sequence[Store]) -> None:
    scope.compute(roots_of(stores))  # all loads before any store
    for store in stores:
        scope.store(store)


def _early_loads(fused: Fused, stores: Sequence[Store]) -> list[int]:
    """The loads of these stores that wait for no reduction."""
    loads = (n for n in fused.dependencies(roots_of(stores)) if fused.nodes[n].op == "load")
    return [n for n in loads if set(fused.reductions).isdisjoint(fused.dependencies([n]))]


def partial_fields(fused: Fused, part: Part) -> list[tuple[int, int]]:
    """Each entry reduction with its length, largest first, so that a `Partial` has no holes."""
    assert part.runs
    lengths = {
        n: part.vector if part.vector_axis in fused.nodes[n].axes else 1
        for n in part.runs.reductions
    }
    return sorted(
        lengths.items(), key=lambda field: -field[1] * fused.nodes[field[0]].dtype.itemsize
    )


def partial_bytes(fused: Fused, part: Part) -> int:
    sizes = [length * fused.nodes[n].dtype.itemsize for n, length in partial_fields(fused, part)]
    alignment = min(16, sizes[0])
    return -(-sum(sizes) // alignment) * alignment


class Reduction:
    """A part that reduces over entries. A thread's number has the digits row (the outer axes),
    item (a segment, a window or a chunk), column (the features) and strand, slowest first.
    """

    def __init__(self, scope: Scope, runs: Runs) -> None:
        fused = scope.fused
        self.scope, self.runs, self.out, self.is_planned = scope, runs, scope.out, fused.has_plan
        [self.entry] = fused.axes_of("entry")
        axes = spread_axes(fused, scope.part)
        self.outer = [axis for axis in axes if fused.roles[axis] == "outer"]
        self.features = [axis for axis in axes if fused.roles[axis] == "feature"]
        self.per_entry = [store for store in scope.part.stores if self.entry in store.axes]
        self.per_row = [store for store in scope.part.stores if self.entry not in store.axes]
        self.lengths = dict(partial_fields(fused, scope.part))

    def write_main(self) -> None:
        scope, out, arguments = self.scope, self.out, self.scope.arguments
        self._write_layout()
        if self.is_planned:
            split = arguments.derived("split")
            out.line(f"const bool is_window = block < {split};  // hot chunks go first")
            out.line(_THREAD.format(f"is_window ? block : block - {split}"))
            hot, short = "idx_hot_chunk(plan, item, CHUNK)", "idx_short_segment(plan, item, CHUNK)"
            items = f"(is_window ? slots : {arguments.plan()}.segments)"
            self._write_place(items, f"is_window ? {hot} : {short}")
        else:
            out.line(_THREAD.format("block"))
            if self.runs.has_strands:
                out.line(f"const int strand = idx_take(thread, {arguments.derived('strands')});")
            self._write_place("slots", "idx_chunk_of(whole, item, CHUNK)")

        totals = self._write_entries()
        if self.runs.has_strands:
            for n, total in totals.items():
                scope.fold(n, total, "idx_fold", "strands")
            out.line("if (strand) return;")
        with out.braces("if (run.chunks > 1)"):
            for n, total in totals.items():
                function = "idx_write_pack" if total.dims else "idx_write"
                out.line(f"{function}(partials->x{n}.item, {total.name});")
            out.line("return;")
        scope.values.update(totals)
        _write_stores(scope, self.per_row)

    def write_fix_up(self) -> None:
        scope, out, arguments = self.scope, self.out, self.scope.arguments
        lanes = self.runs.fix_up_lanes
        self._write_layout()
        if self.is_planned:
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
        self._write_place(items, run)

        totals = {n: scope.start(n, "v" * (self.lengths[n] > 1)) for n in self.runs.reductions}
        ordered = [n for n in totals if scope.fused.nodes[n].text == "last"]
        for n in ordered:
            out.line(f"{totals[n].name} = {self._read_partial(n, '(run.chunks - 1)')};")
        if combined := {n: total for n, total in totals.items() if n not in ordered}:
            self._write_partial_loop(combined)
            how = ("idx_fold_block",) if lanes == THREADS else ("idx_fold", str(lanes))
            with out.braces("if (is_team)"):
                for n, total in combined.items():
                    scope.fold(n, total, *how)
        out.line("if (strand) return;")
        scope.values.update(totals)
        _write_stores(scope, self.per_row)

    def _write_layout(self) -> None:
        scope, out, team = self.scope, self.out, self.scope.part.team
        fused, entries = scope.fused, scope.arguments.extent(self.entry)
        fields = (
            f"Pack<{C_TYPES[fused.nodes[n].dtype]}, {length}> x{n};"
            for n, length in self.lengths.items()
        )
        out.line(f"struct Partial {{ {' '.join(fields)} }};")
        size = partial_bytes(fused, scope.part)
        out.line(f'static_assert(sizeof(Partial) == {size}, "the host allots this much");')
        out.line(f"constexpr i64 CHUNK = {self.runs.chunk};")
        factors = [f"({_digits(scope, axis)})" for axis in self.features]
        factors += [str(team.lanes)] if team else []
        out.line(f"const i64 columns = {' * '.join(factors) or 1};")
        if self.is_planned:
            out.line(f"const i64 slots = (uint64_t){entries} / CHUNK;")
        else:
            out.line(f"const Run whole = idx_whole(0, 0, {entries}, CHUNK);")
            out.line("const i64 slots = whole.chunks;")

    def _write_place(self, items: str, run: str) -> None:
        """Find the thread's run, its slot among the partial results, and its coordinates."""
        scope, out, team = self.scope, self.out, self.scope.part.team
        out.line("i64 column = idx_take(thread, columns);")
        out.line(
            f"[[maybe_unused]] const i64 item = {_take(scope, 'thread', items, not self.outer)};"
        )
        out.line(f"const i64 row = {'thread' if self.outer else 0};")
        _spread(scope, "thread", self.outer, guard=True)
        out.line(f"const Run run = {run};")
        if self.is_planned:
            out.line("if (!run.chunks) return;")
            scope.bind_axis(self.entry - 1, "run.segment")
        scratch = f"(Partial*)(header[IDX_SCRATCH] + {scope.arguments.derived('scratch')})"
        out.line("const i64 slot = row * slots + (uint64_t)run.begin / CHUNK;")
        out.line(f"Partial* const partials = {scratch} + slot * columns + column;")
        if team:
            _spread_team(scope, team, f"idx_take(column, {team.lanes})")
        _spread(scope, "column", self.features, guard=False)

    def _write_entries(self) -> dict[int, Value]:
        """The loop over a run. It gives each entry reduction's value over that run."""
        scope, out, entry, team = self.scope, self.out, self.entry, self.scope.part.team
        is_vector = scope.vector_axis == entry
        totals = {
            n: scope.start(n, "v", f"x{n}_parts")
            if is_vector
            else scope.start(n, "v" * (self.lengths[n] > 1))
            for n in self.runs.reductions
        }
        in_team = team.reductions if team else ()
        operands = [n for reduction in (*totals, *in_team) for n in scope.operands_of(reduction)]
        operands += _early_loads(scope.fused, self.per_entry)
        first, step = "0", " * V" * is_vector
        if self.runs.has_strands:
            first, step = f"strand{step}", f" * strands{step}"
        with out.braces("if (run.begin < run.end)"):
            around = scope.inner()
            around.compute(operands, except_along=[entry])
            out.line("const int length = run.end - run.begin;", "#pragma unroll 1")
            with out.braces(f"for (int at = {first}; at < length; at += U{step})"):
                body, dims = around.inner(), "u" + "v" * is_vector
                position = f"at + u{step}{' + v' * is_vector}"
                live = body.limit([entry], "in_run", dims, f"{position} < length")
                position = f"run.begin + {position}"
                if self.is_planned:
                    position = f"idx_plan_at(plan.order, {position}, {live})"
                else:
                    position = f"idx_number({position})"
                body.values[entry] = body.define(body.axis_name(entry), "i64", dims, position)
                body.compute(operands)
                for n, total in totals.items():
                    body.accumulate(n, total, [entry])
                for n in in_team:
                    assert team
                    total = body.start(n, body.dims_along(scope.fused.nodes[n].axes))
                    body.accumulate(n, total, team.axes)
                    body.fold(n, total, "idx_fold", str(team.lanes))
                    body.values[n] = total
                _write_stores(body, self.per_entry)
        for n, parts in totals.items() if is_vector else ():
            totals[n] = scope.start(n, "")
            scope.each("v", f"x{n} = {scope.combined(n, totals[n], parts)};")
        return totals

    def _read_partial(self, n: int, chunk: str) -> str:
        function = "idx_read_pack<V>" if self.lengths[n] > 1 else "idx_read"
        return f"{function}(partials[{chunk} * columns].x{n}.item)"

    def _write_partial_loop(self, totals: dict[int, Value]) -> None:
        scope, out = self.scope, self.out
        out.line("const int chunks = run.chunks;", "#pragma unroll 1")
        with out.braces("for (int at = strand; at < chunks; at += U * strands)"):
            live = scope.define("in_run", "bool", "u", "at + u * strands < chunks")
            chunk = scope.define("chunk", "uint32_t", "u", f"{live} ? at + u * strands : at")
            for n, total in totals.items():
                kind = C_TYPES[scope.fused.nodes[n].dtype]
                partial = scope.declare(f"x{n}_partial", kind, "u" + total.dims)
                scope.each("u", f"{partial.whole} = {self._read_partial(n, str(chunk))};")
                update = f"{total} = {scope.combined(n, total, partial)};"
                scope.each(partial.dims, f"if ({live}) {update}")
