"""The schedule level, `sched`: loops, tiles, accumulators and partial results.

A `sched.kernel` has the axes of the `idx.fused` op that it came from, and no sizes but its widths.
Its stages run one after another. In a stage, each axis has a range, which tiles, pieces,
segments and chunks narrow, and a position once a loop has fixed it. An array has a cell for each
position of those of its axes that were not yet fixed where it was made, and is read and written at
the current positions.

An op's choices follow `with`. They tell a target how to spend its threads, registers and caches,
and the interpreter ignores them. A comment names the targets that read each one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, ClassVar, Self

from xdsl.dialects.builtin import DYNAMIC_INDEX, MemRefType, i64
from xdsl.ir import (
    Attribute,
    Block,
    Operation,
    ParametrizedAttribute,
    Region,
    SSAValue,
    TypeAttribute,
)
from xdsl.irdl import (
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    opt_operand_def,
    opt_region_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.base import Equate, IdxOp
from idxc.dialects.choices import Count, Counts, OpWithChoices, PowerOfTwo, Switch
from idxc.dialects.dtypes import BOOL, I64, DType
from idxc.dialects.fields import Choice, Flag, Int, Ints, Symbol, Texts, parse_operand
from idxc.dialects.indexing import REDUCTIONS
from idxc.dialects.kernels import ROLES, only_block
from idxc.dialects.types import dtype_of, scalar_type

Axes = frozenset[int]


@irdl_attr_definition
class ArrayType(ParametrizedAttribute, TypeAttribute):
    """An accumulator, or other memory that is local to a thread."""

    name = "sched.array"
    element: Attribute


def buffer_type(dtype: DType, rank: int) -> Attribute:
    return MemRefType(scalar_type(dtype), [DYNAMIC_INDEX] * rank)


def element_of(value: SSAValue) -> DType:
    """Of a scalar, an array or a buffer."""
    kind = value.type
    if isinstance(kind, MemRefType):
        return dtype_of(kind.element_type)
    return dtype_of(kind.element if isinstance(kind, ArrayType) else kind)


def rank_of(buffer: SSAValue) -> int:
    assert isinstance(buffer.type, MemRefType)
    return buffer.type.get_num_dims()


class SchedOp(OpWithChoices):
    """The base of the ops inside a kernel. C1: it stands in one, and its axes are the kernel's."""

    ON_TENSORS: ClassVar[bool] = False
    ON_SCALARS: ClassVar[bool] = True

    @property
    def kernel(self) -> KernelOp:
        parent = self.parent_op()
        while isinstance(parent, SchedOp):
            parent = parent.parent_op()
        self.require(isinstance(parent, KernelOp), 1, "must stand in a sched.kernel")
        assert isinstance(parent, KernelOp)
        return parent

    def elements(self) -> Sequence[SSAValue]:
        return ()

    def check(self, equate: Equate) -> None:
        rank = len(self.kernel.roles)
        for axis in getattr(self, "axes", ()):
            self.require(0 <= axis < rank, 1, f"the kernel has no axis {axis}")


