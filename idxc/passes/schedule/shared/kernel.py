"""What a scheduler sees of a fused op: a hashable record with no sizes but its widths.

Two ops with equal records share their kernel, which then has the first one's names and lines.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from xdsl.dialects.builtin import LocationAttr
from xdsl.ir import BlockArgument, SSAValue

from idxc.dialects.dtypes import I64, DType
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp, ExtentOp
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import (
    FusedOp,
    KeyOp,
    LoadOp,
    ReduceOp,
    SegmentSizeOp,
    StoreOp,
    is_static_width,
)
from idxc.dialects.locations import NOWHERE
from idxc.dialects.shapes import ViewOp
from idxc.dialects.sizes import Dim
from idxc.dialects.types import dtype_of, shape_of
from idxc.passes.schedule.shared.payload import reads_column


@dataclass(frozen=True)
class Node:
    """One scalar of a kernel's body. `arguments` and `guard` number earlier nodes.

    | op                   | arguments    | number       | text        |
    |----------------------|--------------|--------------|-------------|
    | axis                 |              | the axis     |             |
    | constant             |              |              | its `repr`  |
    | size (i64)           |              | which size   |             |
    | segment_size (i64)   |              |              |             |
    | load                 | coordinates  | the buffer   |             |
    | check (i64)          | index, bound | which origin | "wrap", ""  |
    | reduce               | the value    | first axis   | the kind    |
    | same                 | another node |              |             |
    | an elementwise name  | its inputs   |              |             |

    A reduction runs over the entry axis, or from its first axis through the last feature axis.
    """

    op: str
    dtype: DType
    axes: frozenset[int]  # that it varies along; the entry axis of a plan implies the segment axis
    arguments: tuple[int, ...] = ()
    number: int = 0
    text: str = ""
    guard: int | None = None
    name: str | None = field(default=None, compare=False)
    location: LocationAttr = field(default=NOWHERE, compare=False)

    @property
    def inputs(self) -> tuple[int, ...]:
        return self.arguments if self.guard is None else (*self.arguments, self.guard)

    @property
    def value(self) -> float:
        return float(self.text) if self.dtype.is_float else int(self.text)


@dataclass(frozen=True)
class Store:
    buffer: int
    coordinates: tuple[int, ...]
    value: int
    axes: frozenset[int]  # it runs once for each point of these
    atomic: bool
    location: LocationAttr = field(default=NOWHERE, compare=False)

    @property
    def roots(self) -> tuple[int, ...]:
        return (*self.coordinates, self.value)


@dataclass(frozen=True)
class Buffer:
    dtype: DType
    rank: int
    is_written: bool
    name: str | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Fused:
    """The first of its sizes are the extents of the axes. Nodes 0, 1, ... are the axes."""

    roles: tuple[str, ...]
    widths: tuple[int | None, ...]  # for each axis, its extent if that is compiled in
    buffers: tuple[Buffer, ...]  # those loaded from, and then the results
    nodes: tuple[Node, ...]
    stores: tuple[Store, ...]
    size_count: int
    # For each column that its plan may carry, the node that loads it, if any does.
    payload: tuple[int | None, ...] = ()
    key: int | None = None  # the node that names each entry's segment, in place of a plan
    is_in_place: bool = False  # it may read the elements that it stores
    may_regroup: bool = False  # a segment's bits may depend on the count of all the entries

    def axes_of(self, role: str) -> tuple[int, ...]:
        return tuple(axis for axis, other in enumerate(self.roles) if other == role)

    @property
    def has_plan(self) -> bool:
        return "segment" in self.roles and self.key is None

    @cached_property
    def reductions(self) -> tuple[int, ...]:
        return tuple(n for n, node in enumerate(self.nodes) if node.op == "reduce")

    def is_over_entries(self, reduction: int) -> bool:
        return self.roles[self.nodes[reduction].number] == "entry"

    @cached_property
    def passes(self) -> tuple[int, ...]:
        """For each node, how many passes along the features must have ended before it is known."""
        found: list[int] = []
        for n, node in enumerate(self.nodes):
            is_pass = node.op == "reduce" and not self.is_over_entries(n)
            found.append(max(map(found.__getitem__, node.inputs), default=0) + is_pass)
        return tuple(found)

    @property
    def revisits_rows(self) -> bool:
        """Whether a reduction of features is used along those features, or reduced again."""
        sums = [n for n in self.reductions if not self.is_over_entries(n)]
        terms = (self.nodes[n].arguments[0] for n in self.reductions)
        uses = (n for n, node in enumerate(self.nodes) if len(self.roles) - 1 in node.axes)
        stored = (n for s in self.stores if len(self.roles) - 1 in s.axes for n in s.roots)
        return bool(sums) and any(self.passes[n] for n in (*terms, *uses, *stored))

    def axes_that_a_store_lacks(self) -> list[int]:
        """Of those that can be empty, but the entry axis. Only a hand-written op has any."""
        dynamic = (a for a, role in enumerate(self.roles) if role != "entry" and not self.widths[a])
        return [axis for axis in dynamic if any(axis not in store.axes for store in self.stores)]

    def dependencies(self, roots: Iterable[int], through_reductions: bool = False) -> list[int]:
        """The nodes that `roots` are computed from, and `roots` too, in order."""
        found, pending = set[int](), list(roots)
        while pending:
            if (n := pending.pop()) not in found:
                found.add(n)
                if through_reductions or self.nodes[n].op != "reduce":
                    pending += self.nodes[n].inputs
        return sorted(found)

    def accesses(self) -> list[tuple[int, tuple[int, ...]]]:
        """The buffer and the coordinates of each load and store."""
        loads = [(node.number, node.arguments) for node in self.nodes if node.op == "load"]
        return loads + [(store.buffer, store.coordinates) for store in self.stores]

    def has_check(self, nodes: Iterable[int]) -> bool:
        return any(self.nodes[n].op == "check" for n in nodes)

    def terms_of(self, reduction: int) -> tuple[int, ...]:
        """What it combines: one node, or two factors whose product is added with one rounding."""
        node = self.nodes[reduction]
        term = self.nodes[node.arguments[0]]
        is_fused = node.text == "add" and term.op == "mul" and node.dtype.is_float
        return term.arguments if is_fused else node.arguments

    def slope(self, n: int, axis: int) -> int | None:
        """How much node `n` grows with each step along `axis`, if that is a constant."""
        node = self.nodes[n]
        if axis not in node.axes:
            return 0
        if node.op == "axis":
            return 1 if node.number == axis else None
        if node.op not in ("add", "sub", "mul") or node.dtype != I64:
            return None
        left, right = (self.slope(argument, axis) for argument in node.arguments)
        if left is None or right is None:
            return None
        if node.op != "mul":
            return left + right if node.op == "add" else left - right
        factor = self.nodes[node.arguments[1 if left else 0]]
        return (left or right) * int(factor.value) if factor.op == "constant" else None

    def unit_dimension(self, coordinates: tuple[int, ...], axis: int) -> int | None:
        """The one dimension that an access walks, an element at a time, as `axis` advances."""
        slopes = [self.slope(coordinate, axis) for coordinate in coordinates]
        walks_one = slopes.count(1) == 1 and slopes.count(0) == len(slopes) - 1
        return slopes.index(1) if walks_one else None


@dataclass(frozen=True)
class Call:
    """A kernel's record, with what one op passes to it."""

    kernel: Fused
    reads: tuple[SSAValue, ...]
    sizes: tuple[Dim, ...]
    origins: tuple[str, ...]


