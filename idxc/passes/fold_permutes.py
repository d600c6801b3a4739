"""Folds the views around each `bmm` into its letters, so that no operand or result is copied.

Permutes, broadcasts and reshapes of either operand go, as do permutes, reshapes and a sum of the
result. What remains are slices and splitting reshapes, which are only other strides. A product
with no matrix in it becomes `mul` and `sum`, which fuse with their neighbours. On a GPU a large
product of matrices keeps a layout that the vendor's BLAS takes.
"""

from __future__ import annotations

from collections.abc import Hashable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.elementwise import CastOp, ElementwiseOp, StoredOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp
from idxc.dialects.shapes import BroadcastOp, PermuteOp, ReshapeOp
from idxc.dialects.sizes import product as size_product
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.gemm_views import Atom, Product, Side, replace, sizes
from idxc.passes.instrumentation import applied, missed
from idxc.targets import Target

MAX_TINY_WORK = 1 << 21  # multiply-adds
MAX_GATHERED_DEPTH = 3  # elementwise ops
MIN_BLAS_SIDE = 128  # from which a GPU's product is bound by its arithmetic, and not by memory


class FoldPermutes(IdxPass):
    name = "fold-permutes"
    summary = "Fold permutes, broadcasts and reshapes into a GEMM's strides"

    def run(self, module: ModuleOp, target: Target) -> None:
        machine = target.architecture
        for function in functions(module):
            block = function.body.block
            erase_dead_ops(block)
            # Last first: the views between two products fold into the second, and leave the first
            # free to write its rows as they come.
            gemms = [op for op in block.ops if isinstance(op, BmmOp) and not op.unrolled]
            copies: dict[Hashable, SSAValue] = {}
            for op in gemms:
                _cast_before_permuting(op.lhs)
                _cast_before_permuting(op.rhs)
            for op in reversed(gemms):
                product, build = Product(op), Builder.before(op)
                if not _is_gemm(product):
                    applied(op, "with no matrix to reuse, the product is fused as a sum")
                    value = _multiply_and_sum(product, build, _read_in_order(product))
                elif machine.pays_for_launches and _is_tiny_sum_of_rows(product):
                    applied(op, "the product is so small that it shares a kernel's launch")
                    *outer, last = product.computed
                    value = _multiply_and_sum(product, build, [*outer, *product.summed, last])
                elif machine.wave_width > 1 and _needs_blas_layout(product):
                    missed(op, "the product is large, and the BLAS does not take its strides")
                    value = _in_blas_layout(product, build, copies)
                else:
                    if any(isinstance(v.owner, PermuteOp | BroadcastOp) for v in op.operands):
                        applied(op, "an operand's permute or broadcast is passed as strides")
                    value = product.emit(build)
                replace(product.result.value, product.as_result(build, value))


def _views_of(value: SSAValue) -> tuple[SSAValue, list[PermuteOp | ReshapeOp]]:
    """What it is a view of, and the ops from there to it."""
    views: list[PermuteOp | ReshapeOp] = []
    while isinstance(view := value.owner, PermuteOp | ReshapeOp):
        value, views = view.source, [view, *views]
    return value, views


def _cast_before_permuting(operand: SSAValue) -> None:
    """Autocast casts an operand after its permute, which would make that a transposing copy."""
    if not isinstance(cast := _views_of(operand)[0].owner, CastOp):
        return
    source, views = _views_of(cast.inputs[0])
    if any(isinstance(view, PermuteOp) for view in views):
        build = Builder.before(cast)
        value = build.cast(source, cast.dtype)
        for view in views:
            if isinstance(view, PermuteOp):
                value = build.permute(value, view.order)
            else:
                value = build.reshape(value, view.shape)
        replace(cast.result, value)


def _is_gemm(product: Product) -> bool:
    if product.plan is not None:
        return True
    matrices = [side for side in (product.lhs, product.rhs) if product.free(side)]
    if not product.summed or not matrices:
        return False
    # A matrix times a vector reads each element once, so it is better not to gather it first.
    return len(matrices) == 2 or not _is_gathered(matrices[0].value)