class ScopeOp(SchedOp):
    """The base of ops with a body. C2: the body takes a position for each of `axes`."""

    HOLDS_SCALARS: ClassVar[bool] = True
    region = region_def("single_block")
    traits = traits_def(NoTerminator())

    @classmethod
    def around(cls, body: Block, result_type: Attribute | None = None, **values: Any) -> Self:
        operands, properties = cls.arrange(values)
        results = [] if result_type is None else [result_type]
        return cls.create(
            operands=operands, properties=properties, result_types=results, regions=[Region(body)]
        )

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def positions(self) -> dict[int, SSAValue]:
        return dict(zip(getattr(self, "axes", ()), self.body.args, strict=True))

    @property
    def fixes(self) -> Axes:
        """The axes that have a position in its body, thanks to it."""
        return Axes(getattr(self, "axes", ()))

    def check(self, equate: Equate) -> None:
        super().check(equate)
        count = len(getattr(self, "axes", ()))
        self.require(len(self.body.args) == count, 2, f"needs {count} positions")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def parse_position() -> Parser.Argument:
            return parser.parse_argument(expect_type=False).resolve(i64)

        positions = parser.parse_optional_comma_separated_list(
            parser.Delimiter.PAREN, parse_position
        )
        values = cls.parse_fields(parser)
        result_type = parser.parse_type() if parser.parse_optional_punctuation(":") else None
        op = cls.around(_parse_body(parser, positions), result_type, **values)
        if parser.parse_optional_keyword("else"):
            op.add_region(Region(_parse_body(parser, None)))
        return op

    def print(self, printer: Printer) -> None:
        if self.body.args:
            printer.print_string(" ")
            with printer.in_parens():
                printer.print_list(self.body.args, printer.print_ssa_value)
        super().print(printer)
        for number, region in enumerate(self.regions):
            printer.print_string(" else " if number else " ")
            printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def _parse_body(parser: Parser, arguments: Sequence[Parser.Argument] | None) -> Block:
    return only_block(parser, parser.parse_region(arguments or ()))


# ---- Loops ----


@irdl_op_definition
class StageOp(ScopeOp):
    """One pass of all the threads. A `fix_up` stage finishes what the stage before it has saved.

    A stage with `when` gives the same results as all those without, more quickly, and takes their
    place in the calls that it suits. Each of the `padded` axes has one position even if it is
    empty, and accesses that vary along it are then skipped. C3: it stands directly in a kernel.
    """

    name = "sched.stage"
    SYNTAX: ClassVar[str] = "$kind ?when ?padded"
    kind = Choice("main", "fix_up")
    when = Choice("always", "short", "unsorted", "bundled", default="always")
    padded = Ints(default=())
    features = Counts()  # C: the axes that a thread loops over in a row, outermost first
    cost = Count(1)  # C: roughly the instructions for `step` features, by which threads share work
    step = Count(1)
    grain = Count()  # C: the fewest rows that are worth a task
    chunk = Count(most=1 << 15)  # C: with no sched.chunks, the entries that are summed at a time
    least_entries = Count()  # C: a bundled gather suits calls with at least so many entries,
    longest_row = Count()  # and with rows no longer than this
    most_entries = Count()  # C: a `short` stage suits calls with at most so many
    threads = PowerOfTwo(128, most=1024)  # Triton: in a program
    vector = PowerOfTwo(1, most=64)  # HIP: the elements that a thread holds of the axis `along`
    along = Count(-1)

    def check(self, equate: Equate) -> None:
        super().check(equate)
        self.require(isinstance(self.parent_op(), KernelOp), 3, "cannot stand in another stage")


@irdl_op_definition
class ParallelOp(ScopeOp):
    """Shares the positions of `axes` among threads, and with `tile` also the tiles of `along`."""

    name = "sched.parallel"
    SYNTAX: ClassVar[str] = "axes $axes ?tile ?along"
    axes = Ints()
    tile = Int(default=0)
    along = Int(default=-1)
    repeats_last = Switch()  # C: a short tile is filled by repeating its last position
    blocks = Counts(powers_of_two=True)  # Triton: the block of each feature axis but the last
    # Triton: blocks of `rows` x `widths`. A launch takes the last whose `least` width it reaches.
    rows = Counts(powers_of_two=True)
    widths = Counts(powers_of_two=True)
    least = Counts()
    lanes = PowerOfTwo()  # Triton: a row's entries in one step. HIP: the threads in a team.
    spreads_lanes = Switch()  # Triton: lanes are threads, and not one thread's registers
    team = Counts()  # HIP: those of `axes` that a team shares


@irdl_op_definition
class TilesOp(ScopeOp):
    """Narrows `along` to each of its tiles in turn."""

    name = "sched.tiles"
    SYNTAX: ClassVar[str] = "$tile along $along"
    tile = Int()
    along = Int()


