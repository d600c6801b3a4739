"""Cuts each `@f_vjp` into `@f_forward` and `@f_backward`.

The backward takes what it needs of the arguments and the results, and of the forward's plans,
reductions and products, which the forward returns after its results. It recomputes gathers, views,
unrolled products and elementwise ops, so that they fuse and no entries x features tensor is kept.
The exception is a value that can take the place of saved ones, as their sum can.

It takes no volatile argument or result. It has snapshots for those, or else the forward returns a
copy.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from itertools import chain

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, OpResult, SSAValue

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
from idxc.dialects.elementwise import ElementwiseOp, StoredOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import GatherOp, PlanOp, ScatterOp, SegmentIdsOp, SegmentReduceOp
from idxc.dialects.kernels import RegionOp, inputs_of
from idxc.dialects.scan import CumsumOp
from idxc.dialects.shapes import BroadcastOp, ConcatOp, DenseReduceOp, SumOp, ViewOp
from idxc.dialects.sizes import product
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import SizeType, dtype_of
from idxc.dialects.volatile import SnapshotOp, drop_snapshots, volatile_of
from idxc.errors import InvalidModuleError
from idxc.passes.base import IdxPass
from idxc.passes.scatter_to_segments import MAX_UNSORTED_BYTES
from idxc.targets import Architecture, Target

MAX_REPEATED_GATHERS = 3
_SAVED = (
    SnapshotOp,
    PlanOp,
    SegmentIdsOp,
    DenseReduceOp,
    ScatterOp,
    SegmentReduceOp,
    CumsumOp,
    ArgsortOp,
    BmmOp,
    RegionOp,
)


class SplitGradient(IdxPass):
    name = "split-gradient"
    summary = "Cut the gradient's function into a forward and a backward half"

    def run(self, module: ModuleOp, target: Target) -> None:
        for joint in functions(module):
            if primal := primal_of(joint, "vjp"):
                names = [fresh_name(module, f"{primal}_{half}") for half in ("forward", "backward")]
                halves = _split(joint, primal, target.architecture, *names)
                module.body.block.insert_ops_before(halves, joint)
                module.body.block.erase_op(joint)


def _better_to_save(
    forward_ops: list[Operation],
    needed: set[Operation],
    saved: set[SSAValue],
    gradients: Sequence[SSAValue],
) -> set[SSAValue]:
    """Values to keep in place of the saved ones that the backward needs only for them.

    One is a sum of several, or an operand of a GEMM, which the forward has to write anyway. Such an
    operand also takes the place of many gathers.
    """
    uses = Counter(chain(gradients, (value for op in needed for value in inputs_of(op))))
    written = _gemm_operands(forward_ops)
    replaced, found = {value: {value} for value in saved}, set[SSAValue]()
    gathers: dict[SSAValue, int] = {}
    for op in forward_ops:
        if isinstance(op, GatherOp):
            gathers[op.result] = 1
        elif op in needed and isinstance(op, ElementwiseOp):
            gathers[op.result] = sum(gathers.get(v, 0) for v in op.inputs if uses[v] == 1)
            if op.result in written and gathers[op.result] > MAX_REPEATED_GATHERS:
                found.add(op.result)
            own = [replaced.get(value, set()) for value in op.inputs if uses[value] == 1]
            sources = replaced[op.result] = set[SSAValue]().union(*own)
            is_sum = op.function in ("add", "sub") and len(sources) > 1
            room = sum(dtype_of(value).itemsize for value in sources)
            if (is_sum or op.result in written) and room >= op.dtype.itemsize:
                found -= sources
                found.add(op.result)
                replaced[op.result] = {op.result}
    return found


def _recurrent_states(forward_ops: list[Operation], needed: set[Operation]) -> set[SSAValue]:
    """Operands of GEMMs that are computed from one another by slow functions, as a GRU's state is.

    Recomputing the last would recompute them all, and hold each until its own gradient.
    """
    written, found = _gemm_operands(forward_ops), set[SSAValue]()
    slow, earlier = set[SSAValue](), dict[SSAValue, set[SSAValue]]()
    for op in forward_ops:
        if op in needed and isinstance(op, ElementwiseOp):
            states = earlier[op.result] = set().union(*(earlier.get(v, ()) for v in op.inputs))
            if op.FUNCTION.is_chain or not slow.isdisjoint(op.inputs):
                slow.add(op.result)
                if op.result in written:
                    found |= states and {op.result, *states}
                    earlier[op.result] = {op.result}
                    slow.remove(op.result)
    return found


def _slow_values(forward_ops: list[Operation], needed: set[Operation]) -> set[SSAValue]:
    """Dense values that take a slow function to compute again, and that eager keeps too.

    One is a GEMM's operand, such as an activation. The other is a softmax's exponentials, which
    take the place of its scores.
    """
    written, found = _gemm_operands(forward_ops) & _gemm_operands([*needed]), set[SSAValue]()
    slow, gathered = set[SSAValue](), set[SSAValue]()
    for op in forward_ops:
        is_inlined = isinstance(op, ElementwiseOp | ViewOp | ConcatOp)
        if isinstance(op, GatherOp) or (is_inlined and not gathered.isdisjoint(op.operands)):
            gathered.update(op.results if dtype_of(op.results[0]).is_float else ())
        if not is_inlined or op not in needed or op.results[0] in gathered:
            continue
        if isinstance(op, ElementwiseOp) and _is_summed_exponential(op):
            found.add(op.result)
        elif isinstance(op, ElementwiseOp) and op.FUNCTION.is_chain:
            slow.add(op.result)
        elif not isinstance(op, BroadcastOp) and not slow.isdisjoint(op.operands):
            slow.add(op.results[0])
    return found | {value for value in slow & written if isinstance(value.owner, ElementwiseOp)}


def _is_summed_exponential(op: ElementwiseOp) -> bool:
    users = [use.operation for use in op.result.uses]
    is_shared = any(isinstance(user, ElementwiseOp) and user.function == "div" for user in users)
    return op.function == "exp" and is_shared and any(isinstance(user, SumOp) for user in users)


def _gemm_operands(ops: list[Operation]) -> set[SSAValue]:
    gemms = (op for op in ops if isinstance(op, BmmOp) and not op.unrolled)
    return {value for op in gemms for value in op.operands}


def _computed_operands(ops: list[Operation]) -> set[SSAValue]:
    """Those of GEMMs that a kernel writes. Eager saves them all, so that takes no more memory."""
    return {v for v in _gemm_operands(ops) if isinstance(v.owner, ElementwiseOp | ConcatOp)}


def _needs_no_sort(op: Operation) -> bool:
    """A CPU adds narrow rows up where they lie, unless their plan has to be handed on."""
    if not isinstance(op, SegmentReduceOp) or op.axis:
        return False
    return product(op.shape[1:]) * op.dtype.computed.itemsize in range(MAX_UNSORTED_BYTES + 1)


def _recomputed_late(ops: list[Operation], cotangents: Sequence[SSAValue]) -> list[Operation]:
    """What needs no cotangent waits for its first user, or every layer's would be live at once."""
    linear, places = set(cotangents), dict[Operation, int]()
    for place, op in enumerate(ops):
        if not linear.isdisjoint(inputs_of(op)):
            linear.update(op.results)
            places[op] = place
    needed_at: dict[object, int] = {}
    for op in reversed(ops):
        place = places.setdefault(op, needed_at.get(op, len(ops)))
        for value in inputs_of(op):
            needed_at[value.owner] = min(place, needed_at.get(value.owner, place))
    return sorted(ops, key=places.__getitem__)


