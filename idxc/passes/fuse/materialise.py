"""Decides which values go to memory. All others are recomputed wherever a kernel needs them."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, TypeGuard

from xdsl.ir import Block, Operation, SSAValue

from idxc.autodiff.functions import ancestors
from idxc.dialects.base import IdxOp
from idxc.dialects.data_sizes import stages_of
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, ExtentOp, IotaOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import (
    CheckDivisorOp,
    CheckIndexOp,
    GatherOp,
    ScatterOp,
    SegmentReduceOp,
)
from idxc.dialects.kernels import inputs_of
from idxc.dialects.shapes import (
    BroadcastOp,
    ConcatOp,
    DenseReduceOp,
    ReshapeOp,
    UpdateSliceOp,
    ViewOp,
)
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import is_tensor, shape_of
from idxc.dialects.typical import estimate
from idxc.passes.fuse.prepare import copy_before
from idxc.passes.instrumentation import missed
from idxc.passes.scatter_to_segments import is_keyed, needs_plan
from idxc.targets import Target

# Costs are in vector instructions for each element, as the elementwise ops declare them.
GATHER_COST = 2
MAX_BROADCAST_COST = 8  # beyond it a value is cheaper to compute at its own, smaller shape
MAX_COST_IN_EACH_ROW, MANY_ROWS = 5, 256  # so not a division, as of a batch norm's statistics
MAX_GATHERED_COST = 4  # rows are gathered many times over
MAX_SCALAR_COST = 12
MAX_SHARED_COST = 24
MAX_SHARED_LOADS = 3
MAX_SHARED_LONE_GATHERS = 1  # with no features, each lane is loaded and checked by itself
NARROW_ROW = 16  # elements; a value for each entry that is no wider is cheap to keep
MAX_INLINED_OPS = 128  # bounds the size of a kernel, and the recursion that builds it
MAX_INLINED_PIECES = 4
MAX_WAITING_PRODUCTS = 3

_INLINED = (
    ConstantOp,
    ExtentOp,
    IotaOp,
    ElementwiseOp,
    CheckIndexOp,
    CheckDivisorOp,
    ViewOp,
    UpdateSliceOp,
    ConcatOp,
    GatherOp,
)


class Work(NamedTuple):
    ops: int = 0
    cost: int = 0
    loads: int = 0  # of whole rows: what is broadcast does not count
    gathers: int = 0
    gathered_loads: int = 0  # among `loads`
    lone_gathers: int = 0  # among `gathers`, those of single elements


@dataclass
class Storage:
    in_memory: set[SSAValue]
    # What arithmetic may be left where it has no features to vectorise over. Waves do not mind.
    max_scalar_cost: float
    roots: set[SSAValue] = field(default_factory=set)  # those that a new kernel must compute
    kept: set[Operation] = field(default_factory=set)  # ops that outlive the pass
    keyed: set[Operation] = field(default_factory=set)  # scatters with no plan and no atomics
    urgent: set[SSAValue] = field(default_factory=set)  # stored at once, to free their operands
    # What recomputing a value takes, by the op or tensor that each part is due to.
    parts: dict[SSAValue, dict[object, Work]] = field(default_factory=dict)

    def parts_of(self, value: SSAValue) -> dict[object, Work]:
        return {value: Work(ops=1, loads=1)} if value in self.in_memory else self.parts[value]

    def work(self, value: SSAValue) -> Work:
        return _add_up(self.parts_of(value))

    def store(self, value: SSAValue) -> None:
        """Put in memory what `value` is a view of."""
        while value not in self.in_memory and isinstance(value.owner, ViewOp):
            value = value.owner.source
        if value in self.in_memory:
            return
        self.in_memory.add(value)
        concat = value.owner
        if not isinstance(concat, ConcatOp):
            self.roots.add(value)
            return
        # Each piece gets a kernel, which writes it straight into its place.
        pieces = concat.pieces
        concat.operands = [copy_before(concat, piece) for piece in pieces]
        for piece, own in zip(pieces, concat.pieces, strict=True):
            self.parts[own] = self.parts_of(piece)
            self.store(own)
        self.kept.add(concat)

    def keep(self, op: Operation) -> None:
        self.kept.add(op)
        self.in_memory.update(op.results)
        for value in inputs_of(op):
            if is_tensor(value):
                self.store(value)
                while isinstance(value.owner, ViewOp) and value.owner not in self.kept:
                    self.kept.add(value.owner)
                    value = value.owner.source


def _add_up(parts: dict[object, Work]) -> Work:
    return Work(*map(sum, zip(*parts.values(), strict=True)))


def squeezed(shape: tuple[Dim, ...]) -> tuple[Dim, ...]:
    return tuple(dim for dim in shape if dim != 1)


def is_pointwise(op: Operation) -> bool:
    """Whether each element of the result comes from the same position in the operands."""
    if isinstance(op, ReshapeOp):
        return squeezed(op.shape) == squeezed(shape_of(op.source))
    return isinstance(op, ElementwiseOp | CheckIndexOp | CheckDivisorOp)


def _can_inline(op: Operation) -> TypeGuard[IdxOp]:
    if isinstance(op, ScatterOp):
        return op.has_one_entry
    return op.unrolled if isinstance(op, BmmOp) else isinstance(op, _INLINED)


def choose_what_to_store(block: Block, private: set[SSAValue], target: Target) -> Storage:
    storage = Storage(
        set(block.args), math.inf if target.architecture.wave_width > 1 else MAX_SCALAR_COST
    )
    for op in list(block.ops):
        if _can_inline(op):
            _store_reread_operand(op, storage)
            _store_pieced_indices(op, storage, target)
            storage.parts[op.result] = _parts(op, storage)
            reason = _why_to_store(op.result, storage)
            if not reason and _splits_vectors(op, storage, target):
                reason = "every lane would compute each of its pieces"
            if reason:
                _explain_store(op.result, reason)
            if op.result in private or reason:
                storage.store(op.result)
                storage.parts[op.result] = _parts(op, storage)
            if storage.work(op.result).ops > MAX_INLINED_OPS:
                storage.keep(op)  # a long chain of views, which the host can follow instead
            elif _interleaves(op, storage, target):
                storage.keep(op)
        elif isinstance(op, DenseReduceOp | SegmentReduceOp) or (
            isinstance(op, ScatterOp) and not needs_plan(op, target)
        ):
            if isinstance(op, SegmentReduceOp):
                _store_expensive_scalars(op.updates, op.shape[op.axis + 1 :], storage)
            elif isinstance(op, ScatterOp) and is_keyed(op, target):
                storage.keyed.add(op)
                _store_expensive_scalars(op.updates, op.shape[op.axis + len(op.indices) :], storage)
            storage.store(op.result)
        else:
            storage.keep(op)
    if target.architecture.pays_for_launches:
        _spare_copies(block, storage)
    return storage


def _explain_store(value: SSAValue, reason: str) -> None:
    if isinstance(op := value.owner, IdxOp):
        missed(op, f"the result of {op.name} is written to memory, as {reason}")


def _spare_copies(block: Block, storage: Storage) -> None:
    """A piece of a concatenation that is stored anyway is stored there, for its other users too."""
    placed, last_stage = set[SSAValue](), set(stages_of(block.ops)[-1])
    for concat in (op for op in block.ops if isinstance(op, ConcatOp) and op in storage.kept):
        pieces = list(concat.pieces)
        for number, copy in enumerate(pieces):
            if not isinstance(copy.owner, ElementwiseOp):
                continue  # it was fused before
            [piece] = copy.owner.inputs
            is_gemm = isinstance(piece.owner, BmmOp) and piece.owner in storage.kept
            is_made = (is_gemm or piece in storage.roots) and piece.owner in last_stage
            if is_made and piece not in placed and _may_be_strided(piece, storage):
                placed.add(piece)
                pieces[number] = piece
                storage.roots.remove(copy)
        concat.operands = pieces


def _may_be_strided(value: SSAValue, storage: Storage) -> bool:
    """A result must be a whole buffer, and a reshape of a window may be a copy."""
    users = (use.operation for use in value.uses if use.operation in storage.kept)
    return all(isinstance(user, BmmOp) for user in users)


def _store_expensive_scalars(
    updates: SSAValue, features: tuple[Dim, ...], storage: Storage
) -> None:
    if not squeezed(features) and storage.work(updates).cost > storage.max_scalar_cost:
        _explain_store(updates, "it is costly, and its scatter has no features to vectorise over")
        storage.store(updates)


def _store_reread_operand(op: Operation, storage: Storage) -> None:
    """These ops read each element many times, so what they read must be cheap."""
    if isinstance(op, BroadcastOp):
        if storage.work(op.source).cost > _most_broadcast_cost(op, storage):
            _explain_store(op.source, "it is costly, and is then broadcast")
            storage.store(op.source)
    elif isinstance(op, BmmOp):
        for operand in (op.lhs, op.rhs):
            if storage.work(operand).cost > GATHER_COST:
                storage.store(operand)
    elif isinstance(op, GatherOp):
        work = storage.work(op.source)
        if work.gathers:
            too_expensive = work.cost > MAX_SHARED_COST
        else:
            too_expensive = work.cost > MAX_GATHERED_COST or work.loads > 1
        if too_expensive:
            _explain_store(op.source, "it is costly, and each of its rows is gathered many times")
            storage.store(op.source)


def _most_broadcast_cost(op: BroadcastOp, storage: Storage) -> int:
    """A CPU's loop over a row's features computes again, in each row, what varies along them."""
    last = max((axis for axis, dim in enumerate(op.shape) if dim != 1), default=0)
    rows = estimate(product(op.shape[axis] for axis in op.axes), op)
    is_in_loop = last not in op.axes and rows >= MANY_ROWS and storage.max_scalar_cost < math.inf
    return MAX_COST_IN_EACH_ROW if is_in_loop else MAX_BROADCAST_COST


def _store_pieced_indices(op: Operation, storage: Storage, target: Target) -> None:
    """A thread prefetches the rows of later entries, but not through a concatenation's masks."""
    if not isinstance(op, GatherOp) or target.architecture.wave_width > 1:
        return
    is_wide = not is_narrow(squeezed(shape_of(op.source)[op.axis + len(op.indices) :]))
    for index in op.indices if is_wide else ():
        inlined, _ = ancestors([index], storage.in_memory.__contains__)
        if any(isinstance(part, ConcatOp) for part in inlined):
            _explain_store(index, "it is an index of wide rows, which can then be prefetched")
            storage.store(index)


