"""The timings of `make gpu-check`: wall-clock medians of calls that are each waited for."""

from __future__ import annotations

import math
import multiprocessing
import os
import statistics
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

import idxc
from idxc.backend import compile_graph
from idxc.bench.graphs import citation_graph, power_law_graph, zipf
from idxc.bench.timing import time_in_turns
from idxc.bench.workloads import FAMILIES, Workload
from idxc.runtime.gpu import synchronize

OURS = {
    f"{target}-{schedule}": {"target": target, "atomics": schedule == "atomic"}
    for target in ("triton", "hip")
    for schedule in ("sorted", "atomic")
}
WORKLOADS = {name: make for family in FAMILIES.values() for name, make in family.items()}
NAMES = {"goals", *FAMILIES, *WORKLOADS}
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 1e-2}  # relative, in norm, against float64

Times = dict[str, float]


def rows_gradient(cotangent: Tensor, ids: Tensor) -> Tensor:
    """The gradient of `x[ids, :, :]`, for an x with as many rows."""
    return torch.zeros_like(cotangent).index_add_(0, ids, cotangent)


def through_the_host(cotangent: Tensor, ids: Tensor) -> Tensor:
    return rows_gradient(cotangent.cpu(), ids.cpu()).to(cotangent.device)


def scatter_workload(index: Tensor, rows: int) -> Workload:
    def scatter(like: Tensor, index: Tensor, updates: Tensor) -> Tensor:
        return torch.zeros_like(like).index_add_(0, index, updates)

    return Workload(scatter, (torch.zeros(rows, 64), index, torch.randn(len(index), 64)))


# These have no backward pass, and are called through `idxc.compile`.
HOST_TRIP = "rows_gradient"
GOALS: dict[str, Callable[[], Workload]] = {
    HOST_TRIP: lambda: Workload(rows_gradient, (torch.randn(8192, 1, 32), torch.randperm(8192))),
    "scatter_duplicates": lambda: scatter_workload(zipf(4096, 100_000, 1.2), 4096),
    "scatter_citation": lambda: scatter_workload(*citation_graph()[1:]),
    "scatter_power_law": lambda: scatter_workload(*power_law_graph(100_000, 1_000_000)[1:]),
}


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
    return replace(work, args=tree_map_only(Tensor, cut, work.args))


@contextmanager
def device_for(rehearse: bool) -> Iterator[str]:
    warnings.filterwarnings("ignore", message="Sparse|TensorFloat32")
    if not rehearse:
        yield "cuda"
        return
    from emulator import emulate

    os.environ["TRITON_INTERPRET"] = "1"
    with emulate():
        yield "cpu"


def step(fn: Callable[..., Any], cotangents: Sequence[Tensor], *args: Any) -> list[Tensor]:
    outputs = tree_leaves(fn(*args))
    if not (inputs := [tensor for tensor in tree_leaves(args) if tensor.requires_grad]):
        return outputs
    return [*outputs, *torch.autograd.grad(outputs, inputs, cotangents)]


def converted(args: Any, convert: Callable[[Tensor], Tensor]) -> Any:
    return tree_map_only(
        Tensor, lambda t: convert(t.detach()).requires_grad_(t.requires_grad), args
    )