def _split(
    joint: FuncOp, primal: str, machine: Architecture, forward_name: str, backward_name: str
) -> list[FuncOp]:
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
    snapshots = [op.result for op in body_of(joint) if isinstance(op, SnapshotOp)]
    forward_ops, stated = live_ops(joint, [*results, *snapshots]), volatile_of(joint)
    volatile = {*stated.arguments, *(argument_count + k for k in stated.results)}
    at_hand = {v for place, v in enumerate((*arguments, *results)) if place not in volatile}
    computed, chosen = set(forward_ops), set[SSAValue]()

    def is_saved(value: SSAValue) -> bool:
        assert isinstance(value, OpResult)
        is_at_hand = value in chosen or (isinstance(value.op, ElementwiseOp) and value in at_hand)
        is_unrolled = isinstance(value.op, BmmOp) and value.op.unrolled
        is_product = isinstance(value.op, StoredOp) and isinstance(
            value.op.operands[0].owner, BmmOp
        )
        is_costly = is_product or (isinstance(value.op, _SAVED) and not is_unrolled)
        if isinstance(value.op, PlanOp) and machine.wave_width == 1:
            is_costly = not all(_needs_no_sort(use.operation) for use in value.uses)
        return value.op in computed and (is_at_hand or is_costly)

    needed, sources = ancestors(gradients, is_saved)
    hidden = sources - at_hand - set(joint.args)
    chosen = _better_to_save(forward_ops, needed, hidden, gradients)
    chosen |= _recurrent_states(forward_ops, needed)
    chosen |= _slow_values(forward_ops, needed)
    if machine.pays_for_launches:
        chosen |= _computed_operands(forward_ops) & _gemm_operands(list(needed))
    if chosen:
        needed, sources = ancestors(gradients, is_saved)
    backward_ops = _recomputed_late([op for op in body_of(joint) if op in needed], cotangents)
    made = (*arguments, *(result for op in forward_ops for result in op.results))
    extra = [value for value in made if value in sources and value not in at_hand]
    values = [*arguments, *results, *extra]
    taken = [value for value in dict.fromkeys(values) if value in sources]
    # One of several cotangents may turn out to be absent, so it cannot be relied on for a size.
    binders = [*taken, *cotangents] if len(cotangents) == 1 else taken
    sizes = [size_type(name) for name in unbound_names(binders, backward_ops, cotangents)]
    returned: list[SSAValue | SizeType] = [*results, *extra, *sizes]
    first = {v: place for place, v in reversed(list(enumerate(values))) if place not in volatile}
    saved = [*(first[value] for value in taken), *range(len(values), len(values) + len(sizes))]
    forward = extract(forward_name, arguments, forward_ops, returned)
    drop_snapshots(forward.body.block)
    backward = extract(backward_name, [*taken, *sizes, *cotangents], backward_ops, gradients)
    return [
        link(forward, "forward", primal),
        link(backward, "backward", primal, saved=saved, inputs=inputs, outputs=outputs),
    ]
