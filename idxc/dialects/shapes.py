"""Ops that rearrange a tensor's elements, and dense reductions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    var_operand_def,
)

from idxc.dialects.base import Equate, IdxOp, PureOp
from idxc.dialects.dtypes import BOOL
from idxc.dialects.fields import Extent, Int, Ints, Text
from idxc.dialects.sizes import Dim, format_shape, is_never_negative, product, total
from idxc.dialects.types import SizeType, dtype_of, shape_of


def without(shape: Sequence[Dim], axes: Sequence[int]) -> tuple[Dim, ...]:
    return tuple(dim for axis, dim in enumerate(shape) if axis not in axes)


def replaced(shape: Sequence[Dim], axis: int, *dims: Dim, count: int = 1) -> tuple[Dim, ...]:
    """`shape` with `dims` in place of the `count` axes that start at `axis`."""
    return (*shape[:axis], *dims, *shape[axis + count :])


class ViewOp(PureOp):
    """An op that needs no kernel: other strides on the same memory give its result."""

    source = operand_def()


@irdl_op_definition
class PermuteOp(ViewOp):
    """Result axis k is source axis `order[k]`.

    C1: `order` holds each axis once. C2: the result's shape. C3: one element type.
    """

    name = "idx.permute"
    SYNTAX: ClassVar[str] = "$source order $order"
    order = Ints()

    def check(self, equate: Equate) -> None:
        source = shape_of(self.source)
        is_permutation = sorted(self.order) == list(range(len(source)))
        self.require(is_permutation, 1, f"the order must hold each of {len(source)} axes once")
        self.require_shape(equate, 2, "the result", self.shape, [source[a] for a in self.order])
        self.require_dtype(3, self.source, self.result)


@irdl_op_definition
class ReshapeOp(ViewOp):
    """The same elements in row-major order. C1: equal element counts. C2: one element type."""

    name = "idx.reshape"
    SYNTAX: ClassVar[str] = "$source"

    def check(self, equate: Equate) -> None:
        source = shape_of(self.source)
        complaint = f"{format_shape(source)} and {format_shape(self.shape)} differ in element count"
        self.require(equate(product(self.shape), product(source)), 1, complaint)
        self.require_dtype(2, self.source, self.result)


@irdl_op_definition
class BroadcastOp(ViewOp):
    """Repeats the source along the result's `axes`, which the source lacks.

    C1: the axes exist and increase. C2: the other axes are the source's. C3: one element type.
    """

    name = "idx.broadcast"
    SYNTAX: ClassVar[str] = "$source axes $axes"
    axes = Ints()

    def check(self, equate: Equate) -> None:
        self.require_axes(1, self.axes, len(self.shape))
        kept = without(self.shape, self.axes)
        self.require_shape(equate, 2, "the source", shape_of(self.source), kept)
        self.require_dtype(3, self.source, self.result)


class WindowOp(PureOp):
    """The base of ops on positions `start`, `start + step`, ... of one axis.

    C1: the axis exists. C2: the step is positive. C3: the other axes agree. C4: the window lies
    inside the axis (tested at run time where sizes are dynamic). C5: one element type.
    """

    axis = Int()
    start = Extent()
    step = Int(default=1)

    def whole_and_part(self) -> tuple[SSAValue, SSAValue]:
        raise NotImplementedError

    def margins(self) -> list[Dim]:
        """Sizes that are all at least zero exactly when the window fits."""
        extent, length = (shape_of(value)[self.axis] for value in self.whole_and_part())
        return [self.start, length, extent - (self.start + (length - 1) * self.step + 1)]

    def check(self, equate: Equate) -> None:
        whole, part = map(shape_of, self.whole_and_part())
        self.require_axes(1, [self.axis], min(len(whole), len(part)))
        self.require(self.step > 0, 2, f"the step must be positive, but is {self.step}")
        wanted = replaced(whole, self.axis, part[self.axis])
        self.require_shape(equate, 3, "the window", part, wanted)
        fits = not any(is_never_negative(-margin - 1) for margin in self.margins())
        window = f"{part[self.axis]} positions from {self.start} with step {self.step}"
        self.require(fits, 4, f"{window} do not fit an axis of size {whole[self.axis]}")
        self.require_dtype(5, *self.operands, self.result)


@irdl_op_definition
class SliceOp(WindowOp, ViewOp):
    """A window of the source, as long as the result's type says."""

    name = "idx.slice"
    SYNTAX: ClassVar[str] = "$source axis $axis start $start ?step"
    source = operand_def()

    def whole_and_part(self) -> tuple[SSAValue, SSAValue]:
        return self.source, self.result


