"""Chooses the snapshots that a gradient reads in place of volatile arguments.

Every path from such an argument to a value that a derivative reads is cut, where the fewest bytes
cross: at a small table itself, at the rows of a large one, or at the sums of a bag. A derivative of
any order reads only values that the first reads, so one set of snapshots serves them all.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from heapq import heappop, heappush

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.rewriter import InsertPoint

from idxc.autodiff.functions import ancestors, counts_in, is_float, live_ops, results_of
from idxc.autodiff.jvp import push_tangents
from idxc.autodiff.reductions import is_no_tie
from idxc.dialects.builder import Builder, erase_dead_ops, returned
from idxc.dialects.elementwise import CastOp, DerivativeHintOp, ElementwiseOp, StoredOp
from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import inputs_of
from idxc.dialects.lookup import SparseLookupOp
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.shapes import DenseReduceOp, ReshapeOp, ViewOp
from idxc.dialects.sizes import product
from idxc.dialects.types import dtype_of, is_tensor, shape_of
from idxc.dialects.typical import estimate
from idxc.dialects.volatile import SnapshotOp, is_exposed, volatile_of

_NEVER = 1 << 256  # the cost of a value that cannot be a snapshot
_MASK_BYTES = 9  # more than any float has
_SAVED_ANYWAY = 4  # a reduction is usually saved whatever is chosen, so it counts this much less


def with_snapshots(function: FuncOp, inputs: Sequence[int]) -> FuncOp:
    """For the gradients of `inputs`. It gives `function` itself if they need none.

    Each snapshot is a result: one that was there already and is not volatile, or a new one.
    """
    volatile = volatile_of(function)
    if not (is_exposed(function) and inputs):
        return function
    made = function.clone()
    _reshape_first(made, volatile.results)
    results, ops = results_of(made), live_ops(made, results_of(made))
    reads, active = _read_by_derivatives(made, ops, inputs)
    relevant = reads | {v for op in ancestors(reads)[0] for v in inputs_of(op)}
    stable = {value for k, value in enumerate(results) if k not in volatile.results}
    # These cost nothing, and a second derivative then passes their hooks, as it does in eager.
    own = (value for value in results if isinstance(value.owner, ElementwiseOp) and is_float(value))
    chosen = dict.fromkeys(value for value in own if value in stable and value in reads)

    def cost(value: SSAValue) -> int:
        if not is_tensor(value) or is_no_tie(value):
            return _NEVER
        return 0 if value in chosen or value in stable else _bytes(value, value in active)

    order = {op: place for place, op in enumerate(ops) if not relevant.isdisjoint(op.results)}
    arguments = [made.args[k] for k in volatile.arguments if made.args[k] in relevant]
    # The largest first: the others may then be hidden behind its snapshots, at no cost.
    for argument in sorted(arguments, key=cost, reverse=True):
        chosen.update(dict.fromkeys(_cheapest_cut(argument, reads, order, cost)))
    if not chosen:
        return function
    _insert(made, chosen, volatile.results)
    return made


def _reshape_first(function: FuncOp, volatile: Collection[int]) -> None:
    """Makes a function such as `tanh` give the result itself, with its axes of size 1."""
    end = returned(function)
    b, results = Builder.before(end), [*end.operands]
    for k, result in enumerate(results):
        if k in volatile or not (isinstance(result.owner, ReshapeOp) and is_float(result)):
            continue
        op = result.owner.source.owner
        if not isinstance(op, ElementwiseOp) or isinstance(
            op, CastOp | DerivativeHintOp | StoredOp
        ):
            continue
        if len(op.inputs) == 1 and op.result.has_one_use():
            results[k] = b.apply(op.function, b.reshape(op.inputs[0], shape_of(result)))
    end.operands = results


def _read_by_derivatives(
    function: FuncOp, ops: list[Operation], inputs: Sequence[int]
) -> tuple[set[SSAValue], set[SSAValue]]:
    """The values that the ops' JVP rules read, and those that are computed from `inputs`."""
    sources: list[SSAValue] = [function.args[i] for i in inputs]
    lookups = [op for op in ops if isinstance(op, SparseLookupOp) and op.given in sources]
    sources += [op.result for op in lookups]
    unknowns = Block(arg_types=[source.type for source in sources]).args
    tangents: dict[SSAValue, SSAValue] = dict(zip(sources, unknowns, strict=True))
    others = [op for op in ops if not isinstance(op, SparseLookupOp)]
    push_tangents(Builder.before(returned(function)), others, tangents)
    primals = {*function.args, *(result for op in ops for result in op.results)}
    reads = ancestors(tangents.values(), primals.__contains__)[1] & primals
    erase_dead_ops(function.body.block)
    active = set(tangents)
    for op in ops:
        if not active.isdisjoint(inputs_of(op)):
            active.update(op.results)
    return reads | {op.ids for op in lookups} | set(counts_in(function)), active