def _parts(op: Operation, storage: Storage) -> dict[object, Work]:
    parts: dict[object, Work] = {}
    for operand in op.operands:
        parts.update(storage.parts_of(operand))
    if is_pointwise(op):
        parts[op] = Work(ops=1, cost=op.FUNCTION.cost if isinstance(op, ElementwiseOp) else 0)
        return parts
    # At other coordinates nothing is shared with other users of the operands.
    work = _add_up(parts)
    work = work._replace(ops=work.ops + 1)
    if isinstance(op, BroadcastOp):
        work = work._replace(cost=0, loads=0, gathers=0, gathered_loads=0, lone_gathers=0)
    elif isinstance(op, GatherOp):
        loads = storage.work(op.source).loads
        is_lone = len(squeezed(op.shape)) > 1 and not squeezed(
            shape_of(op.source)[op.axis + len(op.indices) :]
        )
        cost, lone = work.cost + GATHER_COST, work.lone_gathers + is_lone
        work = Work(work.ops, cost, loads, work.gathers + 1, loads, lone)
    elif isinstance(op, BmmOp):
        terms = product(op.summed().values())
        assert isinstance(terms, int)
        work = Work(ops=work.ops + 2 * terms, cost=2 * terms)
    elif op.operands and not isinstance(op, ViewOp):
        work = work._replace(cost=work.cost + len(op.operands))
    return {op: work}