@irdl_op_definition
class PieceOp(ScopeOp):
    """Narrows `along` to the positions from `start` up to `stop`.

    C3: they lie within the axis's width, and there is at least one.
    """

    name = "sched.piece"
    SYNTAX: ClassVar[str] = "$start to $stop along $along"
    start = Int()
    stop = Int()
    along = Int()

    def check(self, equate: Equate) -> None:
        super().check(equate)
        width = dict(enumerate(self.kernel.widths)).get(self.along, 0)
        self.require(0 <= self.start < self.stop <= width, 3, "must lie within its axis's width")


@irdl_op_definition
class ForOp(ScopeOp):
    """Visits the positions of `axes` in order, or under `final` only the last of them.

    Within a segment, the entry axis has that segment's entries. Taken together with the segment
    axis, it has every entry, each with its own segment.
    """

    name = "sched.for"
    SYNTAX: ClassVar[str] = "axes $axes ?final"
    axes = Ints()
    final = Flag()
    vector = Switch()  # C: it is a SIMD loop
    unroll = Count(most=64)  # C
    lanes = PowerOfTwo(most=256)  # C: it steps through an accumulator's lanes. HIP: a team's.
    run = Count(most=256)  # C: the iterations that are summed apart, and then join the total
    repeats_last = Switch()  # C: a short bundle is filled by repeating its last row
    batch = Count(1, most=64)  # HIP: the entries whose loads are in flight together
    strands = Switch()  # HIP: adjacent threads share the entries


@irdl_op_definition
class SegmentsOp(ScopeOp):
    """Shares the plan's segments among threads. With no plan, all the entries are one segment.

    A segment is cut into chunks of `chunk` entries, counted from its start. The last is shorter, or
    under `merged` it is longer. Under `long` only segments of several chunks are visited.
    """

    name = "sched.segments"
    SYNTAX: ClassVar[str] = "axes $axes ?chunk ?merged ?long"
    axes = Ints()
    chunk = Int(default=0)
    merged = Flag()
    long = Flag()
    # Triton, HIP: a launch may choose another length of chunk, within these bounds.
    least_chunk = Count()
    most_chunks = Count()


@irdl_op_definition
class ChunksOp(ScopeOp):
    """Shares the current segment's chunks among threads. An empty segment has one."""

    name = "sched.chunks"


@irdl_op_definition
class InSegmentOp(ScopeOp):
    """In a kernel with no plan, fixes the segment that the current entry belongs to."""

    name = "sched.in_segment"
    SYNTAX: ClassVar[str] = "$segment"
    segment = operand_def(i64)

    @property
    def fixes(self) -> Axes:
        return Axes(self.kernel.axes_of("segment"))


@irdl_op_definition
class IfOp(ScopeOp):
    """Tests whether the current segment or chunk is `empty` or `filled`, whether the chunk is the
    segment's `first` or the `whole` of it, or whether the kernel has `any` entries.
    """

    name = "sched.if"
    SYNTAX: ClassVar[str] = "$condition"
    condition = Choice("empty", "filled", "first", "whole", "any")
    region = region_def("single_block")
    otherwise = opt_region_def("single_block")


# ---- Accumulators and arrays ----


@irdl_op_definition
class ArrayOp(SchedOp):
    """Local memory that varies along `axes`."""

    name = "sched.array"
    SYNTAX: ClassVar[str] = "axes $axes"
    axes = Ints()
    array = result_def(ArrayType)


@irdl_op_definition
class AccumulatorOp(SchedOp):
    """An array whose cells start at the identity of `kind`."""

    name = "sched.accumulator"
    SYNTAX: ClassVar[str] = "$kind axes $axes"
    kind = Choice(*REDUCTIONS)
    axes = Ints()
    lanes = PowerOfTwo(most=256)  # C: a cell is so many, which share its terms until `sched.fold`
    in_registers = Switch()  # C: between one entry and the next
    array = result_def(ArrayType)


