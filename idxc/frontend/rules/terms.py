"""The importer's tensors, which remember the axes that they only repeat along.

Torch's `expand` and broadcasting stay symbolic until an op needs the elements. So every op is
emitted at the smallest shape that holds its values, and an expanded index is seen to be a row
index however it was written.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import BOOL, I64, U8, DType
from idxc.dialects.elementwise import ConstantOp, ExtentOp, IotaOp
from idxc.dialects.shapes import ReshapeOp, replaced, without
from idxc.dialects.sizes import Dim, Shape, Size, exact_quotient, format_shape, product, total
from idxc.dialects.types import dtype_of, shape_of
from idxc.errors import ArgumentError

Operand: TypeAlias = "Term | float | Size"

# What arithmetic means on i1.
_LOGICAL = {"add": "or", "mul": "and", "maximum": "or", "minimum": "and"}
BOOL_REDUCTIONS = {"add": "max", "mul": "min", "max": "max", "min": "min"}


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor of `shape` that varies only along `axes`; `core` has exactly those axes.

    The axes increase, and none of them has size 1.
    """

    builder: Builder
    core: SSAValue
    axes: tuple[int, ...]
    shape: Shape
    spacing: Dim | None = None  # known where the term is 0, spacing, 2 * spacing, ...

    @staticmethod
    def of(builder: Builder, value: SSAValue) -> Term:
        return Term.placed(builder, value, range(len(shape_of(value))), shape_of(value))

    @staticmethod
    def placed(
        builder: Builder, value: SSAValue, axes: Iterable[int], shape: Sequence[Dim]
    ) -> Term:
        """The term whose axis `axes[k]` is axis k of `value`."""
        kept = [axis for axis in axes if shape[axis] != 1]
        value = _reshaped(builder, value, [shape[axis] for axis in kept])
        order = sorted(range(len(kept)), key=kept.__getitem__)
        return Term(builder, builder.permute(value, order), tuple(sorted(kept)), tuple(shape))

    @staticmethod
    def full(builder: Builder, value: Operand, shape: Sequence[Dim], dtype: DType) -> Term:
        if isinstance(value, Term):
            return value.to(dtype).expand(shape)
        if isinstance(value, Size) and (dtype == BOOL or dtype.is_half):
            return Term.full(builder, value, shape, I64).to(dtype)
        if dtype == BOOL:
            value = bool(value)
        elif dtype.is_integer and not isinstance(value, Size):
            value = (int(value) - int(dtype.lowest)) % 256**dtype.itemsize + int(dtype.lowest)
        return Term(builder, builder.constant(value, (), dtype), (), tuple(shape))

    @staticmethod
    def iota(builder: Builder, shape: Sequence[Dim], axis: int) -> Term:
        if shape[axis] == 1:
            return Term.full(builder, 0, shape, I64)
        return Term(builder, builder.iota([shape[axis]], 0), (axis,), tuple(shape))

    @property
    def dtype(self) -> DType:
        return dtype_of(self.core)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def constant(self) -> float | None:
        """The value of every element, where that is known."""
        return self.core.owner.value if isinstance(self.core.owner, ConstantOp) else None

    def filled(self, value: Operand, dtype: DType | None = None) -> Term:
        return Term.full(self.builder, value, self.shape, dtype or self.dtype)

    def over(self, axes: Sequence[int]) -> SSAValue:
        """The elements along `axes`, in that order. They include all that it varies along."""
        shape, maker = [self.shape[axis] for axis in axes], self.core.owner
        if tuple(axes) == self.axes:
            return self.core
        if isinstance(maker, ConstantOp | ExtentOp):
            value = maker.value if isinstance(maker, ConstantOp) else maker.size
            return self.builder.constant(value, shape, self.dtype)
        if isinstance(maker, IotaOp) and len(self.axes) == 1:
            return self.builder.iota(shape, list(axes).index(self.axes[0]), self.dtype)
        order = [self.axes.index(axis) for axis in axes if axis in self.axes]
        long = [axis for axis in axes if self.shape[axis] != 1]
        repeated = self.builder.broadcast(
            self.builder.permute(self.core, order),
            [self.shape[axis] for axis in long],
            [position for position, axis in enumerate(long) if axis not in self.axes],
        )
        return _reshaped(self.builder, repeated, shape)

    def dense(self) -> SSAValue:
        return self.over(range(self.rank))

    def _with(self, core: SSAValue, axes: Iterable[int], shape: Sequence[Dim]) -> Term:
        return Term.placed(self.builder, core, axes, shape)

    # --- views ---

    def expand(self, shape: Sequence[Dim]) -> Term:
        """Broadcast as NumPy does. Sizes that only torch can prove equal are tested at run time."""
        if tuple(shape) == self.shape:
            return self
        lead, core = len(shape) - self.rank, self.core
        complaint = f"cannot broadcast {format_shape(self.shape)} to {format_shape(shape)}"
        if lead < 0:
            raise ArgumentError(complaint)
        for axis, (have, want) in enumerate(zip(self.shape, shape[lead:], strict=True)):
            if have in (1, want):
                continue
            if isinstance(have - want, int):
                raise ArgumentError(complaint)
            self.builder.require(have - want, complaint)
            self.builder.require(want - have, complaint)
            if axis in self.axes:
                core = self.builder.slice(core, self.axes.index(axis), 0, want)
        return self._with(core, [lead + axis for axis in self.axes], shape)

    def permute(self, order: Sequence[int]) -> Term:
        axes = [list(order).index(axis) for axis in self.axes]
        return self._with(self.core, axes, [self.shape[axis] for axis in order])

    def moved(self, axis: int, position: int) -> Term:
        order = [other for other in range(self.rank) if other != axis]
        order.insert(position, axis)
        return self.permute(order)

    def unsqueeze(self, axis: int) -> Term:
        axes = tuple(a + (a >= axis) for a in self.axes)
        return Term(self.builder, self.core, axes, replaced(self.shape, axis, 1, count=0))

    def reshape(self, shape: Sequence[Dim]) -> Term:
        if tuple(shape) == self.shape:
            return self
        if 0 in shape:
            return Term.full(self.builder, 0, shape, self.dtype)
        if product(shape) != product(self.shape):
            return self.flatten().expand([product(shape)]).reshape(shape)
        groups = [
            (old, new)
            for old, new in _reshape_groups(self.shape, shape)
            if any(axis in self.axes for axis in old)
        ]
        source = self.over([axis for old, _ in groups for axis in old])
        return self._with(source, [axis for _, new in groups for axis in new], shape)

    def flatten(self) -> Term:
        return self.reshape([product(self.shape)])

    def slice(self, axis: int, start: Dim, length: Dim, step: int = 1) -> Term:
        shape = replaced(self.shape, axis, length)
        if length == 0:
            return Term.full(self.builder, 0, shape, self.dtype)
        if axis not in self.axes:
            return replace(self, shape=shape, spacing=None)
        window = self.builder.slice(self.core, self.axes.index(axis), start, length, step)
        return self._with(window, self.axes, shape)

    def at(self, axis: int, position: Dim) -> Term:
        return self.slice(axis, position, 1).reshape(without(self.shape, [axis]))

    def updated(self, update: Term, axis: int, start: Dim, step: int = 1) -> Term:
        """This term with a window replaced."""
        length = update.shape[axis]
        if length == 0:
            return self
        update = update.to(self.dtype).expand(replaced(self.shape, axis, length))
        if length == self.shape[axis]:
            return update
        axes = sorted({axis, *self.axes, *update.axes})
        pieces = self.over(axes), update.over(axes)
        value = self.builder.update_slice(*pieces, axes.index(axis), start, step)
        return self._with(value, axes, self.shape)

    # --- arithmetic ---

    def to(self, dtype: DType) -> Term:
        if dtype == self.dtype:
            return self
        if self.constant in (0, 1) and str(self.constant) != "-0.0":
            return self.filled(self.constant or 0, dtype)
        spacing = self.spacing if dtype.is_integer else None
        return replace(self, core=self.builder.cast(self.core, dtype), spacing=spacing)

    def widened(self) -> Term:
        """In the type that arithmetic is done in."""
        return self.to(self.dtype.computed)

    def detached(self) -> Term:
        is_constant = not self.dtype.is_float or self.constant is not None
        return self if is_constant else apply("stop_gradient", self)

    def cumsum(self, axis: int) -> Term:
        if self.shape[axis] == 1:
            return self
        axes = sorted({*self.axes, axis})
        sums = self.builder.cumsum(self.over(axes), axes.index(axis))
        return Term.placed(self.builder, sums, axes, self.shape)

    def reduce(self, kind: str, axes: Iterable[int], keep: bool = False) -> Term:
        """`kind` is add, mul, max or min. With `keep` the axes stay, with size 1."""
        axes = sorted(axes)
        if self.dtype == BOOL:
            counted = self.to(U8).reduce(BOOL_REDUCTIONS[kind], axes, keep)
            return counted.to(BOOL)
        present = sorted({*self.axes, *(axis for axis in axes if self.shape[axis] != 1)})
        positions = [present.index(axis) for axis in axes if axis in present]
        result = self._with(
            self.builder.reduce(kind, self.over(present), positions),
            [axis for axis in present if axis not in axes],
            [1 if axis in axes else dim for axis, dim in enumerate(self.shape)],
        )
        return result if keep else result.reshape(without(self.shape, axes))

    def __add__(self, other: Operand) -> Term:
        return apply("add", self, other)

    def __radd__(self, other: Operand) -> Term:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Term:
        return apply("sub", self, other)

    def __rsub__(self, other: Operand) -> Term:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Term:
        factor = other.constant if isinstance(other, Term) and not other.shape else other
        return self if factor == 1 else apply("mul", self, other)

    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Term:
        return apply("div", self, other)

    def __rtruediv__(self, other: Operand) -> Term:
        return apply("div", other, self)

    def __neg__(self) -> Term:
        return apply("neg", self)

    def __and__(self, other: Operand) -> Term:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Term:
        return apply("or", self, other)

    def __invert__(self) -> Term:
        return apply("not", self)

    def __lt__(self, other: Operand) -> Term:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Term:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Term:
        return apply("gt", self, other)

    def __ge__(self, other: Operand) -> Term:
        return apply("ge", self, other)

    def equals(self, other: Operand) -> Term:
        return apply("eq", self, other)

    def differs(self, other: Operand) -> Term:
        return apply("ne", self, other)

    def is_nan(self) -> Term:
        return self.differs(self)