def _why_to_store(value: SSAValue, storage: Storage) -> str | None:
    work, op = storage.work(value), value.owner
    if work.ops > MAX_INLINED_OPS:
        return f"it ends a chain of more than {MAX_INLINED_OPS} ops"
    if isinstance(op, ConcatOp) and len(op.pieces) > MAX_INLINED_PIECES:
        return f"it has more than {MAX_INLINED_PIECES} pieces"
    if isinstance(op, ConcatOp) and _joins_entries(op):
        return "every entry of its scatter would compute each of its pieces"
    if _waiting_products(value, storage) >= MAX_WAITING_PRODUCTS:
        storage.urgent.add(value)
        return "that frees the products which it adds up"
    is_shared = len({use.operation for use in islice(value.uses, 4)}) > 1
    if is_shared and _is_costly_to_repeat(value, work):
        return "it has several users, and is costly to compute for each"
    return None


def _is_costly_to_repeat(value: SSAValue, work: Work) -> bool:
    if not work.gathers:
        return work.cost > MAX_SHARED_COST or work.loads > MAX_SHARED_LOADS
    # Recomputing saves no memory where tensors of this size are read anyway.
    whole = work.loads - work.gathered_loads
    if whole >= MAX_SHARED_LOADS or (whole and work.lone_gathers > MAX_SHARED_LONE_GATHERS):
        return True
    return work.cost > MAX_SHARED_COST and is_narrow(squeezed(shape_of(value))[1:])


