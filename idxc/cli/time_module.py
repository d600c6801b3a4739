"""Times a user's module, kernel by kernel."""

from __future__ import annotations

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import idxc
from idxc.cli.session import device_for
from idxc.dialects.sizes import format_shape, names_in, substitute
from idxc.dialects.typical import state_typical
from idxc.errors import ArgumentError, IndexRangeError
from idxc.pipeline import compile_module
from idxc.program.arrays import load_arrays, take_arguments
from idxc.program.artifact import (
    Function,
    Launch,
    MakePlans,
    SizeSlot,
    TensorSlot,
    entry_among,
)
from idxc.runtime.host import load_functions
from idxc.source import read_module
from idxc.targets import Target

DEFAULT_SIZE = 10_000
DEFAULT_ELEMENTS = 1 << 22  # bounds a tensor that has several sizes left to the default


class _Stopwatch:
    """Times functions, and each of their steps."""

    def __init__(self, device: torch.device) -> None:
        self.wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
        self.samples: dict[tuple[object, str], list[float]] = defaultdict(list)

    def timer(self, label: str) -> Callable[[], Any]:
        key = (object(), label)

        @contextmanager
        def timing() -> Iterator[None]:
            self.wait()
            start = time.perf_counter()
            yield
            self.wait()
            self.samples[key].append(time.perf_counter() - start)

        return timing

    def step(self, step: Launch | MakePlans) -> Callable[[], Any]:
        if isinstance(step, MakePlans):
            count, origin = len(step.requests), step.requests[0].origin
            return self.timer(f"  {count} plans" if count > 1 else f"  plan for {origin}")
        count = len(step.members)
        what = f"{count} together" if count > 1 else format_shape(step.members[0].views[-1].shape)
        return self.timer(f"  {step.kernel} {what}")


def bench_module(
    path: Path,
    target: Target,
    grad: bool,
    sizes: dict[str, int],
    inputs: Path | None,
    seconds: float,
) -> str:
    program = compile_module(state_typical(read_module(path), sizes), target, grad=grad)
    named = {function.name: function for function in program.functions}
    entry = named[entry_among(named)]
    device = device_for(program)
    watch = _Stopwatch(device)
    functions = {
        name: watch.timer(f"@{name}")()(function)
        for name, function in load_functions(program, watch.step).items()
    }
    if inputs is None:
        sizes = _complete_sizes(entry, sizes)
        arguments = _random_arguments(entry, sizes, functions[entry.name], device)
        given = ", ".join(f"{name} = {size}" for name, size in sizes.items())
        title = "random inputs" + (f" with {given}" if given else "")
    else:
        found = take_arguments(entry.arguments, load_arrays(inputs), str(inputs))
        arguments = [a.to(device) if isinstance(a, Tensor) else a for a in found]
        title = str(inputs)
    link = next((link for link in program.gradients if link.function == entry.name), None)
    cotangents: list[Tensor] = []

    def step() -> None:
        results = functions[link.forward if link else entry.name](*arguments)
        if link:
            cotangents[:] = cotangents or [torch.randn_like(results[k]) for k in link.outputs]
            values = (*arguments, *results)
            functions[link.backward](*(values[k] for k in link.saved), *cotangents)

    step()
    watch.samples.clear()
    deadline = time.perf_counter() + seconds
    while not watch.samples or time.perf_counter() < deadline:
        step()
    return _table(f"{path.name} on {target.name}, {title}", watch.samples)


def _table(title: str, samples: Mapping[tuple[object, str], list[float]]) -> str:
    """A function's own row comes after its steps, and includes its host code."""
    rows = [(label, statistics.median(times)) for (_, label), times in samples.items()]
    total = sum(seconds for label, seconds in rows if label.startswith("@"))
    width = max(len(label) for label, _ in rows)
    lines = [f"{label:{width}}  {1e6 * s:10.1f} us  {s / total:4.0%}" for label, s in rows]
    return "\n".join([title, *lines, f"{'total':{width}}  {1e6 * total:10.1f} us"])


def _complete_sizes(function: Function, given: dict[str, int]) -> dict[str, int]:
    shapes = [
        slot.shape if isinstance(slot, TensorSlot) else (slot.size,)
        for slot in function.arguments
        if isinstance(slot, TensorSlot | SizeSlot)
    ]
    names = names_in(*(dim for shape in shapes for dim in shape))
    if unknown := [name for name in given if name not in names]:
        known = ", ".join(names) or "none"
        raise ArgumentError(f"{function.name} has no size named {unknown[0]}: it has {known}")
    most = max((len(set(names_in(*shape)) - given.keys()) for shape in shapes), default=1)
    default = min(DEFAULT_SIZE, int(DEFAULT_ELEMENTS ** (1 / max(most, 1)) / 4))
    return {name: given.get(name, max(default, 2)) for name in names}


def _random_arguments(
    function: Function, sizes: dict[str, int], run: Callable[..., Any], device: torch.device
) -> list[Any]:
    """Indices are uniform over as many rows as each can be shown to take."""
    generator = torch.Generator().manual_seed(0)
    arguments: list[Any] = []
    extents = set(sizes.values())
    for slot in function.arguments:
        if isinstance(slot, SizeSlot):
            arguments.append(substitute(slot.size, sizes))
        elif isinstance(slot, TensorSlot):
            shape: list[Any] = [substitute(dim, sizes) for dim in slot.shape]
            extents.update(shape)
            values = torch.rand(shape, generator=generator) + 0.5
            values = values > 1 if slot.dtype.kind == "bool" else values * slot.dtype.is_float
            arguments.append(values.to(device, getattr(torch, slot.dtype.torch_name)))
        else:
            raise ArgumentError(f"{function.name} takes a plan, so it cannot be timed alone")

    def accepts(index: Tensor, bound: int) -> bool:
        index.fill_(bound - 1)
        try:
            run(*arguments)
            if device.type != "cpu":
                idxc.synchronize()
        except IndexRangeError:
            return False
        return True

    for index, slot in zip(arguments, function.arguments, strict=True):
        if isinstance(slot, TensorSlot) and slot.dtype.is_integer:
            bounds = {max(1, min(extent, int(slot.dtype.highest))) for extent in (*extents, 1)}
            bound = next((b for b in sorted(bounds)[::-1] if accepts(index, b)), 1)
            index.copy_(torch.randint(bound, index.shape, generator=generator))
    return arguments
