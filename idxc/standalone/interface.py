"""What a library exports: a C function for each of the module's, and for each derivative."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import float_positions, results_of
from idxc.autodiff.links import fresh_name, positions_of
from idxc.dialects.builder import functions
from idxc.dialects.sizes import Size, format_shape, names_in, substitute
from idxc.dialects.types import PlanType
from idxc.errors import ArgumentError, UnsupportedError
from idxc.pipeline import DERIVED, lower, program_of
from idxc.program.arrays import value_for
from idxc.program.artifact import (
    Function,
    Kernel,
    TensorSlot,
    bound_sizes,
    dims_of,
    entry_among,
)
from idxc.targets import Target

_RESERVED = ("create", "destroy", "message", "instructions", "use_instructions", "handle", "status")


@dataclass(frozen=True)
class Entry:
    """`arguments` and `results` name those of `function`. The caller does not pass `weights`."""

    name: str
    summary: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]
    function: Function
    weights: Mapping[int, Tensor]
    fixed_sizes: Mapping[str, int]  # those that the weights give

    @property
    def sizes(self) -> list[str]:
        """The names of the sizes that the caller passes."""
        dims = (dim for slot in self.function.arguments for dim in dims_of(slot))
        names = (dim.name for dim in dims if isinstance(dim, Size))
        return [name for name in dict.fromkeys(names) if name and name not in self.fixed_sizes]

    @property
    def found_sizes(self) -> list[str]:
        """The sizes from data that results have. The caller says how much room it has for each."""
        used = names_in(*(dim for slot in self.function.results for dim in dims_of(slot)))
        return [name for name in self.function.data_sizes if name in used]

    @property
    def inputs(self) -> list[tuple[str, TensorSlot]]:
        named = enumerate(zip(self.arguments, self.function.arguments, strict=True))
        return [
            (n, s) for k, (n, s) in named if isinstance(s, TensorSlot) and k not in self.weights
        ]


@dataclass(frozen=True)
class Interface:
    prefix: str
    entries: tuple[Entry, ...]
    kernels: dict[str, Kernel]


def weights_of(module: ModuleOp) -> tuple[int, ...]:
    """The arguments that `idxc import` made of a model's parameters and buffers."""
    found = (f for f in functions(module) if "idx.weights" in f.attributes)
    return next((positions_of(function, "weights") for function in found), ())


def identifier(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def make_interface(
    module: ModuleOp,
    name: str,
    target: Target,
    *,
    grad: bool,
    jvp: bool,
    weights: Mapping[int, Tensor],
) -> Interface:
    """It lowers the module in place. `weights` are arguments of the main function."""
    primals = list(functions(module))
    if not primals:
        raise UnsupportedError("the module has no function to call")
    main = entry_among([function.sym_name.data for function in primals])
    for function in primals:
        if any(isinstance(v.type, PlanType) for v in (*function.args, *results_of(function))):
            raise UnsupportedError(
                f"@{function.sym_name.data} takes or returns a plan, which only torch's runtime "
                "can pass: compile the module as it was before `idxc opt`"
            )
    lower(module, target, stop_after=DERIVED)
    described = []
    for function in list(functions(module)):
        own = weights if function.sym_name.data == main else {}
        described += [(own, each) for each in _variants(module, function, own, grad, jvp)]
    program = program_of(lower(module, target, start_after=DERIVED), target)
    compiled = {function.name: function for function in program.functions}
    entries, taken = [], set(_RESERVED)
    for own, (symbol, label, summary, arguments, results) in described:
        if identifier(label) in taken:
            raise UnsupportedError(
                f"two things in C would be called {identifier(label)}: rename one"
            )
        taken.add(identifier(label))
        entry = Entry(identifier(label), summary, arguments, results, compiled[symbol], {}, {})
        entries.append(_with_weights(entry, own))
    prefix = identifier(name) if re.match("[A-Za-z]", name) else f"lib{identifier(name)}"
    return Interface(prefix, tuple(entries), {kernel.name: kernel for kernel in program.kernels})


class _Variant(NamedTuple):
    symbol: str  # in the module
    label: str
    summary: str
    arguments: tuple[str, ...]
    results: tuple[str, ...]


def _variants(
    module: ModuleOp, function: FuncOp, weights: Mapping[int, Tensor], grad: bool, jvp: bool
) -> Iterator[_Variant]:
    """The function and its derivatives, which join the module."""
    name = function.sym_name.data
    given = tuple(a.name_hint or f"arg{a.index}" for a in function.args)
    made = tuple(f"out{k}" for k in range(len(results_of(function))))
    yield _Variant(name, name, "The function.", given, made)
    inputs = [k for k in float_positions(function.args) if k not in weights]
    outputs = float_positions(results_of(function))
    if not (inputs and outputs):
        return
    varied, varying = [given[k] for k in inputs], [made[k] for k in outputs]

    def derived(
        suffix: str, derive: Callable[..., FuncOp], noun: str, takes: list[str], gives: list[str]
    ) -> _Variant:
        symbol, summary = fresh_name(module, f"{name}_{suffix}"), f"The function and its {noun}."
        module.body.block.add_op(derive(function, symbol, inputs, outputs))
        return _Variant(symbol, f"{name}_{suffix}", summary, (*given, *takes), (*made, *gives))

    def of(kind: str, names: Sequence[str]) -> list[str]:
        return [f"{kind} of {each}" for each in names]

    if grad:
        yield derived(
            "grad", vjp_function, "gradient", of("cotangent", varying), of("gradient", varied)
        )
    if jvp:
        yield derived(
            "jvp", jvp_function, "tangents", of("tangent", varied), of("tangent", varying)
        )


def _with_weights(entry: Entry, arrays: Mapping[int, Tensor]) -> Entry:
    weights, slots = {}, {}
    for k, array in arrays.items():
        slot = entry.function.arguments[k] if k < len(entry.arguments) else None
        if not isinstance(slot, TensorSlot):
            raise ArgumentError(f"the weights hold arg{k}, but the function has no such tensor")
        value = value_for(slot, array, f"arg{k} of the weights")
        assert isinstance(value, Tensor)
        weights[k], slots[k] = value, slot
    sizes = bound_sizes((slot, weights[k].shape) for k, slot in slots.items())
    for k, slot in slots.items():
        if tuple(substitute(dim, sizes) for dim in slot.shape) != weights[k].shape:
            shapes = f"{format_shape(slot.shape)}, but has {list(weights[k].shape)}"
            raise ArgumentError(f"arg{k} of the weights must have the shape {shapes}")
    return replace(entry, weights=weights, fixed_sizes=sizes)
