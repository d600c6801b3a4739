"""Runs a function op by op. This file holds the meaning of each op on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.dialects import indexing, shapes
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.data_sizes import BindSizeOp
from idxc.dialects.dtypes import DType
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, ExtentOp, IotaOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.kernels import FusedOp, GroupOp, YieldOp
from idxc.dialects.launches import AllocOp, FilledOp, GemmOp, LaunchOp, ScanOp, kernels_in
from idxc.dialects.lookup import SparseLookupOp
from idxc.dialects.scan import CumsumOp
from idxc.dialects.schedule import KernelOp
from idxc.dialects.sort import ArgsortOp
from idxc.dialects.types import SizeType, dtype_of, is_tensor, plan_type_of, shape_of
from idxc.dialects.volatile import SnapshotOp
from idxc.errors import ArgumentError, DivisionByZeroError, UnsupportedError
from idxc.reference.elements import Array, apply, check_index, convert, reduce, scatter, widen
from idxc.reference.frame import Frame, Plan
from idxc.reference.kernels import run_kernel
from idxc.reference.schedules import run_schedule


def interpret(function: FuncOp, arguments: Sequence[Any]) -> list[Any]:
    """The results of a verified function. Arrays come back fresh and contiguous."""
    with np.errstate(all="ignore"):
        results = _run_block(function.body.block, Frame(function, arguments))
    return [np.array(r, order="C") if isinstance(r, np.ndarray) else r for r in results]


def _run_block(block: Block, frame: Frame) -> list[Any]:
    for op in block.ops:
        match op:
            case ReturnOp() | YieldOp():
                return [frame.values[value] for value in op.operands]
            case shapes.RequireOp():
                if frame.size(op.margin) < 0:
                    raise ArgumentError(op.message)
                continue
            case BindSizeOp():
                frame.bind_size(str(op.size), int(frame[op.count]), op.label)
                continue
            case GroupOp():
                results = _run_block(op.body, frame)
            case FusedOp():
                results = run_kernel(op, frame)
            case LaunchOp():
                results = _launch(op, frame)
            case _:
                result = evaluate(op, frame)
                results = [np.asarray(result) if is_tensor(op.results[0]) else result]
        frame.values.update(zip(op.results, results, strict=True))
    raise AssertionError("a verified block ends with a terminator")


def evaluate(op: Operation, frame: Frame) -> Any:
    shape = frame.shape(shape_of(op.results[0])) if op.results and is_tensor(op.results[0]) else ()
    match op:
        case ConstantOp():
            return np.broadcast_to(convert(op.value, op.dtype), shape)
        case ExtentOp():
            return np.broadcast_to(convert(frame.size(op.size), op.dtype), shape)
        case IotaOp():
            positions = np.indices(shape, sparse=True)[op.axis]
            return np.broadcast_to(convert(positions, op.dtype), shape)
        case ElementwiseOp():
            return apply(op.function, [frame[value] for value in op.inputs], op.dtype)
        case shapes.PermuteOp():
            return frame[op.source].transpose(op.order)
        case shapes.ReshapeOp():
            return frame[op.source].reshape(shape)
        case shapes.BroadcastOp():
            return np.broadcast_to(np.expand_dims(frame[op.source], op.axes), shape)
        case shapes.SliceOp():
            return frame[op.source][_window(op, frame)]
        case shapes.UpdateSliceOp():
            result = frame[op.base].copy()
            result[_window(op, frame)] = frame[op.update]
            return result
        case shapes.ConcatOp():
            return np.concatenate([frame[piece] for piece in op.pieces], op.axis)
        case shapes.DenseReduceOp():
            return reduce(op.kind, frame[op.source], op.axes, op.dtype).reshape(shape)
        case CumsumOp():
            return _cumsum(frame[op.source], op.axis, op.reversed, op.dtype)
        case ArgsortOp():
            return _argsort(frame[op.source], shape[-1], op.descending)
        case shapes.SizeOp():
            assert isinstance(op.result.type, SizeType)
            return frame.size(op.result.type.dim)
        case indexing.GatherOp():
            table, index = _flatten_selection(op, op.source, frame)
            return table[(slice(None),) * op.axis + (index,)].reshape(shape)
        case SparseLookupOp():
            table = frame[op.table]
            return table[check_index(frame[op.ids], len(table), False, op.label)]
        case indexing.ScatterOp():
            table, index = _flatten_selection(op, op.base, frame)
            return _scatter_entries(op, table, index, frame).reshape(shape)
        case indexing.SegmentReduceOp():
            return _scatter_entries(op, frame[op.base], frame.plan(op.plan).index, frame)
        case indexing.CheckIndexOp():
            guard = None if op.guard is None else frame[op.guard]
            return check_index(frame[op.index], frame.size(op.bound), op.wrap, op.label, guard)
        case indexing.CheckDivisorOp():
            if not frame[op.divisor].all():
                raise DivisionByZeroError(DivisionByZeroError.PREFIX + op.label)
            return frame[op.divisor]
        case indexing.SegmentIdsOp():
            return _segment_ids(frame[op.offsets].astype(np.int64), shape[0], op.label)
        case indexing.PlanOp():
            segments = frame.size(plan_type_of(op.result).segments)
            return Plan(check_index(frame[op.index].ravel(), segments, op.wrap, op.label), segments)
        case AllocOp() if op.reusing is not None:
            return frame[op.reusing]
        case AllocOp():
            return _unwritten(shape, op.dtype)
        case FilledOp():
            return frame[op.whole]
        case SnapshotOp():
            return frame[op.source]
        case CofactorsOp():
            return frame[op.value]
        case BmmOp():
            plan = None if op.plan is None else frame.plan(op.plan)
            tensors = [frame[value] for value in (op.bias, op.lhs, op.rhs) if value is not None]
            return _bmm(op.layout, op.pairing, tensors, plan, shape, op.dtype)
    raise UnsupportedError(f"the interpreter does not know {op.name}")


def _unwritten(shape: tuple[int, ...], dtype: DType) -> Array:
    """Its values show if they are ever read."""
    return np.full(shape, convert(np.nan if dtype.is_float else dtype.highest, dtype))


def _launch(op: LaunchOp, frame: Frame) -> list[Array]:
    """It writes in place, so a wrong plan of buffers gives wrong results."""
    module = op.get_toplevel_object()
    assert isinstance(module, ModuleOp)
    kernel, reads = kernels_in(module)[op.kernel], [frame[tensor] for tensor in op.reads]
    results = [frame[tensor] for tensor in op.into]
    results = results or [_unwritten(frame.shape(shape_of(r)), dtype_of(r)) for r in op.results]
    plan = None if op.plan is None else frame.plan(op.plan)
    if isinstance(kernel, GemmOp):
        results[0][...] = _bmm(
            kernel.layout, kernel.pairing, reads, plan, results[0].shape, kernel.dtype
        )
    elif isinstance(kernel, ScanOp):
        results[0][...] = _cumsum(reads[0], 1, kernel.reversed, kernel.dtype)
    else:
        assert isinstance(kernel, KernelOp)
        run_schedule(kernel, reads + results, list(map(frame.size, op.sizes)), plan, op.origins)
    return results


def _window(op: shapes.WindowOp, frame: Frame) -> tuple[slice, ...]:
    extent, length = (frame.size(shape_of(value)[op.axis]) for value in op.whole_and_part())
    start = frame.size(op.start)
    if any(frame.size(margin) < 0 for margin in op.margins()):
        window = f"{length} positions from {start} with step {op.step}"
        raise ArgumentError(f"{op.name}: {window} do not fit an axis of size {extent}")
    return (*[slice(None)] * op.axis, slice(start, start + length * op.step, op.step))


def _flatten_selection(
    op: indexing.IndexedOp, table: SSAValue, frame: Frame
) -> tuple[Array, Array]:
    """The table with its indexed axes merged, and one checked vector of indices into that axis."""
    shape, end = frame[table].shape, op.axis + len(op.indices)
    flat = np.zeros(frame[op.indices[0]].size, np.int64)
    for index, bound in zip(op.indices, shape[op.axis : end], strict=True):
        flat = flat * bound + check_index(frame[index].ravel(), bound, op.wrap, op.label)
    merged = (*shape[: op.axis], math.prod(shape[op.axis : end]), *shape[end:])
    return frame[table].reshape(merged), flat


def _scatter_entries(
    op: indexing.ScatterOp | indexing.SegmentReduceOp, base: Array, index: Array, frame: Frame
) -> Array:
    shape = (*base.shape[: op.axis], len(index), *base.shape[op.axis + 1 :])
    return scatter(op.kind, base, index, frame[op.updates].reshape(shape), op.axis, op.dtype)


def _segment_ids(offsets: Array, count: int, origin: str) -> Array:
    lengths = np.diff(offsets)
    if len(offsets) == 0 or offsets[0] != 0 or offsets[-1] != count or (lengths < 0).any():
        raise ArgumentError(f"{origin}: offsets must start at 0, never decrease and end at {count}")
    return np.repeat(np.arange(len(lengths), dtype=np.int64), lengths)


def _cumsum(values: Array, axis: int, is_reversed: bool, dtype: DType) -> Array:
    order = (*[slice(None)] * axis, slice(None, None, -1 if is_reversed else 1))
    return convert(np.cumsum(widen(values)[order], axis)[order], dtype)


def _argsort(values: Array, kept: int, descending: bool) -> Array:
    if kept > values.shape[-1]:
        raise ArgumentError(f"idx.argsort: {kept} positions of an axis of size {values.shape[-1]}")
    if not descending:
        return np.argsort(values, kind="stable")[..., :kept]
    backwards = np.argsort(values[..., ::-1], kind="stable")[..., ::-1]
    return np.asarray(values.shape[-1] - 1 - backwards)[..., :kept]


def _bmm(
    layout: str,
    pairing: str,
    tensors: Sequence[Array],
    plan: Plan | None,
    shape: tuple[int, ...],
    dtype: DType,
) -> Array:
    """`tensors` are the bias, if there is one, and the two operands."""
    bias, operands = list(map(widen, tensors[:-2])), list(map(widen, tensors[-2:]))
    if plan is None:
        return convert(sum(bias, np.einsum(layout, *operands)), dtype)
    # Give each entry its own copy of its segment's matrix, or its own term of its segment's sum.
    index, (entry, segment) = plan.index, tuple(pairing)
    *inputs, output = layout.replace("->", ",").split(",")
    operands = [
        operand[(slice(None),) * letters.index(segment) + (index,)]
        if segment in letters
        else operand
        for operand, letters in zip(operands, inputs, strict=True)
    ]
    terms = np.einsum(layout.replace(segment, entry), *operands)
    if segment in output:
        return scatter("add", np.zeros(shape), index, terms, output.index(segment), dtype)
    return convert(sum(bias, terms), dtype)
