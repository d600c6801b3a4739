"""The scatter-add of `m @ w` becomes the scatter-add of `m`, times `w`.

On its way to the scatter the product may be added to, scaled, or used as each entry's own matrix.
What it is multiplied by joins `m`, and what is added to it gets a scatter of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import ScatterAddOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import shape_of
from idxc.passes.gemm_views import Atom, Groups, Side, flatten, replace, sizes
from idxc.passes.move_products.factors import (
    SizeTest,
    behind_views,
    contract,
    count,
    indexed_shape,
    is_movable,
    one_axis_each,
    operands_of,
    pays,
    where_used,
)

MAX_PATH = 16  # ops between the product and the scatter
# What one element of a scatter costs, in a GEMM's multiply-adds.
SCATTERED_ELEMENT = 4


@dataclass
class _Term:
    """The part of the updates that is the product of `weights` and all of `factors`."""

    weights: Side
    factors: list[Side]  # these vary with the entry
    path: list[tuple[IdxOp, int]]  # up from the product, each op with the operand that leads to it
    work: list[list[Atom]]  # the atoms of each product that is replaced


def move_after_scatter(op: ScatterAddOp, holds: SizeTest) -> list[ScatterAddOp] | None:
    """Returns the scatter of what is left of the updates, if any, or None if nothing moves."""
    if op.parent is None or op.dtype.is_half or not op.dtype.is_float:
        return None
    groups = [[Atom(size)] if size != 1 else [] for size in shape_of(op.updates)]
    span = slice(op.axis, op.axis + len(shape_of(op.indices[0])))
    for term in _terms(Side(op.updates, groups), groups[span], 0):
        entries, features = (
            flatten(groups[span]),
            flatten(groups[: span.start] + groups[span.stop :]),
        )
        weights = term.weights.atoms
        varying = dict.fromkeys(atom for factor in term.factors for atom in factor.atoms)
        kept = [atom for atom in varying if atom in weights or atom in features]
        before: Dim = sum((count(flatten([atoms])) for atoms in term.work), start=0)
        before += SCATTERED_ELEMENT * count(entries + features)
        after = product(indexed_shape(op)) * count(kept + weights)
        if pays(holds, before, after + SCATTERED_ELEMENT * count([*entries, *varying])):
            return _rewrite(op, term, groups, span, kept)
    return None


def _terms(side: Side, entry_groups: Groups, depth: int) -> Iterator[_Term]:
    op = side.value.owner
    if not isinstance(op, IdxOp) or not side.value.has_one_use() or depth == MAX_PATH:
        return

    def varies(operand: Side) -> bool:
        return not set(operand.atoms).isdisjoint(flatten(entry_groups))

    source = Side(side.value, side.groups, list(side.repeats))
    scales, work = False, list[list[Atom]]()
    if source.step_to_source():
        operands = [] if source.repeats else [source]
    elif isinstance(op, ElementwiseOp) and op.function in ("add", "mul"):
        operands, scales = [Side(value, side.groups) for value in op.inputs], op.function == "mul"
    elif isinstance(op, BmmOp) and is_movable(op):
        operands = operands_of(op, side)
        scales, work = True, [operands[0].atoms + operands[1].atoms]
        for data, weights in (operands, operands[::-1]):
            behind = behind_views(weights.value, weights.groups)
            if varies(data) and not varies(behind) and set(behind.atoms) - set(side.atoms):
                if set(flatten([behind.repeats])) <= set(flatten(entry_groups)):
                    yield _Term(behind, [data], [], work)
                return
    else:
        return
    for number, operand in enumerate(operands):
        for term in _terms(operand, entry_groups, depth + 1):
            if scales:
                term.factors.append(_factor(operands[1 - number], isinstance(op, BmmOp)))
            term.path.append((op, number))
            term.work += work
            yield term


def _factor(side: Side, is_summed: bool) -> Side:
    """Without the axes that it only repeats along, unless it is summed over those."""
    return side if is_summed else behind_views(side.value, side.groups)


def _rewrite(
    op: ScatterAddOp, term: _Term, groups: Groups, span: slice, kept: list[Atom]
) -> list[ScatterAddOp]:
    build, entries = Builder.before(op), flatten(groups[span])
    data, *others = term.factors
    for number, factor in enumerate(others):
        later = [atom for other in others[number + 1 :] for atom in other.atoms]
        data = contract(build, data, factor, entries + kept + later)
    updates = data.arranged(build, entries + kept)
    updates = build.reshape(updates, [*shape_of(op.indices[0]), *sizes(kept)])
    segments = [Atom(size) for size in indexed_shape(op)]
    zeros = build.constant(0, sizes(segments + kept), op.dtype)
    sums = build.scatter("add", zeros, op.indices, updates, 0, op.wrap, op.label)

    wanted = [*flatten(groups[: span.start]), *segments, *flatten(groups[span.stop :])]
    table = contract(build, Side(sums, one_axis_each(segments + kept)), term.weights, wanted)
    total = where_used(build, op, build.reshape(table.arranged(build, wanted), op.shape), op.axis)
    base, left = op.base, []
    if (rest := _without_product(build, term)) is not None:
        base = build.scatter("add", base, op.indices, rest, op.axis, op.wrap, op.origin)
        assert isinstance(base.owner, ScatterAddOp)
        left = [base.owner]
    is_zero = isinstance(base.owner, ConstantOp) and base.owner.value == 0
    replace(op.result, total if is_zero else build.apply("add", base, total))
    return left


def _without_product(build: Builder, term: _Term) -> SSAValue | None:
    """The updates without the product. None stands for zeros, which must not be multiplied."""
    rest = None
    for op, number in term.path:
        if rest is not None:
            rest = build.insert(op.clone({op.operands[number]: rest}))
        elif isinstance(op, ElementwiseOp) and op.function == "add":
            rest = op.inputs[1 - number]
    return rest
