"""`x[i] @ w` becomes `(x @ w)[i]`, and so does each such piece of a concatenation.

Elementwise ops on the rows of one index move too. `x[j] - x[i]` never does: its two products could
cancel, and lose the digits that the difference had.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial, reduce
from itertools import groupby

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import DType
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp
from idxc.dialects.shapes import BroadcastOp, ConcatOp
from idxc.dialects.sizes import Dim, product, total
from idxc.dialects.types import dtype_of, shape_of
from idxc.dialects.typical import estimate
from idxc.passes.gemm_views import Atom, Groups, Product, Side, flatten, leaves, replace
from idxc.passes.instrumentation import applied, missed
from idxc.passes.move_products.factors import (
    behind_views,
    contract,
    count,
    indexed_shape,
    one_axis_each,
    pays,
    where_used,
)
from idxc.passes.move_products.precision import (
    cast_source,
    converted,
    moved_type,
    rounded,
    widening_cost,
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


def move_before_gathers(op: BmmOp) -> bool:
    whole = Product(op)
    if whole.lhs.repeats or whole.rhs.repeats:
        return False
    for data in (whole.lhs, whole.rhs):
        if (value := _Mover(whole, data).product()) is not None:
            replace(whole.result.value, whole.as_result(Builder.before(op), value))
            return True
    return False


class _Mover:
    def __init__(self, whole: Product, data: Side) -> None:
        self.whole, self.data, self.weights = whole, data, whole.other(data)
        self.free = whole.free(data)
        self.build, self.dtype = Builder.before(whole.op), moved_type(whole.op)
        layer = count(whole.summed), count(whole.free(self.weights))
        self.cost = widening_cost(whole.op.dtype, self.dtype, *layer)

    def product(self) -> SSAValue | None:
        """With an axis for each of the result's atoms, if any part of it moves."""
        data, build, dtype = self.data, self.build, self.whole.op.dtype
        rows = self._rows(data)
        if not rows and (source := cast_source(data.value)):  # such as autocast's
            self.data = data = behind_views(source, data.groups)
            if data.repeats:
                return None
            rows = self._rows(data)
        bias = self.whole.bias
        if rows and bias and self.dtype.is_half:  # the table's product is rounded with its bias
            is_shared = set(bias.atoms).isdisjoint(rows.entries)
            return self._moved(rows, self.weights, bias) if is_shared else None
        terms = [self._moved(rows, self.weights)] if rows else self._pieces()
        if terms and bias:
            terms.append(bias.arranged(build, self.whole.computed))
        if len(terms) > 1:
            terms = [build.cast(term, dtype.computed) for term in terms]
        return build.cast(reduce(partial(build.apply, "add"), terms), dtype) if terms else None

    def _pieces(self) -> list[SSAValue]:
        """The product of each piece of a concatenation, or nothing if none moves."""
        data, concat = self.data, self.data.value.owner
        depth = flatten([data.groups[concat.axis]]) if isinstance(concat, ConcatOp) else []
        if len(depth) != 1 or depth[0] not in self.whole.summed:
            return []
        assert isinstance(concat, ConcatOp)
        # Looking through a piece's views may split atoms, so this comes before anything is built.
        pieces = [self._piece(piece, concat.axis) for piece in concat.pieces]
        if not any(rows for _, _, rows in pieces):
            return []
        if self.cost > 1:  # the pieces that stay are widened too
            others = [atom for atom in data.atoms if atom is not depth[0]]
            after = total(atom.size * _count_moved(others, rows) for _, atom, rows in pieces)
            if not pays(self.whole.op, count(data.atoms), self.cost * after):
                missed(self.whole.op, "its pieces would be in f32, which costs too much")
                return []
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
        return terms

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
        if rows is None and _combines_gathers(side.value):
            missed(self.whole.op, "its operand mixes rows by several indices, which could cancel")
        if rows is None or not set(rows.entries).issubset(leaves(self.free)):
            return None
        # With no matrix on the other side the product is a pass over the rows, and fuses as it is.
        if not (self.whole.free(self.weights) and self.whole.summed):
            return None
        op, entries, table = self.whole.op, count(rows.entries), product(indexed_shape(rows.gather))
        if pays(op, entries, self.cost * table):
            return rows
        widening = f", at {self.cost} times the cost in f32" * (self.cost > 1)
        missed(op, f"{_counts(op, entries, table)}{widening} would not save a fifth of the work")
        return None

    def _kept(self, side: Side, weights: Side) -> SSAValue:
        wanted, side = self.whole.computed, converted(self.build, side, self.whole.op.dtype)
        return self._contract(side, weights, wanted).arranged(self.build, wanted)

    def _contract(
        self, data: Side, weights: Side, wanted: list[Atom], bias: Side | None = None
    ) -> Side:
        lhs, rhs = (converted(self.build, side, self.dtype) for side in (data, weights))
        return contract(self.build, lhs, rhs, wanted, bias)

    def _moved(self, rows: _Rows, weights: Side, bias: Side | None = None) -> SSAValue:
        build, gather, entries = self.build, rows.gather, rows.entries
        segments = [Atom(size) for size in indexed_shape(gather)]
        counts = _counts(self.whole.op, count(entries), count(segments))
        applied(self.whole.op, f"it moves before its gather, to {counts}")
        groups = list(rows.side.groups)
        groups[rows.entry_axes] = one_axis_each(segments)
        features = [atom for atom in self.whole.computed if atom not in entries]
        source = _on_table(build, rows, self.whole.op.dtype, is_wide=not self.dtype.is_half)
        table = self._contract(Side(source, groups), weights, segments + features, bias)
        found = build.gather(table.value, gather.indices, 0, *gather.manner)
        return Side(found, [entries + features]).arranged(build, self.whole.computed)


