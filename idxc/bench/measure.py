"""Measures one workload: its result, its time beside the peers', its floor and its memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from idxc.bench.harness import (
    copy_bandwidth,
    in_float64,
    peak_bytes,
    require_right,
    time_in_turns,
    worst_error,
)
from idxc.bench.peers import Step, extra_peers
from idxc.bench.workloads import Workload
from idxc.frontend.dynamo import compile_graph
from idxc.torch_private import tree_leaves, tree_map_only

OURS = "idxc"
SERIAL = "inductor_1_thread"  # on one thread Inductor needs no atomics, and often beats itself
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-4, torch.bfloat16: 1e-2}


@dataclass(frozen=True)
class Result:
    milliseconds: dict[str, float]
    floor: float  # milliseconds
    peak_bytes: dict[str, int]
    by_threads: dict[int, float]  # idxc's milliseconds
    copy_by_threads: dict[int, float]  # those of a copy of the bytes that must move

    @property
    def fastest_peer(self) -> str:
        return min((name for name in self.milliseconds if name != OURS), key=self.milliseconds.get)  # type: ignore[arg-type]

    @property
    def speed_up(self) -> float:
        return self.milliseconds[self.fastest_peer] / self.milliseconds[OURS]

    @property
    def from_floor(self) -> float:
        return self.milliseconds[OURS] / self.floor


def step(fn: Callable[..., Any], cotangents: list[Tensor], *args: Any) -> list[Tensor]:
    """The results, and the gradient of every input that requires one."""
    outputs = tree_leaves(fn(*args))
    inputs = [t for t in tree_leaves(args) if t.requires_grad]
    return [*outputs, *torch.autograd.grad(outputs, inputs, cotangents)]


def next_args(work: Workload) -> Any:
    """The same inputs, with the indices rotated into new tensors where the workload says so."""
    if not work.fresh_indices:
        return work.args
    shift = int(torch.randint(1, 1000, ()))
    return tree_map_only(Tensor, lambda t: t if t.is_floating_point() else t.roll(shift), work.args)


def relative_error(work: Workload, contender: Step, cotangents: list[Tensor]) -> float:
    args = next_args(work)
    return worst_error(contender(*args), step(work.fn, in_float64(cotangents), *in_float64(args)))


def bytes_moved(work: Workload, cotangents: list[Tensor]) -> int:
    """Each input read and each result written; then each cotangent and each input that the
    gradient needs read, and each gradient written. Rows that no index names are not read.
    """
    inputs = tree_leaves(work.args)
    trained = sum(t.nbytes for t in inputs if t.requires_grad)
    constant = sum(t.nbytes for t in inputs if not t.requires_grad)
    reads = (trained - work.unread_bytes) * (1 if work.is_linear else 2) + 2 * constant
    return int(reads + 2 * sum(c.nbytes for c in cotangents) + trained)


def measure(work: Workload, seconds: float, thread_counts: list[int], flop_rate: float) -> Result:
    torch.compiler.reset()
    threads = torch.get_num_threads()
    cotangents = [torch.randn_like(output) for output in tree_leaves(work.fn(*work.args))]
    functions = {"eager": work.fn, "inductor": torch.compile(work.fn), **work.specialists}
    if threads > 1:
        functions[SERIAL] = functions["inductor"]
    functions[OURS] = torch.compile(work.fn, backend=compile_graph, fullgraph=True)
    contenders: dict[str, Step] = {k: partial(step, fn, cotangents) for k, fn in functions.items()}
    extras = extra_peers(work, cotangents)
    contenders.update(extras)
    for name in (OURS, OURS, *extras):  # the second call is the one that may reuse a plan
        error = relative_error(work, contenders[name], cotangents)
        # A peer need only compute the same thing: it may well round more often.
        require_right(name, error, TOLERANCE[cotangents[0].dtype] * (1 if name == OURS else 100))

    def arguments_on(counts: dict[str, int], name: str) -> tuple[Any, ...]:
        torch.set_num_threads(counts.get(name, threads))
        return tuple(next_args(work))

    times = time_in_turns(contenders, seconds, partial(arguments_on, {SERIAL: 1}))
    sweep = {str(count): count for count in thread_counts}
    ours = dict.fromkeys(sweep, contenders[OURS])
    swept = time_in_turns(ours, seconds / 4, partial(arguments_on, sweep))
    moved, copies = bytes_moved(work, cotangents), {}
    for count in thread_counts:
        torch.set_num_threads(count)
        copies[count] = moved / copy_bandwidth(moved)
    torch.set_num_threads(threads)
    floor = max(min(copies.values()), work.flops / flop_rate)
    memory = {k: peak_bytes(partial(contenders[k], *next_args(work))) for k in ("eager", OURS)}
    return Result(
        {name: 1e3 * time for name, time in times.items()},
        1e3 * floor,
        memory,
        {sweep[name]: 1e3 * time for name, time in swept.items()},
        {count: 1e3 * time for count, time in copies.items()},
    )