def prepare(name: str, device: str) -> tuple[Workload, dict[str, Callable[..., object]]]:
    """A workload, with a step for each contender that compiles and gives the right answer."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    work = (GOALS | WORKLOADS)[name]()
    work = shrink(work) if device == "cpu" else work
    work.args = converted(work.args, lambda tensor: tensor.to(device))
    functions = {"eager": work.fn}
    if name in GOALS:
        functions |= {"host": through_the_host} if name == HOST_TRIP else {}
        functions |= {who: idxc.compile(work.fn, **options) for who, options in OURS.items()}
    else:
        functions["inductor"] = torch.compile(work.fn)
        for who, options in OURS.items():
            functions[who] = torch.compile(
                work.fn, backend=compile_graph, fullgraph=True, options=dict(options)
            )

    cotangents = [torch.randn_like(output) for output in tree_leaves(work.fn(*work.args))]
    wide = converted(work.args, lambda t: t.double() if t.is_floating_point() else t)
    expected = step(work.fn, [cotangent.double() for cotangent in cotangents], *wide)
    steps: dict[str, Callable[..., object]] = {}
    for who, fn in functions.items():
        try:
            for _ in range(2):  # the second call may reuse a plan
                results = step(fn, cotangents, *work.args)
                synchronize()
                for result, wanted in zip(results, expected, strict=True) if who in OURS else ():
                    error = ((result - wanted).norm() / wanted.norm()).item()
                    assert error < TOLERANCES[result.dtype], f"the relative error is {error:.1e}"
            # A goal's few microseconds leave no room for the wrapper's.
            steps[who] = fn if name in GOALS else partial(step, fn, cotangents)
        except Exception:
            print(f"{name}: {who} FAILED\n{traceback.format_exc(limit=-4)}", flush=True)
    return work, steps


def fill_caches(name: str, rehearse: bool) -> None:
    torch._inductor.config.compile_threads = 1
    with device_for(rehearse) as device, suppress(Exception):  # the timed run will report it
        prepare(name, device)


def measure(name: str, device: str, seconds: float) -> Times:
    work, steps = prepare(name, device)

    def arguments(_: str) -> tuple[Any, ...]:
        if not work.fresh_indices:
            return work.args
        roll = partial(torch.roll, shifts=int(torch.randint(1, 1000, ())))
        rolled = tree_map_only(Tensor, lambda t: t if t.is_floating_point() else roll(t), work.args)
        return tuple(rolled)

    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    return time_in_turns(steps, seconds, arguments, wait)


def print_goal(title: str, target: float, ratios: dict[str, float]) -> None:
    print(f"\n{title} (goal: {target}x)")
    for who, ratio in ratios.items():
        print(f"  {who:14}{ratio:7.2f}x  {'met' if ratio >= target else 'missed'}")


def print_goals(table: dict[str, Times]) -> None:
    def speedups(names: Sequence[str], peer: str, who: str) -> list[float]:
        return [table[n].get(peer, math.nan) / table[n].get(who, math.nan) for n in names]

    if HOST_TRIP in table:
        ratios = {who: speedups([HOST_TRIP], "host", who)[0] for who in OURS}
        print_goal("The gradient of x[ids,:,:] against a trip through the host", 15, ratios)
        scatters = [name for name in GOALS if name != HOST_TRIP]
        ratios = {who: min(speedups(scatters, "eager", who)) for who in OURS if "sorted" in who}
        print_goal("A cached plan against torch's atomics, the worst of three scatters", 1, ratios)
    if fused := [name for name in FAMILIES["fused"] if name in table]:
        ratios = {who: statistics.geometric_mean(speedups(fused, "inductor", who)) for who in OURS}
        print_goal("Fused workloads against Inductor, the geometric mean", 1.5, ratios)


def report(only: Sequence[str], seconds: float, jobs: int, rehearse: bool) -> bool:
    """Prints the table and the goals. It is true if every result of idxc's was right."""
    names = [
        name
        for family, workloads in {"goals": GOALS, **FAMILIES}.items()
        for name in workloads
        if not only or family in only or name in only
    ]
    if jobs > 1:
        with ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn")) as pool:
            for name in names:
                pool.submit(fill_caches, name, rehearse)
    columns, table = ["eager", "inductor", "host", *OURS], {}
    print(f"{'microseconds a step':22}" + "".join(f"{who:>15}" for who in columns), flush=True)
    with device_for(rehearse) as device:
        for name in names:
            times = table[name] = measure(name, device, 0 if rehearse else seconds)
            cells = (
                f"{1e6 * times[who]:.1f}" if who in times else "FAILED" if who in OURS else "-"
                for who in columns
            )
            print(f"{name:22}" + "".join(f"{cell:>15}" for cell in cells), flush=True)
    print_goals(table)
    return all(who in times for times in table.values() for who in OURS)
