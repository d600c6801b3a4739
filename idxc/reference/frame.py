"""The state of one interpreted call: the value of each size name and of each SSA value."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.dialects.sizes import Dim, Size, format_shape, substitute
from idxc.dialects.types import PlanType, SizeType, dtype_of, shape_of
from idxc.errors import ArgumentError, bad_size
from idxc.reference.elements import Array, convert, storage_type


@dataclass(frozen=True)
class Plan:
    """All that a plan means: the segment of each entry. The order follows from that."""

    index: Array
    segments: int


class Frame:
    def __init__(self, function: FuncOp, arguments: Sequence[Any]) -> None:
        parameters = function.body.block.args
        if len(arguments) != len(parameters):
            counts = f"{len(parameters)} arguments, but got {len(arguments)}"
            raise ArgumentError(f"{function.sym_name.data} takes {counts}")
        self.sizes: dict[str, int] = {}
        self.values: dict[SSAValue, Any] = {}
        self._extents = [
            self._bind(number, parameter, argument)
            for number, (parameter, argument) in enumerate(zip(parameters, arguments, strict=True))
        ]
        self._check_arguments()

    def bind_size(self, name: str, count: int, origin: str) -> None:
        if count < 0 or self.sizes.setdefault(name, count) != count:
            raise bad_size(origin, count, self.sizes.get(name, -1))
        self._check_arguments()

    def _check_arguments(self) -> None:
        """A size that data has yet to give is tested once it has."""
        for number, (declared, given) in enumerate(self._extents):
            wanted = tuple(substitute(dim, self.sizes) for dim in declared)
            differs = (isinstance(a, int) and a != b for a, b in zip(wanted, given, strict=True))
            if len(wanted) != len(given) or any(differs):
                shapes = f"{format_shape(wanted)}, but has {format_shape(given)}"
                raise ArgumentError(f"argument {number} must have the shape {shapes}")

    def _bind(
        self, number: int, parameter: SSAValue, argument: Any
    ) -> tuple[tuple[Dim, ...], tuple[int, ...]]:
        """Take one argument. Returns the extents that its type declares, and those that it has."""
        given: tuple[int, ...]
        if isinstance(parameter.type, SizeType):
            declared, given = parameter.type.data, (int(argument),)
        elif isinstance(parameter.type, PlanType):
            declared, given = parameter.type.data, (len(argument.index), argument.segments)
        else:
            array, dtype = np.asarray(argument), dtype_of(parameter)
            if array.dtype != storage_type(dtype):
                types = f"{storage_type(dtype)}, but is {array.dtype}"
                raise ArgumentError(f"argument {number} must be {types}")
            argument, declared, given = convert(array, dtype), shape_of(parameter), array.shape
        for dim, extent in zip(declared, given, strict=False):
            if isinstance(dim, Size) and dim.name is not None:
                self.sizes.setdefault(dim.name, extent)
        self.values[parameter] = argument
        return declared, given

    def __getitem__(self, value: SSAValue) -> Array:
        array: Array = self.values[value]
        return array

    def plan(self, value: SSAValue) -> Plan:
        plan: Plan = self.values[value]
        return plan

    def size(self, dim: Dim) -> int:
        value = substitute(dim, self.sizes)
        assert isinstance(value, int), f"no argument binds {value}"
        return value

    def shape(self, dims: Sequence[Dim]) -> tuple[int, ...]:
        shape = tuple(map(self.size, dims))
        if any(extent < 0 for extent in shape):
            raise ArgumentError(f"the shape {format_shape(dims)} is {format_shape(shape)}")
        return shape
