"""The ways in which a call groups entries into segments along one axis, as IR."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import I64, DType
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim, Shape, product
from idxc.dialects.types import dtype_of, shape_of


@dataclass
class Grouping:
    """Moves values between entries and segments: tensors that differ only along `dim`.

    Offsets need not cover every entry. Then the table has a spare segment at each end for the
    rest, which `trim` removes and `pad` adds.
    """

    b: Builder
    origin: str
    dim: int
    entry_shape: Shape
    table_shape: Shape
    indices: Sequence[SSAValue]
    axis: int  # the first that `indices` select from
    indexed_shape: Shape  # the table's, with the axes merged that one index selects from
    has_spares: bool = False

    @property
    def entry_count(self) -> Dim:
        return self.entry_shape[self.dim]

    def positions(self) -> SSAValue:
        return self.b.iota(self.entry_shape, self.dim)

    def table_of(self, value: float, dtype: DType) -> SSAValue:
        return self.b.constant(value, self.table_shape, dtype)

    def reduce(self, kind: str, values: SSAValue, base: SSAValue | None = None) -> SSAValue:
        b, dtype = self.b, dtype_of(values)
        base = self.table_of(dtype.identity(kind), dtype) if base is None else base
        base = b.reshape(base, self.indexed_shape)
        table = b.scatter(kind, base, self.indices, values, self.axis, origin=self.origin)
        return b.reshape(table, self.table_shape)

    def counts(self) -> SSAValue:
        return self.reduce("add", self.b.constant(1, self.entry_shape, I64))

    def spread(self, table: SSAValue) -> SSAValue:
        """For each entry, its segment's value."""
        table = self.b.reshape(table, self.indexed_shape)
        return self.b.gather(table, self.indices, self.axis, origin=self.origin)

    def trim(self, table: SSAValue) -> SSAValue:
        if not self.has_spares:
            return table
        return self.b.slice(table, self.dim, 1, self.table_shape[self.dim] - 2)

    def pad(self, table: SSAValue) -> SSAValue:
        if not self.has_spares:
            return table
        return self.b.update_slice(self.table_of(0, dtype_of(table)), table, self.dim, 1)


def by_index(
    b: Builder,
    origin: str,
    index: SSAValue,
    varying: Sequence[int],
    entry_shape: Shape,
    dim: int,
    segments: Dim,
) -> Grouping:
    """`index` has only the `varying` axes of the entries, and repeats along the others."""
    span = range(min([dim, *varying]), max([dim, *varying]) + 1)
    shape = entry_shape[span.start : span.stop]
    index = b.broadcast(index, shape, [k for k, axis in enumerate(span) if axis not in varying])
    indices = [index if axis == dim else b.iota(shape, k) for k, axis in enumerate(span)]
    table = replaced(entry_shape, dim, segments)
    return Grouping(b, origin, dim, entry_shape, table, indices, span.start, table)


def by_offsets(
    b: Builder, origin: str, offsets: SSAValue, entry_shape: Shape, dim: int, covers_all: bool
) -> Grouping:
    """`offsets` is one vector, or one for each position of the axes before `dim`."""
    *batch, ends = shape_of(offsets)
    count, rows = entry_shape[dim], product(batch)
    if not covers_all:
        own = b.reshape(b.cast(offsets, I64), [rows, ends])
        own = b.concat([b.constant(0, [rows, 1], I64), own], 1)
        shifted = b.apply("add", own, b.apply("mul", b.iota(shape_of(own), 0), count))
        last = b.constant(rows * count, [1], I64)
        offsets = b.concat([b.reshape(shifted, [rows * (ends + 1)]), last], 0)
    index = b.reshape(b.segment_ids(offsets, rows * count, origin), [*batch, count])
    segments, axis = ends - 1 if covers_all else ends + 1, dim - len(batch)
    table = replaced(entry_shape, dim, segments)
    indexed = replaced(table, axis, rows * segments, count=len(batch) + 1)
    return Grouping(b, origin, dim, entry_shape, table, [index], axis, indexed, not covers_all)
