"""The host's time for a training step on a GPU target, into a driver that returns at once.

It needs no GPU: tensors are on the CPU, and no kernel is built or run. The models have their full
widths and a few hundred rows, so that the ops left to torch cost little more than their dispatch.

The time is that of a whole step through `torch.compile(backend="idxc")`: Dynamo's guards, the
forward pass, a loss, autograd, the backward pass, plans and their sorts, and every allocation, from
torch's CPU allocator. It leaves out the optimiser, and the time inside the vendor's driver and
BLAS. Each BLAS call goes through torch's dispatcher, on empty matrices. A launch is a kernel of
idxc's, a BLAS call, or an op of torch's that computes something.
"""

from __future__ import annotations

import argparse
import ctypes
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
from idxc.runtime.gpu import gemm, host_program
from idxc.runtime.gpu.kernels import Loaded
from idxc.runtime.hip import driver as hip_driver
from idxc.runtime.hip import modules
from idxc.runtime.triton import driver as triton_driver
from idxc.runtime.triton import geometry, interpreter

DRIVER = "long launches; int launch(void) { return ++launches, 0; }"
FREE_OPS = ("empty", "detach", "_unsafe_view", "lift_fresh")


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


def without_a_device() -> ExitStack:
    empty = torch.empty(0, 0)
    nothing = partial(torch.mm, empty, empty, out=torch.empty(0, 0))

    def products(*arguments: Any, real: Any = gemm.blas_products) -> Any:
        return lambda a, b, out: nothing(), real(*arguments)[1]

    stack, loaded = ExitStack(), Loaded(null_driver().launch, function=1, threads=1)
    for owner, name, value in (
        (interpreter.Kernel, "load", lambda self: loaded),
        (modules.Entry, "load", lambda self: loaded),
        (modules.Entry, "builder", lambda self: int),
        (triton_driver.TritonDriver, "check_device", lambda self, device: None),
        (hip_driver.HipDriver, "check_device", lambda self, device: None),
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

    def seconds(batches: Sequence[Any]) -> float:
        start = time.process_time()
        for batch in batches:
            model(*batch).square().mean().backward()
            for parameter in parameters:
                parameter.grad = None
        return (time.process_time() - start) / len(batches)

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

    kept_count, new_count = count(fixed), count(copied(fixed))
    kept, repeated, unseen = [], [], []
    with patch.object(host_program, "trace_layout", wraps=host_program.trace_layout) as traced:
        for turn in range(options.rounds):
            kept.append(seconds([fixed] * steps))
            repeated.append(seconds([copied(fixed) for _ in range(steps)]))
            unseen.append(seconds([inputs(8 + n * options.rounds + turn) for n in range(steps)]))
    # Means, so that the steps which met a new layout count.
    kept_us, repeated_us, unseen_us = (1e6 * sum(t) / len(t) for t in (kept, repeated, unseen))
    return (
        f"{name:14}{kept_count:9}{kept_us:9.0f}{kept_us / kept_count:8.1f}"
        f"{new_count:11}{repeated_us:9.0f}{repeated_us / new_count:8.1f}"
        f"{unseen_us:11.0f}{unseen_us / repeated_us:7.2f}x{traced.call_count:9}"
    )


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
    print(f"{'':14}{'the same tensors':>26}{'new tensors, same sizes':>28}{'sizes never seen':>28}")
    columns = f"{'launches':>9}{'us':>9}{'each':>8}"
    print(f"{'':14}{columns}  {columns}{'us':>11}{'ratio':>8}{'layouts':>9}")
    with without_a_device():
        for name in options.models:
            print(measure(name, options), flush=True)


if __name__ == "__main__":
    main()
