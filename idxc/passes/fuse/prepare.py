"""Rewrites that leave each op in a form that one kernel can hold."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder, erase_dead_ops
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, StoredOp
from idxc.dialects.functions import COMBINERS
from idxc.dialects.indexing import ScatterOp, SegmentReduceOp
from idxc.dialects.kernels import is_static_width
from idxc.dialects.shapes import DenseReduceOp, ReshapeOp, ViewOp, WindowOp
from idxc.dialects.sizes import Dim, is_never_negative, product
from idxc.dialects.types import is_tensor, shape_of
from idxc.dialects.typical import estimate
from idxc.dialects.volatile import drop_snapshots
from idxc.passes.scatter_to_segments import is_atomic, is_keyed, merge_indices
from idxc.targets import Target, atomic_accumulator

MAX_UNROLLED = 4


def prepare(block: Block, target: Target) -> set[SSAValue]:
    """Returns the values that need memory of their own, whatever it costs."""
    private: set[SSAValue] = set()
    required: set[Dim] = set()
    drop_snapshots(block)
    for op in reversed(list(block.ops)) if target.architecture.pays_for_launches else ():
        if isinstance(op, ScatterOp | SegmentReduceOp) and _is_better_apart(op):
            _part_from_base(op)
    for op in list(block.ops):
        if isinstance(op, WindowOp):
            _require_fit(op, required)
        elif isinstance(op, StoredOp):
            private.add(copy := copy_before(op, op.inputs[0]))
            Rewriter.replace_op(op, [], [copy])
        elif isinstance(op, DenseReduceOp):
            _split_reduction(op)
        elif isinstance(op, ScatterOp) and is_atomic(op, target):
            private.add(_give_accumulator(op))
        elif isinstance(op, ScatterOp) and is_keyed(op, target):
            _give_one_key(op)
    end = block.last_op
    assert isinstance(end, ReturnOp)
    _make_results_fresh(end, private)
    erase_dead_ops(block)
    return private


def copy_before(op: Operation, value: SSAValue) -> SSAValue:
    """The same elements as another value, which can then be stored apart."""
    return Builder.before(op).apply("stop_gradient", value)


def _is_better_apart(op: ScatterOp | SegmentReduceOp) -> bool:
    """Whether its users can add the base, so that it need not wait for that.

    Atomics start from a copy anyway. A sorted sum pays with a trip of the table through memory.
    """
    if op.kind != "add" or op.dtype.is_half or isinstance(op.base.owner, ConstantOp | Block):
        return False
    if not all(isinstance(use.operation, ElementwiseOp) for use in op.result.uses):
        return False
    if isinstance(op, ScatterOp):
        return not op.has_one_entry
    return estimate(product(op.entry_shape), op) >= 4 * estimate(op.shape[op.axis], op)


def _part_from_base(op: ScatterOp | SegmentReduceOp) -> None:
    build = Builder.before(op)
    sums = op.clone()
    sums.operands[0] = build.full_like(op.base, 0)
    Rewriter.replace_op(op, [], [build.apply("add", op.base, build.insert(sums))])


def _require_fit(op: WindowOp, required: set[Dim]) -> None:
    """Kernels do not test a window's positions, so the host must."""
    extent, length = (shape_of(value)[op.axis] for value in op.whole_and_part())
    window = f"{length} positions from {op.start} with step {op.step}"
    for margin in op.margins():
        if not is_never_negative(margin) and margin not in required:
            required.add(margin)
            message = f"{op.name}: {window} do not fit an axis of size {extent}"
            Builder.before(op).require(margin, message)


def trailing_axes(shape: Sequence[Dim], axes: Sequence[int]) -> list[int]:
    """Those of `axes` that end the shape, and are narrow enough to be reduced as features."""
    found: list[int] = []
    for axis in reversed(range(len(shape))):
        if shape[axis] == 1:
            continue
        if axis not in axes or not is_static_width(shape[axis:]):
            break
        found.insert(0, axis)
    return found


def _split_reduction(op: DenseReduceOp) -> None:
    """Reduce the innermost axes first where one flat entry axis would divide for each element."""
    shape = shape_of(op.source)
    real = [axis for axis, dim in enumerate(shape) if dim != 1]
    axes = [axis for axis in op.axes if axis in real]
    build = Builder.before(op)
    if not axes:
        Rewriter.replace_op(op, [], [build.reshape(op.source, op.shape)])
        return
    width = shape[axes[-1]]
    if axes == real[-1:] != real and isinstance(width, int) and 0 < width <= MAX_UNROLLED:
        Rewriter.replace_op(op, [], [_unrolled(op, axes[-1], width)])
        return
    inner = trailing_axes(shape, axes) or axes[-1:]
    if real[-1] not in axes or inner == axes:
        return
    rest = [axis - sum(i < axis for i in inner) for axis in op.axes if axis not in inner]
    partial = build.reduce(op.kind, build.cast(op.source, op.dtype.computed), inner)
    whole = build.reduce(op.kind, partial, rest)
    Rewriter.replace_op(op, [], [build.cast(whole, op.dtype)])
    for half in (partial.owner, whole.owner):
        assert isinstance(half, DenseReduceOp)
        _split_reduction(half)


def _unrolled(op: DenseReduceOp, axis: int, width: int) -> SSAValue:
    """So few terms are better spelt out, which leaves the rows to fill the vector lanes."""
    build = Builder.before(op)
    source = build.cast(op.source, op.dtype.computed)
    total, *terms = (build.reshape(build.slice(source, axis, k, 1), op.shape) for k in range(width))
    for term in terms:
        total = build.apply(COMBINERS[op.kind], total, term)
    return build.cast(total, op.dtype)


def _give_accumulator(op: ScatterOp) -> SSAValue:
    """Atomics add in place, to a copy of the base that is wide enough to round only once."""
    build, wide = Builder.before(op), atomic_accumulator(op.dtype)
    start = copy_before(op, build.cast(op.base, wide))
    updates = build.cast(op.updates, wide)
    total = build.scatter("add", start, op.indices, updates, op.axis, op.wrap, op.label)
    Rewriter.replace_op(op, [], [build.cast(total, op.dtype)])
    return start


def _give_one_key(op: ScatterOp) -> None:
    build, rows = Builder.before(op), op.indices[: op.row_rank]
    key, base, wrap = merge_indices(build, op, len(rows))
    total = build.scatter(op.kind, base, [*rows, key], op.updates, op.axis, wrap, op.label)
    Rewriter.replace_op(op, [], [build.reshape(total, op.shape)])


def _make_results_fresh(end: ReturnOp, private: set[SSAValue]) -> None:
    """No result may be an argument, a strided view, or share memory with another."""
    taken: set[SSAValue] = set()
    results = list(end.operands)
    for position, value in enumerate(results):
        if not is_tensor(value):
            continue
        whole = value
        while isinstance(whole.owner, ReshapeOp):
            whole = whole.owner.source
        if isinstance(whole, BlockArgument) or isinstance(whole.owner, ViewOp) or whole in taken:
            whole = copy_before(end, whole)
            results[position] = Builder.before(end).reshape(whole, shape_of(value))
            private.add(whole)
        taken.add(whole)
    end.operands = results