def _counts(op: BmmOp, entries: Dim, rows: Dim) -> str:
    return f"about {estimate(rows, op):,} rows in place of {estimate(entries, op):,}"


def _combines_gathers(value: SSAValue) -> bool:
    inputs = value.owner.inputs if isinstance(value.owner, ElementwiseOp) else ()
    return len({v.owner.indices for v in inputs if isinstance(v.owner, GatherOp)}) > 1


def _count_moved(atoms: list[Atom], rows: _Rows | None) -> Dim:
    """With the table's rows in place of the entries, if they move."""
    if rows is None:
        return count(atoms)
    others = [atom for atom in atoms if atom not in rows.entries]
    return count(others) * product(indexed_shape(rows.gather))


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
    if (
        len({(op.indices, op.axis, op.wrap, op.ordered, shape_of(op.source)) for op in gathers})
        != 1
    ):
        return None
    rows = _Rows(side, gathers[0], list(values))
    entry_axes = set(range(len(side.groups))[rows.entry_axes])
    broadcasts = (value.owner for value in values if isinstance(value.owner, BroadcastOp))
    return rows if all(entry_axes.issubset(op.axes) for op in broadcasts) else None


def _on_table(build: Builder, rows: _Rows, dtype: DType, is_wide: bool) -> SSAValue:
    """The same expression, for each row of the table, and rounded to `dtype`.

    A row's gradient is now a sum over its entries. If it `is_wide`, no half type holds that sum.
    """

    def held(value: SSAValue, dtype: DType) -> SSAValue:
        return rounded(build, value, dtype) if is_wide else build.cast(value, dtype)

    gather, span = rows.gather, rows.entry_axes
    shape, indexed = shape_of(gather.source), len(gather.indices)
    made: dict[SSAValue, SSAValue] = {}
    for value in rows.values:
        op = value.owner
        if isinstance(op, ElementwiseOp):
            inputs = [made[operand] for operand in op.inputs]
            new = inputs[0] if op.function == "cast" else build.apply(op.function, *inputs)
            new = held(new, op.dtype)
        elif isinstance(op, ConstantOp):
            new = held(build.constant(op.value, shape, dtype_of(value)), op.dtype)
        elif isinstance(op, BroadcastOp):
            later = [
                axis - span.stop + span.start + indexed for axis in op.axes if axis >= span.stop
            ]
            earlier = [axis for axis in op.axes if axis < span.start]
            axes = [*earlier, *range(span.start, span.start + indexed), *later]
            new = build.broadcast(held(op.source, op.dtype), shape, axes)
        else:
            assert isinstance(op, GatherOp)
            new = held(op.source, op.dtype)
        # The root keeps unread rows out of the product, and the leaves out of the gradients.
        is_edge = value is rows.side.value or isinstance(op, GatherOp | BroadcastOp)
        made[value] = where_used(build, gather, new, gather.axis) if is_edge else new
    root = made[rows.side.value]
    return root if dtype_of(rows.side.value) == dtype else held(root, dtype)