def apply(function: str, *operands: Operand) -> Term:
    """An elementwise op, with broadcasting. A number takes the type of the last term."""
    like = next(operand for operand in reversed(operands) if isinstance(operand, Term))
    shape = common_shape(operand for operand in operands if isinstance(operand, Term))
    terms = [
        o.expand(shape) if isinstance(o, Term) else Term.full(like.builder, o, shape, like.dtype)
        for o in operands
    ]
    if like.dtype == BOOL:
        function = _LOGICAL.get(function, function)
    axes = sorted({axis for term in terms for axis in term.axes})
    value = like.builder.apply(function, *(term.over(axes) for term in terms))
    return Term(like.builder, value, tuple(axes), shape)


def where(condition: Term, chosen: Operand, otherwise: Operand) -> Term:
    """At least one of the two alternatives must be a term."""
    return apply("select", condition, chosen, otherwise)


def concat(pieces: Sequence[Term], axis: int) -> Term:
    first = pieces[0]
    pieces = [
        piece.expand(replaced(first.shape, axis, piece.shape[axis]))
        for piece in pieces
        if piece.shape[axis] != 0
    ]
    if len(pieces) < 2:
        return pieces[0] if pieces else first
    axes = sorted({axis, *(a for piece in pieces for a in piece.axes)})
    value = first.builder.concat([piece.over(axes) for piece in pieces], axes.index(axis))
    shape = replaced(first.shape, axis, total(piece.shape[axis] for piece in pieces))
    return Term.placed(first.builder, value, axes, shape)


