"""The attributes by which a derived function says what it was derived from."""

from __future__ import annotations

from collections.abc import Iterable

from xdsl.dialects.builtin import ModuleOp, StringAttr
from xdsl.dialects.func import FuncOp

from idxc.dialects.builder import functions
from idxc.dialects.fields import Ints
from idxc.errors import InvalidModuleError
from idxc.program.artifact import Gradient, Jvp

ROLES = ("vjp", "jvp", "forward", "backward")


def link(function: FuncOp, role: str, primal: str, **positions: Iterable[int]) -> FuncOp:
    function.attributes[f"idx.{role}_of"] = StringAttr(primal)
    for name, values in positions.items():
        set_positions(function, name, values)
    return function


def set_positions(function: FuncOp, name: str, values: Iterable[int]) -> None:
    function.attributes[f"idx.{name}"] = Ints().encode(tuple(values))


def primal_of(function: FuncOp, role: str) -> str | None:
    name = function.attributes.get(f"idx.{role}_of")
    return name.data if isinstance(name, StringAttr) else None


def positions_of(function: FuncOp, name: str) -> tuple[int, ...]:
    attribute = function.attributes.get(f"idx.{name}")
    positions = None if attribute is None else Ints().decode(attribute)
    if positions is None:
        raise InvalidModuleError(f"@{function.sym_name.data} needs idx.{name}, a list of integers")
    return positions


def underived(module: ModuleOp, *roles: str) -> list[FuncOp]:
    """The functions that are no derivative, and that have none yet in these roles."""
    everything = list(functions(module))
    done = {primal_of(function, role) for function in everything for role in roles}
    return [
        function
        for function in everything
        if function.sym_name.data not in done and not any(primal_of(function, r) for r in ROLES)
    ]


def fresh_name(module: ModuleOp, name: str) -> str:
    taken = {function.sym_name.data for function in functions(module)}
    while name in taken:
        name += "_"
    return name


def _by_primal(module: ModuleOp, role: str) -> dict[str, FuncOp]:
    return {primal: f for f in functions(module) if (primal := primal_of(f, role))}


def gradients_in(module: ModuleOp) -> tuple[Gradient, ...]:
    forwards = _by_primal(module, "forward")
    return tuple(
        Gradient(
            primal,
            forwards[primal].sym_name.data,
            backward.sym_name.data,
            *(positions_of(backward, name) for name in ("saved", "inputs", "outputs")),
        )
        for primal, backward in _by_primal(module, "backward").items()
        if primal in forwards
    )


def jvps_in(module: ModuleOp) -> tuple[Jvp, ...]:
    return tuple(
        Jvp(primal, f.sym_name.data, positions_of(f, "inputs"), positions_of(f, "outputs"))
        for primal, f in _by_primal(module, "jvp").items()
    )
