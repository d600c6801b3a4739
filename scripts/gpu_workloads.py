"""What `make gpu-check` times: each workload's contenders, compiled and checked against float64."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import list_mode_options
from torch.utils._pytree import tree_leaves, tree_map_only

import idxc
from idxc.bench import models, workloads
from idxc.bench.variety import variety
from idxc.bench.workloads import Workload
from idxc.bench.zoo import MODELS as ZOO
from idxc.bench.zoo import forces
from idxc.bench.zoo.indices import citation_graph, power_law_graph, zipf
from idxc.runtime.gpu import synchronize

OURS = {
    f"{target}-{way}": {"target": target, "atomics": way != "sorted"}
    for target in ("triton", "hip")
    for way in ("sorted", "atomic", "graphs")
}
# Under mode="reduce-overhead", as is each of ours whose name ends in the same way.
GRAPHS = "inductor-graphs"
# Eager torch under `use_deterministic_algorithms`, which is the peer of the sorted schedule.
REPRODUCIBLE = "eager-determ"
PEERS = ("eager", REPRODUCIBLE, "inductor", GRAPHS, "specialist", "host")
TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.bfloat16: 1e-2}  # relative, in norm


def rows_gradient(cotangent: Tensor, ids: Tensor) -> Tensor:
    """The gradient of `x[ids, :, :]`, for an x with as many rows."""
    return torch.zeros_like(cotangent).index_add_(0, ids, cotangent)


def through_the_host(cotangent: Tensor, ids: Tensor) -> Tensor:
    return rows_gradient(cotangent.cpu(), ids.cpu()).to(cotangent.device)


def scatter_workload(index: Tensor, rows: int) -> Workload:
    def scatter(like: Tensor, index: Tensor, updates: Tensor) -> Tensor:
        return torch.zeros_like(like).index_add_(0, index, updates)

    return Workload(scatter, (torch.zeros(rows, 64), index, torch.randn(len(index), 64)))


# These have no backward pass, and are called through `idxc.compile` unless in a CUDA graph.
HOST_TRIP = "rows_gradient"
GOALS: dict[str, Callable[[], Workload]] = {
    HOST_TRIP: lambda: Workload(rows_gradient, (torch.randn(8192, 1, 32), torch.randperm(8192))),
    "scatter_duplicates": lambda: scatter_workload(zipf(4096, 100_000, 1.2), 4096),
    "scatter_citation": lambda: scatter_workload(*citation_graph()[1:]),
    "scatter_power_law": lambda: scatter_workload(*power_law_graph(100_000, 1_000_000)[1:]),
}


def large_workloads() -> dict[str, Callable[[], Workload]]:
    """The graph workloads at a size that keeps a GPU busy for longer than its host."""
    graph = partial(power_law_graph, 200_000, 2_000_000)
    fused, others = workloads.families(graph)["fused"], variety(graph)
    names = (
        "gat",
        "neighbour_max",
        "edge_dot",
        "gated",
        "pair_energy",
        "gcn_of_100",
        "gcn_hot_row",
    )
    return {f"large_{name}": (fused | others)[name] for name in names}


FUNCTIONS = {
    "goals": GOALS,
    **workloads.FAMILIES,
    "variety": variety(citation_graph),
    "large": large_workloads(),
}
FAMILIES = {family: list(named) for family, named in FUNCTIONS.items()}
MODELS = ZOO | forces.PORTABLE
FAMILIES["forces"] = [f"model_{name}" for name in forces.PORTABLE | forces.MODELS]
FAMILIES["models"] = [f"model_{name}" for name in ZOO if name not in forces.MODELS]


@dataclass
class Contest:
    steps: dict[str, Callable[..., object]] = field(default_factory=dict)
    given: tuple[Any, ...] = ()
    fresh_indices: bool = False
    deadline: float = math.inf  # of `time.monotonic`, for compiling
    left_out: Collection[str] = ()
    longest: float = 0.0  # that a contender has taken to enter
    late: list[str] = field(default_factory=list)

    def arguments(self, who: str) -> tuple[Any, ...]:
        """Also sets torch's mode for this contender."""
        torch._C._set_deterministic_algorithms(who == REPRODUCIBLE)
        torch.compiler.cudagraph_mark_step_begin()
        if not self.fresh_indices:
            return self.given
        roll = partial(torch.roll, shifts=int(torch.randint(1, 1000, ())))
        rolled = tree_map_only(
            Tensor, lambda t: t if t.is_floating_point() else roll(t), self.given
        )
        return tuple(rolled)

    def enter(self, name: str, who: str, check: Callable[[], object], timed: Any) -> None:
        """One that may not compile in time is left out, so that the earlier ones are timed."""
        started = time.monotonic()
        if who in self.left_out:
            return None
        if started + 1.5 * self.longest > self.deadline:
            return self.late.append(who)
        try:
            # The second call may reuse a plan or capture a graph, and the third may replay that.
            for _ in range(3):
                self.arguments(who)
                check()
                synchronize()
            self.steps[who] = timed
        except Exception:
            print(f"{name}: {who} FAILED\n{traceback.format_exc(limit=-6)}", flush=True)
        self.longest = max(self.longest, time.monotonic() - started)


