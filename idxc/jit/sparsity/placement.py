"""Puts the compressed values in the matrix's order: by a scatter only where some share a slot."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from xdsl.ir import Attribute, SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import BOOL, I32, I64, DType
from idxc.dialects.sizes import Dim
from idxc.dialects.types import dtype_of, tensor_type
from idxc.jit.sparsity.linear import Integers


@dataclass(frozen=True)
class InOrder:
    """The values lie as the matrix has them, as a stencil's do."""

    def arrays(self, slots: Integers) -> list[Any]:
        return []

    def types(self, length: Dim, count: Dim) -> list[Attribute]:
        return []

    def place(
        self, b: Builder, values: SSAValue, arrays: Sequence[SSAValue], count: Dim
    ) -> SSAValue:
        return values


@dataclass(frozen=True)
class Picked:
    """Each slot has one value, which it gathers."""

    index: DType

    def arrays(self, slots: Integers) -> list[Any]:
        [present] = np.nonzero(slots >= 0)
        return [present[np.argsort(slots[present])].astype(self.index.torch_name)]

    def types(self, length: Dim, count: Dim) -> list[Attribute]:
        return [tensor_type([count], self.index)]

    def place(
        self, b: Builder, values: SSAValue, arrays: Sequence[SSAValue], count: Dim
    ) -> SSAValue:
        return b.gather(values, arrays, 0, ordered=True)


@dataclass(frozen=True)
class Added:
    """Each value is added to its slot. With gaps, a mask says which have one."""

    index: DType
    has_gaps: bool

    def arrays(self, slots: Integers) -> list[Any]:
        return [np.maximum(slots, 0).astype(self.index.torch_name), *[slots >= 0] * self.has_gaps]

    def types(self, length: Dim, count: Dim) -> list[Attribute]:
        kinds = (self.index, BOOL)[: 1 + self.has_gaps]
        return [tensor_type([length], kind) for kind in kinds]

    def place(
        self, b: Builder, values: SSAValue, arrays: Sequence[SSAValue], count: Dim
    ) -> SSAValue:
        slots, *present = arrays
        updates = b.apply("select", present[0], values, 0) if present else values
        zeros = b.constant(0, [count], dtype_of(updates))
        return b.scatter("add", zeros, [slots], updates, 0, ordered=True)


Placement = InOrder | Picked | Added


def placement_of(chunks: Sequence[Integers], count: int) -> Placement:
    """`chunks` have the slot of each compressed value, or a negative number for none."""
    index = I32 if max([count, *map(len, chunks)]) <= I32.highest else I64
    # Every slot has a value, so if there are no more values than slots, none shares one.
    if len(chunks) == 1 and np.count_nonzero(chunks[0] >= 0) == count:
        return InOrder() if np.array_equal(chunks[0], np.arange(count)) else Picked(index)
    return Added(index, any((slots < 0).any() for slots in chunks))