@irdl_op_definition
class UpdateSliceOp(WindowOp):
    """`base` with a window replaced by `update`. C6: the result has the shape of `base`."""

    name = "idx.update_slice"
    SYNTAX: ClassVar[str] = "$base , $update axis $axis start $start ?step"
    base = operand_def()
    update = operand_def()

    def whole_and_part(self) -> tuple[SSAValue, SSAValue]:
        return self.base, self.update

    def check(self, equate: Equate) -> None:
        self.require_shape(equate, 6, "the result", self.shape, shape_of(self.base))
        super().check(equate)


@irdl_op_definition
class ConcatOp(PureOp):
    """Joins the pieces along `axis`.

    C1: there is a piece. C2: the axis exists. C3: the other axes agree. C4: the result's shape.
    C5: one element type.
    """

    name = "idx.concat"
    SYNTAX: ClassVar[str] = "$pieces axis $axis"
    pieces = var_operand_def()
    axis = Int()

    def check(self, equate: Equate) -> None:
        self.require(self.pieces, 1, "needs at least one piece")
        shapes, axis = [shape_of(piece) for piece in self.pieces], self.axis
        self.require_axes(2, [axis], min(map(len, shapes)))
        for number, shape in enumerate(shapes):
            wanted = replaced(shapes[0], axis, shape[axis])
            self.require_shape(equate, 3, f"piece {number}", shape, wanted)
        joined = replaced(shapes[0], axis, total(shape[axis] for shape in shapes))
        self.require_shape(equate, 4, "the result", self.shape, joined)
        self.require_dtype(5, *self.pieces, self.result)


class DenseReduceOp(PureOp):
    """Reduces away `axes`. Over no elements the result is the reduction's identity.

    C1: the axes exist and increase. C2: the result's shape. C3: one element type, not i1.
    """

    SYNTAX: ClassVar[str] = "$source axes $axes"
    source = operand_def()
    axes = Ints()
    KIND: ClassVar[str]

    @property
    def kind(self) -> str:
        return self.KIND

    def check(self, equate: Equate) -> None:
        source = shape_of(self.source)
        self.require_axes(1, self.axes, len(source))
        self.require_shape(equate, 2, "the result", self.shape, without(source, self.axes))
        self.require_dtype(3, self.source, self.result)
        self.require(dtype_of(self.source) != BOOL, 3, "is not defined on i1")


@irdl_op_definition
class SumOp(DenseReduceOp):
    name = "idx.sum"
    KIND: ClassVar[str] = "add"


@irdl_op_definition
class ProdOp(DenseReduceOp):
    name = "idx.prod"
    KIND: ClassVar[str] = "mul"


@irdl_op_definition
class MaxOp(DenseReduceOp):
    name = "idx.max"
    KIND: ClassVar[str] = "max"


@irdl_op_definition
class MinOp(DenseReduceOp):
    name = "idx.min"
    KIND: ClassVar[str] = "min"


DENSE_REDUCTIONS: dict[str, type[DenseReduceOp]] = {
    op.KIND: op for op in (SumOp, ProdOp, MaxOp, MinOp)
}


@irdl_op_definition
class SizeOp(PureOp):
    """The size that its type names, as a value that a function can return. C1: the type."""

    name = "idx.size"

    def elements(self) -> Sequence[SSAValue]:
        return ()

    def check(self, equate: Equate) -> None:
        self.require(isinstance(self.result.type, SizeType), 1, "the result must be an !idx.size")


@irdl_op_definition
class RequireOp(IdxOp):
    """Fails the call with `message` unless `margin` is at least zero."""

    name = "idx.require"
    SYNTAX: ClassVar[str] = "$margin else $message"
    margin = Extent()
    message = Text()
