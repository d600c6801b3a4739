"""Adds each function's derivatives with respect to every float argument.

`@f_vjp` goes from the arguments and the cotangents to the results and the gradients. Being one
function, its two halves share plans by plain CSE; `split-gradient` parts them afterwards.
`@f_jvp` goes from the arguments and their tangents to the results and theirs.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.autodiff.derive import jvp_function, vjp_function
from idxc.autodiff.functions import float_positions, results_of
from idxc.autodiff.links import fresh_name, link, underived
from idxc.autodiff.snapshots import with_snapshots
from idxc.dialects.builder import erase_dead_ops, returned
from idxc.passes.base import IdxPass
from idxc.passes.lookups_to_gathers import lookups_to_gathers
from idxc.targets import Target


def _joint(function: FuncOp, name: str, inputs: Sequence[int], outputs: Sequence[int]) -> FuncOp:
    """Only a higher derivative would need its snapshots as results."""
    joint = vjp_function(with_snapshots(function, inputs), name, inputs, outputs)
    results = results_of(joint)
    returned(joint).operands = [*results[: len(results_of(function))], *results[-len(inputs) :]]
    joint.update_function_type()
    erase_dead_ops(joint.body.block)
    return joint


def add_derivatives(module: ModuleOp, role: str) -> None:
    """`role` is vjp or jvp."""
    derive = _joint if role == "vjp" else jvp_function
    for function in underived(module, *(("vjp", "backward") if role == "vjp" else (role,))):
        inputs, outputs = float_positions(function.args), float_positions(results_of(function))
        if inputs and outputs:
            lookups_to_gathers(function)  # in case that pass was skipped
            primal = function.sym_name.data
            derived = derive(function, fresh_name(module, f"{primal}_{role}"), inputs, outputs)
            module.body.block.add_op(link(derived, role, primal, inputs=inputs, outputs=outputs))


class Differentiate(IdxPass):
    name = "differentiate"
    summary = "Add a function for the results and the gradients"
    once_scheduled = "refuses"

    def run(self, module: ModuleOp, target: Target) -> None:
        add_derivatives(module, "vjp")


class Jvp(IdxPass):
    name = "jvp"
    summary = "Add the forward-mode function"
    once_scheduled = "refuses"

    def run(self, module: ModuleOp, target: Target) -> None:
        add_derivatives(module, "jvp")