def _joins_entries(op: ConcatOp) -> bool:
    """Inlined in a scatter, it would have every entry compute each piece, under a mask."""
    user = op.result.get_user_of_unique_use()
    is_updates = isinstance(user, ScatterOp | SegmentReduceOp) and user.updates is op.result
    return is_updates and op.axis == getattr(user, "axis", None)


def _waiting_products(value: SSAValue, storage: Storage) -> int:
    """How many GEMMs' results a running sum holds in memory, if there are more to come."""
    user = value.get_user_of_unique_use()
    if not (isinstance(user, ElementwiseOp) and user.function == "add"):
        return 0
    if not any(isinstance(term.owner, BmmOp) and term is not value for term in user.inputs):
        return 0
    loaded = (part for part in storage.parts_of(value) if isinstance(part, SSAValue))
    return sum(isinstance(part.owner, BmmOp) and part.has_one_use() for part in loaded)


def _splits_vectors(op: Operation, storage: Storage, target: Target) -> bool:
    """Inlined, a concatenation of features computes every piece for every lane, under masks."""
    if not isinstance(op, ConcatOp) or target.architecture.wave_width > 1:
        return False
    is_last = not squeezed(op.shape[op.axis + 1 :])
    costs = [storage.work(piece).cost for piece in op.pieces]
    is_wide = not is_narrow(op.shape[op.axis :][:1])
    return is_last and is_wide and any(costs)


def _interleaves(op: Operation, storage: Storage, target: Target) -> bool:
    """Whether it merges a short stack into a wide axis, in which each lane would have to divide."""
    if not (isinstance(op, ReshapeOp) and isinstance(stack := op.source.owner, ConcatOp)):
        return False
    is_last = not squeezed(stack.shape[stack.axis + 1 :]) and target.architecture.wave_width == 1
    is_merged = is_narrow(stack.shape[stack.axis :][:1]) and not is_narrow(squeezed(op.shape)[-1:])
    work = storage.work(op.result)
    return is_last and is_merged and (not work.gathers or work.loads > work.gathered_loads)


def is_narrow(features: tuple[Dim, ...]) -> bool:
    return len(features) <= 1 and all(isinstance(w, int) and w < NARROW_ROW for w in features)
