"""Derivatives of the two halves of a gradient, which start from what the forward half saved."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute

from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import (
    ancestors,
    body_of,
    extract,
    influences,
    restrict,
    results_of,
)
from idxc.autodiff.links import positions_of
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import SegmentReduceOp


def backward_for(backward: FuncOp, wanted: Sequence[int], present: Sequence[int]) -> FuncOp:
    """It takes cotangents only for the results that are `present`, and gives only `wanted`."""
    saved, inputs, outputs = (positions_of(backward, key) for key in ("saved", "inputs", "outputs"))
    gradients, whole = [inputs.index(i) for i in wanted], backward
    seeds = [len(saved) + outputs.index(k) for k in present]
    if tuple(present) != outputs:
        # Being linear in the cotangents, it equals its JVP along those that are present.
        whole = jvp_function(backward, backward.sym_name.data, seeds, gradients)
        seeds = list(range(len(backward.args), len(whole.args)))
        gradients = list(range(len(inputs), len(results_of(whole))))
    arguments = [*whole.args[: len(saved)], *(whole.args[k] for k in seeds)]
    return restrict(whole, arguments, [results_of(whole)[k] for k in gradients])


def may_reuse(joint: FuncOp) -> bool:
    """Only a GEMM costs more to recompute than to save. Passes know nothing of cofactors."""
    ops = body_of(joint)
    has_gemm = any(isinstance(op, BmmOp) for op in ops)
    return has_gemm and not any(isinstance(op, CofactorsOp) for op in ops)


def worth_reusing(forward: FuncOp, backward: FuncOp, count: int) -> tuple[int, ...]:
    """Those results of `forward`, after the first `count`, that have derivatives, or none."""
    for op in body_of(backward):
        # Its own derivative would need the index behind a plan that it was only given.
        if isinstance(op, SegmentReduceOp) and op.index is None and op.plan in backward.args:
            return ()
    found, results = influences(forward), results_of(forward)
    inputs = positions_of(backward, "inputs")
    exposed = [k for k in range(count, len(results)) if not found[k].isdisjoint(inputs)]
    has_gemm = any(isinstance(results[k].owner, BmmOp) for k in exposed)
    return tuple(exposed) if has_gemm else ()


def vjp_from_saved(
    forward: FuncOp,
    kept: Sequence[int],
    sizes: Sequence[Attribute],
    inputs: Sequence[int],
    outputs: Sequence[int],
) -> FuncOp:
    """From `kept`, `sizes` and cotangents to gradients. `kept` counts arguments, then results."""
    joint, count = vjp_function(forward, forward.sym_name.data, inputs, outputs), len(forward.args)
    values = (*joint.args[:count], *results_of(joint))
    given, gradients = [values[k] for k in kept], results_of(joint)[-len(inputs) :]
    needed, _ = ancestors(gradients, set(given).__contains__)
    ops = [op for op in body_of(joint) if op in needed]
    return extract(joint.sym_name.data, [*given, *sizes, *joint.args[count:]], ops, gradients)
