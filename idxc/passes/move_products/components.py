"""Scatters a concatenation piece by piece, and each piece component by component.

An equivariant convolution gathers channels of a few components each, mixes the components by a tiny
matrix for each entry, and scatters a concatenation of the results. With a tensor for each
component, all of that is elementwise along the channels, and fuses. Only tables are interleaved.
"""

from __future__ import annotations

from functools import partial, reduce

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterAddOp
from idxc.dialects.shapes import BroadcastOp, ConcatOp, ReshapeOp, SliceOp, without
from idxc.dialects.sizes import Dim
from idxc.dialects.types import shape_of
from idxc.passes.gemm_views import Atom, leaves, replace, sizes
from idxc.passes.instrumentation import applied
from idxc.passes.move_products.factors import (
    behind_views,
    is_movable,
    one_axis_each,
    operands_of,
    pays,
)

MAX_COMPONENTS = 7  # a product takes the square of this many terms
MIN_CHANNELS = 16  # fewer would not fill the vector lanes
MAX_PIECES = 32
MAX_DEPTH = 16
_FOLLOWED = ("add", "sub", "mul", "div", "neg")


def scatter_by_components(op: ScatterAddOp) -> bool:
    concat = op.updates.owner
    if not isinstance(concat, ConcatOp) or not op.updates.has_one_use():
        return False
    has_rows = (op.axis, concat.axis, len(op.shape), len(concat.shape)) == (0, 1, 2, 2)
    is_wide = op.dtype.is_float and not op.dtype.is_half
    if not (has_rows and is_wide) or len(op.indices) > 1 or len(concat.operands) > MAX_PIECES:
        return False
    build, rows = Builder.before(op), op.shape[0]
    pieces = [_with_components(build, piece) for piece in concat.pieces]
    if not any(map(_count, pieces)) or not pays(op, concat.shape[0], rows):
        return False

    applied(op, "each component is scattered by itself, and they are joined on the table's side")

    def scattered(updates: SSAValue) -> SSAValue:
        zeros = build.constant(0, (rows, shape_of(updates)[1]), op.dtype)
        return build.scatter("add", zeros, op.indices, updates, 0, op.wrap, op.label, op.ordered)

    components, totals = _Components(build), []
    for piece, whole in zip(pieces, concat.pieces, strict=True):
        if parts := [scattered(components.of(piece, k)) for k in range(_count(piece))]:
            # The gradient then takes its components apart too, before it gathers them.
            parts = [build.apply("stored", part) for part in parts]
            joined = build.concat([build.reshape(part, (*shape_of(part), 1)) for part in parts], 2)
            totals.append(build.reshape(joined, (rows, shape_of(whole)[1])))
        else:
            totals.append(scattered(components.of(whole, None)))
    total = build.concat(totals, 1)
    is_zero = isinstance(op.base.owner, ConstantOp) and op.base.owner.value == 0
    replace(op.result, total if is_zero else build.apply("add", op.base, total))
    return True


def _with_components(build: Builder, piece: SSAValue) -> SSAValue:
    """With the axes that its rows were made from."""
    entry, row = map(Atom, shape_of(piece))
    behind_views(piece, [[entry], [row]])
    return piece if entry.parts else build.reshape(piece, sizes(leaves([entry, row])))


def _count(value: SSAValue) -> int:
    """Its components, if it is entries x channels x components, and otherwise 0."""
    match shape_of(value):
        case [_, int(channels), int(count)] if channels >= MIN_CHANNELS:
            return count if 1 < count <= MAX_COMPONENTS else 0
    return 0


class _Components:
    def __init__(self, build: Builder) -> None:
        self.build = build
        self.made: dict[tuple[SSAValue, int | None], SSAValue] = {}

    def of(self, value: SSAValue, k: int | None, depth: int = 0) -> SSAValue:
        """`value[:, :, k]`, or with no `k` a value that has no components."""
        if (value, k) not in self.made:
            found = self._rewritten(value, k, depth + 1) if depth < MAX_DEPTH else None
            self.made[value, k] = found or (value if k is None else self._at(value, 2, k))
        return self.made[value, k]

    def _at(self, value: SSAValue, axis: int, k: int) -> SSAValue:
        window = self.build.slice(value, axis, k, 1)
        return self.build.reshape(window, without(shape_of(value), [axis]))

    def _rewritten(self, value: SSAValue, k: int | None, depth: int) -> SSAValue | None:
        build, op = self.build, value.owner
        if isinstance(op, ElementwiseOp) and op.function in _FOLLOWED:
            return build.apply(op.function, *(self.of(operand, k, depth) for operand in op.inputs))
        groups = one_axis_each(map(Atom, shape_of(value)))
        source = behind_views(value, groups)
        if source.value is not value and source.groups == groups:
            return self.of(source.value, k, depth)
        if k is not None and isinstance(op, BroadcastOp):
            small = op.source if 2 in op.axes else self._at(op.source, 2 - len(op.axes), k)
            return build.broadcast(small, op.shape[:2], [axis for axis in op.axes if axis != 2])
        return self._product(value, k, depth) or (None if k is None else self._gathered(value, k))

    def _gathered(self, value: SSAValue, k: int) -> SSAValue | None:
        build, op, (entries, *row) = self.build, value.owner, shape_of(value)
        start: Dim = 0
        if isinstance(op, ReshapeOp) and shape_of(op.source) == (entries, row[0] * row[1]):
            op = op.source.owner
            if isinstance(op, SliceOp) and (op.axis, op.step) == (1, 1):
                start, op = op.start, op.source.owner
        if not isinstance(op, GatherOp) or op.axis:
            return None
        table, rows = op.source, shape_of(op.source)[0]
        if [*map(shape_of, op.indices)] != [(entries,)] or not pays(op, entries, rows):
            return None
        if len(op.shape) == 2:
            table = build.reshape(build.slice(table, 1, start, row[0] * row[1]), (rows, *row))
        apart = build.apply("stored", self._at(table, 2, k))
        return build.gather(apart, op.indices, 0, *op.manner)

    def _product(self, value: SSAValue, k: int | None, depth: int) -> SSAValue | None:
        """Components times a tiny matrix, or with no `k` a tiny vector, for each entry."""
        build, shape = self.build, shape_of(value)
        entry, channel, *last = atoms = [Atom(size) for size in shape]
        result = behind_views(value, one_axis_each(atoms))
        if not isinstance(op := result.value.owner, BmmOp) or not is_movable(op) or result.repeats:
            return None
        if op.bias is not None:
            return None
        operands = [behind_views(side.value, side.groups) for side in operands_of(op, result)]
        summed = [atom for atom in operands[0].atoms if atom not in atoms]
        if len(summed) != 1 or any(atom.parts for atom in atoms):
            return None
        for wide, tiny in (operands, operands[::-1]):
            is_tiny = set(tiny.atoms) - {entry} == {*summed, *last}
            if not is_tiny or set(wide.atoms) != {entry, channel, *summed}:
                continue
            source = wide.arranged(build, [entry, channel, *summed])
            matrix, terms = tiny.arranged(build, [entry, *summed, *last]), []
            column = matrix if k is None else self._at(matrix, 2, k)
            for n in range(_count(source)):
                factor = build.broadcast(self._at(column, 1, n), shape[:2], [1])
                terms.append(build.apply("mul", factor, self.of(source, n, depth)))
            return reduce(partial(build.apply, "add"), terms) if terms else None
        return None
