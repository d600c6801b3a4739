"""Turns a product with a matrix for each entry into a GEMM for each segment of a plan.

`bmm(x, w[kind])` reads `w` where it lies, and `scatter_add(base, kind, bmm(x, g))`, its gradient,
sums each segment's products as it makes them. Neither holds an entries x rows x columns tensor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.elementwise import CastOp, ConstantOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, ScatterAddOp
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim
from idxc.dialects.sizes import product as size_product
from idxc.dialects.types import dtype_of, shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.gemm_views import (
    Atom,
    Product,
    Side,
    flatten,
    leaves,
    only_user,
    replace,
    sizes,
)
from idxc.passes.instrumentation import applied, missed
from idxc.targets import Target


@dataclass
class Selection:
    """One of a product's tensors, which `op` reads from a table or adds into one."""

    side: Side  # as `op` has it
    op: GatherOp | ScatterAddOp
    replaces: Side  # as the product has it

    @property
    def table(self) -> SSAValue:
        return self.op.source if isinstance(self.op, GatherOp) else self.op.base

    @property
    def entry_axes(self) -> slice:
        return slice(self.op.axis, self.op.axis + len(shape_of(self.op.indices[0])))

    @property
    def entries(self) -> list[Atom]:
        return flatten(self.side.groups[self.entry_axes])

    @property
    def features(self) -> list[Atom]:
        entries = self.entries
        return [atom for atom in self.side.atoms if atom not in entries]

    @property
    def elements(self) -> int:
        return estimate(size_product(atom.size for atom in self.side.atoms), self.side.value)


class IndexGemm(IdxPass):
    name = "index-gemm"
    summary = "Make a GEMM on gathered weights one GEMM for each segment"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            block = function.body.block
            erase_dead_ops(block)
            for op in [op for op in block.ops if isinstance(op, BmmOp) and op.plan is None]:
                if op.unrolled:
                    continue
                product = Product(op)
                # A product has one plan, so it goes to the largest tensor that it can save.
                selections = _selections(product)
                if found := [s for s in selections if _holds_matrices(product, s)]:
                    applied(op, "each entry picks a matrix, so this is a GEMM for each segment")
                    _pair(product, max(found, key=lambda s: s.elements))
                elif selections:
                    missed(op, "its index picks rows or columns, and not whole matrices")


def _selections(product: Product) -> list[Selection]:
    """Mixed precision puts a cast next to the gather or scatter: it moves to the table."""
    found = []
    for operand in (product.rhs, product.lhs):
        side = Side(operand.value, operand.groups, list(operand.repeats))
        if isinstance(cast := side.value.owner, CastOp):
            side.value = cast.inputs[0]
        while side.step_to_source():
            pass
        if isinstance(gather := side.value.owner, GatherOp):
            found.append(Selection(side, gather, operand))
    value = product.result.value
    if isinstance(user := only_user(value), CastOp) and user.dtype.is_float:
        value = user.result
    scatter = None if product.bias else only_user(value)
    if isinstance(scatter, ScatterAddOp) and scatter.updates is value:
        found.append(Selection(Side(value, product.result.groups), scatter, product.result))
    return found


def _others(product: Product, selection: Selection) -> list[Side]:
    sides = (product.lhs, product.rhs, product.result)
    return [side for side in sides if side is not selection.replaces]


def _holds_matrices(product: Product, selection: Selection) -> bool:
    """Whether the entries pair up the two other tensors, and each one selects a whole matrix.

    Otherwise rows or columns are selected: an ordinary GEMM, or one that fuses as `mul` and `sum`.
    """
    first, second = (set(side.atoms) for side in _others(product, selection))
    features = set(selection.features)
    is_matrix = bool(features & (first - second) and features & (second - first))
    return is_matrix and not (first & second).isdisjoint(selection.entries)


def _pair(product: Product, selection: Selection) -> None:
    op, table, entries = selection.op, selection.table, selection.entries
    is_gather = isinstance(op, GatherOp)
    build = Builder.before(product.op if is_gather else op)
    indexed = shape_of(table)[op.axis : op.axis + len(op.indices)]
    entry = Atom(size_product(sizes(entries)), is_paired=True)
    segment = Atom(size_product(indexed), is_paired=True)
    product.plan, product.pairing = _plan(build, op, indexed), [entry, segment]

    groups = list(selection.side.groups)
    groups[selection.entry_axes] = [[segment]]
    for operand in _others(product, selection):
        if operand is not product.result:
            _join_entries(build, operand, entries, entry)

    if is_gather:
        shape = replaced(shape_of(table), op.axis, segment.size, count=len(indexed))
        weights = selection.replaces
        weights.value = build.reshape(build.cast(table, product.op.dtype), shape)
        weights.groups, weights.repeats = groups, selection.side.repeats
        _replace_product(build, product, entries, entry)
    else:
        product.result = Side(op.result, groups)
        total = build.cast(product.as_result(build, product.emit(build)), dtype_of(table))
        base = table.owner
        is_zero = isinstance(base, ConstantOp) and base.value == 0
        replace(op.result, total if is_zero else build.apply("add", table, total))


def _plan(build: Builder, op: GatherOp | ScatterAddOp, bounds: Sequence[Dim]) -> SSAValue:
    if len(bounds) == 1:
        return build.plan(op.indices[0], bounds[0], op.wrap, op.origin)
    flat, *rest = (
        build.check_index(index, bound, op.wrap, op.label)
        for index, bound in zip(op.indices, bounds, strict=True)
    )
    for index, bound in zip(rest, bounds[1:], strict=True):
        flat = build.apply("add", build.apply("mul", flat, bound), index)
    return build.plan(flat, size_product(bounds), origin=op.origin)


def _join_entries(build: Builder, operand: Side, entries: list[Atom], entry: Atom) -> None:
    """Give an operand one axis for all the entries, since a plan counts them along one."""
    rest = [atom for atom in operand.atoms if atom not in entries]
    value = operand.arranged(build, entries + rest)
    operand.value = build.reshape(value, sizes([entry, *rest]))
    operand.groups = [[atom] for atom in (entry, *rest)]
    operand.repeats = [atom for atom in flatten([operand.repeats]) if atom not in entries]


def _replace_product(build: Builder, product: Product, entries: list[Atom], entry: Atom) -> None:
    """Emit the paired product, then part its entries again and sum those that the result lacks."""
    result, wanted = product.result, product.result.atoms
    rest = [atom for atom in wanted if atom not in entries]
    summed, bias = [atom for atom in entries if atom not in wanted], None
    if not set(summed).issubset(leaves(product.summed_after)):
        # Each entry gives only a part of the product's sum, which must not be rounded by itself.
        bias, product.bias = product.bias, None
        for operand in (product.lhs, product.rhs):
            operand.value = build.cast(operand.value, product.op.dtype.computed)
    elif product.bias and not set(entries).isdisjoint(product.bias.atoms):
        _join_entries(build, product.bias, entries, entry)
    product.result = Side(result.value, [[entry, *rest]])
    computed = product.computed[1:]
    value = build.reshape(product.emit(build), sizes(entries + computed))
    value = build.reduce("add", value, [entries.index(atom) for atom in summed])
    kept = [atom for atom in entries if atom in wanted] + computed
    value = Side(value, [kept]).arranged(build, wanted)
    if bias:
        value = build.apply("add", value, build.cast(bias.arranged(build, wanted), dtype_of(value)))
    value = build.cast(value, product.op.dtype)
    replace(result.value, build.reshape(value, shape_of(result.value)))