def _bytes(value: SSAValue, is_active: bool) -> int:
    """A mask costs more than the floats that it came from. Only they keep a path back to the
    inputs, so that a second derivative through it is zero, as in eager, rather than missing.
    """
    width = _MASK_BYTES if is_active and not is_float(value) else dtype_of(value).itemsize
    count = estimate(product(shape_of(value)), value) * width
    is_reduction = isinstance(value.owner, DenseReduceOp | ScatterOp | SegmentReduceOp)
    return 1 + count // (_SAVED_ANYWAY if is_reduction else 1)


def _cheapest_cut(
    argument: SSAValue,
    reads: Collection[SSAValue],
    order: Mapping[Operation, int],
    cost: Callable[[SSAValue], int],
) -> list[SSAValue]:
    """Runs the argument's descendants in `order`, and finds when those still in use cost least."""
    waiting: dict[SSAValue, set[Operation]] = {}  # each value, with its users that have yet to run
    queue: list[tuple[int, Operation]] = []
    seen: set[Operation] = set()
    total = fixed = 0

    def add(value: SSAValue) -> None:
        nonlocal total, fixed
        total += cost(value)
        if value in reads or not cost(value):  # it is in every later cut
            waiting[value], fixed = set(), fixed + cost(value)
            return
        waiting[value] = {use.operation for use in value.uses if use.operation in order}
        for user in waiting[value] - seen:
            seen.add(user)
            heappush(queue, (order[user], user))

    add(argument)
    best, lowest = [argument], total
    while queue and fixed <= lowest:
        op = heappop(queue)[1]
        for value in inputs_of(op):
            if op in (users := waiting.get(value, set())):
                users.remove(op)
                if not users:
                    total -= cost(value)
                    del waiting[value]
        for result in op.results:
            add(result)
        # At an equal cost the later value leaves less to compute again.
        if total < lowest or (total == lowest and not isinstance(op, ViewOp)):
            best, lowest = [*waiting], total
    return best


def _insert(function: FuncOp, values: Collection[SSAValue], volatile: Collection[int]) -> None:
    end, snapshots = returned(function), dict[SSAValue, SSAValue]()
    with Rewiring() as rewiring:
        for value in values:
            snapshots[value], owner = value, value.owner
            if not isinstance(owner, SnapshotOp):
                point = InsertPoint.at_start(function.body.block)
                point = InsertPoint.after(owner) if isinstance(owner, Operation) else point
                snapshot = Builder(point).insert(SnapshotOp.make(value.type, source=value))
                for use in tuple(value.uses):
                    if use.operation is not end and use.operation is not snapshot.owner:
                        rewiring.set_operand(use.operation, use.index, snapshot)
                snapshots[value] = snapshot
    results = [v if k in volatile else snapshots.get(v, v) for k, v in enumerate(end.operands)]
    present = {value for k, value in enumerate(results) if k not in volatile}
    end.operands = [*results, *(value for value in snapshots.values() if value not in present)]
    function.update_function_type()
