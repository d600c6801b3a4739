"""The meaning of `idx.fused`: its body, evaluated over the whole box of axes at once.

Each scalar becomes an array with one dimension for each axis, of length 1 where it does not vary.
Under a plan or a key an entry decides its segment, so what varies along entries lies along the
entry dimension alone, in the entries' own order.
"""

from __future__ import annotations

import math

import numpy as np
from xdsl.ir import BlockArgument, Operation, SSAValue

from idxc.dialects.dtypes import I64, DType
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, ExtentOp
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import FusedOp, KeyOp, LoadOp, ReduceOp, SegmentSizeOp, StoreOp
from idxc.dialects.types import dtype_of, shape_of
from idxc.errors import InvalidModuleError, UnsupportedError
from idxc.reference.elements import (
    Array,
    apply,
    check_index,
    convert,
    reduce,
    scatter,
    storage_type,
    widen,
)
from idxc.reference.frame import Frame


def run_kernel(op: FusedOp, frame: Frame) -> list[Array]:
    box = _Box(op, frame)
    results: dict[int, Array] = {}
    for inner in op.body.ops:
        if isinstance(inner, StoreOp):
            results[inner.number] = box.store(inner)
        elif not isinstance(inner, KeyOp):
            value = np.asarray(box.evaluate(inner))
            box.scalars[inner.results[0]] = value if value.ndim else value.reshape(box.shape(set()))
    return [results[number] for number in range(len(op.results))]


