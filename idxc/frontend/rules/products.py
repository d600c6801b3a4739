"""Matrix products. `matmul`, `linear` and `einsum` reach these through views."""

from __future__ import annotations

from collections.abc import Callable
from string import ascii_lowercase

from idxc.dialects.dtypes import BOOL, F16
from idxc.frontend.rules.registry import Call, OpClass, check, rule
from idxc.frontend.rules.terms import Operand, Term, common_shape


def matmul(lhs: Term, rhs: Term, bias: Term | None = None) -> Term:
    """Of two terms of one rank. An axis that an operand repeats along is no axis of the GEMM.

    A half type's `bias` is added before the product is rounded.
    """
    check(lhs.dtype == rhs.dtype, f"the operands' types differ: {lhs.dtype} and {rhs.dtype}")
    check(lhs.dtype != BOOL, "a matrix product is not defined on booleans")
    depths = lhs.shape[-1], rhs.shape[-2]
    check(1 not in depths or depths == (1, 1), "the inner sizes differ: {} and {}".format(*depths))
    # Both operands are placed in a frame of the batch axes, then m, k and n.
    k = lhs.rank - 1
    lhs, rhs = lhs.unsqueeze(k + 1), rhs.unsqueeze(k - 1)
    frame = common_shape([lhs, rhs])
    lhs, rhs = lhs.expand(frame), rhs.expand(frame)
    if not lhs.dtype.is_float:
        return (lhs * rhs).reduce("add", [k])
    summed = {k} if frame[k] != 1 else set()
    bias = bias and bias.expand((*frame[:k], frame[-1])).unsqueeze(k)
    only_in_bias = set(bias.axes if bias else ()) - {*lhs.axes, *rhs.axes}
    left, right = sorted({*lhs.axes, *summed, *only_in_bias}), sorted({*rhs.axes, *summed})
    result = sorted({*left, *right} - summed)
    letters = ascii_lowercase[1:k] + "mkn" if k < 10 else ascii_lowercase
    layout = "{},{}->{}".format(
        *("".join(letters[a] for a in axes) for axes in (left, right, result))
    )
    added = bias.over(result) if bias else None
    value = lhs.builder.bmm(lhs.over(left), rhs.over(right), layout, bias=added)
    return Term.placed(lhs.builder, value, result, (*frame[:k], 1, frame[-1])).at(k, 0)


def _mv(matrix: Term, vector: Term, bias: Term | None = None) -> Term:
    return matmul(matrix, vector.unsqueeze(1), bias and bias.unsqueeze(bias.rank)).at(1, 0)


def _summed(lhs: Term, rhs: Term, bias: Term | None = None) -> Term:
    batch, rows, depth = lhs.shape
    joined = lhs.moved(0, 1).reshape([rows, batch * depth])
    return matmul(joined, rhs.reshape([batch * depth, rhs.shape[2]]), bias)


def _register(plain: str, added: str, kind: OpClass, product: Callable[..., Term]) -> None:
    @rule(plain, kind)
    def multiply(call: Call, lhs: Term, rhs: Term) -> Term:
        return product(lhs, rhs)

    @rule(added, kind)
    def add(call: Call, bias: Term, lhs: Term, rhs: Term, beta: Operand, alpha: Operand) -> Term:
        check(bias.dtype == lhs.dtype, f"the operands' types differ: {bias.dtype} and {lhs.dtype}")
        if lhs.dtype.is_half and (alpha, beta) == (1, 1):
            return product(lhs, rhs, None if bias.constant == 0 else bias)
        # A GEMM rounds its result, which may overflow or cancel before it is scaled.
        if (alpha != 1 or beta not in (0, 1)) and (lhs.dtype == F16 or beta != 0):
            check(
                lhs.dtype == rhs.dtype, f"the operands' types differ: {lhs.dtype} and {rhs.dtype}"
            )
            lhs, rhs = lhs.widened(), rhs.widened()
        result = product(lhs, rhs)
        if (alpha, beta) not in ((1, 1), (1, 0)):
            result, bias = result.widened(), bias.widened()
        # With beta 0 the bias is not read, so a NaN in it stays out.
        return result * alpha if beta == 0 else bias * beta + result * alpha


_register("bmm", "baddbmm", OpClass.BATCHED_GEMM, matmul)
_register("", "addbmm", OpClass.OTHER, _summed)
_register("mm", "addmm", OpClass.OTHER, matmul)
_register("mv", "addmv", OpClass.OTHER, _mv)


@rule("dot vdot", OpClass.REDUCTION)
def dot(call: Call, lhs: Term, rhs: Term) -> Term:
    return (lhs.widened() * rhs.widened()).reduce("add", [0])