def accumulator_of(array: SSAValue) -> AccumulatorOp:
    IdxOp.require(isinstance(array.owner, AccumulatorOp), 2, "needs a sched.accumulator")
    assert isinstance(array.owner, AccumulatorOp)
    return array.owner


@irdl_op_definition
class AccumulateOp(SchedOp):
    """Combines a term into a cell. With `times` the term is a product, which is not rounded.

    C2: the array is an accumulator. C3: of the term's type.
    """

    name = "sched.accumulate"
    SYNTAX: ClassVar[str] = "$array , $term ?times"
    array = operand_def(ArrayType)
    term = operand_def()
    times = opt_operand_def()

    def check(self, equate: Equate) -> None:
        super().check(equate)
        accumulator_of(self.array)
        self.require(len(set(map(element_of, self.operands))) == 1, 3, "element types differ")


class TotalsOp(SchedOp):
    """The base of ops on whole accumulators. C2: they are accumulators."""

    SYNTAX: ClassVar[str] = "$arrays"
    arrays = var_operand_def(ArrayType)

    def check(self, equate: Equate) -> None:
        super().check(equate)
        for array in self.arrays:
            accumulator_of(array)


@irdl_op_definition
class FoldOp(TotalsOp):
    """Combines each cell's lanes, in a fixed tree. It comes after the last term."""

    name = "sched.fold"


@irdl_op_definition
class SaveOp(TotalsOp):
    """Keeps the accumulators as the current chunk's partial results."""

    name = "sched.save"


@irdl_op_definition
class MergeOp(TotalsOp):
    """Combines into the accumulators what each chunk of the current segment has saved."""

    name = "sched.merge"
    lanes = PowerOfTwo(1, most=1024)  # HIP: the threads that share a very long segment


@irdl_op_definition
class ReadOp(SchedOp):
    name = "sched.read"
    SYNTAX: ClassVar[str] = "$array"
    array = operand_def(ArrayType)
    value = result_def()


@irdl_op_definition
class WriteOp(SchedOp):
    name = "sched.write"
    SYNTAX: ClassVar[str] = "$value to $array"
    value = operand_def()
    array = operand_def(ArrayType)


@irdl_op_definition
class AcrossOp(SchedOp):
    """Combines a term over `axes`, which are already fixed, among the threads that hold them."""

    name = "sched.across"
    SYNTAX: ClassVar[str] = "$kind $term ?times axes $axes"
    term = operand_def()
    times = opt_operand_def()
    kind = Choice(*REDUCTIONS)
    axes = Ints()
    value = result_def()


@irdl_op_definition
class TransposeOp(SchedOp):
    """The same cells for the current tile, transposed: rows become lanes, or lanes rows."""

    name = "sched.transpose"
    SYNTAX: ClassVar[str] = "$array"
    array = operand_def(ArrayType)
    transposed = result_def(ArrayType)


@irdl_op_definition
class TableOp(ScopeOp):
    """Copies a run of `length` elements for each position of `axes`, and interleaves the runs.

    The body ends with a `sched.load` of the run's first element, and runs go along `dimension`.
    C3: there is such a load.
    """

    name = "sched.table"
    SYNTAX: ClassVar[str] = "axes $axes of $length along $dimension"
    length = operand_def(i64)
    axes = Ints()
    dimension = Int()
    table = result_def(ArrayType)

    @property
    def first(self) -> LoadOp:
        self.require(isinstance(self.body.last_op, LoadOp), 3, "must end with a sched.load")
        assert isinstance(self.body.last_op, LoadOp)
        return self.body.last_op

    def check(self, equate: Equate) -> None:
        super().check(equate)
        self.require(0 <= self.dimension < rank_of(self.first.buffer), 3, "has no such dimension")


@irdl_op_definition
class LookupOp(SchedOp):
    """The elements of a `sched.table` that an array of checked indices selects, in the tile."""

    name = "sched.lookup"
    SYNTAX: ClassVar[str] = "$table [ $keys ]"
    table = operand_def(ArrayType)
    keys = operand_def(ArrayType)
    found = result_def(ArrayType)


