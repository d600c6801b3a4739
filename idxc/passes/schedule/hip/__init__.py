"""Schedules for HIP: a thread owns a vector of features, and a team of threads can share a row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.passes.schedule.hip.choices import Part, Runs, choose_parts, roots_of
from idxc.passes.schedule.shared.kernel import Fused, Store
from idxc.passes.schedule.shared.nest import ChunkedReduction, Nest
from idxc.targets import Target


def schedule(target: Target, fused: Fused, name: str) -> sched.KernelOp:
    threads = _Threads(fused)
    for part in choose_parts(fused, target):
        threads.part = part
        if part.runs is None:
            _write_map(threads)
        else:
            _Reduction(threads, part.runs).write()
    return threads.kernel(name)


class _Threads(Nest):
    part: Part

    def stage(self, kind: str = "main") -> AbstractContextManager[Any]:
        part = self.part
        choices = {"vector": part.vector, "along": part.vector_axis} if part.vector > 1 else {}
        return self.scope(sched.StageOp, kind=kind, **choices)

    def access_choices(self, coordinates: tuple[int, ...]) -> dict[str, Any]:
        if self.part.vector == 1 or self.part.vector_axis is None:
            return {}
        walked = self.fused.unit_dimension(coordinates, self.part.vector_axis)
        return {} if walked is None else {"walks": walked}

    def need(self, roots: Iterable[int], except_along: Iterable[int] = ()) -> None:
        """With `except_along`, only what can be hoisted out of a loop over those axes."""
        excluded, nodes = frozenset(except_along), self.nodes
        # A thread stalls at the first use of a load, so all that can be issued go before that.
        waits: dict[int, int] = {}
        for n in self.fused.dependencies(roots):
            inputs = () if nodes[n].op == "reduce" else nodes[n].inputs
            waits[n] = max((waits[m] + (nodes[m].op == "load") for m in inputs), default=0)
        in_order = sorted(waits, key=waits.__getitem__)
        self.compute(n for n in in_order if excluded.isdisjoint(nodes[n].axes))

    def write_stores(self, stores: Sequence[Store]) -> None:
        self.need(roots_of(stores))  # all loads before any store
        for store in stores:
            self.store(store)

    def add_term(self, n: int, total: SSAValue) -> None:
        self.need(self.fused.terms_of(n))
        self.accumulate(n, total)

    def reduce_here(self, n: int) -> SSAValue:
        """A loop of the thread's own, for a reduction that no team or run takes."""
        node = self.nodes[n]
        end = node.number + 1 if self.fused.is_over_entries(n) else len(self.fused.roles)
        over, total = range(node.number, end), self.accumulator(n, node.axes)
        with self.loop(*over):
            stale = [
                m for m in self.values if m not in over and self.nodes[m].axes.intersection(over)
            ]
            for m in stale:
                del self.values[m]
            self.add_term(n, total)
        return self.add(sched.ReadOp, node.dtype, array=total).result


def _write_map(threads: _Threads) -> None:
    fused, part, team = threads.fused, threads.part, threads.part.team
    axes = [axis for axis in part.axes if not (team and axis in team.axes)]
    choices = {"lanes": team.lanes} if team else {}
    with threads.stage(), threads.scope(sched.ParallelOp, axes=axes, **choices):
        inside = [store for store in part.stores if team and not store.axes.isdisjoint(team.axes)]
        passes = [fused.passes[n] for store in part.stores for n in store.roots]
        for done in range(max(passes) + 1) if team else ():
            stores = [s for s in inside if max(fused.passes[n] for n in s.roots) == done]
            _write_pass(threads, done, stores)
        threads.write_stores([store for store in part.stores if store not in inside])


def _write_pass(threads: _Threads, done: int, stores: Sequence[Store]) -> None:
    """A team's loop along a row, after `done` earlier ones. Those leave the row in the cache."""
    fused, team = threads.fused, threads.part.team
    assert team
    reductions = [n for n in team.reductions if fused.passes[n] == done + 1]
    if not (reductions or stores):
        return
    terms = [n for reduction in reductions for n in fused.terms_of(reduction)]
    threads.need([*terms, *roots_of(stores)], except_along=team.axes)
    totals = {n: threads.accumulator(n, fused.nodes[n].axes) for n in reductions}
    with threads.loop(*team.axes, lanes=team.lanes):
        for n, total in totals.items():
            threads.add_term(n, total)
        threads.write_stores(stores)
    threads.totals(sched.FoldOp, totals.values())
    threads.arrays.update(totals)


class _Reduction(ChunkedReduction):
    def __init__(self, threads: _Threads, runs: Runs) -> None:
        super().__init__(threads, runs.chunk, merged=True)
        self.threads, self.runs, self.fused, self.team = (
            threads,
            runs,
            threads.fused,
            threads.part.team,
        )
        [self.entry] = self.fused.axes_of("entry")
        self.per_entry = [store for store in threads.part.stores if self.entry in store.axes]
        self.per_row = [store for store in threads.part.stores if self.entry not in store.axes]

    def _parallel(self) -> AbstractContextManager[Any]:
        axes = [axis for axis in self.threads.part.axes if self.fused.roles[axis] != "segment"]
        choices = {"lanes": self.team.lanes, "team": self.team.axes} if self.team else {}
        return self.nest.scope(sched.ParallelOp, axes=axes, **choices)

    def write(self) -> None:
        choices = {"least_chunk": self.runs.least_chunk, "most_chunks": self.runs.most_chunks}
        with self.threads.stage(), self._parallel(), self.segments(**choices):
            self.write_chunks()
        with self.threads.stage("fix_up"), self._parallel():
            self.write_fix_up(lanes=self.runs.fix_up_lanes)

    def start(self, is_fix_up: bool) -> dict[int, SSAValue]:
        return {n: self.nest.accumulator(n, self.fused.nodes[n].axes) for n in self.runs.reductions}

    def _early_loads(self, terms: Sequence[int]) -> list[int]:
        """The loads in the loop that wait for no reduction."""
        fused = self.fused
        needed = fused.dependencies([*roots_of(self.per_entry), *terms])
        return [n for n in needed if fused.nodes[n].op == "load" and not fused.passes[n]]

    def add_entries(self, totals: dict[int, SSAValue]) -> None:
        threads, in_team = self.threads, self.team.reductions if self.team else ()
        terms = [n for reduction in (*totals, *in_team) for n in self.fused.terms_of(reduction)]
        needed = [*(n for n in terms if not self.fused.passes[n]), *self._early_loads(terms)]
        with threads.scope(sched.IfOp, condition="filled"):
            threads.need(needed, except_along=[self.entry])
            with threads.loop(self.entry, batch=self.runs.batch, strands=self.runs.has_strands):
                threads.need(needed)
                for n in in_team:
                    threads.need(self.fused.terms_of(n))
                    threads.values[n] = threads.across(n, self.fused.terms_of(n))
                for n, total in totals.items():
                    threads.add_term(n, total)
                threads.write_stores(self.per_entry)
        threads.totals(sched.FoldOp, totals.values())

    def epilogue(self) -> None:
        self.threads.write_stores(self.per_row)
