"""The host's time for a training step on a GPU target, into a driver that returns at once.

It needs an idle machine, but no GPU: tensors are on the CPU, and no kernel is built or run. The
models have their full widths and a few hundred rows, so that the ops left to torch cost little more
than their dispatch.

The time is that of a whole step through `torch.compile(backend="idxc")`: Dynamo's guards, the
forward pass, a loss, autograd, the backward pass, plans and their sorts, and every allocation, from
torch's CPU allocator. It leaves out the optimiser, and the time inside the vendor's driver and
BLAS. Each BLAS call goes through torch's dispatcher, on empty matrices. A launch is a kernel of
idxc's, a BLAS call, or an op of torch's that computes something.

The second pair of columns is the part of that time in idxc's host functions: checking arguments,
plans, allocating, launching and BLAS calls. The rest is mostly Dynamo's and autograd's.
"""

from __future__ import annotations

import argparse
import ctypes
import logging
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache, partial
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from idxc.bench.zoo import forces, graphs
from idxc.bench.zoo.example import Example
from idxc.runtime.cpu.toolchain import built_file
from idxc.runtime.gpu import GpuDriver, gemm, host_program
from idxc.runtime.gpu.kernels import Loaded
from idxc.runtime.hip import driver as hip_driver
from idxc.runtime.hip import modules
from idxc.runtime.triton import driver as triton_driver
from idxc.runtime.triton import geometry, interpreter

DRIVER = "long launches; int launch(void) { return ++launches, 0; }"
WAYS = ("the same tensors", "new, same sizes", "sizes never seen")
FREE_OPS = ("_assert_scalar", "empty", "detach", "_unsafe_view", "lift_fresh")


def molecules() -> tuple[Example, Callable[[int], Any]]:
    return graphs.molecules(True), lambda n: graphs.molecules(False).inputs(8 + n % 4)


def gat() -> tuple[Example, Callable[[int], Any]]:
    def inputs(n: int) -> Any:
        nodes = 100 + n % 97
        return torch.randn(nodes, 64), graphs.citation_like_edges(nodes, 400 + 2 * n)

    return graphs.MODELS["gat"](True), inputs


def schnet_forces() -> tuple[Example, Callable[[int], Any]]:
    def inputs(n: int) -> Any:
        element, position, pairs, cluster = forces.pyg_schnet(False).inputs(n % 2)
        return element, position, pairs[:, : pairs.shape[1] - n].contiguous(), cluster

    return forces.pyg_schnet(True), inputs


MODELS = {make.__name__: make for make in (molecules, gat, schnet_forces)}


@cache
def null_driver() -> ctypes.CDLL:
    return ctypes.CDLL(str(built_file(DRIVER, ("-O2", "-shared", "-fPIC"), ".so")))


class Stopwatch:
    seconds = 0.0

    @staticmethod
    def supervise(*arguments: Any, real: Any = GpuDriver.supervise) -> Any:
        run = real(*arguments)

        def timed(*given: Any, **options: Any) -> Any:
            start = time.perf_counter()
            results = run(*given, **options)
            Stopwatch.seconds += time.perf_counter() - start
            return results

        return timed


def without_a_device() -> ExitStack:
    empty = torch.empty(0, 0)
    nothing = partial(torch.mm, empty, empty, out=torch.empty(0, 0))

    def products(*arguments: Any, real: Any = gemm.blas_products) -> Any:
        return lambda *operands, out: nothing(), real(*arguments)[1]

    stack, loaded = ExitStack(), Loaded(null_driver().launch, function=1, threads=1)
    for owner, name, value in (
        (interpreter.Kernel, "load", lambda self: loaded),
        (modules.Entry, "load", lambda self: loaded),
        (modules.Entry, "builder", lambda self: int),
        (triton_driver.TritonDriver, "check_device", lambda self, device: None),
        (hip_driver.HipDriver, "check_device", lambda self, device: None),
        (GpuDriver, "supervise", lambda *arguments: Stopwatch.supervise(*arguments)),
        (geometry, "INTERPRETED_ELEMENTS", 0),
        (gemm, "blas_products", products),
    ):
        stack.enter_context(patch.object(owner, name, value))
    return stack


class TorchOps(TorchDispatchMode):
    count = 0

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not (op.is_view or any(name in op.__name__ for name in FREE_OPS))
        return op(*args, **(kwargs or {}))


def measure(name: str, options: argparse.Namespace) -> str:
    torch.compiler.reset()
    torch.manual_seed(0)
    example, inputs = MODELS[name]()
    settings = {"target": options.target, "atomics": not options.no_atomics, "rest": "eager"}
    model = torch.compile(example.model, backend="idxc", options=settings)
    parameters = list(example.model.parameters())

    def seconds(batches: Sequence[Any]) -> tuple[float, float]:
        """Of a step, and of its calls of idxc's host functions."""
        start, inside = time.perf_counter(), Stopwatch.seconds
        for batch in batches:
            model(*batch).square().mean().backward()
            for parameter in parameters:
                parameter.grad = None
        whole, own = time.perf_counter() - start, Stopwatch.seconds - inside
        return whole / len(batches), own / len(batches)

    def copied(batch: Any) -> Any:
        return tree_map_only(
            torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), batch
        )

    seconds([inputs(n) for n in range(8)])  # after which Dynamo's sizes are symbols
    fixed, steps = inputs(8 + options.steps * options.rounds // 2), options.steps
    seconds([fixed] * 3)
    launches = ctypes.c_long.in_dll(null_driver(), "launches")

    def count(batch: Any) -> int:
        launches.value = 0
        with TorchOps() as ops:
            seconds([batch])
        return launches.value + ops.count

    counts = count(fixed), count(copied(fixed))
    rounds = []
    with patch.object(host_program, "trace_layout", wraps=host_program.trace_layout) as traced:
        for turn in range(options.rounds):
            repeated = [copied(fixed) for _ in range(steps)]
            unseen = [inputs(8 + n * options.rounds + turn) for n in range(steps)]
            rounds.append([seconds(batches) for batches in ([fixed] * steps, repeated, unseen)])
    # Means, so that the steps which met a new layout count.
    times = (1e6 * torch.tensor(rounds).mean(0)).tolist()
    lines = [
        f"{name:15}{way:18}{launches:9}{whole:9.0f}{whole / launches:6.1f}"
        f"{own:9.0f}{own / launches:6.1f}"
        for way, launches, (whole, own) in zip(WAYS, (*counts, counts[1]), times, strict=True)
    ]
    whole, own = (new / old for new, old in zip(times[2], times[1], strict=True))
    ratios = f"{'new over same sizes':27}{whole:8.2f}x{own:14.2f}x"
    return "\n".join([*lines, f"{name:15}{ratios}  ({traced.call_count} layouts were new)"])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("models", nargs="*", default=list(MODELS), help=" ".join(MODELS))
    parser.add_argument("--target", choices=("triton", "hip"), default="triton")
    parser.add_argument("--no-atomics", action="store_true")
    parser.add_argument("--steps", type=int, default=40, help="in each round")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.models) - set(MODELS):
        parser.error(f"no model {min(unknown)}: choose from {', '.join(MODELS)}")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # results are whatever their memory held
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    print(f"{'':42}{'whole step':>15}{'host functions':>15}")
    print(f"{'':33}{'launches':>9}" + 2 * f"{'us':>9}{'each':>6}")
    with without_a_device():
        for name in options.models:
            print(measure(name, options), flush=True)


if __name__ == "__main__":
    main()