# ---- Scalars and memory ----


@irdl_op_definition
class SizeOp(SchedOp):
    """One of the launch's sizes. The first of them are the extents of the axes. C2: it exists."""

    name = "sched.size"
    SYNTAX: ClassVar[str] = "$number"
    number = Int()
    value = result_def(i64)

    def check(self, equate: Equate) -> None:
        self.require(0 <= self.number < self.kernel.sizes, 2, f"there is no size {self.number}")


@irdl_op_definition
class SegmentSizeOp(SchedOp):
    name = "sched.segment_size"
    value = result_def(i64)


@irdl_op_definition
class CheckOp(SchedOp):
    """As `idx.check_index`. `origin` numbers the launch's name for it."""

    name = "sched.check"
    SYNTAX: ClassVar[str] = "$index below $bound ?wrap ?if:guard origin $origin"
    index = operand_def()
    bound = operand_def(i64)
    guard = opt_operand_def()
    wrap = Flag()
    origin = Int()
    value = result_def(i64)


class AccessOp(SchedOp):
    """The base of ops on an element of a buffer. C2: an i64 coordinate for each dimension.

    C3: the value has the buffer's element type. C4: a store's buffer is one that the kernel writes.
    """

    walks = Count(-1)  # HIP: the dimension along which a thread's vector lies

    @property
    def buffer(self) -> SSAValue:
        return self.operands[0]

    @property
    def coordinates(self) -> Sequence[SSAValue]:
        rank = rank_of(self.buffer)
        return self.operands[1 : 1 + rank]

    def check(self, equate: Equate) -> None:
        super().check(equate)
        rank, at = rank_of(self.buffer), self.coordinates
        fits = len(at) == rank and all(dtype_of(value) == I64 for value in at)
        self.require(fits, 2, f"needs {rank} coordinates of type i64")
        moved = [self.value] if isinstance(self, LoadOp | StoreOp) else []
        fits = all(element_of(value) == element_of(self.buffer) for value in moved)
        self.require(fits, 3, "element types differ")


@irdl_op_definition
class LoadOp(AccessOp):
    """As `idx.load`."""

    name = "sched.load"
    source = operand_def(MemRefType)
    arguments = var_operand_def()  # the coordinates, and perhaps a guard
    column = Count(-1, most=7)  # C: the plan may carry the value, in this column
    value = result_def()

    @property
    def guard(self) -> SSAValue | None:
        return self.operands[-1] if self.operands[-1].type == scalar_type(BOOL) else None

    @classmethod
    def parse_fields(cls, parser: Parser) -> dict[str, Any]:
        source, square = parse_operand(parser), parser.Delimiter.SQUARE
        arguments = parser.parse_comma_separated_list(square, lambda: parse_operand(parser))
        if parser.parse_optional_keyword("if"):
            arguments.append(parse_operand(parser))
        return {"source": source, "arguments": arguments, **super().parse_fields(parser)}

    def print_fields(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.source)
        with printer.in_square_brackets():
            printer.print_list(self.coordinates, printer.print_ssa_value)
        if self.guard is not None:
            printer.print_string(" if ")
            printer.print_ssa_value(self.guard)
        super().print_fields(printer)


@irdl_op_definition
class StoreOp(AccessOp):
    """Writes one element, or under `atomic` adds to it. Threads that differ only along axes that it
    does not vary along write the same value.
    """

    name = "sched.store"
    SYNTAX: ClassVar[str] = "$value to $destination [ $at ] ?atomic"
    destination = operand_def(MemRefType)
    at = var_operand_def(i64)
    value = operand_def()
    atomic = Flag()
    streams = Switch()  # C: a large output may bypass the caches

    def check(self, equate: Equate) -> None:
        super().check(equate)
        written = self.kernel.buffers[-self.kernel.writes :]
        self.require(self.buffer in written, 4, "the kernel only reads this buffer")


