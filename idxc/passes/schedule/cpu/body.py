"""Writes feature loops, and puts each scalar in the outermost loop where it can stand."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.functions import FUNCTIONS
from idxc.errors import UnsupportedError
from idxc.passes.schedule.cpu import pieces
from idxc.passes.schedule.cpu.choices import LANES, LINE, RUN, CpuTiling
from idxc.passes.schedule.shared.kernel import Fused, Node, Store
from idxc.passes.schedule.shared.nest import Nest

# With more arithmetic than this, a loop that gathers is split so that the arithmetic vectorises.
MAX_SCALAR_COST = 4
# A core overlaps few iterations of a loop that holds several long chains, such as `log1p(exp(x))`.
# So each gets a loop of its own, if a row is long enough to fill it.
MIN_SPLIT_WIDTH, MAX_SPLITS, MAX_REPEATED_COST = 32, 12, 2
# An axis is cut into pieces only if those of the last one fill a vector on average, and if what
# they share, which is written for each, leaves the code within this factor.
MIN_PIECE_WIDTH, MAX_GROWTH = 8, 4


@dataclass(frozen=True, eq=False)
class Step:
    """An op that runs at each point of `axes`, once the nodes `needs` are known."""

    needs: tuple[int, ...]
    axes: frozenset[int]
    write: Callable[[], None]
    lanes_of: int | None = None  # the reduction whose lanes it adds to


def needs_of(steps: Iterable[Step]) -> list[int]:
    return [n for step in steps for n in step.needs]


class Body(Nest):
    def __init__(self, fused: Fused, tiling: CpuTiling) -> None:
        super().__init__(fused)
        self.entry = next(iter(fused.axes_of("entry")), None)
        self.sums = [n for n in fused.reductions if fused.is_over_entries(n)]
        self.accumulators: dict[int, SSAValue] = {}  # the latest of each reduction
        self.piece: range | None = None  # of the last feature axis
        self.follow(tiling)

    def follow(self, tiling: CpuTiling) -> None:
        """Switch to the tiling of the stage that is written next."""
        self.tiling, self.features = tiling, tiling.features
        dense_entry = None if "segment" in self.fused.roles else self.entry
        self.vector = tiling.features[-1] if tiling.features else dense_entry
        self.axes = self._variation()
        self.stores = list(map(self._store_step, self.fused.stores))
        self.epilogue = [step for step in self.stores if self.entry not in step.axes]
        by_features = (n for n in self.fused.reductions if n not in self.sums)
        self.lanes = [self.accumulation(n, in_lanes=True) for n in by_features]

    def _variation(self) -> list[frozenset[int]]:
        """As the nodes say, except that a reduction varies along all that its variable does."""
        fused, found = self.fused, list[frozenset[int]]()
        for n, node in enumerate(fused.nodes):
            axes = node.axes.union(*(found[m] for m in node.inputs))
            if node.op == "reduce" and not fused.is_over_entries(n):
                axes = frozenset(range(node.number))
            elif node.op == "reduce":
                has_features = bool(axes & set(self.features))
                axes = frozenset(range(len(fused.roles))) - {node.number}
                axes -= set() if has_features else set(self.features)
            found.append(axes)
        return found

    def stage(
        self, kind: str = "main", when: str = "always", **choices: Any
    ) -> AbstractContextManager[Any]:
        inner = [node for node in self.nodes if self.vector is None or self.vector in node.axes]
        cost = 1 + sum(FUNCTIONS[node.op].cost if node.op in FUNCTIONS else 1 for node in inner)
        is_scalar = self.tiling.bundled or any(node.op == "check" for node in inner)
        step = (2 if is_scalar else LANES) if self.features else 1
        choices |= {"features": self.features, "cost": cost, "step": step}
        return self.scope(sched.StageOp, kind=kind, when=when, **choices)

    def parallel(self, axes: Sequence[int]) -> AbstractContextManager[Any]:
        """Shares `axes` among threads, with the tiles of the last feature axis if it has any."""
        tiles = {"tile": self.tiling.tile, "along": self.vector} if self.tiling.tile else {}
        return self.scope(sched.ParallelOp, axes=axes, repeats_last=self.tiling.bundled, **tiles)

    def missing(self, roots: Iterable[int], given: Iterable[int] = ()) -> list[int]:
        """The nodes still to be written for `roots`, in order. It does not look behind `given`."""
        found, pending, stops = set[int](), list(roots), {*self.arrays, *given}
        while pending:
            if (n := pending.pop()) not in found and n not in self.values:
                found.add(n)
                if n not in stops and self.nodes[n].op != "reduce":
                    pending += self.nodes[n].inputs
        return sorted(found)

    def hoist(self, steps: Iterable[Step]) -> None:
        self.compute_ready(needs_of(steps))

    def compute_ready(self, roots: Iterable[int]) -> None:
        """Write whatever `roots` need that can be known here."""
        fixed = {axis for axis in range(len(self.fused.roles)) if axis in self.values}
        for n in self.missing(roots):
            node = self.nodes[n]
            is_known = node.op != "reduce" and all(m in self.values for m in node.inputs)
            if node.op != "axis" and self.axes[n] <= fixed and (is_known or n in self.arrays):
                self.compute([n])

    def _store_step(self, store: Store) -> Step:
        axes = store.axes.union(*(self.axes[n] for n in store.roots))
        return Step(store.roots, axes, lambda: self.store(store, streams=self.can_stream(store)))

    def can_stream(self, store: Store) -> bool:
        """Whether it writes whole runs, which can bypass the caches."""
        if not self.features or self.tiling.bundled or self.fused.is_in_place:
            return False
        vector, at = self.features[-1], store.coordinates
        itemsize = self.fused.buffers[store.buffer].dtype.itemsize
        size = (self._width() or LINE) * itemsize
        is_run = at[-1:] == (vector,) and not any(vector in self.axes[n] for n in at[:-1])
        start = self.piece.start * itemsize if self.piece else 0
        fills_lines = size % LINE == start % LINE == 0 or size >= 16 * LINE
        return is_run and (fills_lines or self.tiling.tile is not None)

    def _width(self) -> int | None:
        assert self.vector is not None
        return len(self.piece) if self.piece else self.fused.widths[self.vector]

    def accumulation(self, n: int, in_lanes: bool = False) -> Step:
        first = self.nodes[n].number
        axes = self.axes[n].union(range(first, len(self.fused.roles) if in_lanes else first + 1))

        def write() -> None:
            self.accumulate(n, self.accumulators[n])

        return Step(self.fused.terms_of(n), axes, write, n if in_lanes else None)

    def start(self, reductions: Iterable[int], **choices: Any) -> dict[int, SSAValue]:
        started = {n: self.accumulator(n, self.axes[n], **choices) for n in reductions}
        self.accumulators.update(started)
        return started

    def lane_count(self) -> int:
        width = self.fused.widths[self.features[-1]] if self.features else None
        return LANES if width is None else min(LANES, 1 << (width - 1).bit_length())

    def _run_length(self, axis: int, steps: Sequence[Step]) -> int:
        """The iterations along `axis` that give a lane a run of terms, or 0 for a short sum."""
        if all(step.lanes_of is None for step in steps):
            return 0
        if axis == self.entry:
            return RUN
        widths = [self.fused.widths[inner] or 1 for inner in self.features if inner >= axis]
        widths[-1] = -(-widths[-1] // LANES)
        return max(RUN // math.prod(widths[1:]), 1) if math.prod(widths) > 2 * RUN else 0

    def run(self, steps: Sequence[Step], depth: int = 0) -> None:
        """Write the steps, within loops over the feature axes from `depth` on."""
        self.hoist(steps)
        inner = [step for step in steps if step.axes & set(self.features[depth:])]
        if inner:
            axis = self.features[depth]
            reductions = [step.lanes_of for step in inner if step.lanes_of is not None]
            starting = [n for n in reductions if self.nodes[n].number == axis]
            started = self.start(starting, lanes=self.lane_count())
            for _ in self._pieces(axis, inner):
                if axis == self.features[-1]:
                    self.vector_loop(inner)
                else:
                    with self.loop(axis, run=self._run_length(axis, inner)):
                        self.run(inner, depth + 1)
            self.totals(sched.FoldOp, started.values())
            self.arrays.update(started)
            self.hoist(steps)
        self.write([step for step in steps if step not in inner])

    def _pieces(self, axis: int, steps: Sequence[Step]) -> Iterator[None]:
        """Yields within each piece of the axis, with the nodes as they are there; or else once."""
        whole, roots = (self.fused, self.axes), needs_of(steps)
        if not (versions := self._versions(axis, roots)):
            yield
            return
        for piece, nodes in versions.items():
            self.fused, self.axes = replace(whole[0], nodes=nodes), [*whole[1]]
            self._narrow_variation(axis, roots)
            self.piece = piece if axis == self.vector else None
            with self.scope(sched.PieceOp, start=piece.start, stop=piece.stop, along=axis):
                self.hoist(steps)
                yield
            self.fused, self.axes = whole
            self.nodes, self.piece = self.fused.nodes, None

    def _narrow_variation(self, axis: int, roots: Sequence[int]) -> None:
        """A node that varied along the axis only through a guard can now leave the loop."""
        self.nodes, changed = self.fused.nodes, [*self.fused.nodes]
        for n in self.missing(roots):
            is_source = n == axis or changed[n].op == "reduce" or n in self.arrays
            if not (is_source or any(axis in self.axes[m] for m in changed[n].inputs)):
                self.axes[n] -= {axis}
                changed[n] = replace(changed[n], axes=changed[n].axes - {axis})
        self.nodes = tuple(changed)
        self.fused = replace(self.fused, nodes=self.nodes)

    def _versions(self, axis: int, roots: Sequence[int]) -> dict[range, tuple[Node, ...]]:
        width, tiling = self.fused.widths[axis], self.tiling
        if width is None or tiling.tile or tiling.bundled or tiling.merged:
            return {}
        needed = self.fused.dependencies(roots)
        tests = pieces.tests_along(self.nodes, needed, axis, width)
        cut = pieces.cut_by(tests, width)
        if len(cut) == 1 or (axis == self.vector and width < MIN_PIECE_WIDTH * len(cut)):
            return {}
        missing = [n for n in self.missing(roots) if n not in self.arrays]
        versions = {piece: pieces.specialise(self.nodes, missing, tests, piece) for piece in cut}
        kept = (replace(self.fused, nodes=nodes).dependencies(roots) for nodes in versions.values())
        return versions if sum(map(len, kept)) <= MAX_GROWTH * len(needed) else {}

    def write(self, steps: Sequence[Step]) -> None:
        if not self.values.keys() >= set(needs_of(steps)):
            raise UnsupportedError(
                "the cpu target cannot combine reductions over different features"
            )
        for step in steps:
            step.write()

    def _checks(self, steps: Iterable[Step]) -> list[int]:
        missing = self.missing(needs_of(steps))
        return [n for n in missing if self.nodes[n].op == "check" and n not in self.arrays]

    def stage_checks(self, steps: Iterable[Step]) -> None:
        """Check a tile's indices here, once, for all the rows that will use them."""
        if len(self.features) == 1:
            fixed = {*self.values, *self.features}
            self.keep([n for n in self._checks(steps) if self.axes[n] <= fixed])

    def keep(self, nodes: Sequence[int], is_vector: bool = False) -> None:
        """Compute the nodes along the last axis now, and read them back later."""
        if not nodes:
            return
        assert self.vector is not None
        fields = {"axes": (self.vector,)}
        arrays = {n: self.add_array(sched.ArrayOp, self.nodes[n].dtype, **fields) for n in nodes}
        with self.loop(self.vector, vector=is_vector):
            self.compute_ready(nodes)
            for n, array in arrays.items():
                self.add(sched.WriteOp, value=self.values[n], array=array)
        self.arrays.update(arrays)

    def _stage_gathers(self, steps: Sequence[Step]) -> None:
        nodes, needs = self.nodes, needs_of(steps)
        missing, gathered = self.missing(needs), set(self._checks(steps))
        if not gathered or self._cost(missing) <= MAX_SCALAR_COST:
            return
        indexed = set(gathered)
        for n in missing:
            if indexed.intersection(nodes[n].inputs):
                indexed.add(n)
                gathered.update([n] if nodes[n].op == "load" else [])
        if not any(nodes[n].op == "reduce" for n in self.fused.dependencies(gathered)):
            self.keep([n for n in self.missing(needs, given=gathered) if n in gathered])

    def _split_chains(self, steps: Sequence[Step]) -> None:
        assert self.vector is not None
        missing = [n for n in self.missing(needs_of(steps)) if n not in self.arrays]
        chains = [n for n in missing if (f := FUNCTIONS.get(self.nodes[n].op)) and f.is_chain]
        if (self._width() or MIN_SPLIT_WIDTH) >= MIN_SPLIT_WIDTH:
            for n in chains[:-1][:MAX_SPLITS]:
                self.keep([*self._shared_with_rest(n, steps), n], is_vector=True)

    def _shared_with_rest(self, chain: int, steps: Sequence[Step]) -> list[int]:
        """What a chain's loop works out on its way, and later loops would work out again."""
        own = [n for n in self.missing([chain]) if n != chain and n not in self.arrays]
        later = self.missing(needs_of(steps), given=[*own, chain])
        shared = (n for n in own if n in later)
        return [n for n in shared if self._cost(self.missing([n])) > MAX_REPEATED_COST]

    def _cost(self, nodes: Iterable[int]) -> int:
        functions = (self.nodes[n].op for n in nodes if n not in self.arrays)
        return sum(FUNCTIONS[function].cost for function in functions if function in FUNCTIONS)

    def vector_loop(self, steps: Sequence[Step]) -> None:
        assert self.vector is not None
        outer = {**self.arrays}
        self._stage_gathers(steps)
        # No SIMD for a loop with a check, which may return early; for a bundle, whose accesses are
        # strided; or for the shortest loops, which are faster unrolled.
        is_short = (self._width() or LANES) < 4 and not self.tiling.merged
        is_vector = not (self._checks(steps) or self.tiling.bundled or is_short)
        # Building a vector from scattered elements costs more than moving them one by one.
        missing = self.missing(needs_of(steps))
        only_gathers = self.fused.has_check(missing) and self._cost(missing) <= MAX_SCALAR_COST
        if is_vector and not only_gathers:
            self._split_chains(steps)
        with self.loop(
            self.vector,
            vector=is_vector and not only_gathers,
            unroll=4 if is_vector and only_gathers else 0,
            lanes=LANES if any(step.lanes_of is not None for step in steps) else 0,
            run=self._run_length(self.vector, steps),
        ):
            self.hoist(steps)
            self.write(steps)
        self.arrays = outer
