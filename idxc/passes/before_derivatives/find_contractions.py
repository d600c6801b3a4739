"""`(a[..., None] * w).sum(-2)` is a matrix product, and becomes one.

Several factors are multiplied in the cheapest order, so their outer product is never computed. A
sum that reads each element only a few times stays as it is, and fuses.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import Builder, functions
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.indexing import GatherOp
from idxc.dialects.shapes import SumOp, without
from idxc.dialects.sizes import product
from idxc.dialects.types import shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.gemm_views import Atom, Side, flatten, replace
from idxc.passes.instrumentation import applied
from idxc.passes.move_products.factors import (
    behind_views,
    contract,
    count,
    indexed_shape,
    one_axis_each,
)
from idxc.targets import Target

MIN_TERMS = 1 << 16  # fewer take less time than a GEMM's call
MIN_REUSE = 6  # terms, for each element of the largest tensor that a GEMM would read or write
MAX_DEPTH = 4096  # a longer sum is more accurate as it is written
MAX_FACTORS = 6


class FindContractions(IdxPass):
    name = "find-contractions"
    summary = "Make GEMMs of a broadcast product and its sum"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            for op in [op for op in function.body.block.ops if isinstance(op, SumOp)]:
                if op.dtype.is_float and not op.dtype.is_half:
                    _contract_if_reused(op)


@dataclass(eq=False)
class _Factor:
    """A tensor, or the product of two factors, summed over the atoms that it lacks."""

    atoms: list[Atom]
    source: Side | tuple[_Factor, _Factor]

    def emit(self, build: Builder) -> Side:
        if isinstance(self.source, Side):
            return self.source
        lhs, rhs = (factor.emit(build) for factor in self.source)
        if {*lhs.atoms, *rhs.atoms} != set(self.atoms):
            return contract(build, lhs, rhs, self.atoms)
        value = build.apply("mul", *(side.arranged(build, self.atoms) for side in (lhs, rhs)))
        return Side(value, one_axis_each(self.atoms))


def _sides(side: Side, depth: int = 0) -> Iterator[Side]:
    """Those of a product that nothing else uses."""
    side = behind_views(side.value, side.groups)
    op = side.value.owner
    is_product = isinstance(op, ElementwiseOp) and op.function == "mul"
    if is_product and side.value.has_one_use() and depth < MAX_FACTORS:
        for operand in op.operands:  # type: ignore[union-attr]
            yield from _sides(Side(operand, side.groups), depth + 1)
    else:
        yield side


def _contract_if_reused(op: SumOp) -> None:
    shape = shape_of(op.source)
    depth, terms = product(shape[axis] for axis in op.axes), estimate(product(shape), op)
    if terms < MIN_TERMS or depth not in range(2, MAX_DEPTH + 1):
        return
    groups = [[Atom(size)] if size != 1 else [] for size in shape]
    sides = list(_sides(Side(op.source, groups)))
    every = flatten(groups)  # now that the views have split them
    result = [
        a for axis, group in enumerate(groups) if axis not in op.axes for a in flatten([group])
    ]
    factors = [_Factor(side.atoms, side) for side in sides]
    if len(factors) > MAX_FACTORS or any(
        sum(atom in factor.atoms for factor in factors) < 1 + (atom not in result) for atom in every
    ):
        return
    made = list(factors)
    while len(factors) > 1:
        choices = (_joined(pair, factors, every, result) for pair in combinations(factors, 2))
        made.append(best := min(choices, key=lambda factor: _cost(factor, op)))
        factors = [*(factor for factor in factors if factor not in _parts(best)), best]
    if MIN_REUSE * max(estimate(count(factor.atoms), op) for factor in made) <= terms:
        applied(op, f"this sum of a product of {len(sides)} factors is a matrix product")
        build = Builder.before(op)
        value = factors[0].emit(build).arranged(build, result)
        replace(op.result, build.reshape(value, without(shape, op.axes)))


def _parts(factor: _Factor) -> tuple[_Factor, ...]:
    return () if isinstance(factor.source, Side) else factor.source


def _joined(
    pair: tuple[_Factor, _Factor], factors: Sequence[_Factor], every: list[Atom], result: list[Atom]
) -> _Factor:
    needed = {*result, *(atom for other in factors if other not in pair for atom in other.atoms)}
    own = {*pair[0].atoms, *pair[1].atoms}
    return _Factor([atom for atom in every if atom in own & needed], pair)


def _cost(joined: _Factor, op: SumOp) -> tuple[bool, float]:
    """An outer product comes last. A GEMM on gathered rows will move to their table."""
    lhs, rhs = _parts(joined)
    atoms = {*lhs.atoms, *rhs.atoms}
    terms: float = estimate(count(atoms), op)
    is_gemm = len(atoms) > len(joined.atoms)
    for rows, weights in ((lhs, rhs), (rhs, lhs)) if is_gemm else ():
        if isinstance(side := rows.source, Side) and isinstance(side.value.owner, GatherOp):
            gather = side.value.owner
            entries = flatten(side.groups[gather.axis :][: len(shape_of(gather.indices[0]))])
            if set(entries).isdisjoint(weights.atoms):
                table = estimate(product(indexed_shape(gather)), op)
                terms *= min(table / max(estimate(count(entries), op), 1), 1)
    return not is_gemm and len(atoms) > max(len(lhs.atoms), len(rhs.atoms)), terms