@irdl_op_definition
class PrefetchOp(AccessOp):
    """Asks early for `bytes` from an element on. Its coordinates may lie anywhere."""

    name = "sched.prefetch"
    SYNTAX: ClassVar[str] = "$source [ $at ] bytes $bytes"
    source = operand_def(MemRefType)
    at = var_operand_def(i64)
    bytes = Int()
    column = Count(-1, most=7)  # C: it is not needed if the plan carries this column


@irdl_op_definition
class AheadOp(SchedOp):
    """For a prefetch: the positions of `axes` about `steps` later, which are still in range.

    An axis that is not yet fixed gives the start of its range.
    """

    name = "sched.ahead"
    SYNTAX: ClassVar[str] = "axes $axes by $steps"
    axes = Ints()
    steps = Int()
    positions = var_result_def(i64)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.of(**cls.parse_fields(parser))

    def print(self, printer: Printer) -> None:
        self.print_fields(printer)

    @classmethod
    def of(cls, axes: Sequence[int], steps: int) -> Self:
        _, properties = cls.arrange({"axes": tuple(axes), "steps": steps})
        return cls.create(properties=properties, result_types=[i64] * len(axes))


# ---- Kernels ----


@irdl_op_definition
class KernelOp(OpWithChoices):
    """Takes the buffers that it reads, then the `writes` that it writes, and `sizes` numbers.

    A width of 0 is known only at run time. A kernel with a segment axis has a plan, unless it is
    `keyed`. C1: a known role and a width for each axis, and a size for each too. C2: its arguments
    are buffers. C3: it holds only stages. `nesting.py` has the rest.
    """

    name = "sched.kernel"
    SYNTAX: ClassVar[str] = "roles $roles widths $widths sizes $sizes writes $writes ?keyed"
    HOLDS_SCALARS: ClassVar[bool] = True
    region = region_def("single_block")
    sym_name = Symbol()
    roles = Texts()
    widths = Ints()
    sizes = Int()
    writes = Int()
    keyed = Flag()
    unit_strides = Counts()  # C: pairs of a buffer and a dimension whose stride is probably 1
    merged = Counts()  # C: axes that run as one loop with the last, where the strides allow
    payload = Count(most=8)  # C: the columns that its plan may carry
    vector = PowerOfTwo(1, most=16)  # Triton: the elements that one instruction moves
    walked = Counts()  # Triton: pairs of a buffer and a dimension that is read in vectors
    in_place = Switch()  # C, HIP: it may read the elements that it stores
    traits = traits_def(NoTerminator(), IsolatedFromAbove())

    @classmethod
    def around(cls, body: Block, **values: Any) -> Self:
        return cls.create(properties=cls.arrange(values)[1], regions=[Region(body)])

    @property
    def buffers(self) -> Sequence[SSAValue]:
        return self.regions[0].block.args

    @property
    def stages(self) -> list[StageOp]:
        return [op for op in self.regions[0].block.ops if isinstance(op, StageOp)]

    @property
    def has_plan(self) -> bool:
        return "segment" in self.roles and not self.keyed

    def axes_of(self, role: str) -> tuple[int, ...]:
        return tuple(axis for axis, other in enumerate(self.roles) if other == role)

    def check(self, equate: Equate) -> None:
        roles = self.roles
        fits = set(roles) <= set(ROLES) and len(roles) == len(self.widths) <= self.sizes
        self.require(fits, 1, "needs a role, a width and a size for each axis")
        are_buffers = all(isinstance(buffer.type, MemRefType) for buffer in self.buffers)
        self.require(are_buffers and 0 < self.writes <= len(self.buffers), 2, "takes only buffers")
        self.require(0 < len(self.stages) == len(self.regions[0].block.ops), 3, "holds only stages")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name = parser.parse_symbol_name().data
        buffers = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parser.parse_argument)
        values = cls.parse_fields(parser)
        return cls.around(_parse_body(parser, buffers), sym_name=name, **values)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        with printer.in_parens():
            printer.print_list(self.regions[0].block.args, printer.print_block_argument)
        self.print_fields(printer)
        printer.print_string(" ")
        printer.print_region(self.regions[0], print_entry_block_args=False)


