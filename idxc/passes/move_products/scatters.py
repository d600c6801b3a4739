"""The scatter-add of `m @ w` becomes the scatter-add of `m`, times `w`.

On its way to the scatter the product may be cast, added to, scaled, or used as each entry's matrix.
What it is multiplied by joins `m`, and what is added to it gets a scatter of its own.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from xdsl.ir import SSAValue

from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import DType
from idxc.dialects.elementwise import CastOp, ConstantOp, ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import ScatterAddOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import shape_of, tensor_type
from idxc.passes.gemm_views import Atom, Groups, Side, flatten, replace, sizes
from idxc.passes.instrumentation import applied, missed
from idxc.passes.move_products.factors import (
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
from idxc.passes.move_products.precision import cast_source, converted, moved_type, widening_cost

MAX_PATH = 16  # ops between the product and the scatter
# What one element of a scatter costs, in a GEMM's multiply-adds.
SCATTERED_ELEMENT = 4


@dataclass
class _Term:
    """The part of the updates that is the product of `weights` and all of `factors`."""

    product: BmmOp
    weights: Side
    factors: list[Side]  # these vary with the entry
    path: list[tuple[IdxOp, int]]  # up from the product, each op with the operand that leads to it
    work: list[list[Atom]]  # the atoms of each product that is replaced


def move_after_scatter(op: ScatterAddOp) -> list[ScatterAddOp] | None:
    """Returns the scatter of what is left of the updates, if any, or None if nothing moves."""
    if op.parent is None or not op.dtype.is_float:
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
        # Only a sum that is rounded anyway may come from a product that rounds.
        dtype = moved_type(term.product) if op.dtype == term.product.dtype else op.dtype.computed
        layer = count(kept), count(atom for atom in weights if atom not in kept)
        after = product(indexed_shape(op)) * count(kept + weights)
        after *= widening_cost(term.product.dtype, dtype, *layer)
        if pays(op, before, after + SCATTERED_ELEMENT * count([*entries, *varying])):
            applied(term.product, "it moves after its scatter, where there are fewer rows")
            return _rewrite(op, term, groups, span, kept, dtype)
        missed(term.product, "after its scatter it would not save a fifth of the work")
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
    elif uncast := cast_source(side.value):
        operands = [Side(uncast, side.groups)]
    elif isinstance(op, ElementwiseOp) and op.function in ("add", "mul"):
        operands, scales = [Side(value, side.groups) for value in op.inputs], op.function == "mul"
    elif isinstance(op, BmmOp) and is_movable(op):
        operands = operands_of(op, side)
        scales, work = True, [operands[0].atoms + operands[1].atoms]
        for data, weights in (operands, operands[::-1]):
            behind = behind_views(weights.value, weights.groups)
            if varies(data) and not varies(behind) and set(behind.atoms) - set(side.atoms):
                if set(flatten([behind.repeats])) <= set(flatten(entry_groups)):
                    yield _Term(op, behind, [data], [], work)
                return
        if op.bias is not None:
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
    op: ScatterAddOp, term: _Term, groups: Groups, span: slice, kept: list[Atom], dtype: DType
) -> list[ScatterAddOp]:
    """The product is done in `dtype`, and all else in the scatter's computed type."""
    build, entries, wide = Builder.before(op), flatten(groups[span]), op.dtype.computed
    data, *others = (converted(build, factor, wide) for factor in term.factors)
    for number, factor in enumerate(others):
        later = [atom for other in others[number + 1 :] for atom in other.atoms]
        data = contract(build, data, factor, entries + kept + later)
    updates = data.arranged(build, entries + kept)
    updates = build.reshape(updates, [*shape_of(op.indices[0]), *sizes(kept)])
    segments = [Atom(size) for size in indexed_shape(op)]
    zeros = build.constant(0, sizes(segments + kept), wide)
    sums = build.scatter("add", zeros, op.indices, updates, 0, op.wrap, op.label, op.ordered)

    wanted = [*flatten(groups[: span.start]), *segments, *flatten(groups[span.stop :])]
    lhs = Side(build.cast(sums, dtype), one_axis_each(segments + kept))
    table = contract(build, lhs, converted(build, term.weights, dtype), wanted)
    total = where_used(build, op, build.reshape(table.arranged(build, wanted), op.shape), op.axis)
    total, base, left = build.cast(total, wide), build.cast(op.base, wide), []
    is_zero = isinstance(op.base.owner, ConstantOp) and op.base.owner.value == 0
    if (rest := _without_product(build, term, wide)) is not None:
        base = build.scatter("add", base, op.indices, rest, op.axis, *op.manner)
        assert isinstance(base.owner, ScatterAddOp)
        left, is_zero = [base.owner], False
    replace(op.result, build.cast(total if is_zero else build.apply("add", base, total), op.dtype))
    return left


def _without_product(build: Builder, term: _Term, wide: DType) -> SSAValue | None:
    """The updates without the product. None stands for zeros, which must not be multiplied."""
    rest = None if term.product.bias is None else build.cast(term.product.bias, wide)
    for op, number in term.path:
        if rest is None:
            is_sum = isinstance(op, ElementwiseOp) and op.function == "add"
            rest = build.cast(op.operands[1 - number], wide) if is_sum else None
        elif not isinstance(op, CastOp):
            operands = [
                rest if k == number else build.cast(v, wide) for k, v in enumerate(op.operands)
            ]
            types, properties = [tensor_type(op.shape, wide)], dict(op.properties)
            rest = build.insert(
                op.create(operands=operands, result_types=types, properties=properties)
            )
    return rest
