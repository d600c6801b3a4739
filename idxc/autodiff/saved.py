"""Derivatives of the two halves of a gradient, which start from what the forward half saved."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from operator import or_

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, SSAValue

from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import (
    body_of,
    extract,
    influences,
    needed_ops,
    restrict,
    results_of,
)
from idxc.autodiff.links import positions_of
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import SegmentReduceOp
from idxc.dialects.kernels import inputs_of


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
    joint = vjp_function(forward, f"{forward.sym_name.data}_vjp", inputs, outputs)
    return from_saved(joint, len(forward.args), kept, sizes, results_of(joint)[-len(inputs) :])


def from_saved(
    joint: FuncOp,
    count: int,
    kept: Sequence[int],
    sizes: Sequence[Attribute],
    gradients: Sequence[SSAValue],
) -> FuncOp:
    """The same, for some results of a joint gradient whose cotangents follow `count` arguments."""
    values = (*joint.args[:count], *results_of(joint))
    given = [values[k] for k in kept]
    ops = needed_ops(joint, gradients, set(given).__contains__)
    return extract(joint.sym_name.data, [*given, *sizes, *joint.args[count:]], ops, gradients)


def read_by_seeds(
    function: FuncOp, seeds: Sequence[SSAValue], values: Sequence[SSAValue]
) -> list[set[int]]:
    """For each of the seeds of a function of `values`, those that are read when it is present."""
    bits: dict[SSAValue, int] = {seed: 1 << k for k, seed in enumerate(seeds)}
    for op in body_of(function):
        if found := reduce(or_, (bits.get(value, 0) for value in inputs_of(op)), 0):
            bits.update(dict.fromkeys(op.results, found))
    # A result that no seed reaches, such as a sparse gradient's ids, is computed for any of them.
    readers = {result: -1 for result in results_of(function) if result not in bits}
    for op in reversed(body_of(function)):
        found = reduce(or_, (bits.get(r) or readers.get(r, 0) for r in op.results), 0)
        for value in inputs_of(op):
            readers[value] = readers.get(value, 0) | found
    masks = [readers.get(value, 0) for value in values]
    return [{n for n, mask in enumerate(masks) if mask >> k & 1} for k in range(len(seeds))]
