"""On a CPU, work on many small matrices runs with the entries last, so that they fill the lanes.

A 3 x 3 matrix for each element of a mesh leaves most of a vector idle. As nine long rows it leaves
none, and a product of two is a few multiply-adds of whole rows. Values that are computed from one
another change together, so only what enters or leaves such a group is transposed.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.disjoint_set import DisjointSet

from idxc.dialects import shapes
from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, ExtentOp, IotaOp, StoredOp
from idxc.dialects.functions import COMBINERS
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import CheckIndexOp, GatherOp, ScatterAddOp, ScatterOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, is_tensor, shape_of, tensor_type
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied
from idxc.targets import Target

MIN_ENTRIES = 512
MAX_SIDE, MAX_ELEMENTS = 31, 128  # of an entry's own tensor
MAX_LAST_SIDE = 7  # a longer one fills enough of a vector as it is
MAX_GATHERED, MAX_SPELT_OUT = 15, 4  # elements of a gathered row; terms of a sum
_SOURCES = ConstantOp, ExtentOp, IotaOp


class TransposeNarrow(IdxPass):
    name = "transpose-narrow"
    summary = "On a CPU, put the entries of small matrices last, across the vector lanes"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module) if target.architecture.wave_width == 1 else ():
            block = function.body.block
            if ops := _worth_transposing(block):
                transposer = _Transposer()
                for op in ops:
                    transposer.replace(op)
                for scatter in [op for op in block.ops if isinstance(op, ScatterAddOp)]:
                    transposer.reorder(scatter)
                erase_dead_ops(block)


def _is_narrow(value: SSAValue) -> bool:
    """Whether its first axis counts many entries, each with a few elements."""
    if not is_tensor(value) or not (shape := shape_of(value)):
        return False
    is_small = all(side in range(1, MAX_SIDE + 1) for side in shape[1:])
    is_small = is_small and product(shape[1:]) in range(MAX_ELEMENTS + 1)
    return is_small and estimate(shape[0], value) >= MIN_ENTRIES


def _by_entry(op: Operation) -> Sequence[SSAValue] | None:
    """The operands whose first axis is the result's, if the op can be transposed."""
    if not (isinstance(op, IdxOp) and op.results and _is_narrow(op.result)):
        return None
    found: Sequence[SSAValue] | None = op.operands
    match op:
        case ConstantOp() | ExtentOp() | IotaOp() | ElementwiseOp() | CheckIndexOp():
            pass
        case shapes.BroadcastOp():
            found = () if 0 in op.axes else found
        case shapes.PermuteOp() if op.order[0] == 0:
            pass
        case shapes.ReshapeOp() if op.shape[:1] == shape_of(op.source)[:1]:
            pass
        case shapes.WindowOp() | shapes.ConcatOp() if op.axis:
            pass
        case shapes.DenseReduceOp() if 0 not in op.axes:
            pass
        case GatherOp():
            found = [op.source] if op.axis else op.indices if shape_of(op.indices[0]) else None
        case BmmOp() if op.plan is None and op.bias is None and not op.unrolled:
            entry, terms = op.letters[2][0], product(op.summed().values())
            is_batch = all(letters[:1] == entry for letters in op.letters)
            found = found if is_batch and terms in range(1, MAX_SIDE + 1) else None
        case _:
            return None
    return found if found is not None and all(map(_is_narrow, found)) else None


def _wastes_lanes(op: Operation) -> bool:
    if not isinstance(op, BmmOp | shapes.DenseReduceOp | shapes.ConcatOp):
        return False
    tensors = filter(is_tensor, (*op.operands, op.result))
    sides = ([side for side in shape_of(value)[1:] if side != 1] for value in tensors)
    return any(len(own) > 1 and own[-1] in range(MAX_LAST_SIDE + 1) for own in sides)


def _moves_wide_rows(op: Operation) -> bool:
    """Those are better left fused with their gather or their scatter."""
    users = [use.operation for use in op.results[0].uses]
    for indexed in (op, *(user for user in users if isinstance(user, ScatterOp))):
        if isinstance(indexed, GatherOp | ScatterOp) and indexed.axis == 0:
            width = product(shape_of(indexed.operands[0])[len(indexed.indices) :])
            if width not in range(MAX_GATHERED + 1):
                return True
    return False


def _worth_transposing(block: Block) -> list[IdxOp]:
    if not any(map(_wastes_lanes, block.ops)):
        return []
    operands = {op: found for op in block.ops if (found := _by_entry(op)) is not None}
    groups = DisjointSet([*operands])
    for op, own in operands.items():
        # A plain vector has no layout to agree on, and a constant takes any.
        for maker in (value.owner for value in own if len(shape_of(value)) > 1):
            if (
                isinstance(maker, Operation)
                and maker in operands
                and not isinstance(maker, _SOURCES)
            ):
                groups.union(op, maker)
    chosen = {groups.find(op): op for op in operands if _wastes_lanes(op)}
    for op in filter(_moves_wide_rows, operands):
        chosen.pop(groups.find(op), None)
    for op in chosen.values():
        applied(op, "these matrices are small, so their entries go across the vector lanes")
    return [op for op in operands if isinstance(op, IdxOp) and groups.find(op) in chosen]


def _rolled(shape: Sequence[Dim]) -> list[Dim]:
    return [*shape[1:], shape[0]]


