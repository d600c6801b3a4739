"""The kernel level: `idx.fused`, the scalar ops of its body, and `idx.group`."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Self

from xdsl.dialects.builtin import ArrayAttr, StringAttr, i64
from xdsl.ir import Attribute, Block, BlockArgument, Operation, Region, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    region_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsTerminator, NoMemoryEffect, NoTerminator
from xdsl.utils.exceptions import VerifyException

from idxc.dialects.base import Equate, IdxOp, PureOp
from idxc.dialects.dtypes import BOOL, I64
from idxc.dialects.fields import Choice, Extents, Flag, Int, Operands, Texts, parse_operand
from idxc.dialects.indexing import REDUCTIONS, CheckIndexOp
from idxc.dialects.sizes import Dim, product
from idxc.dialects.types import (
    DimsAttr,
    PlanType,
    dtype_of,
    format_dim,
    is_tensor,
    parse_dim,
    plan_type_of,
    shape_of,
)

ROLES = ("outer", "segment", "entry", "feature")
_ROLE_ORDER = re.compile(r"o*(se|e)?f*")
# Feature axes that hold at most this many elements are compiled in, and only they can be reduced.
MAX_STATIC_WIDTH = 4096


@dataclass(frozen=True)
class Axis:
    role: str
    extent: Dim


def is_static_width(extents: Sequence[Dim]) -> bool:
    return all(isinstance(e, int) and e > 0 for e in extents) and (
        isinstance(width := product(extents), int) and width <= MAX_STATIC_WIDTH
    )


class ScalarOp(IdxOp):
    ON_TENSORS: ClassVar[bool] = False
    ON_SCALARS: ClassVar[bool] = True

    @property
    def kernel(self) -> FusedOp:
        parent = self.parent_op()
        if not isinstance(parent, FusedOp):
            raise VerifyException("must stand in an idx.fused")
        return parent

    def require_coordinates(self, number: int, at: Sequence[SSAValue], tensor: SSAValue) -> None:
        rank = len(shape_of(tensor))
        fits = len(at) == rank and all(dtype_of(value) == I64 for value in at)
        self.require(fits, number, f"needs {rank} coordinates of type i64")


@irdl_op_definition
class LoadOp(ScalarOp, PureOp):
    """One element of a tensor. Where the guard is false it is 0, and memory is not touched.

    C1: an i64 coordinate for each axis, and perhaps an i1 guard. C2: the tensor's element type.
    """

    name = "idx.load"
    tensor = operand_def()
    arguments = var_operand_def()

    @property
    def coordinates(self) -> tuple[SSAValue, ...]:
        return self.arguments[:-1] if self.guard is not None else self.arguments

    @property
    def guard(self) -> SSAValue | None:
        arguments = self.arguments
        return arguments[-1] if arguments and dtype_of(arguments[-1]) == BOOL else None

    def elements(self) -> Sequence[SSAValue]:
        return (*self.arguments, self.result)

    def check(self, equate: Equate) -> None:
        self.require(is_tensor(self.tensor), 1, "must load from a tensor")
        self.require_coordinates(1, self.coordinates, self.tensor)
        self.require_dtype(2, self.tensor, self.result)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        tensor = parse_operand(parser)
        square = parser.Delimiter.SQUARE
        arguments = parser.parse_comma_separated_list(square, lambda: parse_operand(parser))
        if parser.parse_optional_keyword("if"):
            arguments.append(parse_operand(parser))
        parser.parse_punctuation(":")
        return cls.make(parser.parse_type(), tensor=tensor, arguments=arguments)

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_ssa_value(self.tensor)
        with printer.in_square_brackets():
            printer.print_list(self.coordinates, printer.print_ssa_value)
        if self.guard is not None:
            printer.print_string(" if ")
            printer.print_ssa_value(self.guard)
        printer.print_string(f" : {self.result.type}")


@irdl_op_definition
class ReduceOp(ScalarOp, PureOp):
    """Combines `value` over the entries of a segment, or over the innermost feature axes.

    C1: the axes are the entry axis alone, or the last feature axes. C2: one element type, which is
    not a half type.
    """

    name = "idx.reduce"
    SYNTAX: ClassVar[str] = "$kind $value over $axes"
    value = operand_def()
    axes = var_operand_def()
    kind = Choice(*REDUCTIONS)

    def check(self, equate: Equate) -> None:
        kernel, count = self.kernel, len(self.axes)
        entry, features = kernel.positions("entry"), kernel.positions("feature")
        is_known = count and (self.axes == entry or self.axes == features[-count:])
        self.require(is_known, 1, "reduces over the entry axis, or over the last feature axes")
        is_static = is_static_width([a.extent for a in kernel.axes if a.role == "feature"])
        complaint = f"features can be reduced only if static, and at most {MAX_STATIC_WIDTH}"
        self.require(self.axes == entry or is_static, 1, complaint)
        self.require(self.axes == entry or self.kind != "last", 1, "`last` reduces over entries")
        self.require_dtype(2, self.value, self.result)
        self.require(not self.dtype.is_half, 2, "half types accumulate in f32")


@irdl_op_definition
class KeyOp(ScalarOp):
    """In a kernel with no plan, names the segment that the current entry belongs to.

    C1: it is an i64 that does not vary along the features. C2: the kernel only reduces its entries,
    and nothing that it reduces reads the segment.
    """

    name = "idx.key"
    SYNTAX: ClassVar[str] = "$segment"
    segment = operand_def()

    def check(self, equate: Equate) -> None:
        kernel = self.kernel
        variation = kernel.variation()
        features = {position.index for position in kernel.positions("feature")}
        is_fit = dtype_of(self.segment) == I64 and features.isdisjoint(variation[self.segment])
        self.require(is_fit, 1, "must be an i64 that does not vary along the features")
        entry, by_segment = kernel.positions("entry"), set[SSAValue](kernel.positions("segment"))
        for op in kernel.body.ops:
            reads_segment = isinstance(op, SegmentSizeOp) or not by_segment.isdisjoint(op.operands)
            if isinstance(op, ReduceOp | KeyOp):
                self.require(not reads_segment, 2, f"{op.name} cannot read the segment")
                is_sum = not isinstance(op, ReduceOp) or op.axes == entry
                self.require(is_sum, 2, "its kernel cannot reduce features")
                by_segment.update(op.results)
            elif isinstance(op, StoreOp):
                per_entry = any(e.index in variation[v] for e in entry for v in op.operands)
                self.require(not (per_entry or op.atomic), 2, "its kernel stores only by segment")
            elif reads_segment:
                by_segment.update(op.results)


@irdl_op_definition
class SegmentSizeOp(ScalarOp, PureOp):
    """The number of entries in the current segment. C1: the kernel has segments. C2: it is i64."""

    name = "idx.segment_size"

    def check(self, equate: Equate) -> None:
        self.require(self.kernel.positions("segment"), 1, "needs a kernel with a plan or a key")
        self.require(self.dtype == I64, 2, "the result must be i64")


@irdl_op_definition
class StoreOp(ScalarOp):
    """Writes one element of the kernel's result `number`, or under `atomic` adds to it.

    It runs once for each point of the axes that its coordinates or its value vary along; an atomic
    one, for each point of all the axes. C1: the result exists. C2: an i64 coordinate for each axis.
    C3: its element type. C4: if one store is atomic all are, and the kernel has `into`.
    """

    name = "idx.store"
    SYNTAX: ClassVar[str] = "$value to $number [ $coordinates ] ?atomic"
    value = operand_def()
    coordinates = var_operand_def()
    number = Int()
    atomic = Flag()

    def check(self, equate: Equate) -> None:
        results = self.kernel.results
        self.require(0 <= self.number < len(results), 1, f"there is no result {self.number}")
        self.require_coordinates(2, self.coordinates, results[self.number])
        self.require_dtype(3, self.value, results[self.number])
        is_alike = self.atomic == (bool(self.kernel.into) and not self.kernel.is_in_place)
        self.require(is_alike, 4, "atomic stores go with `into`, and not with other stores")


def _parse_result_types(parser: Parser) -> list[Attribute]:
    parser.parse_punctuation("->")
    return parser.parse_comma_separated_list(parser.Delimiter.NONE, parser.parse_type)


class RegionOp(IdxOp):
    """The base of ops with a body of one block and any number of tensor results."""

    outputs = var_result_def()
    region = region_def("single_block")

    @property
    def body(self) -> Block:
        return self.regions[0].block

    def elements(self) -> Sequence[SSAValue]:
        return self.results

    def verify_fields(self) -> None:
        if not self.results:
            raise VerifyException("must have results")
        super().verify_fields()

    def print_results_and_body(self, printer: Printer) -> None:
        printer.print_string(" -> ")
        printer.print_list(self.result_types, printer.print_attribute)
        printer.print_string(" ")
        printer.print_region(self.regions[0], print_entry_block_args=False)


@irdl_op_definition
class FusedOp(RegionOp):
    """One kernel: a scalar body that runs at each point of outer x segment x entry x feature axes.

    With a plan or an `idx.key`, the entry axis runs over the entries of the current segment, in
    stable order. Otherwise it is a dense axis to reduce over. A value varies along the axes that it
    is computed from, less those reduced. With `into`, results start as those tensors. Atomic stores
    add to them. Others overwrite some of their elements, in the tensors' own memory.

    C1: axes come in that order, with a segment axis exactly when there is one key, or else a plan,
    whose sizes it and the entry axis have. C2: one store for each result. C3: a reduction over the
    entries is not reduced again, and never meets what varies along them. C4: `into` has the
    results' types. C5: half types are only loaded, stored and cast.
    """

    name = "idx.fused"
    HOLDS_SCALARS: ClassVar[bool] = True
    inputs = var_operand_def()  # the plan, if it has one, and then `into`
    roles = Texts()
    extents = Extents()
    traits = traits_def(NoMemoryEffect(), NoTerminator())

    @classmethod
    def around(
        cls,
        body: Block,
        axes: Sequence[Axis],
        result_types: Sequence[Attribute],
        plan: SSAValue | None = None,
        into: Sequence[SSAValue] = (),
    ) -> Self:
        return cls.create(
            operands=[*([] if plan is None else [plan]), *into],
            result_types=result_types,
            properties={
                "roles": ArrayAttr(StringAttr(axis.role) for axis in axes),
                "extents": DimsAttr(tuple(axis.extent for axis in axes)),
            },
            regions=[Region(body)],
        )

    @property
    def plan(self) -> SSAValue | None:
        has_plan = len(self.operands) > 0 and isinstance(self.operands[0].type, PlanType)
        return self.operands[0] if has_plan else None

    @property
    def keys(self) -> list[SSAValue]:
        return [op.segment for op in self.body.ops if isinstance(op, KeyOp)]

    @property
    def into(self) -> tuple[SSAValue, ...]:
        return tuple(self.operands[self.plan is not None :])

    @property
    def is_in_place(self) -> bool:
        stores = (op for op in self.body.ops if isinstance(op, StoreOp))
        return bool(self.into) and not any(op.atomic for op in stores)

    @property
    def axes(self) -> tuple[Axis, ...]:
        roles, extents = self.roles, self.extents
        if not (
            set(roles) <= set(ROLES)
            and len(roles) == len(extents) == len(self.body.args)
            and all(position.type == i64 for position in self.body.args)
        ):
            raise VerifyException("needs a role, an extent and an i64 argument for each axis")
        return tuple(map(Axis, roles, extents))

    def positions(self, role: str) -> tuple[BlockArgument, ...]:
        pairs = zip(self.body.args, self.roles, strict=False)
        return tuple(position for position, own in pairs if own == role)

    @property
    def loaded(self) -> list[SSAValue]:
        """The tensors that the body loads from, each once."""
        return list(dict.fromkeys(op.tensor for op in self.body.ops if isinstance(op, LoadOp)))

    def variation(self) -> dict[SSAValue, frozenset[int]]:
        """For each scalar, the numbers of the axes that it varies along."""
        found: dict[SSAValue, frozenset[int]] = {
            position: frozenset({position.index}) for position in self.body.args
        }
        segment = frozenset(position.index for position in self.positions("segment"))
        entry = frozenset(position.index for position in self.positions("entry"))
        for position in self.positions("entry"):
            found[position] |= segment
        if self.plan is None and segment:  # with a key, each row has segments of its own
            segment |= {position.index for position in self.positions("outer")}
        for op in self.body.ops:
            axes = frozenset[int]().union(*(found.get(operand, ()) for operand in op.operands))
            if isinstance(op, ReduceOp):
                over = {a.index for a in op.axes if isinstance(a, BlockArgument)}
                axes = (axes | (segment if over == entry else frozenset())) - over
            elif isinstance(op, SegmentSizeOp):
                axes = segment
            found.update(dict.fromkeys(op.results, axes))
        return found

    def check(self, equate: Equate) -> None:
        axes = self.axes
        roles = "".join(axis.role[0] for axis in axes)
        self.require(_ROLE_ORDER.fullmatch(roles), 1, f"axes must go {', '.join(ROLES)}")
        sources = len(self.keys) + (self.plan is not None)
        self.require(sources == ("s" in roles), 1, "a segment axis needs a plan or one key")
        if self.plan is not None:
            planned = [axes[roles.index(role)].extent for role in "es"]
            self.require_shape(equate, 1, "the plan", plan_type_of(self.plan).data, planned)
        stored = sorted(op.number for op in self.body.ops if isinstance(op, StoreOp))
        self.require(stored == list(range(len(self.results))), 2, "needs one store to each result")
        self.require(len(self.into) in (0, len(self.results)), 4, "`into` must match the results")
        for start, result in zip(self.into, self.results, strict=False):
            self.require_shape(equate, 4, "`into`", shape_of(start), shape_of(result))
            self.require_dtype(4, start, result)
        self._check_body()

    def _check_body(self) -> None:
        variation = self.variation()
        reduced: dict[SSAValue, frozenset[int]] = {}
        for op in self.body.ops:
            self.require(isinstance(op, IdxOp), 5, f"{op.name} cannot stand in a kernel")
            gone = frozenset[int]().union(*(reduced.get(operand, ()) for operand in op.operands))
            clashes = any(gone & variation.get(operand, frozenset()) for operand in op.operands)
            self.require(not clashes, 3, f"{op.name} uses a reduction inside the reduced axes")
            if isinstance(op, ReduceOp):
                self.require(not gone, 3, "reductions cannot nest")
                gone = frozenset(e.index for e in self.positions("entry") if e in op.axes)
            reduced.update(dict.fromkeys(op.results, gone))
            if not isinstance(op, LoadOp | StoreOp | CheckIndexOp) and op.name != "idx.cast":
                on_half = any(dtype_of(value).is_half for value in (*op.operands, *op.results))
                self.require(not on_half, 5, f"{op.name} must work in f32, not in a half type")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        plan = parse_operand(parser) if parser.parse_optional_keyword("by") else None
        into = Operands().parse(parser) if parser.parse_optional_keyword("into") else ()

        def parse_axis() -> tuple[Parser.Argument, Axis]:
            position = parser.parse_argument(expect_type=False).resolve(i64)
            parser.parse_punctuation(":")
            return position, Axis(Choice(*ROLES).parse(parser), parse_dim(parser))

        declared = parser.parse_comma_separated_list(parser.Delimiter.PAREN, parse_axis)
        result_types = _parse_result_types(parser)
        body = only_block(parser, parser.parse_region([position for position, _ in declared]))
        return cls.around(body, [axis for _, axis in declared], result_types, plan, into)

    def print(self, printer: Printer) -> None:
        if self.plan is not None:
            printer.print_string(" by ")
            printer.print_ssa_value(self.plan)
        if self.into:
            printer.print_string(" into ")
            printer.print_list(self.into, printer.print_ssa_value)

        def print_axis(pair: tuple[BlockArgument, Axis]) -> None:
            printer.print_ssa_value(pair[0])
            printer.print_string(f": {pair[1].role} {format_dim(pair[1].extent)}")

        printer.print_string(" ")
        with printer.in_parens():
            printer.print_list(zip(self.body.args, self.axes, strict=True), print_axis)
        self.print_results_and_body(printer)


def inputs_of(op: Operation) -> list[SSAValue]:
    """An op's operands, and what the kernels in it load."""
    if not op.regions:
        return list(op.operands)
    found: list[SSAValue] = []
    for inner in op.walk():
        if inner.regions:
            found += inner.operands
        elif isinstance(inner, LoadOp):
            found.append(inner.tensor)
    return found


