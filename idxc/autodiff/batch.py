"""Batching: a function that maps another over one more axis, the first or the last of a tensor."""

from __future__ import annotations

import string
from collections.abc import Collection, Sequence
from typing import Any

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, SSAValue

from idxc.autodiff.functions import body_of, copy_ops, results_of
from idxc.dialects import shapes
from idxc.dialects.base import IdxOp, fields_of
from idxc.dialects.builder import Builder, build_function
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.fields import Property
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import CheckIndexOp, GatherOp, ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import inputs_of
from idxc.dialects.scan import CumsumOp
from idxc.dialects.sizes import Dim
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import dtype_of, shape_of, tensor_type
from idxc.dialects.typical import inherit_typical
from idxc.dialects.volatile import SnapshotOp, set_volatile, volatile_of
from idxc.errors import UnsupportedError


class Batcher:
    """Copies ops, with the new axis on whatever depends on a batched value."""

    def __init__(self, b: Builder, size: Dim, innermost: bool) -> None:
        self.b, self.size, self.innermost = b, size, innermost
        self.copies: dict[SSAValue, SSAValue] = {}
        self.batched: set[SSAValue] = set()  # originals whose copies have the new axis

    def copy(self, ops: Sequence[Operation]) -> None:
        for op in ops:
            if self.batched.isdisjoint(inputs_of(op)):
                copy_ops(self.b, [op], self.copies)
            else:
                self.copies[op.results[0]] = self._batch(op)
                self.batched.add(op.results[0])

    def with_axis(self, value: SSAValue) -> SSAValue:
        """The copy of `value`, repeated along the new axis if it lacks it."""
        if value in self.batched:
            return self.copies[value]
        shape = shape_of(value)
        return self.b.broadcast(self.copies[value], self._grown(shape), [self._place(shape)])

    def _place(self, shape: Sequence[Dim]) -> int:
        return len(shape) if self.innermost else 0

    def _grown(self, shape: Sequence[Dim]) -> tuple[Dim, ...]:
        return grown(shape, self.size, self.innermost)

    def _shift(self, axis: int) -> int:
        return axis if self.innermost else axis + 1

    def _move(self, value: SSAValue, source: int, destination: int) -> SSAValue:
        order = [axis for axis in range(len(shape_of(value))) if axis != source]
        return self.b.permute(value, [*order[:destination], source, *order[destination:]])

    def _again(self, op: IdxOp, operands: Sequence[SSAValue], **changes: Any) -> SSAValue:
        """The same op on other operands, with the new axis on its result."""
        properties = dict(op.properties)
        for name, value in changes.items():
            field = fields_of(type(op))[name]
            assert isinstance(field, Property)
            properties[name] = field.encode(value)
        kind = tensor_type(self._grown(op.shape), op.dtype)
        return self.b.insert(
            op.create(operands=operands, result_types=[kind], properties=properties)
        )

    def _batch(self, op: Operation) -> SSAValue:
        if isinstance(op, GatherOp | ScatterOp):
            return self._batch_indexed(op)
        if isinstance(op, BmmOp):
            return self._batch_bmm(op)
        if isinstance(op, ArgsortOp):
            source, place = self.with_axis(op.source), self._place(op.shape)
            found = self.b.argsort(
                self._move(source, place, 0), op.shape[-1], op.descending, op.unstable
            )
            return self._move(found, 0, place)
        if isinstance(op, BindSizeOp):
            raise UnsupportedError(f"cannot batch {op.label}: its size would differ in the batch")
        changes: dict[str, Any] = {}
        match op:
            case ElementwiseOp() | CheckIndexOp() | shapes.ReshapeOp() | SnapshotOp():
                pass
            case shapes.PermuteOp():
                order, place = [self._shift(axis) for axis in op.order], self._place(op.order)
                changes = {"order": (*order[:place], place, *order[place:])}
            case shapes.BroadcastOp() | shapes.DenseReduceOp():
                changes = {"axes": tuple(map(self._shift, op.axes))}
            case SegmentReduceOp():
                planning = [self.copies[operand] for operand in op.operands[2:]]
                operands = [self.with_axis(op.base), self.with_axis(op.updates), *planning]
                return self._again(op, operands, axis=self._shift(op.axis))
            case CofactorsOp():
                value, factors, groups, *directions = map(self.with_axis, op.operands)
                members = self.b.iota(shape_of(groups), self._place(op.shape))
                groups = self.b.apply("add", self.b.apply("mul", groups, self.size), members)
                operands = [value, factors, groups, *directions]
                return self._again(op, operands, count=op.count * self.size)
            case shapes.WindowOp() | shapes.ConcatOp() | CumsumOp():
                changes = {"axis": self._shift(op.axis)}
            case _:
                raise UnsupportedError(
                    f"cannot batch {op.name}: offsets and planned indices must be the same for "
                    "the whole batch, and kernels must not be fused yet"
                )
        assert isinstance(op, IdxOp)
        return self._again(op, [self.with_axis(operand) for operand in op.operands], **changes)

    def _batch_indexed(self, op: GatherOp | ScatterOp) -> SSAValue:
        data = op.operands[: -len(op.indices)]
        if self.batched.isdisjoint(op.indices):
            operands = [*map(self.with_axis, data), *(self.copies[i] for i in op.indices)]
            return self._again(op, operands, axis=self._shift(op.axis))
        # The new axis becomes the first of the entries, and a table that has it is indexed by it.
        b, axis, place = self.b, op.axis, self._place(op.shape)
        indices = [self._move(self.with_axis(i), self._place(shape_of(i)), 0) for i in op.indices]
        if isinstance(op, GatherOp) and op.source not in self.batched:
            gathered = b.gather(self.copies[op.source], indices, axis, *op.manner)
            return self._move(gathered, axis, place)
        indices.insert(0, b.iota(shape_of(indices[0]), 0))
        moved = [self._move(self.with_axis(v), self._place(shape_of(v)), axis) for v in data]
        if isinstance(op, GatherOp):
            result = b.gather(moved[0], indices, axis, *op.manner)
        else:
            result = b.scatter(op.kind, moved[0], indices, moved[1], axis, *op.manner)
        return self._move(result, axis, place)

    def _batch_bmm(self, op: BmmOp) -> SSAValue:
        new = next(letter for letter in string.ascii_letters if letter not in op.layout)
        # If only the bias has the new axis, the left operand is repeated along it.
        has_axis = (
            op.lhs in self.batched or op.rhs not in self.batched,
            op.rhs in self.batched,
            True,
        )
        lhs, rhs, result = (
            letters if not has else letters + new if self.innermost else new + letters
            for letters, has in zip(op.letters, has_axis, strict=True)
        )
        grows = [*has_axis[:2], *(value is op.bias for value in op.options)]
        pairs = zip(op.operands, grows, strict=True)
        operands = [self.with_axis(value) if has else self.copies[value] for value, has in pairs]
        return self._again(op, operands, layout=f"{lhs},{rhs}->{result}")


def grown(shape: Sequence[Dim], size: Dim, innermost: bool) -> tuple[Dim, ...]:
    return (*shape, size) if innermost else (size, *shape)


def batch_function(
    function: FuncOp, mapped: Collection[int], size: Dim, innermost: bool
) -> tuple[FuncOp, tuple[bool, ...]]:
    """`function` mapped over the arguments at `mapped`, and which results have the new axis."""
    has_axis: list[bool] = []

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        batcher = Batcher(b, size, innermost)
        batcher.copies.update(zip(function.args, arguments, strict=True))
        batcher.batched.update(function.args[position] for position in mapped)
        batcher.copy(body_of(function))
        has_axis.extend(result in batcher.batched for result in results_of(function))
        return [batcher.copies[result] for result in results_of(function)]

    types: list[Attribute] = [
        tensor_type(grown(shape_of(a), size, innermost), dtype_of(a))
        if a.index in mapped
        else a.type
        for a in function.args
    ]
    batched = build_function(function.sym_name.data, types, body)
    set_volatile(batched, *volatile_of(function))
    return inherit_typical(batched, function), tuple(has_axis)
