"""What both directions share: the factors of a product, its cost, and the rows that are in use."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from string import ascii_letters

from xdsl.ir import Operation, SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import I64
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import IndexedOp
from idxc.dialects.sizes import Dim, Shape, product
from idxc.dialects.types import shape_of
from idxc.dialects.typical import estimate
from idxc.passes.gemm_views import Atom, Groups, Side, sizes


def is_movable(op: Operation) -> bool:
    return isinstance(op, BmmOp) and op.plan is None and not op.unrolled


def pays(op: Operation, before: Dim, after: Dim) -> bool:
    """A move also counts entries and masks rows, so it has to save a fifth of the work."""
    return 4 * estimate(before, op) > 5 * estimate(after, op)


def count(atoms: Iterable[Atom]) -> Dim:
    return product(sizes(dict.fromkeys(atoms)))


def one_axis_each(atoms: Iterable[Atom]) -> Groups:
    return [[atom] for atom in atoms]


def behind_views(value: SSAValue, groups: Groups, repeats: Iterable[Atom] = ()) -> Side:
    side = Side(value, groups, list(repeats))
    while side.step_to_source():
        pass
    return side


def operands_of(op: BmmOp, result: Side) -> list[Side]:
    """In the atoms of its result, and new ones for what it sums over."""
    named = {letter: [Atom(size)] if size != 1 else [] for letter, size in op.extents().items()}
    named |= zip(op.letters[2], result.groups, strict=True)
    pairs = zip((op.lhs, op.rhs), op.letters, strict=False)
    return [Side(value, [named[letter] for letter in letters]) for value, letters in pairs]


def contract(
    build: Builder, lhs: Side, rhs: Side, wanted: Sequence[Atom], bias: Side | None = None
) -> Side:
    """The product, summed over the atoms that both have and that are not `wanted`."""
    letters = dict(zip(dict.fromkeys(lhs.atoms + rhs.atoms), ascii_letters, strict=False))
    kept = [atom for atom in dict.fromkeys(wanted) if atom in letters]
    left, right, result = (
        "".join(map(letters.__getitem__, a)) for a in (lhs.atoms, rhs.atoms, kept)
    )
    operands = [side.arranged(build, side.atoms) for side in (lhs, rhs)]
    added = bias.arranged(build, kept) if bias else None
    value = build.bmm(operands[0], operands[1], f"{left},{right}->{result}", bias=added)
    return Side(value, one_axis_each(kept))


def indexed_shape(op: IndexedOp) -> Shape:
    return shape_of(op.operands[0])[op.axis : op.axis + len(op.indices)]


def where_used(build: Builder, op: IndexedOp, table: SSAValue, axis: int) -> SSAValue:
    """Zeros in the rows that `op` skips, and in their gradients: 0 times a NaN is not 0."""
    zeros = build.constant(0, indexed_shape(op), I64)
    ones = build.constant(1, shape_of(op.indices[0]), I64)
    counts = build.scatter("add", zeros, op.indices, ones, 0, op.wrap, op.label)
    shape = shape_of(table)
    others = [a for a in range(len(shape)) if not axis <= a < axis + len(op.indices)]
    return build.apply(
        "select", build.broadcast(build.apply("ne", counts, 0), shape, others), table, 0
    )
