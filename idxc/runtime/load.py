"""Calls a compiled folder. This needs torch, and none of the compiler."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cache
from typing import Any, NoReturn

import torch
from torch import Tensor

from idxc.dialects.sizes import Size, substitute
from idxc.errors import ArtifactError, UnsupportedError
from idxc.program.artifact import Function, Program, SizeSlot, Slot, TensorSlot, entry_among
from idxc.program.folder import read_program
from idxc.runtime.autograd import Differentiable, Interface, Positions, Residuals, Run, Split
from idxc.runtime.host import load_functions


def load(directory: str | os.PathLike[str]) -> Functions:
    """What `idxc compile -o` wrote: its entry function, with the others as attributes.

    It has gradients if compiled with `--grad`, and tangents if compiled with `--jvp`.
    """
    return load_program(read_program(directory))


def load_program(program: Program) -> Functions:
    derived = {name for g in program.gradients for name in (g.forward, g.backward)}
    derived |= {jvp.name for jvp in program.jvps}
    runs = load_functions(program)
    loaded = [LoadedFunction(program, function, runs) for function in program.functions]
    return Functions(sorted(loaded, key=lambda function: function.interface.name in derived))


class Functions:
    """A module's functions as attributes. A call goes to `main`, or else to the first."""

    def __init__(self, functions: Sequence[Differentiable]) -> None:
        if not functions:
            raise ArtifactError("the module has no function to call")
        named = {function.interface.name: function for function in functions}
        vars(self).update(named)
        self.__entry__ = named[entry_among(named)]

    def __call__(self, *arguments: Any) -> Any:
        """One result bare, and several as a tuple."""
        results = self.__entry__.call(*arguments)
        return results[0] if len(results) == 1 else results

    def __getattr__(self, name: str) -> Any:
        known = ", ".join(other for other in vars(self) if other != "__entry__")
        raise AttributeError(f"the module has no function named {name!r}: it has {known}")

    def __repr__(self) -> str:
        return repr(self.__entry__)


def _floats(slots: Sequence[Slot]) -> frozenset[int]:
    return frozenset(
        k for k, s in enumerate(slots) if isinstance(s, TensorSlot) and s.dtype.is_float
    )


def _zeros(slot: Slot, slots: Sequence[Slot], values: Sequence[Any], like: Tensor) -> Tensor:
    """A seed that autograd left out, in one element of memory. `values` give the sizes."""
    assert isinstance(slot, TensorSlot)
    sizes: dict[str, int] = {}
    for known, value in zip(slots, values, strict=False):
        if isinstance(known, TensorSlot):
            pairs = list(zip(known.shape, value.shape, strict=True))
        elif isinstance(known, SizeSlot):
            pairs = [(known.size, value)]
        else:
            pairs = [(known.entries, value.entries), (known.segments, value.segments)]
        sizes.update((dim.name, n) for dim, n in pairs if isinstance(dim, Size) and dim.name)
    shape: list[Any] = [substitute(dim, sizes) for dim in slot.shape]
    return like.new_zeros((), dtype=getattr(torch, slot.dtype.torch_name)).expand(shape)


def _partial(
    function: Function, run: Run, seeded: Positions, given: Positions, results: Sequence[int]
) -> Run:
    """A derivative that takes only the `given` of its last arguments, and keeps some results."""
    slots, count = function.arguments, len(function.arguments) - len(seeded)

    def partial(*arguments: Any, donated: Sequence[Any] = ()) -> tuple[Any, ...]:
        values = arguments or donated
        seeds = dict(zip(given, values[count:], strict=True))
        filled = [
            seeds[k] if k in seeds else _zeros(slot, slots, values[:count], values[-1])
            for k, slot in zip(seeded, slots[count:], strict=True)
        ]
        everything = run(*values[:count], *filled)
        return tuple(everything[k] for k in results)

    is_whole = given == seeded and len(results) == len(function.results)
    return run if is_whole else partial


class _Final(Differentiable):
    """A compiled function that has no derivatives."""

    def __init__(self, interface: Interface, run: Run) -> None:
        super().__init__(interface)
        self._run = run

    def _refuse(self, what: str, remedy: str = "call idxc.compile on its module") -> NoReturn:
        raise UnsupportedError(f"{self.interface.name} was compiled without {what}: {remedy}")

    def primal(self, device: torch.device) -> Run:
        return self._run

    def split(self, device: torch.device, inputs: Positions) -> Split:
        self._refuse("higher derivatives")

    def residuals(self, inputs: Positions, taken_for: Positions) -> Residuals:
        return Residuals()

    def pullback(self, residuals: Residuals, inputs: Positions, outputs: Positions) -> Run:
        self._refuse("higher derivatives, which create_graph=True and torch.func need")

    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        self._refuse("higher derivatives")

    def batched(self, mapped: Positions, innermost: bool) -> tuple[Run, tuple[bool, ...]]:
        self._refuse("a batch axis, which vmap needs")

    def call_traced(self, arguments: Sequence[Any]) -> tuple[Any, ...]:
        self._refuse("the IR that tracing through it needs")


class LoadedFunction(_Final):
    def __init__(self, program: Program, function: Function, runs: dict[str, Run]) -> None:
        name, inputs, outputs = (
            function.name,
            _floats(function.arguments),
            _floats(function.results),
        )
        influences = [inputs if k in outputs else frozenset() for k in range(len(function.results))]
        super().__init__(
            Interface(
                name, _kinds(function.arguments), _kinds(function.results), tuple(influences)
            ),
            runs[name],
        )
        self._functions, self._host = {f.name: f for f in program.functions}, runs
        self._gradient = next((g for g in program.gradients if g.function == name), None)
        self._jvp = next((jvp for jvp in program.jvps if jvp.function == name), None)
        self._pushforward = cache(self._make_pushforward)

    def __repr__(self) -> str:
        return f"<idxc function @{self.interface.name}, loaded>"

    def split(self, device: torch.device, inputs: Positions) -> Split:
        gradient = self._gradient
        if gradient is None:
            self._refuse("a gradient", "pass --grad to `idxc compile`")

        def backward(wanted: Positions, present: Positions) -> Run:
            function, run = self._functions[gradient.backward], self._host[gradient.backward]
            kept = [gradient.inputs.index(i) for i in wanted]
            return _partial(function, run, gradient.outputs, present, kept)

        kinds = _kinds(self._functions[gradient.forward].results)
        return Split(self._host[gradient.forward], kinds, gradient.saved, backward)

    def pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        return self._pushforward(inputs, outputs)

    def _make_pushforward(self, inputs: Positions, outputs: Positions) -> Run:
        if self._jvp is None:
            self._refuse("forward mode", "pass --jvp to `idxc compile`")
        jvp, count = self._jvp, len(self.interface.influences)
        kept = [count + jvp.outputs.index(k) for k in outputs]
        run = _partial(self._functions[jvp.name], self._host[jvp.name], jvp.inputs, inputs, kept)
        kinds = self.interface.is_tensor + (True,) * len(inputs)
        sources = frozenset(self.inputs) | frozenset(range(len(kinds) - len(inputs), len(kinds)))
        return _Final(
            Interface(jvp.name, kinds, (True,) * len(outputs), (sources,) * len(outputs)), run
        ).call


def _kinds(slots: Sequence[Slot]) -> tuple[bool, ...]:
    return tuple(isinstance(slot, TensorSlot) for slot in slots)