def shrink(work: Workload) -> Workload:
    """The same program at sizes that an interpreter can afford. Equal sizes stay equal."""

    def smaller(size: int) -> int:
        return size if size <= 8 else 8 + 4 * (size % 3)

    def cut(tensor: Tensor) -> Tensor:
        part = tensor.detach()[tuple(slice(smaller(size)) for size in tensor.shape)]
        part = part.contiguous().clone() if part.is_floating_point() else part % 8
        return part.requires_grad_(tensor.requires_grad)

    for cell in work.fn.__closure__ or ():
        if isinstance(cell.cell_contents, int):
            cell.cell_contents = smaller(cell.cell_contents)
    return replace(work, args=tree_map_only(Tensor, cut, work.args), specialists={})


def converted(args: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return tree_map_only(
        Tensor, lambda t: convert(t.detach()).requires_grad_(t.requires_grad), args
    )


def step(
    fn: Callable[..., Any], trained: Sequence[Tensor], cotangents: Sequence[Tensor], *args: Any
) -> list[Tensor]:
    outputs = fn(*args)
    outputs = [outputs] if isinstance(outputs, Tensor) else outputs
    return [*outputs, *(torch.autograd.grad(outputs, trained, cotangents) if trained else ())]


def stepping(fn: Callable[..., Any], args: Any, cotangents: Sequence[Tensor]) -> Any:
    return partial(step, fn, [t for t in tree_leaves(args) if t.requires_grad], cotangents)


def compiled_by_all(fn: Any, contenders: Sequence[str], fullgraph: bool) -> dict[str, Any]:
    """In the order in which they matter, should time run out."""

    def ours(who: str) -> Any:
        # torch.compile takes no mode together with options, so this gives the mode's options.
        graphs = list_mode_options("reduce-overhead") if who.endswith("-graphs") else {}
        return torch.compile(fn, backend="idxc", options=OURS[who] | graphs, fullgraph=fullgraph)

    compiled = {contenders[0]: ours(contenders[0]), "inductor": torch.compile(fn)}
    compiled |= {who: ours(who) for who in contenders[1:]}
    return compiled | {GRAPHS: torch.compile(fn, mode="reduce-overhead")}


def enter_function(contest: Contest, name: str, device: str, contenders: Sequence[str]) -> None:
    work = next(named[name] for named in FUNCTIONS.values() if name in named)()
    work = shrink(work) if device == "cpu" else work
    args = converted(work.args, lambda tensor: tensor.to(device))
    functions = {"eager": work.fn, REPRODUCIBLE: work.fn}
    functions |= {f"specialist {title}": fn for title, fn in work.specialists.items()}
    functions |= compiled_by_all(work.fn, contenders, fullgraph=True)
    if name in GOALS:
        functions |= {"host": through_the_host} if name == HOST_TRIP else {}
        direct = [who for who in contenders if not who.endswith("-graphs")]
        functions |= {who: idxc.compile(work.fn, **OURS[who]) for who in direct}

    cotangents = [torch.randn_like(output) for output in tree_leaves(work.fn(*args))]
    wide = converted(args, lambda t: t.double() if t.is_floating_point() else t)
    expected = stepping(work.fn, wide, [cotangent.double() for cotangent in cotangents])(*wide)
    torch.cuda.empty_cache()  # other workloads share the GPU

    def check(who: str, whole: Any) -> None:
        results = whole(*args)
        for result, wanted in zip(results, expected, strict=True) if who in OURS else ():
            error = ((result - wanted).norm() / wanted.norm()).item()
            assert error < TOLERANCES[result.dtype], f"the relative error is {error:.1e}"

    contest.given, contest.fresh_indices = args, work.fresh_indices
    for who, fn in functions.items():
        whole = stepping(fn, args, cotangents)
        # A goal's few microseconds leave no room for the wrapper's.
        contest.enter(name, who, partial(check, who, whole), fn if name in GOALS else whole)


def enter_model(contest: Contest, name: str, device: str, contenders: Sequence[str]) -> None:
    example = MODELS[name.removeprefix("model_")](device != "cpu")
    model = example.model.to(device)
    count = min(example.batches, 2) if device == "cpu" else example.batches
    drawn = [example.inputs(0) for _ in range(count)]
    batches = converted(drawn, lambda tensor: tensor.to(device))
    functions = {"eager": model, REPRODUCIBLE: model}
    if example.is_pure:
        direct = [who for who in contenders if not who.endswith("-graphs")]
        functions |= {who: idxc.compile(model, pure=True, **OURS[who]) for who in direct}
    else:
        functions |= compiled_by_all(model, contenders, fullgraph=False)

    def check(who: str, run: Any, train: Any) -> None:
        error = models.relative_error(run, example, batches[0]) if who in OURS else 0
        assert error < example.tolerance, f"the relative error is {error:.1e}"
        for _ in batches:
            train()

    for who, run in functions.items():
        optim = idxc.optim if example.is_sparse and who in OURS else torch.optim
        train = models.training_step(run, example, batches, optim)
        if who.startswith("inductor"):
            train = torch._dynamo.config.patch(dict(example.inductor_settings))(train)
        contest.enter(name, who, partial(check, who, run, train), train)


def enter_all(contest: Contest, name: str, device: str, contenders: Sequence[str]) -> None:
    """A step for each contender that compiles and gives the right answer."""
    torch.manual_seed(0)
    enter = enter_model if name.startswith("model_") else enter_function
    enter(contest, name, device, contenders)
