"""`x[i] @ w` becomes `(x @ w)[i]`, and so does each such piece of a concatenation.

Elementwise ops on the rows of one index move too. `x[j] - x[i]` never does: its two products could
cancel, and lose the digits that the difference had.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from itertools import groupby

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp
from idxc.dialects.shapes import BroadcastOp, ConcatOp
from idxc.dialects.sizes import Dim, product, total
from idxc.dialects.types import dtype_of, shape_of
from idxc.passes.gemm_views import Atom, Groups, Product, Side, flatten, replace
from idxc.passes.move_products.factors import (
    SizeTest,
    behind_views,
    contract,
    count,
    indexed_shape,
    one_axis_each,
    pays,
    where_used,
)

MAX_MOVED_OPS = 64


@dataclass
class _Rows:
    """A value whose rows depend only on the rows that `gather` selects."""

    side: Side
    gather: GatherOp
    values: list[SSAValue]  # all that it is made of, with operands first

    @property
    def entry_axes(self) -> slice:
        return slice(self.gather.axis, self.gather.axis + len(shape_of(self.gather.indices[0])))

    @property
    def entries(self) -> list[Atom]:
        return flatten(self.side.groups[self.entry_axes])


def move_before_gathers(op: BmmOp, holds: SizeTest) -> bool:
    whole = Product(op)
    if whole.lhs.repeats or whole.rhs.repeats:
        return False
    for data in (whole.lhs, whole.rhs):
        if (value := _Mover(whole, data, holds).product()) is not None:
            replace(whole.result.value, whole.as_result(Builder.before(op), value))
            return True
    return False


class _Mover:
    def __init__(self, whole: Product, data: Side, holds: SizeTest) -> None:
        self.whole, self.data, self.weights, self.holds = whole, data, whole.other(data), holds
        self.build = Builder.before(whole.op)

    def product(self) -> SSAValue | None:
        """With an axis for each of the result's atoms, if any part of it moves."""
        data, concat = self.data, self.data.value.owner
        if rows := self._rows(data):
            return self._moved(rows, self.weights)
        depth = flatten([data.groups[concat.axis]]) if isinstance(concat, ConcatOp) else []
        if len(depth) != 1 or depth[0] not in self.whole.summed:
            return None
        assert isinstance(concat, ConcatOp)
        # Looking through a piece's views may split atoms, so this comes before anything is built.
        pieces = [self._piece(piece, concat.axis) for piece in concat.pieces]
        if not any(rows for _, _, rows in pieces):
            return None
        terms = []
        start: Dim = 0
        for moves, group in groupby(pieces, key=lambda piece: piece[2] is not None):
            run = list(group)
            if not moves:  # neighbours that stay remain one product
                joined = self.build.concat([value for value, _, _ in run], concat.axis)
                run = [(joined, Atom(total(atom.size for _, atom, _ in run)), None)]
            for value, atom, rows in run:
                weights = self._window(depth[0], start, atom)
                side = Side(value, _with_axis(data.groups, concat.axis, atom))
                terms.append(self._moved(rows, weights) if rows else self._kept(side, weights))
                start += atom.size
        return reduce(lambda a, b: self.build.apply("add", a, b), terms)

    def _piece(self, value: SSAValue, axis: int) -> tuple[SSAValue, Atom, _Rows | None]:
        atom = Atom(shape_of(value)[axis])
        side = behind_views(value, _with_axis(self.data.groups, axis, atom))
        return value, atom, None if side.repeats else self._rows(side)

    def _window(self, depth: Atom, start: Dim, part: Atom) -> Side:
        atoms = self.weights.atoms
        axis, whole = atoms.index(depth), self.weights.arranged(self.build, atoms)
        window = self.build.slice(whole, axis, start, part.size)
        return Side(window, _with_axis(one_axis_each(atoms), axis, part))

    def _rows(self, side: Side) -> _Rows | None:
        rows = _rows_of(side)
        if rows is None or not set(rows.entries).issubset(self.whole.free(self.data)):
            return None
        # With no matrix on the other side the product is a pass over the rows, and fuses as it is.
        has_matrix = self.whole.free(self.weights) and self.whole.summed
        table_rows = product(indexed_shape(rows.gather))
        return rows if has_matrix and pays(self.holds, count(rows.entries), table_rows) else None

    def _kept(self, side: Side, weights: Side) -> SSAValue:
        wanted = self.whole.computed
        return contract(self.build, side, weights, wanted).arranged(self.build, wanted)

    def _moved(self, rows: _Rows, weights: Side) -> SSAValue:
        build, gather, entries = self.build, rows.gather, rows.entries
        segments = [Atom(size) for size in indexed_shape(gather)]
        groups = list(rows.side.groups)
        groups[rows.entry_axes] = one_axis_each(segments)
        features = [atom for atom in self.whole.computed if atom not in entries]
        table = contract(build, Side(_on_table(build, rows), groups), weights, segments + features)
        found = build.gather(table.value, gather.indices, 0, gather.wrap, gather.label)
        return Side(found, [entries + features]).arranged(build, self.whole.computed)


def _with_axis(groups: Groups, axis: int, atom: Atom) -> Groups:
    return [*groups[:axis], [atom], *groups[axis + 1 :]]


def _rows_of(side: Side) -> _Rows | None:
    values: dict[SSAValue, None] = {}

    def visit(value: SSAValue, depth: int) -> bool:
        op = value.owner
        if value in values:
            return True
        if isinstance(op, ElementwiseOp):
            if depth == MAX_MOVED_OPS or not all(visit(v, depth + 1) for v in op.inputs):
                return False
        elif not isinstance(op, GatherOp | BroadcastOp | ConstantOp):
            return False
        values[value] = None
        return len(values) <= MAX_MOVED_OPS

    if not visit(side.value, 0):
        return None
    gathers = [value.owner for value in values if isinstance(value.owner, GatherOp)]
    if len({(op.indices, op.axis, op.wrap, shape_of(op.source)) for op in gathers}) != 1:
        return None
    rows = _Rows(side, gathers[0], list(values))
    entry_axes = set(range(len(side.groups))[rows.entry_axes])
    broadcasts = (value.owner for value in values if isinstance(value.owner, BroadcastOp))
    return rows if all(entry_axes.issubset(op.axes) for op in broadcasts) else None


def _on_table(build: Builder, rows: _Rows) -> SSAValue:
    """The same expression, for each row of the table."""
    gather, span = rows.gather, rows.entry_axes
    shape, indexed = shape_of(gather.source), len(gather.indices)
    made: dict[SSAValue, SSAValue] = {}
    for value in rows.values:
        op = value.owner
        if isinstance(op, ElementwiseOp):
            inputs = [made[operand] for operand in op.inputs]
            is_cast = op.function == "cast"
            new = build.cast(inputs[0], op.dtype) if is_cast else build.apply(op.function, *inputs)
        elif isinstance(op, ConstantOp):
            new = build.constant(op.value, shape, dtype_of(value))
        elif isinstance(op, BroadcastOp):
            later = [
                axis - span.stop + span.start + indexed for axis in op.axes if axis >= span.stop
            ]
            earlier = [axis for axis in op.axes if axis < span.start]
            axes = [*earlier, *range(span.start, span.start + indexed), *later]
            new = build.broadcast(op.source, shape, axes)
        else:
            assert isinstance(op, GatherOp)
            new = op.source
        # The root keeps unread rows out of the product, and the leaves out of the gradients.
        is_edge = value is rows.side.value or isinstance(op, GatherOp | BroadcastOp)
        made[value] = where_used(build, gather, new, gather.axis) if is_edge else new
    return made[rows.side.value]