def with_slopes(value: Term, *slopes: tuple[Term, Operand]) -> Term:
    """`value`, whose derivative by each term is the slope beside it, and by all else 0."""
    value = value.detached()
    for x, slope in slopes:
        value = apply("with_slope", value, x, slope) if value.dtype.is_float else value
    return value


def with_gradient_of(value: Term, carrier: Term, scale: Operand = 1) -> Term:
    """`value`, whose derivative is `scale` times that of `carrier`."""
    return with_slopes(value, (carrier, scale))


def common_shape(terms: Iterable[Term]) -> Shape:
    shapes = [term.shape for term in terms]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    return tuple(next((d for d in dims if d != 1), 1) for dims in zip(*padded, strict=True))


def _reshaped(builder: Builder, value: SSAValue, shape: Sequence[Dim]) -> SSAValue:
    if tuple(shape) != shape_of(value) and isinstance(value.owner, ReshapeOp):
        value = value.owner.source
    return builder.reshape(value, shape)


def _reshape_groups(old: Shape, new: Sequence[Dim]) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold the same elements, leaving out those of size 1."""
    lefts = [axis for axis, dim in enumerate(old) if dim != 1]
    rights = [axis for axis, dim in enumerate(new) if dim != 1]
    groups = []
    while lefts and rights:
        left, right = [lefts.pop(0)], [rights.pop(0)]
        while (a := product(old[i] for i in left)) != (b := product(new[i] for i in right)):
            if lefts and (not rights or exact_quotient(a, b) is None):
                left.append(lefts.pop(0))
            else:
                right.append(rights.pop(0))
        groups.append((left, right))
    return groups
