"""Folds the views around each `bmm` into its letters, so that no operand or result is copied.

Permutes, broadcasts and reshapes of either operand go, as do permutes, reshapes and a sum of the
result. What remains are slices and splitting reshapes, which are only other strides. A product
with no matrix in it becomes `mul` and `sum`, which fuse with their neighbours.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp
from idxc.passes.base import IdxPass
from idxc.passes.gemm_views import Product, Side, replace
from idxc.targets import Target


class FoldPermutes(IdxPass):
    name = "fold-permutes"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            block = function.body.block
            erase_dead_ops(block)
            # Last first: the views between two products fold into the second, and leave the first
            # free to write its rows as they come.
            gemms = [op for op in block.ops if isinstance(op, BmmOp) and not op.unrolled]
            for op in reversed(gemms):
                product, build = Product(op), Builder.before(op)
                value = (
                    product.emit(build) if _is_gemm(product) else _multiply_and_sum(product, build)
                )
                replace(product.result.value, product.as_result(build, value))


def _is_gemm(product: Product) -> bool:
    if product.plan is not None:
        return True
    matrices = [side for side in (product.lhs, product.rhs) if product.free(side)]
    if not product.summed or not matrices:
        return False
    # A matrix times a vector reads each element once, so it is better not to gather it first.
    return len(matrices) == 2 or not isinstance(matrices[0].value.owner, GatherOp)


def _multiply_and_sum(product: Product, build: Builder) -> SSAValue:
    summed, computed = product.summed, product.computed
    atoms = computed + summed
    for operand in (product.rhs, product.lhs):
        if len(operand.atoms) == len(atoms):
            atoms = operand.atoms
    dtype = product.op.dtype
    # A half type's products must not be rounded before they are summed.
    wide = dtype.computed if summed else dtype
    factors = [build.cast(side.arranged(build, atoms), wide) for side in (product.lhs, product.rhs)]
    total = build.reduce("add", build.apply("mul", *factors), [atoms.index(a) for a in summed])
    kept = [atom for atom in atoms if atom not in summed]
    return Side(build.cast(total, dtype), [kept]).arranged(build, computed)
