"""How a step scales with its size and its threads, and how long the first one takes.

python -m idxc.bench.scaling [size] [threads] [start]
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from functools import partial
from typing import Any

import torch

from idxc.bench.harness import copy_bandwidth, peak_bytes, require_right, run_named, time_in_turns
from idxc.bench.measure import bytes_moved, next_args, relative_error, step
from idxc.bench.variety import weighted_sum
from idxc.bench.workloads import Workload
from idxc.bench.zoo.indices import Graph, power_law_graph
from idxc.frontend.dynamo import compile_graph

_FIRST_STEP = """
import sys, time, torch, warnings
warnings.filterwarnings("ignore", message="Sparse")
from idxc.bench.workloads import FAMILIES
work = {**FAMILIES["index"], **FAMILIES["fused"], **FAMILIES["gemm"]}[sys.argv[2]]()
start = time.perf_counter()
torch.compile(work.fn, backend=sys.argv[1])(*work.args).sum().backward()
print(time.perf_counter() - start)
"""


def _gcn(graph: Graph, fresh: bool) -> tuple[Workload, partial[Any], int]:
    """The workload, its compiled step, and the bytes that the step must move."""
    torch.compiler.reset()
    work = weighted_sum(lambda: graph, 64)
    work.fresh_indices = fresh
    cotangents = [torch.randn_like(work.args[0])]
    compiled = torch.compile(work.fn, backend=compile_graph, fullgraph=True)
    return work, partial(step, compiled, cotangents), bytes_moved(work, cotangents)


def _arguments(work: Workload, name: str) -> tuple[Any, ...]:
    if name.isdigit():
        torch.set_num_threads(int(name))
    return tuple(next_args(work))


def size() -> None:
    for fresh in (False, True):
        for nodes, edges in ((10**5, 10**6), (10**5, 10**7), (10**6, 10**7)):
            work, run, moved = _gcn(power_law_graph(nodes, edges), fresh)
            seconds = time_in_turns({"idxc": run}, 1, partial(_arguments, work))["idxc"]
            peak, floor = peak_bytes(partial(run, *next_args(work))), moved / copy_bandwidth(moved)
            print(
                f"{nodes:>9,} nodes, {edges:>10,} {'fresh' if fresh else 'cached':6} edges: "
                f"{1e3 * seconds:8.2f} ms, "
                f"{seconds / floor:4.1f}x the floor, {peak / 1e6:7.1f} MB"
            )


def threads() -> None:
    most = torch.get_num_threads()
    src, dst, nodes = power_law_graph(10_000, 500_000)
    hot = torch.where(torch.rand(len(dst)) < 0.9, 0, dst)
    for label, ends, fresh in [
        ("cached", dst, False),
        ("fresh", dst, True),
        ("hot row", hot, False),
    ]:
        work, run, _ = _gcn((src, ends, nodes), fresh)
        require_right(label, relative_error(work, run, run.args[1]))
        times = time_in_turns({"1": run, str(most): run}, 2, partial(_arguments, work))
        print(f"{label:8} {most} threads are {times['1'] / times[str(most)]:.2f}x as fast as one")
    torch.set_num_threads(most)


def start() -> None:
    for name in ("embedding", "gcn", "gat", "attention_scores"):
        with tempfile.TemporaryDirectory() as scratch:
            caches = {
                "IDXC_CACHE_DIR": f"{scratch}/idxc",
                "TORCHINDUCTOR_CACHE_DIR": f"{scratch}/torch",
            }
            environment = {**os.environ, **caches, "TMPDIR": scratch}
            seconds = [
                float(
                    subprocess.check_output(
                        [sys.executable, "-c", _FIRST_STEP, backend, name], env=environment
                    )
                )
                for backend in ("idxc", "idxc", "inductor")
            ]
        print(
            "{:17} idxc {:.1f} s cold and {:.1f} s warm, Inductor {:.1f} s cold".format(
                name, *seconds
            )
        )


if __name__ == "__main__":
    run_named({part.__name__: part for part in (size, threads, start)}, sys.argv[1:])