def inside(scope: Operation, kind: Any) -> Iterator[Any]:
    """The ops of a kind, at any depth, in order. It is several times quicker than `walk`."""
    matches, pending = _matcher(kind), [scope]
    while pending:
        if matches[type(op := pending.pop())]:
            yield op
        for region in reversed(op.regions):
            pending += reversed(region.block.ops)


class _Matches(dict[type, bool]):
    """`isinstance` is slow on ops, which are abstract base classes."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind

    def __missing__(self, own: type) -> bool:
        return self.setdefault(own, issubclass(own, self.kind))


_matcher = cache(_Matches)


class MisplacedOp(VerifyException):
    """A fault in one op, which only the whole kernel shows."""

    def __init__(self, op: Operation, complaint: str) -> None:
        super().__init__(complaint)
        self.op = op


def require_of(op: Operation, holds: object, number: int, complaint: str) -> None:
    if not holds:
        raise MisplacedOp(op, f"{complaint} (sched.kernel's C{number})")


def scopes_around(op: Operation) -> list[ScopeOp]:
    """From its stage inwards."""
    found, parent = list[ScopeOp](), op.parent_op()
    while isinstance(parent, ScopeOp):
        found.append(parent)
        parent = parent.parent_op()
    return found[::-1]


def scopes_between(made: Operation, user: Operation) -> list[ScopeOp]:
    """Those around a value's user that are not around the op that made it."""
    return scopes_around(user)[len(scopes_around(made)) :]


def fixed_axes(op: Operation) -> Axes:
    return Axes().union(*(scope.fixes for scope in scopes_around(op)))


def branches_around(op: Operation) -> dict[IfOp, bool]:
    """Each `sched.if` around it, outermost first, and whether its condition holds there."""
    tests = (scope for scope in scopes_around(op) if isinstance(scope, IfOp))
    return {test: test.body.is_ancestor(op) for test in tests}


def axis_of(value: SSAValue) -> int | None:
    """The axis that a value is the position of."""
    loop = value.owner.parent_op() if isinstance(value.owner, Block) else None
    positions = loop.positions.items() if isinstance(loop, ScopeOp) else ()
    return next((axis for axis, position in positions if position is value), None)


def variation(kernel: KernelOp) -> dict[SSAValue, Axes]:
    """For each value, the axes that it varies along. An entry implies its segment."""
    segment, found = Axes(kernel.axes_of("segment")), dict[SSAValue, Axes]()
    own = [
        Axes([axis]) | (segment if role == "entry" else Axes())
        for axis, role in enumerate(kernel.roles)
    ]
    for op in kernel.walk():
        if isinstance(op, ScopeOp):
            found.update((position, own[axis]) for axis, position in op.positions.items())
        if op.results:
            axes = Axes().union(*(found.get(operand, ()) for operand in op.operands))
            if isinstance(op, ArrayOp | AccumulatorOp | AheadOp):
                axes = Axes(op.axes)
            elif isinstance(op, AcrossOp):
                axes -= Axes(op.axes)
            elif isinstance(op, SegmentSizeOp):
                axes = segment
            found.update(dict.fromkeys(op.results, axes))
    return found


OPS = (
    *(KernelOp, StageOp, ParallelOp, TilesOp, PieceOp, ForOp),
    *(SegmentsOp, ChunksOp, InSegmentOp, IfOp),
    *(ArrayOp, AccumulatorOp, AccumulateOp, FoldOp, SaveOp, MergeOp, ReadOp, WriteOp, AcrossOp),
    *(TransposeOp, TableOp, LookupOp),
    *(SizeOp, SegmentSizeOp, CheckOp, LoadOp, StoreOp, PrefetchOp, AheadOp),
)
