"""One call of a compiled function on the arrays of a file, as `idxc run` makes it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import idxc
from idxc.errors import ArgumentError, IndexRangeError
from idxc.program.arrays import load_arrays, save_arrays, take_arguments, to_numpy, value_for
from idxc.program.artifact import PlanSlot, Program, Slot, entry_among
from idxc.runtime.host import load_functions


class Session:
    def __init__(self, program: Program, name: str | None, inputs: str | None) -> None:
        functions = {function.name: function for function in program.functions}
        name = name or entry_among(functions)
        if name not in functions:
            raise ArgumentError(f"no function is called {name!r}: choose from {list(functions)}")
        self.function = functions[name]
        if any(isinstance(slot, PlanSlot) for slot in self.function.results):
            raise ArgumentError(f"{name} returns a plan, which a file cannot hold")
        if inputs is None and self.function.arguments:
            raise ArgumentError(f"{name} takes arguments: give arg0, ... in --inputs FILE.npz")
        self.gradient = next((link for link in program.gradients if link.function == name), None)
        self.jvp = next((link for link in program.jvps if link.function == name), None)
        self.file = inputs or "--inputs"
        self.arrays = load_arrays(inputs) if inputs else {}  # those not yet used
        self.device = device_for(program)
        arguments = take_arguments(self.function.arguments, self.arrays, self.file)
        self.arguments = [a.to(self.device) if isinstance(a, Tensor) else a for a in arguments]
        self.functions = load_functions(program)
        self.results: dict[str, Tensor | int] = {}

    def has(self, prefix: str) -> bool:
        return any(name.startswith(prefix) for name in self.arrays)

    def add_results(self) -> None:
        self._call(self.function.name)

    def add_gradients(self) -> None:
        if (link := self.gradient) is None:
            raise ArgumentError(f"{self.function.name} has no float argument and result for --grad")
        results = self._call(link.forward)
        cotangents = self._seeds("cotangent", link.outputs, self.function.results, results)
        values = (*self.arguments, *results)
        gradients = self.functions[link.backward](*(values[k] for k in link.saved), *cotangents)
        self.results.update(zip((f"grad{k}" for k in link.inputs), gradients, strict=True))

    def add_tangents(self) -> None:
        if (link := self.jvp) is None:
            raise ArgumentError(f"{self.function.name} has no float argument and result for --jvp")
        seeds = self._seeds("tangent", link.inputs, self.function.arguments, self.arguments)
        tangents = self._call(link.name, *seeds)[len(self.function.results) :]
        self.results.update(zip((f"out_tangent{k}" for k in link.outputs), tangents, strict=True))

    def deliver(self, output: str | None) -> None:
        if self.device.type != "cpu":
            idxc.synchronize()  # a GPU reports a bad index late
        if output is not None:
            save_arrays(output, self.results)
            return
        for name, value in self.results.items():
            array = to_numpy(value)
            print(f"{name}: {array.dtype}{list(array.shape)}\n{array}")

    def _call(self, name: str, *more: Tensor) -> tuple[Any, ...]:
        """Call a function whose first results are those of the chosen one."""
        try:
            results = self.functions[name](*self.arguments, *more)
        except (ArgumentError, IndexRangeError) as error:
            if self.arguments:
                error.args = (f"{error}, in the call on {self.file}",)
            raise
        self.results.update((f"out{k}", results[k]) for k in range(len(self.function.results)))
        return results

    def _seeds(
        self, prefix: str, positions: Sequence[int], slots: Sequence[Slot], values: Sequence[Any]
    ) -> list[Tensor]:
        """The tangents or cotangents of `values`. If the file has any, the others are zero."""
        names = {position: f"{prefix}{position}" for position in positions}
        if names and self.arrays.keys().isdisjoint(names.values()):
            is_loss = prefix == "cotangent" and len(names) == 1 and values[positions[0]].ndim == 0
            if is_loss:
                return [torch.ones_like(values[positions[0]])]
            raise ArgumentError(f"{self.file} lacks {', '.join(list(names.values())[:20])}")
        seeds = []
        for position, name in names.items():
            like, label = values[position], f"{name} of {self.file}"
            given = self.arrays.pop(name, None)
            seed = (
                torch.zeros_like(like)
                if given is None
                else value_for(slots[position], given, label)
            )
            assert isinstance(seed, Tensor)
            if seed.shape != like.shape:
                shapes = f"{list(like.shape)}, but has {list(seed.shape)}"
                raise ArgumentError(f"{label} must have the shape {shapes}")
            seeds.append(seed.to(self.device))
        return seeds


def architecture_at_hand() -> str | None:
    """That of torch's current GPU, if there is one."""
    from idxc.runtime.gpu import nearest_architecture

    return nearest_architecture(torch.device("cuda")).name if torch.cuda.is_available() else None


def device_for(program: Program) -> torch.device:
    """With no GPU this is the CPU all the same: the driver then says what is missing."""
    is_interpreted = program.target == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    on_gpu = program.target != "cpu" and not is_interpreted and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