def _entries_last(build: Builder, value: SSAValue, axis: int = 0) -> SSAValue:
    rank = len(shape_of(value))
    return build.permute(value, [*(a for a in range(rank) if a != axis), axis])


class _Transposer:
    def __init__(self) -> None:
        self.transposed: dict[SSAValue, SSAValue] = {}

    def replace(self, op: IdxOp) -> None:
        build, rank = Builder.before(op), len(op.shape)
        made = self._emit(build, op)
        feeds_scatter = any(_is_scattered(use.operation) for use in op.result.uses)
        if feeds_scatter and isinstance(op, ElementwiseOp) and not isinstance(op, StoredOp):
            made = build.apply("stored", made)  # or the scatter would compute it lane by lane
        usual = build.permute(made, [rank - 1, *range(rank - 1)])
        self.transposed[usual] = made
        op.result.replace_all_uses_with(usual)

    def reorder(self, op: ScatterAddOp) -> None:
        """Its entries are added in the order in which they now lie, so its index needs no copy."""
        index, updates = map(self._behind_reshapes, (op.indices[0], op.updates))
        if op.axis or len(op.indices) > 1 or index is None or updates is None:
            return
        *own, entries = shape_of(index)
        if shape_of(updates)[-1] == entries:
            build, features = Builder.before(op), op.shape[1:]
            updates = build.reshape(updates, [*own, *features, entries])
            outer, last = len(own), len(own) + len(features)
            updates = build.permute(updates, [*range(outer), last, *range(outer, last)])
            made = build.scatter("add", op.base, [index], updates, 0, *op.manner)
            op.result.replace_all_uses_with(made)

    def _behind_reshapes(self, value: SSAValue) -> SSAValue | None:
        while value not in self.transposed and isinstance(value.owner, shapes.ReshapeOp):
            value = value.owner.source
        return self.transposed.get(value)

    def _of(self, value: SSAValue) -> SSAValue:
        if len(shape_of(value)) > 1 and value not in self.transposed:
            build = Builder.after(value)
            if isinstance(value.owner, _SOURCES):
                self.transposed[value] = self._emit(build, value.owner)
            else:
                entries, *sides = shape_of(value)
                rows = _entries_last(build, build.reshape(value, [entries, product(sides)]))
                self.transposed[value] = build.reshape(
                    build.apply("stored", rows), [*sides, entries]
                )
        return self.transposed.get(value, value)

    def _emit(self, b: Builder, op: IdxOp) -> SSAValue:
        shape, last = _rolled(op.shape), len(op.shape) - 1
        own = _by_entry(op)
        assert own is not None
        operands = [self._of(value) if value in own else value for value in op.operands]
        match op:
            case IotaOp():
                return b.iota(shape, (op.axis - 1) % len(shape), op.dtype)
            case shapes.BroadcastOp():
                return b.broadcast(
                    operands[0], shape, sorted((a - 1) % len(shape) for a in op.axes)
                )
            case shapes.PermuteOp():
                return b.permute(operands[0], [*(axis - 1 for axis in op.order[1:]), last])
            case shapes.SliceOp():
                return b.slice(operands[0], op.axis - 1, op.start, op.shape[op.axis], op.step)
            case shapes.UpdateSliceOp():
                return b.update_slice(operands[0], operands[1], op.axis - 1, op.start, op.step)
            case shapes.ConcatOp():
                return b.concat(operands, op.axis - 1)
            case shapes.DenseReduceOp():
                return _reduced(b, op.kind, operands[0], [axis - 1 for axis in op.axes])
            case GatherOp() if op.axis:
                return b.gather(operands[0], op.indices, op.axis - 1, *op.manner)
            case GatherOp():
                rows = b.gather(op.source, operands[1:], 0, *op.manner)
                rows = _entries_last(b, rows, len(shape_of(op.indices[0])) - 1)
                return b.apply("stored", rows) if last else rows
            case BmmOp():
                layout = "{},{}->{}".format(*(own[1:] + own[0] for own in op.letters))
                fields = {"lhs": operands[0], "rhs": operands[1], "layout": layout}
                made = BmmOp.make(tensor_type(shape, op.dtype), **fields, unrolled=True)
                return b.apply("stored", b.insert(made))
        kinds, properties = [tensor_type(shape, op.dtype)], dict(op.properties)
        return b.insert(op.create(operands=operands, result_types=kinds, properties=properties))


def _is_scattered(user: Operation) -> bool:
    if isinstance(user, shapes.ReshapeOp):
        return any(_is_scattered(use.operation) for use in user.result.uses)
    return isinstance(user, ScatterOp) and user.axis == 0


def _reduced(b: Builder, kind: str, source: SSAValue, axes: Sequence[int]) -> SSAValue:
    """A few terms are spelt out, and then fuse."""
    shape = shape_of(source)
    count = shape[axes[0]] if len(axes) == 1 else None
    if not isinstance(count, int) or count > MAX_SPELT_OUT or dtype_of(source).is_half:
        return b.reduce(kind, source, axes)
    total, *terms = (b.slice(source, axes[0], k, 1) for k in range(count))
    for term in terms:
        total = b.apply(COMBINERS[kind], total, term)
    return b.reshape(total, shapes.without(shape, axes))
