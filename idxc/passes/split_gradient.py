"""Cuts each `@f_vjp` into `@f_forward` and `@f_backward`.

The backward takes what it needs of the arguments and the results, and of the forward's plans,
reductions and products, which the forward returns after its results. It recomputes gathers, views
and elementwise ops, so that they fuse and no entries x features tensor is kept.
"""

from __future__ import annotations

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import OpResult, SSAValue

from idxc.autodiff.functions import (
    ancestors,
    body_of,
    extract,
    live_ops,
    results_of,
    size_type,
    unbound_names,
)
from idxc.autodiff.links import fresh_name, link, positions_of, primal_of
from idxc.dialects.builder import functions
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import PlanOp, ScatterOp, SegmentIdsOp, SegmentReduceOp
from idxc.dialects.kernels import RegionOp
from idxc.dialects.shapes import DenseReduceOp
from idxc.dialects.types import SizeType
from idxc.errors import InvalidModuleError
from idxc.passes.base import IdxPass
from idxc.targets import Target

_SAVED = (PlanOp, SegmentIdsOp, DenseReduceOp, ScatterOp, SegmentReduceOp, BmmOp, RegionOp)


class SplitGradient(IdxPass):
    name = "split-gradient"

    def run(self, module: ModuleOp, target: Target) -> None:
        for joint in functions(module):
            if primal := primal_of(joint, "vjp"):
                names = [fresh_name(module, f"{primal}_{half}") for half in ("forward", "backward")]
                module.body.block.insert_ops_before(_split(joint, primal, *names), joint)
                module.body.block.erase_op(joint)


def _split(joint: FuncOp, primal: str, forward_name: str, backward_name: str) -> list[FuncOp]:
    inputs, outputs = positions_of(joint, "inputs"), positions_of(joint, "outputs")
    argument_count = len(joint.args) - len(outputs)
    result_count = len(results_of(joint)) - len(inputs)
    arguments, cotangents = joint.args[:argument_count], joint.args[argument_count:]
    results, gradients = results_of(joint)[:result_count], results_of(joint)[result_count:]
    if min(argument_count, result_count) < 0 or ancestors(results)[1] & set(cotangents):
        raise InvalidModuleError(
            f"@{joint.sym_name.data} is not what `differentiate` makes: its idx.inputs and "
            "idx.outputs do not match its gradients and cotangents"
        )
    forward_ops = live_ops(joint, results)
    computed, at_hand = set(forward_ops), set(results)

    def is_saved(value: SSAValue) -> bool:
        assert isinstance(value, OpResult)
        is_at_hand = isinstance(value.op, ElementwiseOp) and value in at_hand
        return value.op in computed and (is_at_hand or isinstance(value.op, _SAVED))

    needed, sources = ancestors(gradients, is_saved)
    backward_ops = [op for op in body_of(joint) if op in needed]
    extra = [v for op in forward_ops for v in op.results if v in sources and v not in at_hand]
    values = [*arguments, *results, *extra]
    taken = [value for value in dict.fromkeys(values) if value in sources]
    # One of several cotangents may turn out to be absent, so it cannot be relied on for a size.
    binders = [*taken, *cotangents] if len(cotangents) == 1 else taken
    sizes = [size_type(name) for name in unbound_names(binders, backward_ops, cotangents)]
    returned: list[SSAValue | SizeType] = [*results, *extra, *sizes]
    first = {value: place for place, value in reversed(list(enumerate(values)))}
    saved = [*(first[value] for value in taken), *range(len(values), len(values) + len(sizes))]
    forward = extract(forward_name, arguments, forward_ops, returned)
    backward = extract(backward_name, [*taken, *sizes, *cotangents], backward_ops, gradients)
    return [
        link(forward, "forward", primal),
        link(backward, "backward", primal, saved=saved, inputs=inputs, outputs=outputs),
    ]