class _Box:
    def __init__(self, op: FusedOp, frame: Frame) -> None:
        self.op, self.frame, self.variation = op, frame, op.variation()
        self.extents = frame.shape([axis.extent for axis in op.axes])
        positions = np.indices(self.extents, np.int64, sparse=True)
        self.scalars: dict[SSAValue, Array] = dict(zip(op.body.args, positions, strict=True))
        self.plan = None if op.plan is None else frame.plan(op.plan)
        self.segment, self.entry = (
            op.positions(role)[0].index if op.positions("segment") else -1
            for role in ("segment", "entry")
        )

    def axes_of(self, *values: SSAValue) -> set[int]:
        return {axis for value in values for axis in self.variation.get(value, ())}

    def shape(self, axes: set[int]) -> tuple[int, ...]:
        """The shape of an array that varies along `axes`."""
        held = axes - {self.segment} if self.entry in axes else axes
        return tuple(extent if axis in held else 1 for axis, extent in enumerate(self.extents))

    def spread(self, value: SSAValue, axes: set[int]) -> Array:
        """A scalar at every point of `axes`, which include its own."""
        array, own = self.scalars[value], self.variation[value]
        if self.plan and self.entry in axes and self.segment in own and self.entry not in own:
            array = np.take(array, self.plan.index, self.segment).swapaxes(self.segment, self.entry)
        return np.broadcast_to(array, self.shape(axes))

    def evaluate(self, op: Operation) -> Array:
        axes = self.axes_of(*op.operands)
        match op:
            case ConstantOp():
                return convert(op.value, op.dtype)
            case ExtentOp():
                return convert(self.frame.size(op.size), op.dtype)
            case ElementwiseOp():
                return apply(op.function, [self.spread(v, axes) for v in op.inputs], op.dtype)
            case CheckIndexOp():
                guard = None if op.guard is None else self.spread(op.guard, axes)
                index, bound = self.spread(op.index, axes), self.frame.size(op.bound)
                return check_index(index, bound, op.wrap, op.label, guard)
            case SegmentSizeOp() if self.op.keys:
                return self.reduce_by_key("add", np.ones([1] * len(self.extents), np.int64), I64)
            case SegmentSizeOp():
                assert self.plan
                sizes = np.bincount(self.plan.index, minlength=self.plan.segments)
                return sizes.astype(np.int64).reshape(self.shape({self.segment}))
            case LoadOp():
                return self.load(op, axes)
            case ReduceOp():
                return self.reduce(op)
        raise UnsupportedError(f"the interpreter does not know {op.name} in a kernel")

    def load(self, op: LoadOp, axes: set[int]) -> Array:
        tensor, shape = self.frame[op.tensor], self.shape(axes)
        at = [self.spread(coordinate, axes) for coordinate in op.coordinates]
        is_read = np.full(shape, True) if op.guard is None else self.spread(op.guard, axes)
        is_inside = _is_inside(at, tensor.shape)
        # In an empty box, a load that does not vary along the empty axis need never run.
        if (is_read & ~is_inside).any() and 0 not in self.extents:
            raise InvalidModuleError(f"idx.load reads outside its tensor of shape {tensor.shape}")
        is_read = is_read & is_inside
        result = np.zeros(shape, tensor.dtype)
        result[is_read] = tensor[tuple(coordinate[is_read] for coordinate in at)]
        return result

    def reduce(self, op: ReduceOp) -> Array:
        over = [axis.index for axis in op.axes if isinstance(axis, BlockArgument)]
        values = self.spread(op.value, self.axes_of(*op.operands))
        if self.op.keys:
            return self.reduce_by_key(op.kind, values, op.dtype)
        if not self.plan or over != [self.entry]:
            return reduce(op.kind, values, over, op.dtype)
        identity = convert(op.dtype.identity(op.kind), op.dtype)
        base = np.broadcast_to(identity, self.shape(self.axes_of(op.result)))
        updates = values.swapaxes(self.segment, self.entry)
        return scatter(op.kind, base, self.plan.index, updates, self.segment, op.dtype)

    def reduce_by_key(self, kind: str, values: Array, dtype: DType) -> Array:
        """One scatter, in which each row of the outer axes has its own range of segments."""
        *outer, segments, entries = self.extents[: self.entry + 1]
        features, rows = values.shape[self.entry + 1 :], math.prod(outer)
        keys = self.spread(self.op.keys[0], set(range(self.entry + 1))).reshape(rows, entries)
        if not _is_inside([keys], (segments,)).all():
            raise InvalidModuleError(f"idx.key lies outside the {segments} segments")
        index = (keys + np.arange(rows)[:, None] * segments).ravel()
        updates = np.broadcast_to(values, (*outer, 1, entries, *features))
        base = np.broadcast_to(convert(dtype.identity(kind), dtype), (rows * segments, *features))
        totals = scatter(kind, base, index, updates.reshape(rows * entries, *features), 0, dtype)
        return totals.reshape(*outer, segments, 1, *features)

    def store(self, op: StoreOp) -> Array:
        target = self.op.results[op.number]
        shape, dtype = self.frame.shape(shape_of(target)), dtype_of(target)
        axes = set(range(len(self.extents))) if op.atomic else self.axes_of(*op.operands)
        at = [self.spread(coordinate, axes).ravel() for coordinate in op.coordinates]
        values = self.spread(op.value, axes).ravel()
        if not _is_inside(at, shape).all():
            raise InvalidModuleError(f"idx.store writes outside its tensor of shape {shape}")
        flat = np.zeros(len(values), np.int64)
        for coordinate, extent in zip(at, shape, strict=True):
            flat = flat * extent + coordinate
        if self.op.into:
            start, kind = self.frame[self.op.into[op.number]], "add" if op.atomic else "last"
            return scatter(kind, widen(start).ravel(), flat, values, 0, dtype).reshape(shape)
        result = np.zeros(shape, storage_type(dtype))
        if len(np.unique(flat)) != result.size:
            raise InvalidModuleError(f"idx.store leaves part of result {op.number} unwritten")
        result.reshape(-1)[flat] = values
        return result


def _is_inside(coordinates: list[Array], shape: tuple[int, ...]) -> Array:
    is_inside = np.asarray(True)
    for coordinate, extent in zip(coordinates, shape, strict=True):
        is_inside = is_inside & (coordinate >= 0) & (coordinate < extent)
    return is_inside
