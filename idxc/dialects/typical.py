"""Typical sizes: how large each of a function's named sizes is likely to be.

They are advice. Passes weigh costs with them, and whatever they choose is right at every size.
"""

from __future__ import annotations

from collections.abc import Mapping

from xdsl.dialects.builtin import DictionaryAttr, IntegerAttr, ModuleOp, i64
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from idxc.dialects.builder import functions
from idxc.dialects.data_sizes import dims_of
from idxc.dialects.sizes import Dim, names_in, substitute
from idxc.dialects.verifier import InvalidOpError, bound_names
from idxc.errors import ArgumentError
from idxc.limits import MAX_ELEMENTS

TYPICAL = "idx.typical"
DEFAULT_SIZE = 1 << 14  # for a name that has none


def typical_sizes(function: FuncOp) -> dict[str, int]:
    return {name: value.value.data for name, value in _stated(function).items()}


def _stated(function: FuncOp | None) -> Mapping[str, IntegerAttr]:
    stated = function and function.attributes.get(TYPICAL)
    return stated.data if isinstance(stated, DictionaryAttr) else {}  # type: ignore[return-value]


def set_typical(function: FuncOp, sizes: Mapping[str, int]) -> FuncOp:
    """Adds to what the function states. A name that it does not have is left out."""
    if sizes:
        known = typical_sizes(function) | dict(sizes)
        names = sorted(bound_names(function) & known.keys())
        if stated := {name: IntegerAttr(min(known[name], MAX_ELEMENTS), i64) for name in names}:
            function.attributes[TYPICAL] = DictionaryAttr(stated)
    return function


def inherit_typical(derived: FuncOp, source: Operation | SSAValue) -> FuncOp:
    """From the function that `source` is, or is in."""
    function = _function_of(source)
    return set_typical(derived, typical_sizes(function) if function else {})


def state_typical(module: ModuleOp, sizes: Mapping[str, int]) -> ModuleOp:
    """A user's sizes, for each function that has their names."""
    names = names_in(*(dim for f in functions(module) for a in f.args for dim in dims_of(a.type)))
    names = [
        *dict.fromkeys([*names, *(n for f in functions(module) for n in sorted(bound_names(f)))])
    ]
    if unknown := [name for name in sizes if name not in names]:
        known = ", ".join(names) or "none"
        raise ArgumentError(f"the module has no size named {unknown[0]}: it has {known}")
    for function in functions(module):
        set_typical(function, sizes)
    return module


def coarse(size: int) -> int:
    """The nearest of 1, 2, 3, 4, 6, 8, 12, ..., so that similar calls give the same module."""
    shift = max(size.bit_length() - 2, 0)
    return (size + (1 << shift >> 1)) >> shift << shift


def estimate(dim: Dim, near: Operation | SSAValue) -> int:
    """The size's typical value in the function around `near`, or 0 if that is negative."""
    if not isinstance(dim, int):
        stated = _stated(_function_of(near))
        sizes = {n: stated[n].value.data if n in stated else DEFAULT_SIZE for n in names_in(dim)}
        dim = substitute(dim, sizes)
        assert isinstance(dim, int)
    return max(dim, 0)


def _function_of(inner: Operation | SSAValue) -> FuncOp | None:
    owner = inner.owner if isinstance(inner, SSAValue) else inner
    op = owner if isinstance(owner, Operation) else owner.parent_op()
    while op is not None and not isinstance(op, FuncOp):
        op = op.parent_op()
    return op


def verify_typical(function: FuncOp) -> None:
    """For a function whose sizes have names."""
    if (stated := function.attributes.get(TYPICAL)) is None:
        return
    if not isinstance(stated, DictionaryAttr):
        raise InvalidOpError(function, f"write {TYPICAL} as in {{E = 100000, N = 5000}}")
    bound = bound_names(function)
    for name, value in stated.data.items():
        if name not in bound:
            raise InvalidOpError(function, f'{TYPICAL} has "{name}", which no argument binds')
        is_integer = isinstance(value, IntegerAttr) and value.type == i64
        if not (is_integer and 0 <= value.value.data <= MAX_ELEMENTS):  # type: ignore[attr-defined]
            raise InvalidOpError(function, f'the typical "{name}" must be an i64 from 0 to 2^60')
