"""Compares `torch.compile` with `idxc import` and `idxc compile`: `python -m idxc.bench.ways_in`.

For each model of the benchmark that imports, it counts the kernels of a training step that the two
have in common. That builds none. With `--seconds` it also builds them, and times the step.
"""

from __future__ import annotations

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import idxc
from idxc import torch_private as private
from idxc.bench.harness import keep_freed_memory, require_right, time_in_turns, worst_error
from idxc.bench.zoo import FAMILIES, MODELS
from idxc.errors import IdxcError
from idxc.frontend.importer.export import export
from idxc.pipeline import compile_module
from idxc.program.artifact import Launch, Program
from idxc.runtime.load import load_program
from idxc.source import parse_module
from idxc.targets import find_target

TOLERANCE = 1e-3


def traced_kernels(compiled: Callable[..., Any], args: Sequence[Any]) -> Counter[str]:
    """Each launch, by its kernel's name, which is a hash of its source."""
    graphs = idxc.explain(compiled, *args).graphs
    return Counter(k.name for graph in graphs for f in graph.functions for k in f.kernels)


def imported_kernels(program: Program) -> Counter[str]:
    halves = {name for link in program.gradients for name in (link.forward, link.backward)}
    steps = (step for f in program.functions if f.name in halves for step in f.steps)
    return Counter(step.kernel for step in steps if isinstance(step, Launch))


def _step(run: Callable[..., Any], args: Sequence[Any], sources: Sequence[Tensor]) -> list[Tensor]:
    output = private.tree_leaves(run(*args))[0]
    gradients = torch.autograd.grad(output.square().sum(), sources, materialize_grads=True)
    return [output.detach(), *gradients]


def compare(name: str, seconds: float, is_full: bool) -> str:
    torch.compiler.reset()
    torch.manual_seed(0)
    try:
        example = MODELS[name](is_full)
        model, args = example.model, example.inputs(0)
        exported = export(model, args)
        program = compile_module(parse_module(str(exported.module)), find_target(), grad=True)
    except IdxcError as error:  # its library is missing, or it does not import with gradients
        return f"skipped: {str(error).splitlines()[0][:100]}"
    # `idxc compile --grad` differentiates by every float argument, buffers included.
    sources = [t.requires_grad_() for t in exported.arguments if t.is_floating_point()]
    traced = idxc.compile(model, pure=True) if example.is_pure else model
    ours, theirs = traced_kernels(traced, args), imported_kernels(program)
    row = f"{ours.total():9}{theirs.total():9}{(ours & theirs).total():9}"
    if not seconds:
        return row
    traced = traced if example.is_pure else torch.compile(model, backend="idxc")
    steps = {
        "traced": partial(_step, traced, args, sources),
        "imported": partial(_step, load_program(program), exported.arguments, sources),
    }
    wanted = _step(model, args, sources)
    floor = 1e-3 * max(float(gradient.norm()) for gradient in wanted[1:])
    for way, step in steps.items():
        require_right(f"{name}, {way},", worst_error(step(), wanted, floor), TOLERANCE)
    first, second = time_in_turns(steps, seconds).values()
    return f"{row}{1e3 * first:11.2f}{1e3 * second:11.2f}{second / first:8.2f}"


def main(argv: Sequence[str] | None = None) -> int:
    parser, known = argparse.ArgumentParser(description=__doc__), [*FAMILIES, *MODELS]
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(known))
    parser.add_argument("--seconds", type=float, default=0, help="of timing, for each model")
    parser.add_argument("--tiny", action="store_true", help="use the tests' sizes")
    options = parser.parse_args(argv)
    if unknown := [name for name in options.models if name not in known]:
        parser.error(f"unknown model {unknown[0]!r}: choose from {', '.join(known)}")
    keep_freed_memory()
    warnings.filterwarnings("ignore", message="Sparse")
    times = f"{'traced ms':>11}{'import ms':>11}{'ratio':>8}" if options.seconds else ""
    print(f"{'launches':20}{'traced':>9}{'imported':>9}{'shared':>9}{times}")
    status = 0
    for name in (n for given in options.models or MODELS for n in FAMILIES.get(given, [given])):
        try:
            row = compare(name, options.seconds, not options.tiny)
        except IdxcError as error:
            row, status = f"error: {error}", 1
        print(f"{name:20}{row}", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
