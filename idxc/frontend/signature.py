"""How the values at the edge of a graph become a function's arguments and results."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from idxc.errors import UnsupportedError
from idxc.frontend.symbols import Symbols, python_source
from idxc.sizes import Dim, Size, names_in, render, substitute


def _stride(tensor: torch.Tensor, axis: int) -> int:
    """A number that orders as the stride does. Strides are products of sizes, so any will do."""
    stride = tensor.stride(axis)
    if isinstance(stride, int):
        return stride
    expr = stride.node.expr
    return int(expr.subs(dict.fromkeys(expr.free_symbols, 64)))


def repeated_axes(tensor: torch.Tensor) -> list[int]:
    """The axes of stride 0, where there is surely a first element to read."""
    return [
        axis
        for axis, size in enumerate(tensor.shape)
        if _stride(tensor, axis) == 0 and statically_known_true(size > 1)
    ]


def memory_order(tensor: torch.Tensor) -> tuple[int, ...]:
    """The axes from the largest stride to the smallest. Those with no say keep their places."""
    strides = {
        axis: stride
        for axis, size in enumerate(tensor.shape)
        if (stride := _stride(tensor, axis)) != 0 and not statically_known_true(size <= 1)
    }
    ordered = iter(sorted(strides, key=lambda axis: -strides[axis]))
    return tuple(next(ordered) if axis in strides else axis for axis in range(tensor.dim()))


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(order)), key=order.__getitem__))


def permuted_source(source: str, order: Sequence[int]) -> str:
    return source if list(order) == sorted(order) else f"{source}.permute{tuple(order)}"


def define(source: str, name: str, scope: Mapping[str, Any]) -> Callable[..., Any]:
    """The function that generated source defines."""
    namespace = {"math": math, "torch": torch, **scope}
    exec(compile(source, f"<idxc {name}>", "exec"), namespace)
    function: Callable[..., Any] = namespace[name]
    return function


@dataclass(frozen=True)
class Adapter:
    """Python for the arguments, from inputs `i0...`, and for the outputs, from results `r0...`."""

    input_count: int
    arguments: tuple[str, ...]
    outputs: tuple[str, ...]

    def wrap(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        inputs = tuple(f"i{number}" for number in range(self.input_count))
        results = tuple(f"r{number}" for number in range(len(self.outputs)))
        if (self.arguments, self.outputs) == (inputs, results):
            return compiled
        source = (
            f"def adapted({', '.join(inputs)}):\n"
            f"    [{', '.join(results)}] = compiled({', '.join(self.arguments)})\n"
            f"    return ({''.join(f'{output}, ' for output in self.outputs)})\n"
        )
        return define(source, "adapted", {"compiled": compiled})


class MissingSizeError(UnsupportedError):
    """No value at hand gives a size that the function needs."""


class SizeSources:
    """Finds a Python expression for each size name, from sizes whose expressions are known."""

    def __init__(self, symbols: Symbols) -> None:
        self.symbols = symbols
        self.sources: dict[str, str] = {}
        self.compound: list[tuple[Dim, str]] = []

    def learn(self, size: int | torch.SymInt, source: str) -> None:
        dim = self.symbols.dim(size)
        if isinstance(dim, Size) and dim.name:
            self.sources.setdefault(dim.name, source)
        elif isinstance(dim, Size):
            self.compound.append((dim, source))

    def source(self, name: str, ask: Callable[[Any], str | None]) -> str:
        """`ask(expression)` is the last resort."""
        expr = next(expr for expr, given in self.symbols.names.items() if given == name)
        found = self.sources.get(name) or self._solve(name)
        if found is None and not expr.is_Symbol:
            found = python_source(
                expr, lambda s: f"({self.source(str(self.symbols.polynomial(s)), ask)})"
            )
        found = found or ask(expr)
        if found is None:
            raise MissingSizeError(f"no input gives the size {expr}")
        self.sources[name] = found
        return found

    def _solve(self, name: str) -> str | None:
        for dim, source in self.compound:
            rest = substitute(dim, {name: 0})
            slope = substitute(dim, {name: 1}) - rest
            is_linear = isinstance(slope, int) and slope and dim == slope * Size.named(name) + rest
            if is_linear and set(names_in(rest)) <= self.sources.keys():
                return f"({source} - ({render(rest, lambda n: f'({self.sources[n]})')})) // {slope}"
        return None
