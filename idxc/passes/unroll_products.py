"""Mark each thin layer, such as one from 8 edge features to 64, to be spelt out by `fuse`.

Its few terms cost less than a trip through memory. So it is computed inside the kernels that use
it, the backward pass's too, and its wide result is neither written nor saved.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import Builder, functions
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import ScatterOp
from idxc.dialects.shapes import ReshapeOp
from idxc.passes.base import IdxPass
from idxc.passes.gemm_views import only_user, replace
from idxc.passes.instrumentation import applied, missed
from idxc.targets import Target

MAX_TERMS = 8
MIN_FEATURES, MAX_FEATURES = 16, 512  # enough to fill a vector; weights that stay in cache


class UnrollProducts(IdxPass):
    name = "unroll-products"
    summary = "Mark each thin layer, to be computed inside the kernels that use it"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            for op in list(function.body.block.ops):
                if isinstance(op, BmmOp) and not op.unrolled and op.plan is None:
                    _unroll_if_thin(op)


def _has_kernels_to_join(op: BmmOp) -> bool:
    if op.bias is not None:
        return True  # as in a wider type, where a kernel adds the bias
    value = op.result
    while isinstance(user := only_user(value), ReshapeOp):
        value = user.result
    return all(isinstance(use.operation, ElementwiseOp | ScatterOp) for use in value.uses)


def _unroll_if_thin(op: BmmOp) -> None:
    *letters, result = op.letters
    if len(summed := op.summed()) != 1 or len(result) < 2:
        return
    [(term, terms)], feature = summed.items(), result[-1]
    if terms not in range(1, MAX_TERMS + 1):
        return
    if op.shape[-1] not in range(MIN_FEATURES, MAX_FEATURES + 1):
        missed(op, f"a thin layer needs {MIN_FEATURES} to {MAX_FEATURES} features to be inlined")
        return
    if not _has_kernels_to_join(op):
        missed(op, "the layer is thin, but its result goes to an op that it cannot be fused with")
        return
    sides = list(zip((op.lhs, op.rhs), letters, strict=True))
    for (rows, own), (weights, other) in (sides, sides[::-1]):
        if set(other) == {term, feature} and feature not in own:
            applied(op, f"a layer of {terms} terms is computed inside the kernels that use it")
            build = Builder.before(op)
            # A copy with the features last, so that each term is a row of whole vectors.
            weights = build.permute(weights, [other.index(term), other.index(feature)])
            fields = {"lhs": rows, "rhs": build.apply("stored", weights), "unrolled": True}
            layout = f"{own},{term}{feature}->{result}"
            made = BmmOp.make(op.result.type, layout=layout, bias=op.bias, **fields)
            replace(op.result, build.insert(made))
            return
