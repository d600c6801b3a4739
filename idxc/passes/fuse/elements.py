"""Computes one element of a tensor, by following its ops back to what is in memory."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import cast

from xdsl.ir import Operation, SSAValue

from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import CastOp, ConstantOp, ElementwiseOp, ExtentOp, IotaOp
from idxc.dialects.functions import COMBINERS
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import CheckDivisorOp, CheckIndexOp, GatherOp, IndexedOp, ScatterOp
from idxc.dialects.kernels import LoadOp
from idxc.dialects.shapes import (
    BroadcastOp,
    ConcatOp,
    PermuteOp,
    ReshapeOp,
    SliceOp,
    UpdateSliceOp,
)
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, shape_of
from idxc.errors import DivisionByZeroError
from idxc.passes.fuse.scalars import Coordinates, Linear, Scalars

Guard = SSAValue | None
_NEVER_ROUND = {"neg", "abs", "maximum", "minimum", "select", "floor"}


def _with(at: Coordinates, axis: int, *inserted: Linear, count: int = 1) -> Coordinates:
    return (*at[:axis], *inserted, *at[axis + count :])


class Elements:
    """Scalars are in the type that arithmetic uses. Under a false guard the coordinates may lie
    outside the tensor: nothing is then loaded or checked, and the value means nothing.
    """

    def __init__(
        self, scalars: Scalars, in_memory: Collection[SSAValue], local: Collection[SSAValue]
    ) -> None:
        self.scalars = scalars
        self.in_memory = in_memory
        self.local = local  # computed by this very kernel, and so not loaded
        self.known: dict[tuple[SSAValue, Coordinates, Guard], SSAValue] = {}
        # Indices that a plan has already checked, by their bound and whether they may wrap.
        self.segments: dict[tuple[SSAValue, Dim, bool], SSAValue] = {}

    def is_loaded(self, value: SSAValue) -> bool:
        return value in self.in_memory and value not in self.local

    def element(self, value: SSAValue, at: Coordinates, guard: Guard = None) -> SSAValue:
        key = (value, self.normal(value, at), guard)
        if key not in self.known:
            outer, is_inlined = self.scalars.location, not self.is_loaded(value)
            if is_inlined and isinstance(value.owner, Operation):
                self.scalars.location = value.owner.location
            scalar = self.known[key] = self._compute(*key)
            self.scalars.location = outer
            if is_inlined and value.name_hint and not scalar.name_hint:
                scalar.name_hint = value.name_hint
        return self.known[key]

    @staticmethod
    def normal(value: SSAValue, at: Coordinates) -> Coordinates:
        pairs = zip(at, shape_of(value), strict=True)
        return tuple(Linear() if dim == 1 else form for form, dim in pairs)

    def unrounded(self, value: SSAValue, at: Coordinates) -> SSAValue:
        """For a sum, which rounds only its total."""
        op = value.owner
        if value in self.in_memory or not isinstance(op, ElementwiseOp) or op.function != "mul":
            return self.element(value, at)
        return self.scalars.apply("mul", *(self.element(factor, at) for factor in op.inputs))

    def checked(
        self, index: SSAValue, bound: Dim, wrap: bool, origin: str, guard: Guard
    ) -> SSAValue:
        if (index, bound, wrap) in self.segments:
            return self.segments[index, bound, wrap]
        if self.scalars.bounds.get(index) == bound and guard is None:
            return index
        fields = {"index": index, "bound": bound, "wrap": wrap, "guard": guard, "origin": origin}
        return self.scalars.make(CheckIndexOp, I64, **fields)

    def selected(
        self, op: IndexedOp, table: SSAValue, entry: Coordinates, guard: Guard = None, skip: int = 0
    ) -> list[Linear]:
        """The coordinates in `table` that the op's indices, after `skip`, give for one entry."""
        found = []
        for index, bound in zip(op.indices[skip:], shape_of(table)[op.axis + skip :], strict=False):
            scalar = self.element(index, entry, guard)
            position = self.checked(scalar, bound, op.wrap, op.label, guard)
            found.append(self.scalars.bounded(position, bound))
        return found

    def _compute(self, value: SSAValue, at: Coordinates, guard: Guard) -> SSAValue:
        scalars, dtype, op = self.scalars, dtype_of(value), value.owner
        if 0 in shape_of(value):
            return scalars.constant(0, dtype.computed)
        if self.is_loaded(value):
            arguments = (*map(scalars.scalar, at), *([] if guard is None else [guard]))
            loaded = scalars.make(LoadOp, dtype, tensor=value, arguments=arguments)
            return scalars.cast(loaded, dtype.computed)
        match op:
            case ConstantOp():
                constant = scalars.constant(op.value, dtype.computed)
                is_exact = op.value in (0, 1, dtype.lowest, dtype.highest)
                return constant if is_exact else scalars.rounded(constant, dtype)
            case ExtentOp():
                return scalars.rounded(scalars.constant(op.size), dtype)
            case IotaOp():
                return scalars.rounded(scalars.scalar(at[op.axis]), dtype)
            case ElementwiseOp():
                return self._elementwise(op, [self.element(v, at, guard) for v in op.inputs])
            case CheckIndexOp():
                if op.guard is not None:
                    guard = scalars.both(guard, self.element(op.guard, at, guard))
                index = self.element(op.index, at, guard)
                return self.checked(index, op.bound, op.wrap, op.label, guard)
            case CheckDivisorOp():
                # As an index, "is zero" lies below 1 unless it is true. Adding it keeps the check.
                divisor = self.element(op.divisor, at, guard)
                is_zero = scalars.cast(
                    scalars.apply("eq", divisor, scalars.constant(0, dtype)), I64
                )
                zero = self.checked(is_zero, 1, False, DivisionByZeroError.PREFIX + op.label, guard)
                return scalars.apply("add", divisor, scalars.cast(zero, dtype))
            case PermuteOp():
                source_at = tuple(at[op.order.index(axis)] for axis in range(len(at)))
                return self.element(op.source, source_at, guard)
            case BroadcastOp():
                source_at = tuple(form for axis, form in enumerate(at) if axis not in op.axes)
                return self.element(op.source, source_at, guard)
            case ReshapeOp():
                source_at = self._reshaped(at, op.shape, shape_of(op.source))
                return self.element(op.source, source_at, guard)
            case SliceOp():
                position = at[op.axis].scaled(op.step, plus=op.start)
                return self.element(op.source, _with(at, op.axis, position), guard)
            case UpdateSliceOp():
                base = self.element(op.base, at, guard)
                return self._window(op.update, op.axis, op.start, op.step, at, guard, base)
            case ConcatOp():
                return self._concatenated(op, at, guard)
            case GatherOp():
                return self._gathered(op, at, guard)
            case BmmOp():
                return self._unrolled(op, at, guard)
            case ScatterOp() if op.has_one_entry:
                return self._scattered_once(op, at, guard)
        raise AssertionError(f"cannot inline {op.name if isinstance(op, Operation) else op}")

    def _elementwise(self, op: ElementwiseOp, inputs: Sequence[SSAValue]) -> SSAValue:
        if op.function == "stop_gradient":
            return inputs[0]
        if isinstance(op, CastOp):
            return self.scalars.rounded(inputs[0], op.dtype)
        result = self.scalars.apply(op.function, *inputs)
        return result if op.function in _NEVER_ROUND else self.scalars.rounded(result, op.dtype)

    def _unrolled(self, op: BmmOp, at: Coordinates, guard: Guard) -> SSAValue:
        *letters, result = op.letters
        summed, total = op.summed(), list[SSAValue]()
        for position in itertools.product(*(range(cast(int, size)) for size in summed.values())):
            where = dict(zip(result, at, strict=True))
            where |= {k: Linear(offset=n) for k, n in zip(summed, position, strict=True)}
            pairs = zip((op.lhs, op.rhs), letters, strict=True)
            factors = (self.element(v, tuple(where[k] for k in own), guard) for v, own in pairs)
            total = [self.scalars.apply("fma" if total else "mul", *factors, *total)]
        if op.bias is not None:
            total = [self.scalars.apply("add", total[0], self.element(op.bias, at, guard))]
        return self.scalars.rounded(total[0], op.dtype)

    def _reshaped(
        self, at: Coordinates, shape: Sequence[Dim], source: Sequence[Dim]
    ) -> Coordinates:
        """Axes are taken in the shortest runs that hold equally many elements on both sides."""
        found: list[Linear] = []
        first = 0
        for end in range(1, len(shape) + 1):
            run, done = shape[first:end], len(found)
            for stop in range(done, len(source) + 1):
                if product(source[done:stop]) == product(run):
                    flat = self.scalars.flatten(at[first:end], run)
                    found += self.scalars.unflatten(flat, source[done:stop])
                    first = end
                    break
        return (*found, *[Linear()] * (len(source) - len(found)))

    def _window(
        self,
        part: SSAValue,
        axis: int,
        start: Dim,
        step: int,
        at: Coordinates,
        guard: Guard,
        otherwise: SSAValue,
    ) -> SSAValue:
        """The element of `part` if `at` falls in its window, and else `otherwise`."""
        scalars, length = self.scalars, shape_of(part)[axis]
        position, gap = scalars.divide(at[axis].scaled(1, plus=-start), step)
        if not position.terms and isinstance(position.offset, int) and isinstance(length, int):
            if not 0 <= position.offset < length:
                return otherwise
            if gap == Linear():
                return self.element(part, _with(at, axis, position), guard)
        where, zero = scalars.scalar(position), scalars.constant(0)
        inside = scalars.apply("lt", where, scalars.constant(length))
        if start != 0:
            inside = scalars.both(scalars.apply("ge", where, zero), inside)
        if gap != Linear():
            inside = scalars.both(scalars.apply("eq", scalars.scalar(gap), zero), inside)
        chosen = self.element(part, _with(at, axis, position), scalars.both(guard, inside))
        return scalars.apply("select", inside, chosen, otherwise)

    def _concatenated(self, op: ConcatOp, at: Coordinates, guard: Guard) -> SSAValue:
        result = self.scalars.constant(0, op.dtype.computed)
        start: Dim = 0
        for piece in op.pieces:
            result = self._window(piece, op.axis, start, 1, at, guard, result)
            start += shape_of(piece)[op.axis]
        return result

    def _gathered(self, op: GatherOp, at: Coordinates, guard: Guard) -> SSAValue:
        scalars, rank = self.scalars, len(shape_of(op.indices[0]))
        positions = self.selected(op, op.source, at[op.axis : op.axis + rank], guard)
        result = self.element(op.source, _with(at, op.axis, *positions, count=rank), guard)
        for position in map(scalars.scalar, positions):
            if isinstance(position.owner, CheckIndexOp) and not feeds(position, result):
                # The source is the same everywhere, but a bad index must still be an error.
                valid = scalars.apply("ge", position, scalars.constant(0))
                zero = scalars.constant(0, dtype_of(result))
                result = scalars.apply("select", valid, result, zero)
        return result

    def _scattered_once(self, op: ScatterOp, at: Coordinates, guard: Guard) -> SSAValue:
        scalars, count = self.scalars, len(op.indices)
        rows = at[op.axis : op.axis + op.row_rank]
        entry = (*rows, *[Linear()] * (len(shape_of(op.indices[0])) - len(rows)))
        selected = self.selected(op, op.base, entry, guard if rows else None, skip=len(rows))
        hit: Guard = None
        for here, there in zip(at[op.axis + len(rows) :], selected, strict=False):
            hit = scalars.both(
                hit, scalars.apply("eq", scalars.scalar(here), scalars.scalar(there))
            )
        assert hit is not None
        base = self.element(op.base, at, guard)
        update = self.element(op.updates, _with(at, op.axis, *entry, count=count), guard)
        if op.kind != "last":
            update = scalars.rounded(scalars.apply(COMBINERS[op.kind], base, update), op.dtype)
        return scalars.apply("select", hit, update, base)


def feeds(scalar: SSAValue, result: SSAValue) -> bool:
    pending, seen = [scalar], {scalar}
    while pending:
        for use in pending.pop().uses:
            fresh = set(use.operation.results) - seen
            seen |= fresh
            pending += fresh
    return result in seen