def only_block(parser: Parser, region: Region) -> Block:
    if len(region.blocks) != 1:
        parser.raise_error("the body must be one block, and not empty")
    return region.detach_block(0)


@irdl_op_definition
class YieldOp(IdxOp):
    """Ends an `idx.group`. C1: it stands in one."""

    name = "idx.yield"
    SYNTAX: ClassVar[str] = "$values"
    traits = traits_def(IsTerminator())
    values = var_operand_def()

    def check(self, equate: Equate) -> None:
        self.require(isinstance(self.parent_op(), GroupOp), 1, "must end an idx.group")


@irdl_op_definition
class GroupOp(RegionOp):
    """Independent kernels in one launch.

    C1: it holds fused ops, and yields all their results in order. C2: none uses another's result.
    """

    name = "idx.group"
    traits = traits_def(NoMemoryEffect())

    @classmethod
    def of(cls, members: Sequence[FusedOp]) -> Self:
        values = [result for member in members for result in member.results]
        body = Block([*members, YieldOp.make(None, values=values)])
        return cls.create(result_types=[value.type for value in values], regions=[Region(body)])

    @property
    def members(self) -> list[FusedOp]:
        return [op for op in self.body.ops if isinstance(op, FusedOp)]

    def check(self, equate: Equate) -> None:
        members, end = self.members, self.body.last_op
        values = tuple(result for member in members for result in member.results)
        is_whole = (
            isinstance(end, YieldOp)
            and end.values == values
            and len(self.body.ops) == len(members) + 1
            and len(values) == len(self.results)
            and not (self.operands or self.properties or self.body.args)
        )
        self.require(is_whole, 1, "must hold fused ops, and yield all their results in order")
        for value, result in zip(values, self.results, strict=True):
            self.require_shape(equate, 1, "a result", shape_of(result), shape_of(value))
            self.require_dtype(1, result, value)
            self.require(value.has_one_use(), 2, "its members must be independent")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        result_types = _parse_result_types(parser)
        body = only_block(parser, parser.parse_region())
        return cls.create(result_types=result_types, regions=[Region(body)])

    def print(self, printer: Printer) -> None:
        self.print_results_and_body(printer)
