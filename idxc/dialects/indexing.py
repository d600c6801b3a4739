"""Gather, scatter, and the plans that turn a scatter into a segmented reduction.

An index must lie in `[0, size)`, or in `[-size, size)` under `wrap`. Any other fails the call
with an error that names `origin`, or else the op.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    var_operand_def,
)

from idxc.dialects.base import Equate, PureOp
from idxc.dialects.dtypes import BOOL, I64
from idxc.dialects.elementwise import IotaOp
from idxc.dialects.fields import (
    Choice,
    Extent,
    Flag,
    Int,
    Text,
)
from idxc.dialects.shapes import replaced
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import dtype_of, plan_type_of, shape_of

REDUCTIONS = ("add", "mul", "max", "min", "last")
# Starts the name of a plan's count of segments, where it has one for each distinct id.
OCCUPIED = "_distinct"


class CheckedOp(PureOp):
    """The base of ops that can meet a bad index."""

    origin = Text(default="")

    @property
    def label(self) -> str:
        """What a run-time error calls this op."""
        return self.origin or self.name

    def require_index(self, number: int, index: SSAValue) -> None:
        dtype = dtype_of(index)
        self.require(dtype.is_integer, number, f"an index must be an integer, not {dtype}")


class IndexedOp(CheckedOp):
    """The base of gather and scatter: `indices` select from as many axes, starting at `axis`.

    Under `ordered` neither its sums nor those of its derivatives may change from run to run.

    C1: there is an index. C2: indices are integers. C3: of one shape. C4: the axes exist.
    """

    axis = Int()
    wrap = Flag()
    ordered = Flag()

    @property
    def manner(self) -> tuple[bool, str, bool]:
        """What an op that is made from this one inherits, as the builder takes it."""
        return self.wrap, self.origin, self.ordered

    @property
    def indices(self) -> Sequence[SSAValue]:
        raise NotImplementedError

    def selected_shape(self, equate: Equate, table: SSAValue) -> tuple[Dim, ...]:
        """The shape of `table[..., indices, ...]`."""
        self.require(self.indices, 1, "needs at least one index")
        entries, whole = shape_of(self.indices[0]), shape_of(table)
        for number, index in enumerate(self.indices):
            self.require_index(2, index)
            self.require_shape(equate, 3, f"index {number}", shape_of(index), entries)
        self.require_axes(4, range(self.axis, self.axis + len(self.indices)), len(whole))
        return replaced(whole, self.axis, *entries, count=len(self.indices))


@irdl_op_definition
class GatherOp(IndexedOp):
    """`result[o, e, f] = source[o, indices[e], f]`, where o, e and f each stand for any axes.

    The gradients of a source's `joined` gathers are one scatter.

    C5: the result's shape. C6: one element type.
    """

    name = "idx.gather"
    SYNTAX: ClassVar[str] = "$source [ $indices ] axis $axis ?wrap ?ordered ?origin ?joined"
    source = operand_def()
    indices = var_operand_def()
    joined = Flag()

    def check(self, equate: Equate) -> None:
        wanted = self.selected_shape(equate, self.source)
        self.require_shape(equate, 5, "the result", self.shape, wanted)
        self.require_dtype(6, self.source, self.result)


class ScatterOp(IndexedOp):
    """`base`, with each `updates[o, e, f]` combined into element `[o, indices[e], f]`.

    C5: the shape of `updates`. C6: the result has the shape of `base`. C7: one element type, which
    only `scatter_set` allows to be i1.
    """

    SYNTAX: ClassVar[str] = "$base [ $indices ] , $updates axis $axis ?wrap ?ordered ?origin"
    base = operand_def()
    updates = operand_def()
    indices = var_operand_def()
    KIND: ClassVar[str]

    @property
    def kind(self) -> str:
        return self.KIND

    def check(self, equate: Equate) -> None:
        self.require_shape(equate, 6, "the result", self.shape, shape_of(self.base))
        wanted = self.selected_shape(equate, self.base)
        self.require_shape(equate, 5, "the updates", shape_of(self.updates), wanted)
        self.require_dtype(7, self.base, self.updates, self.result)
        self.require(self.dtype != BOOL or self.kind == "last", 7, "is not defined on i1")

    @property
    def row_rank(self) -> int:
        """How many indices, from the first, only count along their own axis, as in
        `x[arange(B)[:, None], i]`. Each row of entries then stays within one row of the result.
        """
        entries = shape_of(self.indices[0])
        for axis, index in enumerate(self.indices[:-1]):
            counts = isinstance(iota := index.owner, IotaOp) and iota.axis == axis
            if not (counts and dtype_of(index) == I64):
                return axis
            if entries[axis] != self.shape[self.axis + axis]:
                return axis
        return len(self.indices) - 1

    @property
    def has_one_entry(self) -> bool:
        """With one in each row nothing can collide, so neither a plan nor an atomic is needed."""
        return product(shape_of(self.indices[0])[self.row_rank :]) == 1


@irdl_op_definition
class ScatterAddOp(ScatterOp):
    name = "idx.scatter_add"
    KIND: ClassVar[str] = "add"


@irdl_op_definition
class ScatterMulOp(ScatterOp):
    name = "idx.scatter_mul"
    KIND: ClassVar[str] = "mul"


@irdl_op_definition
class ScatterMaxOp(ScatterOp):
    name = "idx.scatter_max"
    KIND: ClassVar[str] = "max"


@irdl_op_definition
class ScatterMinOp(ScatterOp):
    name = "idx.scatter_min"
    KIND: ClassVar[str] = "min"


@irdl_op_definition
class ScatterSetOp(ScatterOp):
    """Overwrites; of entries with equal indices the last wins."""

    name = "idx.scatter_set"
    KIND: ClassVar[str] = "last"


SCATTERS: dict[str, type[ScatterOp]] = {
    op.KIND: op for op in (ScatterAddOp, ScatterMulOp, ScatterMaxOp, ScatterMinOp, ScatterSetOp)
}


@irdl_op_definition
class CheckIndexOp(CheckedOp):
    """The index as an i64 in `[0, bound)`. Where `guard` is false it is 0, and is not tested.

    C1: the index is an integer. C2: equal shapes. C3: the result is i64. C4: the guard is i1.
    """

    name = "idx.check_index"
    SYNTAX: ClassVar[str] = "$index below $bound ?wrap ?if:guard ?origin"
    ON_SCALARS: ClassVar[bool] = True
    index = operand_def()
    guard = opt_operand_def()
    bound = Extent()
    wrap = Flag()

    def check(self, equate: Equate) -> None:
        self.require_index(1, self.index)
        self.require_shape(equate, 2, "the result", self.shape, shape_of(self.index))
        self.require(self.dtype == I64, 3, f"the result must be i64, not {self.dtype}")
        if self.guard is not None:
            self.require_shape(equate, 2, "the guard", shape_of(self.guard), self.shape)
            self.require(dtype_of(self.guard) == BOOL, 4, "the guard must be i1")


@irdl_op_definition
class CheckDivisorOp(CheckedOp):
    """The divisor. On the CPU a zero fails the call.

    C1: it is an integer. C2: the result has its shape and type.
    """

    name = "idx.check_divisor"
    SYNTAX: ClassVar[str] = "$divisor ?origin"
    divisor = operand_def()

    def check(self, equate: Equate) -> None:
        dtype = dtype_of(self.divisor)
        self.require(dtype.is_integer, 1, f"the divisor must be an integer, not {dtype}")
        self.require_shape(equate, 2, "the result", self.shape, shape_of(self.divisor))
        self.require_dtype(2, self.divisor, self.result)


@irdl_op_definition
class SegmentIdsOp(CheckedOp):
    """`result[e] = s` for `offsets[s] <= e < offsets[s + 1]`: a sorted index.

    The offsets must start at 0, never decrease, and end at the result's length.
    C1: they are integers. C2: both tensors have rank 1. C3: the result is i64.
    """

    name = "idx.segment_ids"
    SYNTAX: ClassVar[str] = "$offsets ?origin"
    offsets = operand_def()

    def check(self, equate: Equate) -> None:
        self.require_index(1, self.offsets)
        are_vectors = len(shape_of(self.offsets)) == len(self.shape) == 1
        self.require(are_vectors, 2, "the offsets and the result must have rank 1")
        self.require(self.dtype == I64, 3, f"the result must be i64, not {self.dtype}")


@irdl_op_definition
class PlanOp(CheckedOp):
    """Sorts the entries of an index, taken in row-major order, by their segment.

    Under `cached` the runtime keeps the plan for later calls. It may also keep, in its own order,
    the tensors that it is `carrying`. C1: the index is an integer. C2: the plan has as many entries
    as the index, and as each of those tensors.
    """

    name = "idx.plan"
    SYNTAX: ClassVar[str] = "$index ?wrap ?cached ?origin ?carrying:payload"
    index = operand_def()
    payload = var_operand_def()
    wrap = Flag()
    cached = Flag()

    def elements(self) -> Sequence[SSAValue]:
        return self.operands

    def check(self, equate: Equate) -> None:
        self.require_index(1, self.index)
        planned = plan_type_of(self.result).entries
        for count in (product(shape_of(operand)) for operand in self.operands):
            self.require(equate(planned, count), 2, f"the index has {count} entries, not {planned}")


@irdl_op_definition
class SegmentReduceOp(PureOp):
    """A scatter along `axis` by the plan's index, computed segment by segment.

    `of` may name that index, which lets a kernel put the segment's number for a gather by it.

    C1: the axis exists, and has the plan's segments. C2: in its place `updates` has axes that hold
    the plan's entries. C3: the result has the shape of `base`. C4: one element type, which only
    `last` allows to be i1. C5: the index is an integer, with the shape of the entries.
    """

    name = "idx.segment_reduce"
    SYNTAX: ClassVar[str] = "$kind $base [ $plan ] , $updates axis $axis ?of:index"
    base = operand_def()
    updates = operand_def()
    plan = operand_def()
    index = opt_operand_def()
    kind = Choice(*REDUCTIONS)
    axis = Int()

    def elements(self) -> Sequence[SSAValue]:
        return (self.base, self.updates, self.result)

    @property
    def entry_shape(self) -> tuple[Dim, ...]:
        updates = shape_of(self.updates)
        return updates[self.axis : self.axis + len(updates) - len(self.shape) + 1]

    def check(self, equate: Equate) -> None:
        plan, base = plan_type_of(self.plan), shape_of(self.base)
        self.require_shape(equate, 3, "the result", self.shape, base)
        self.require_axes(1, [self.axis], len(base))
        self.require_shape(equate, 1, "the base", base, replaced(base, self.axis, plan.segments))
        wanted = replaced(base, self.axis, *self.entry_shape)
        self.require_shape(equate, 2, "the updates", shape_of(self.updates), wanted)
        count = product(self.entry_shape)
        complaint = f"the plan has {plan.entries} entries, but the updates have {count}"
        self.require(equate(count, plan.entries), 2, complaint)
        self.require_dtype(4, self.base, self.updates, self.result)
        self.require(self.dtype != BOOL or self.kind == "last", 4, "is not defined on i1")
        if self.index is not None:
            self.require(dtype_of(self.index).is_integer, 5, "the index must be an integer")
            self.require_shape(equate, 5, "the index", shape_of(self.index), self.entry_shape)
