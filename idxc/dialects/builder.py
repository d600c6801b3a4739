"""Builds idx ops and infers their result types. Passes and the frontend write IR through this."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Attribute, Block, Operation, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from idxc.dialects import indexing, shapes
from idxc.dialects.base import IdxOp
from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.dtypes import BOOL, I64, DType
from idxc.dialects.elementwise import ELEMENTWISE, CastOp, CompareOp, ConstantOp, ExtentOp, IotaOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.locations import NOWHERE
from idxc.dialects.scan import CumsumOp
from idxc.dialects.shapes import replaced, without
from idxc.dialects.sizes import Dim, Size, product, total
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import PlanType, SizeType, dtype_of, shape_of, tensor_type


class Builder:
    """Inserts ops at one point, and gives them `location`. An op that would change nothing is not
    made.
    """

    def __init__(self, point: InsertPoint, location: LocationAttr = NOWHERE) -> None:
        self.point, self.location = point, location

    @staticmethod
    def before(op: Operation) -> Builder:
        return Builder(InsertPoint.before(op), op.location)

    @staticmethod
    def after(value: SSAValue) -> Builder:
        """As early as the value can be used."""
        if isinstance(owner := value.owner, Block):
            assert owner.first_op is not None
            return Builder(InsertPoint.before(owner.first_op))
        return Builder(InsertPoint.after(owner), owner.location)

    @staticmethod
    def at_end(block: Block) -> Builder:
        return Builder(InsertPoint.at_end(block))

    def insert(self, op: IdxOp) -> SSAValue:
        op.location = self.location
        Rewriter.insert_op(op, self.point)
        return op.result

    def _make(self, op: type[IdxOp], shape: Sequence[Dim], dtype: DType, **fields: Any) -> SSAValue:
        return self.insert(op.make(tensor_type(shape, dtype), **fields))

    def constant(self, value: float | Size, shape: Sequence[Dim], dtype: DType) -> SSAValue:
        if isinstance(value, Size):
            return self._make(ExtentOp, shape, dtype, size=value)
        return self._make(ConstantOp, shape, dtype, value=(float if dtype.is_float else int)(value))

    def full_like(self, like: SSAValue, value: float | Size) -> SSAValue:
        return self.constant(value, shape_of(like), dtype_of(like))

    def iota(self, shape: Sequence[Dim], axis: int, dtype: DType = I64) -> SSAValue:
        return self._make(IotaOp, shape, dtype, axis=axis)

    def size(self, dim: Dim) -> SSAValue:
        return self.insert(shapes.SizeOp.make(SizeType((dim,))))

    def require(self, margin: Dim, message: str) -> None:
        Rewriter.insert_op(shapes.RequireOp.make(None, margin=margin, message=message), self.point)

    def bind_size(self, count: SSAValue, size: Size, origin: str = "") -> None:
        op = BindSizeOp.make(None, count=count, size=size, origin=origin)
        op.location = self.location
        Rewriter.insert_op(op, self.point)

    def apply(self, function: str, *inputs: SSAValue | float | Size) -> SSAValue:
        """An elementwise op. A plain number takes the type of the last tensor operand."""
        like = next(value for value in reversed(inputs) if isinstance(value, SSAValue))
        values = [v if isinstance(v, SSAValue) else self.full_like(like, v) for v in inputs]
        op = ELEMENTWISE[function]
        dtype = BOOL if issubclass(op, CompareOp) else dtype_of(like)
        return self._make(op, shape_of(like), dtype, inputs=values)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        if dtype_of(value) == dtype:
            return value
        return self._make(CastOp, shape_of(value), dtype, inputs=[value])

    def permute(self, source: SSAValue, order: Sequence[int]) -> SSAValue:
        if list(order) == sorted(order):
            return source
        shape = [shape_of(source)[axis] for axis in order]
        return self._make(
            shapes.PermuteOp, shape, dtype_of(source), source=source, order=tuple(order)
        )

    def reshape(self, source: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        if tuple(shape) == shape_of(source):
            return source
        return self._make(shapes.ReshapeOp, shape, dtype_of(source), source=source)

    def broadcast(self, source: SSAValue, shape: Sequence[Dim], axes: Sequence[int]) -> SSAValue:
        """Repeat `source` along the given axes of `shape`, which it lacks."""
        if not axes:
            return source
        return self._make(
            shapes.BroadcastOp, shape, dtype_of(source), source=source, axes=tuple(axes)
        )

    def broadcast_to(self, source: SSAValue, shape: Sequence[Dim]) -> SSAValue:
        """Broadcast as NumPy does: add leading axes, and stretch those of size 1."""
        have = shape_of(source)
        lead = len(shape) - len(have)
        stretched = [axis for axis, dim in enumerate(have) if dim == 1 != shape[lead + axis]]
        new_axes = [*range(lead), *(lead + axis for axis in stretched)]
        return self.broadcast(self.reshape(source, without(have, stretched)), shape, new_axes)

    def slice(
        self, source: SSAValue, axis: int, start: Dim, length: Dim, step: int = 1
    ) -> SSAValue:
        if (start, length, step) == (0, shape_of(source)[axis], 1):
            return source
        shape, window = replaced(shape_of(source), axis, length), {"start": start, "step": step}
        return self._make(
            shapes.SliceOp, shape, dtype_of(source), source=source, axis=axis, **window
        )

    def update_slice(
        self, base: SSAValue, update: SSAValue, axis: int, start: Dim, step: int = 1
    ) -> SSAValue:
        if (start, shape_of(update), step) == (0, shape_of(base), 1):
            return update
        window = {"axis": axis, "start": start, "step": step}
        return self.insert(shapes.UpdateSliceOp.make(base.type, base=base, update=update, **window))

    def concat(self, pieces: Sequence[SSAValue], axis: int) -> SSAValue:
        if len(pieces) == 1:
            return pieces[0]
        length = total(shape_of(piece)[axis] for piece in pieces)
        shape = replaced(shape_of(pieces[0]), axis, length)
        return self._make(shapes.ConcatOp, shape, dtype_of(pieces[0]), pieces=pieces, axis=axis)

    def reduce(self, kind: str, source: SSAValue, axes: Sequence[int]) -> SSAValue:
        """A dense reduction: `kind` is add, mul, max or min."""
        if not axes:
            return source
        op, shape = shapes.DENSE_REDUCTIONS[kind], without(shape_of(source), axes)
        return self._make(op, shape, dtype_of(source), source=source, axes=tuple(sorted(axes)))

    def cumsum(self, source: SSAValue, axis: int, reverse: bool = False) -> SSAValue:
        return self.insert(CumsumOp.make(source.type, source=source, axis=axis, reversed=reverse))

    def argsort(
        self, source: SSAValue, kept: Dim, descending: bool = False, unstable: bool = False
    ) -> SSAValue:
        shape = (*shape_of(source)[:-1], kept)
        return self._make(
            ArgsortOp, shape, I64, source=source, descending=descending, unstable=unstable
        )

    def gather(
        self,
        source: SSAValue,
        indices: Sequence[SSAValue],
        axis: int,
        wrap: bool = False,
        origin: str = "",
        ordered: bool = False,
    ) -> SSAValue:
        shape = replaced(shape_of(source), axis, *shape_of(indices[0]), count=len(indices))
        fields = {"indices": indices, "axis": axis, "wrap": wrap, "origin": origin}
        fields["ordered"] = ordered
        return self._make(indexing.GatherOp, shape, dtype_of(source), source=source, **fields)

    def scatter(
        self,
        kind: str,
        base: SSAValue,
        indices: Sequence[SSAValue],
        updates: SSAValue,
        axis: int,
        wrap: bool = False,
        origin: str = "",
        ordered: bool = False,
    ) -> SSAValue:
        """`kind` is add, mul, max, min or last."""
        fields = {"indices": indices, "axis": axis, "wrap": wrap, "origin": origin}
        fields["ordered"] = ordered
        op = indexing.SCATTERS[kind]
        return self.insert(op.make(base.type, base=base, updates=updates, **fields))

    def check_index(
        self, index: SSAValue, bound: Dim, wrap: bool = False, origin: str = ""
    ) -> SSAValue:
        fields = {"bound": bound, "wrap": wrap, "origin": origin}
        return self._make(indexing.CheckIndexOp, shape_of(index), I64, index=index, **fields)

    def check_divisor(self, divisor: SSAValue, origin: str = "") -> SSAValue:
        op = indexing.CheckDivisorOp.make(divisor.type, divisor=divisor, origin=origin)
        return self.insert(op)

    def segment_ids(self, offsets: SSAValue, count: Dim, origin: str = "") -> SSAValue:
        return self._make(indexing.SegmentIdsOp, [count], I64, offsets=offsets, origin=origin)

    def plan(
        self, index: SSAValue, segments: Dim, wrap: bool = False, origin: str = ""
    ) -> SSAValue:
        kind = PlanType((product(shape_of(index)), segments))
        return self.insert(indexing.PlanOp.make(kind, index=index, wrap=wrap, origin=origin))

    def segment_reduce(
        self, kind: str, base: SSAValue, plan: SSAValue, updates: SSAValue, axis: int
    ) -> SSAValue:
        fields = {"kind": kind, "plan": plan, "updates": updates, "axis": axis}
        return self.insert(indexing.SegmentReduceOp.make(base.type, base=base, **fields))

    def bmm(
        self,
        lhs: SSAValue,
        rhs: SSAValue,
        layout: str,
        plan: SSAValue | None = None,
        pairing: str = "",
        bias: SSAValue | None = None,
    ) -> SSAValue:
        operands, result = layout.split("->")
        sizes = dict(zip(operands.replace(",", ""), shape_of(lhs) + shape_of(rhs), strict=True))
        if plan is not None and isinstance(plan.type, PlanType):
            sizes.update(zip(pairing, plan.type.data, strict=True))
        fields = {"lhs": lhs, "rhs": rhs, "layout": layout, "plan": plan, "pairing": pairing}
        shape = [sizes[letter] for letter in result]
        return self._make(BmmOp, shape, dtype_of(lhs), bias=bias, **fields)


def build_function(
    name: str,
    argument_types: Sequence[Attribute],
    body: Callable[..., Sequence[SSAValue]],
) -> FuncOp:
    """A function whose results are `body(builder, *arguments)`."""
    block = Block(arg_types=argument_types)
    results = body(Builder.at_end(block), *block.args)
    block.add_op(ReturnOp(*results))
    return FuncOp(name, (argument_types, [value.type for value in results]), Region(block))


def functions(module: ModuleOp) -> Iterator[FuncOp]:
    return (op for op in list(module.ops) if isinstance(op, FuncOp))


def returned(function: FuncOp) -> ReturnOp:
    end = function.body.block.last_op
    assert isinstance(end, ReturnOp)
    return end


def erase_dead_ops(block: Block) -> None:
    """Remove every op whose results are unused. Ops with no result stay."""
    for op in reversed(list(block.ops)):
        if op.results and not any(result.first_use for result in op.results):
            block.erase_op(op)