def _name_of(tensor: SSAValue) -> str | None:
    while tensor.name_hint is None and isinstance(tensor.owner, ViewOp):
        tensor = tensor.owner.source
    return tensor.name_hint


def describe_fused(op: FusedOp, payload: Sequence[SSAValue] = ()) -> Call:
    axes, variation, loaded = op.axes, op.variation(), op.loaded
    sizes: list[Dim] = [axis.extent for axis in axes]
    origins: list[str] = []
    stores: list[Store] = []
    nodes = [Node("axis", I64, variation[at], number=at.index) for at in op.body.args]
    numbers: dict[SSAValue, int] = {at: at.index for at in op.body.args}

    def add_size(size: Dim) -> int:
        # Never shared between equal sizes, so that the code does not depend on a coincidence.
        sizes.append(size)
        nodes.append(Node("size", I64, frozenset(), number=len(sizes) - 1))
        return len(nodes) - 1

    def all_of(values: Iterable[SSAValue]) -> tuple[int, ...]:
        return tuple(numbers[value] for value in values)

    for inner in op.body.ops:
        if isinstance(inner, StoreOp):
            varies = frozenset[int]().union(*(variation[value] for value in inner.operands))
            runs = frozenset(range(len(axes))) if inner.atomic else varies
            at, value = all_of(inner.coordinates), numbers[inner.value]
            buffer = len(loaded) + inner.number
            stores.append(Store(buffer, at, value, runs, inner.atomic, inner.location))
            continue
        if isinstance(inner, KeyOp):
            continue
        result = inner.results[0]
        dtype, varies = dtype_of(result), variation[result]
        match inner:
            case ConstantOp():
                text = repr(float(inner.value) if dtype.is_float else int(inner.value))
                nodes.append(Node("constant", dtype, varies, text=text))
            case ExtentOp():
                size = add_size(inner.size)
                if dtype != I64:
                    nodes.append(Node("cast", dtype, varies, (size,)))
            case SegmentSizeOp():
                nodes.append(Node("segment_size", dtype, varies))
            case LoadOp():
                guard = None if inner.guard is None else numbers[inner.guard]
                at, buffer = all_of(inner.coordinates), loaded.index(inner.tensor)
                nodes.append(Node("load", dtype, varies, at, buffer, guard=guard))
            case CheckIndexOp():
                guard = None if inner.guard is None else numbers[inner.guard]
                pair, wrap = (numbers[inner.index], add_size(inner.bound)), "wrap" * inner.wrap
                nodes.append(Node("check", dtype, varies, pair, len(origins), wrap, guard))
                origins.append(inner.label)
            case ReduceOp():
                first = inner.axes[0]
                assert isinstance(first, BlockArgument)
                reduced = all_of([inner.value])
                nodes.append(Node("reduce", dtype, varies, reduced, first.index, inner.kind))
            case ElementwiseOp(function="stop_gradient"):
                numbers[result] = numbers[inner.inputs[0]]
                continue
            case ElementwiseOp():
                nodes.append(Node(inner.function, dtype, varies, all_of(inner.inputs)))
        nodes[-1] = replace(nodes[-1], name=result.name_hint, location=inner.location)
        numbers[result] = len(nodes) - 1

    tensors = (*loaded, *op.results)
    buffers = [
        Buffer(dtype_of(tensor), len(shape_of(tensor)), number >= len(loaded), _name_of(tensor))
        for number, tensor in enumerate(tensors)
    ]
    roles = tuple(axis.role for axis in axes)
    loads = (
        inner for inner in op.body.ops if isinstance(inner, LoadOp) and inner.tensor in payload
    )
    columns = {load.tensor: numbers[load.result] for load in loads if reads_column(load)}
    carried, key = tuple(map(columns.get, payload)), next(iter(all_of(op.keys)), None)
    fused = Fused(
        roles,
        _widths(op),
        tuple(buffers),
        tuple(nodes),
        tuple(stores),
        len(sizes),
        carried,
        key,
        op.is_in_place,
    )
    return Call(fused, tuple(loaded), tuple(sizes), tuple(origins))


def _widths(op: FusedOp) -> tuple[int | None, ...]:
    """Feature axes are compiled in, all together or not at all. Counts of rows never are."""
    axes = op.axes
    features = [axis.extent for axis in axes if axis.role == "feature"]
    reduces = any(isinstance(inner, ReduceOp) for inner in op.body.ops)
    is_static = is_static_width(features) and (len(axes) > 1 or reduces)
    return tuple(
        axis.extent
        if is_static and axis.role == "feature" and isinstance(axis.extent, int)
        else None
        for axis in axes
    )