def _is_gathered(value: SSAValue, depth: int = 0) -> bool:
    """Whether it is gathered rows, or little more, as an embedding with padding is."""
    if isinstance(op := value.owner, ElementwiseOp) and not isinstance(op, StoredOp):
        is_cheap = depth < MAX_GATHERED_DEPTH and not op.FUNCTION.is_chain
        return is_cheap and any(_is_gathered(operand, depth + 1) for operand in op.inputs)
    return isinstance(op, GatherOp)


def _roles(product: Product) -> tuple[list[Atom], list[Atom], list[Atom]]:
    """Its m, n and k. The right operand is mostly a weight, whose order is the one to keep."""
    summed = [atom for atom in product.rhs.atoms if atom in product.summed]
    return product.free(product.lhs), product.free(product.rhs), summed


def _is_matrix(atoms: list[Atom], rows: list[Atom], columns: list[Atom]) -> bool:
    return atoms in (rows + columns, columns + rows)


def _needs_blas_layout(product: Product) -> bool:
    """Whether it is one large product of matrices, which the views would keep from the BLAS."""
    m, n, k = _roles(product)
    lhs, rhs, result = product.lhs, product.rhs, product.computed
    if product.plan or lhs.repeats or rhs.repeats or set(lhs.atoms) != {*m, *k}:
        return False
    sides = (estimate(size_product(sizes(role)), product.op) for role in (m, n, k))
    is_large = min(sides) >= MIN_BLAS_SIDE
    tensors = (lhs.atoms, m, k), (rhs.atoms, n, k), (result, m, n)
    return is_large and not all(_is_matrix(*tensor) for tensor in tensors)


def _in_blas_layout(product: Product, build: Builder, copies: dict[Hashable, SSAValue]) -> SSAValue:
    """The kernels on either side take the permutes, which costs them nothing."""
    m, n, k = _roles(product)
    for operand, free in ((product.lhs, m), (product.rhs, n)):
        if _is_matrix(atoms := operand.atoms, free, k):
            continue
        # With the innermost axis kept, both gradients of a layer read the same copy.
        order = k + free if atoms[-1] in free else free + k
        key = (operand.value, *sizes(atoms), *map(atoms.index, order))
        if key not in copies:
            early = Builder.after(operand.value)
            copies[key] = early.apply("stored", operand.arranged(early, order))
        operand.value, operand.groups = copies[key], [[atom] for atom in order]
    wanted, result = product.computed, product.result
    product.result = Side(result.value, [wanted if _is_matrix(wanted, m, n) else m + n])
    value = Side(product.emit(build), [product.computed]).arranged(build, wanted)
    product.result = result
    return value


def _is_tiny_sum_of_rows(product: Product) -> bool:
    """Whether it is like a weight's gradient from a few rows. As a kernel it reads whole rows, and
    takes less time than the launch that it saves by sharing one.
    """
    summed, operands = product.summed, (product.lhs, product.rhs)
    if product.plan or any(side.atoms != summed + product.free(side) for side in operands):
        return False
    work = size_product(sizes(summed + product.computed))
    return isinstance(work, int) and work <= MAX_TINY_WORK


def _read_in_order(product: Product) -> list[Atom]:
    """Those of an operand that has them all, or else the result's and then the summed ones."""
    atoms = product.computed + product.summed
    whole = (side.atoms for side in (product.lhs, product.rhs) if len(side.atoms) == len(atoms))
    return next(whole, atoms)


def _multiply_and_sum(product: Product, build: Builder, atoms: list[Atom]) -> SSAValue:
    summed, computed = product.summed, product.computed
    dtype = product.op.dtype
    # A half type's products must not be rounded before they are summed.
    wide = dtype.computed if summed or product.bias else dtype
    factors = [build.cast(side.arranged(build, atoms), wide) for side in (product.lhs, product.rhs)]
    total = build.reduce("add", build.apply("mul", *factors), [atoms.index(a) for a in summed])
    kept = [atom for atom in atoms if atom not in summed]
    if product.bias:
        total = build.apply("add", total, build.cast(product.bias.arranged(build, kept), wide))
    return Side(build.cast(total, dtype), [kept]).arranged(build, computed)
