"""An explanation as plain data, and as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from idxc.dialects.sizes import Dim
from idxc.report.cost import Cost

if TYPE_CHECKING:
    from idxc.passes.instrumentation import Remark
    from idxc.report.work import Work


@dataclass(frozen=True)
class ValueReport:
    name: str
    type: str


@dataclass(frozen=True)
class PlanReport:
    name: str
    index: str  # the value that it sorts
    entries: Dim
    segments: Dim
    origin: str  # "argument", "occupied", "cached" or "fresh"


@dataclass(frozen=True)
class LoopReport:
    """One fused op or GEMM."""

    schedule: str
    fused: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[ValueReport, ...]
    plan: str | None
    lines: tuple[str, ...] = ()  # of the user's source


@dataclass(frozen=True)
class KernelReport:
    name: str
    loops: tuple[LoopReport, ...]  # several where independent ones share a launch


@dataclass(frozen=True)
class FunctionReport:
    name: str
    target: str
    arguments: tuple[ValueReport, ...]
    results: tuple[str, ...]
    plans: tuple[PlanReport, ...]
    kernels: tuple[KernelReport, ...]
    unfused_bytes: int  # of the intermediate tensors, were the ops run one by one
    allocated_bytes: int  # of those that remain
    source_ops: tuple[str, ...] = ()  # the ATen ops that it came from
    cost: Cost | None = None  # of all its calls, if their sizes are known
    work: Work | None = field(default=None, compare=False, repr=False)  # which gives that

    @property
    def bytes_not_materialised(self) -> int:
        return max(self.unfused_bytes - self.allocated_bytes, 0)


@dataclass(frozen=True)
class LeftOp:
    """An indexing op or batched GEMM that torch runs."""

    op: str
    reason: str
    line: str = ""

    def __str__(self) -> str:
        return f"{self.op}{f' at {self.line}' if self.line else ''}: {self.reason}"


@dataclass(frozen=True)
class GraphReport:
    functions: tuple[FunctionReport, ...]
    number: int = 1  # which of Dynamo's graphs
    direction: str = "forward"
    left: tuple[LeftOp, ...] = ()
    rest: str | None = None  # what runs the other ops; None for a module, which has none
    rest_ops: tuple[str, ...] = ()


@dataclass
class Share:
    """How much of a call idxc runs: of the ops that eager would run, and the bytes they write."""

    our_ops: int = 0
    all_ops: int = 0
    our_bytes: int = 0
    all_bytes: int = 0

    def add(self, written: int, is_ours: bool) -> None:
        self.our_ops += is_ours
        self.all_ops += 1
        self.our_bytes += written * is_ours
        self.all_bytes += written

    def __str__(self) -> str:
        percent = 100 * self.our_bytes // (self.all_bytes or 1)
        ops = f"{self.our_ops} of {_count(self.all_ops, 'op')}"
        return f"idxc runs {ops}, which write {percent}% of eager's bytes"


@dataclass(frozen=True, repr=False)
class Explanation:
    graphs: tuple[GraphReport, ...]
    breaks: tuple[LeftOp, ...] = ()  # what Dynamo could not trace, and so runs eagerly
    outside: tuple[LeftOp, ...] = ()  # what torch was seen to run, other than the graphs' `left`
    cost: Cost | None = None  # of the call and its backward pass, if its sizes are known
    remarks: tuple[Remark, ...] = ()
    share: Share | None = None  # None for a module, all of which idxc runs
    assumed: Mapping[str, int] = field(default_factory=dict)  # sizes that nothing gave
    seconds: Mapping[str, float] = field(default_factory=dict, compare=False)  # by stage

    @property
    def functions(self) -> list[FunctionReport]:
        return [function for graph in self.graphs for function in graph.functions]

    @property
    def kernels(self) -> list[KernelReport]:
        return [kernel for function in self.functions for kernel in function.kernels]

    @property
    def left(self) -> list[LeftOp]:
        return [*(op for graph in self.graphs for op in graph.left), *self.outside]

    @property
    def bytes_not_materialised(self) -> int:
        return sum(function.bytes_not_materialised for function in self.functions)

    def dot(self) -> str:
        """The kernels and the values between them, for Graphviz."""
        from idxc.report.dot import draw

        return draw(self)

    def html(self) -> str:
        """A whole page that draws them, and lists what was left to torch."""
        from idxc.report.page import whole_page

        return whole_page(self)

    def _repr_html_(self) -> str:
        from idxc.report.page import for_notebook

        return for_notebook(self)

    @property
    def summary(self) -> str:
        saved = f"{format_bytes(self.bytes_not_materialised)} not materialised"
        sizes = ", ".join(f"{name}={size}" for name, size in self.assumed.items())
        parts = [
            str(self.share or ""),
            _count(len(self.kernels), "kernel"),
            f"{saved} at {sizes}" if sizes else saved,
            f"{_count(len(self.left), 'indexing op')} left to torch",
        ]
        return "; ".join(filter(None, parts))

    def __repr__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        for graph in self.graphs:
            yield from _graph_lines(graph)
            yield ""
        yield from map(str, self.remarks)
        if shared := self._plans_across_functions():
            yield "plans shared between functions:"
            yield from shared
        yield from (f"left to torch: {op}" for op in self.outside)
        if self.breaks:
            yield "graph breaks, at which torch runs an op eagerly:"
            yield from (f"  {place}" for place in self.breaks)
        if self.cost is not None:
            yield f"cost: {format_cost(self.cost)}"
        yield self.summary

    def _plans_across_functions(self) -> list[str]:
        users: dict[tuple[int, str, Dim], list[str]] = {}
        for graph in self.graphs:
            for function in graph.functions if graph.rest else ():
                for plan in function.plans:
                    if plan.origin == "cached" and not plan.index.startswith("%"):
                        key = graph.number, plan.index, plan.segments
                        users.setdefault(key, []).append(function.name)
        return [f"  {index}: {', '.join(by)}" for (_, index, _), by in users.items() if len(by) > 1]


_PLAN_ORIGINS = {
    "argument": "passed in from the forward pass",
    "occupied": "one for each distinct id, which is a row of a sparse gradient",
    "cached": "sorted once and kept across calls",
    "fresh": "made on each call",
}


def _graph_lines(graph: GraphReport) -> Iterator[str]:
    inset = "  " if graph.rest else ""
    if graph.rest:
        yield f"graph {graph.number}, {graph.direction}"
    for function in graph.functions:
        yield from (inset + line for line in _function_lines(function))
    for op in graph.left:
        yield f"  left to torch: {op}"
    if graph.rest_ops:
        yield f"  the rest, run by {graph.rest}: {tally(graph.rest_ops)}"


def _function_lines(function: FunctionReport) -> Iterator[str]:
    arguments = ", ".join(f"{value.name}: {value.type}" for value in function.arguments)
    yield f"{function.name}({arguments}) -> {', '.join(function.results)}, on {function.target}"
    if function.source_ops:
        yield f"  from: {tally(function.source_ops)}"
    for plan in function.plans:
        users = [
            str(number)
            for number, kernel in enumerate(function.kernels, 1)
            if any(loop.plan == plan.name for loop in kernel.loops)
        ]
        use = f"shared by kernels {', '.join(users)}" if len(users) > 1 else ""
        use = use or (f"used by kernel {users[0]}" if users else "kept for the backward pass")
        subject = f"plan {plan.name}" + (f" of {plan.index}" if plan.index else "")
        sizes = f"{plan.entries} entries in {plan.segments} segments"
        yield f"  {subject}: {sizes}, {_PLAN_ORIGINS[plan.origin]}, {use}"
    for number, kernel in enumerate(function.kernels, 1):
        shared = f", {len(kernel.loops)} loops in one launch" if len(kernel.loops) > 1 else ""
        yield f"  kernel {number}, {kernel.name}{shared}"
        for loop in kernel.loops:
            writes = ", ".join(f"{value.name}: {value.type}" for value in loop.writes)
            yield f"    {writes} <- {', '.join(loop.reads) or 'constants'}"
            yield f"      fused: {tally(loop.fused) or 'copy'}"
            yield f"      schedule: {loop.schedule}"
    kept = format_bytes(function.allocated_bytes)
    yield f"  not materialised: {format_bytes(function.bytes_not_materialised)}; temporary: {kept}"
    if function.cost is not None:
        yield f"  cost: {format_cost(function.cost)}"


def tally(names: Iterable[str]) -> str:
    return ", ".join(name if n == 1 else f"{name} x{n}" for name, n in Counter(names).items())


def format_bytes(count: int) -> str:
    return _scaled(count, "B") if count >= 1000 else f"{count} bytes"


def format_cost(cost: Cost) -> str:
    flops = _scaled(cost.flops, "FLOP") if cost.flops >= 1000 else _count(cost.flops, "FLOP")
    return (
        f"{_count(cost.launches, 'launch', 'es')}, {format_bytes(cost.bytes)} moved, "
        f"{flops} in GEMMs, {_count(cost.waits, 'wait')}"
    )


def _scaled(count: int, unit: str) -> str:
    scale, prefix = next(u for u in ((1e9, "G"), (1e6, "M"), (1e3, "k")) if count >= u[0])
    return f"{count / scale:.1f} {prefix}{unit}"


def _count(number: int, noun: str, plural: str = "s") -> str:
    return f"{number} {noun}{'' if number == 1 else plural}"
