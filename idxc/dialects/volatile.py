"""Volatile tensors: arguments and results that a caller may change before the backward pass.

No gradient holds one. It reads a snapshot instead: a copy, or a value that was computed from it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar, NamedTuple

from xdsl.dialects.builtin import TensorType
from xdsl.dialects.func import FuncOp
from xdsl.ir import Block
from xdsl.irdl import irdl_op_definition, operand_def

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.fields import Ints
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.types import shape_of
from idxc.dialects.verifier import InvalidOpError

_NAMES = "idx.volatile_arguments", "idx.volatile_results"


class Volatile(NamedTuple):
    arguments: tuple[int, ...]
    results: tuple[int, ...]


def volatile_of(function: FuncOp) -> Volatile:
    stated = map(function.attributes.get, _NAMES)
    return Volatile(*(() if given is None else Ints().decode(given) or () for given in stated))


def set_volatile(function: FuncOp, arguments: Iterable[int], results: Iterable[int]) -> FuncOp:
    for name, positions in zip(_NAMES, map(tuple, (arguments, results)), strict=True):
        if positions:
            function.attributes[name] = Ints().encode(positions)
    return function


def is_exposed(function: FuncOp) -> bool:
    """Whether it says what is volatile, even if nothing is: a program then holds its results."""
    return any(name in function.attributes for name in _NAMES)


def set_exposed(function: FuncOp) -> None:
    if not is_exposed(function):
        function.attributes[_NAMES[1]] = Ints().encode(())


def verify_volatile(function: FuncOp) -> None:
    signature = function.function_type
    for name, kinds in zip(_NAMES, (signature.inputs.data, signature.outputs.data), strict=True):
        if name not in function.attributes:
            continue
        positions = Ints().decode(function.attributes[name])
        if positions is None:
            raise InvalidOpError(function, f"write {name} as in [0, 2]")
        for position in positions:
            if not (0 <= position < len(kinds) and isinstance(kinds[position], TensorType)):
                raise InvalidOpError(function, f"{name} has {position}, which is no tensor's place")


@irdl_op_definition
class SnapshotOp(PureOp):
    """The operand. A backward pass reads it as the forward left it, and never computes it again.

    No rewrite sees through it. C1: equal shapes. C2: one element type.
    """

    name = "idx.snapshot"
    SYNTAX: ClassVar[str] = "$source"
    source = operand_def()

    def check(self, equate: Equate) -> None:
        self.require_shape(equate, 1, "the result", self.shape, shape_of(self.source))
        self.require_dtype(2, self.source, self.result)


def drop_snapshots(block: Block) -> None:
    """Once a gradient is split, or where there is none, each is just its operand."""
    with Rewiring() as rewiring:
        for op in [op for op in block.ops if isinstance(op, SnapshotOp)]:
            rewiring.replace_op(op, op.source)
