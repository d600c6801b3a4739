"""Compute only the rows of a product that are read.

`(x @ w).relu()[:k]` becomes `(x[:k] @ w).relu()`, and so does a gather of a few rows. That is how a
sampled graph network trims its layers, and how a model drops its padding before the loss. It runs
before differentiation, so the gradient's products shrink too.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from string import ascii_letters

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.autodiff.functions import ancestors
from idxc.dialects.base import IdxOp
from idxc.dialects.builder import Builder, erase_dead_ops, functions
from idxc.dialects.data_sizes import stages_of
from idxc.dialects.elementwise import CastOp, ElementwiseOp, StoredOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import CheckDivisorOp, CheckIndexOp, GatherOp, ScatterOp
from idxc.dialects.shapes import BroadcastOp, DenseReduceOp, PermuteOp, ReshapeOp, SliceOp
from idxc.dialects.sizes import Dim, is_never_negative, product
from idxc.dialects.types import dtype_of, shape_of
from idxc.dialects.typical import estimate
from idxc.passes.base import IdxPass
from idxc.passes.instrumentation import applied
from idxc.passes.simplify.repeats import regrouping
from idxc.targets import Target

MAX_SHARE = 0.75  # of the rows; with more, selecting each operand costs what the product saves
ROWS = "rows"  # the label of the axis that takes the place of the selected ones

Digit = tuple[SSAValue, Dim]  # an index, and its bound


@dataclass(frozen=True)
class _Window:
    axis: int
    start: Dim
    length: Dim

    @property
    def axes(self) -> tuple[int, ...]:
        return (self.axis,)

    def moved(self, places: dict[int, int]) -> _Window:
        return replace(self, axis=places[self.axis])

    def covers(self, other: Rows) -> bool:
        if not isinstance(other, _Window) or (other.axis, other.start) != (self.axis, self.start):
            return False
        return is_never_negative(self.length - other.length)


@dataclass(frozen=True)
class _Picks:
    """The rows that a gather reads. An axis that merges several of its own has a digit each."""

    gather: GatherOp
    digits: tuple[tuple[int, tuple[Digit, ...]], ...]  # by axis, in order

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, _ in self.digits)

    @property
    def length(self) -> Dim:
        return product(shape_of(self.gather.indices[0]))

    def moved(self, places: dict[int, int]) -> _Picks:
        kept = ((places[axis], digits) for axis, digits in self.digits if axis in places)
        return replace(self, digits=tuple(sorted(kept, key=lambda pair: pair[0])))

    def covers(self, other: Rows) -> bool:
        return self == other


Rows = _Window | _Picks


class SkipUnreadRows(IdxPass):
    name = "skip-unread-rows"
    summary = "Move a slice, or a gather of few rows, to before the GEMMs that it reads from"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            block = function.body.block
            roots = {op: rows for op in stages_of(block.ops)[-1] if (rows := _selected_by(op))}
            if roots and any(isinstance(op, BmmOp) for op in block.ops):
                erase_dead_ops(block)
                _Narrower(block, roots).run()
                erase_dead_ops(block)


def _selected_by(op: Operation) -> Rows | None:
    rows: Rows
    if isinstance(op, SliceOp) and op.step == 1:
        rows = _Window(op.axis, op.start, op.shape[op.axis])
    elif isinstance(op, GatherOp) and shape_of(op.indices[0]):
        bounds = shape_of(op.source)
        digits = ((a, ((index, bounds[a]),)) for a, index in enumerate(op.indices, op.axis))
        rows = _Picks(op, tuple(digits))
    else:
        return None
    every = product(shape_of(op.source)[axis] for axis in rows.axes)
    is_few = estimate(rows.length, op) <= MAX_SHARE * estimate(every, op)
    return rows if is_few and every != 1 and rows.length not in (0, 1) else None


def _labels(op: Operation) -> tuple[Sequence[Hashable], list[Sequence[Hashable]]] | None:
    """A name for each axis of the result and of each operand, if rows pass through the op."""
    if not isinstance(op, IdxOp) or not op.results:
        return None
    if isinstance(op, BmmOp) and op.plan is None and not op.unrolled:
        *operands, result = op.letters
        return result, [*operands, *[result] * (op.bias is not None)]
    if isinstance(op, ElementwiseOp) and not isinstance(op, StoredOp):
        return range(len(op.shape)), [range(len(op.shape))] * len(op.operands)
    if isinstance(op, PermuteOp):
        return op.order, [range(len(op.order))]
    if isinstance(op, BroadcastOp):
        return range(len(op.shape)), [[a for a in range(len(op.shape)) if a not in op.axes]]
    if isinstance(op, DenseReduceOp):
        source = range(len(shape_of(op.source)))
        return [axis for axis in source if axis not in op.axes], [source]
    return None


def _through_reshape(op: ReshapeOp, rows: Rows) -> Rows | None:
    before, found = shape_of(op.source), list[tuple[int, tuple[Digit, ...]]]()
    for old, new in regrouping(before, op.shape):
        if new.isdisjoint(rows.axes):
            continue
        if isinstance(rows, _Window):
            return rows.moved({rows.axis: min(old)}) if len(old) == len(new) == 1 else None
        if not new.issubset(rows.axes):
            return None
        digits = [digit for axis, own in rows.digits if axis in new for digit in own]
        for axis in sorted(old):
            counts = range(1, len(digits) + 1)
            fits = (k for k in counts if product(n for _, n in digits[:k]) == before[axis])
            if (count := next(fits, None)) is None:
                return None
            found.append((axis, tuple(digits[:count])))
            del digits[:count]
    if isinstance(rows, _Window):
        return None
    is_complete = sum(len(own) for _, own in found) == sum(len(own) for _, own in rows.digits)
    return replace(rows, digits=tuple(found)) if is_complete else None


def _of_operands(op: Operation, rows: Rows) -> list[Rows | None] | None:
    """What each operand has to give for these rows: None for all of it. Or None, if unknown."""
    if isinstance(op, ReshapeOp):
        inner = None if 0 in op.shape else _through_reshape(op, rows)
        return [inner] if inner else None
    if (labels := _labels(op)) is None:
        return None
    result, operands = labels
    found: list[Rows | None] = []
    for own in operands:
        places = {a: own.index(result[a]) for a in rows.axes if result[a] in own}
        if isinstance(op, BmmOp) and 0 < len(places) < len(rows.axes):
            return None  # Each row would need a matrix of its own.
        found.append(rows.moved(places) if places else None)
    return found


def _narrowed(labels: Sequence[Hashable], rows: Rows | None) -> list[Hashable]:
    axes = rows.axes if rows else ()
    return [ROWS if a in axes else x for a, x in enumerate(labels) if a not in axes[1:]]


class _Narrower:
    def __init__(self, block: Block, roots: dict[Operation, Rows]) -> None:
        self.block, self.roots = block, roots
        self.order = {op: number for number, op in enumerate(block.ops)}
        self.read: dict[SSAValue, Rows | None] = {}  # None, if all of it is
        self.narrow: dict[Operation, list[Rows | None]] = {}
        self.made: dict[tuple[SSAValue, Rows], SSAValue] = {}
        self.indices: dict[tuple[Digit, ...], SSAValue] = {}

    def run(self) -> None:
        for op in reversed(self.order):
            self._note_reads(op)
        # Only a product repays the selecting of operands.
        for op, wanted in sorted(self.narrow.items(), key=lambda item: self.order[item[0]]):
            pairs = zip(op.operands, wanted, strict=True)
            leads_to_one = any(rows and value.owner in self.narrow for value, rows in pairs)
            if not (isinstance(op, BmmOp) or leads_to_one):
                del self.narrow[op]
        for op, rows in self.roots.items():
            if op.parent is not None and op.operands[0].owner in self.narrow:
                self._replace(op, rows)

    def _note_reads(self, op: Operation) -> None:
        wanted: list[Rows | None] = [None] * len(op.operands)
        if op in self.roots:
            wanted[0] = self.roots[op]
        elif (rows := op.results and self.read.get(op.results[0])) and (
            found := _of_operands(op, rows)
        ):
            self.narrow[op] = found
            # An operand with only some of the axes is smaller than the rows that it gives.
            wanted = [own if own and len(own.axes) >= _fewest(op, rows) else None for own in found]
        for value, own in zip(op.operands, wanted, strict=True):
            known = self.read.setdefault(value, own)
            if known and not (own and known.covers(own)):
                self.read[value] = own if own and own.covers(known) else None

    def _replace(self, root: Operation, rows: Rows) -> None:
        assert isinstance(root, SliceOp | GatherOp)
        build = Builder.before(root)
        ops, _ = ancestors([root.source], lambda value: value.owner not in self.narrow)
        for op in sorted(ops, key=self.order.__getitem__):
            own = self.read[op.results[0]]
            assert own is not None
            if (op.results[0], own) not in self.made:
                build.location = op.location
                self.made[op.results[0], own] = self._rebuild(build, op, own)
        root.result.replace_all_uses_with(
            build.reshape(self._rows(build, root.source, rows), root.shape)
        )

    def _rebuild(self, build: Builder, op: Operation, rows: Rows) -> SSAValue:
        assert isinstance(op, IdxOp)
        pairs = [*zip(op.operands, self.narrow[op], strict=True)]
        values = [self._rows(build, value, own) if own else value for value, own in pairs]
        kept = _narrowed(range(len(op.shape)), rows)
        shape = [op.shape[axis] if isinstance(axis, int) else rows.length for axis in kept]
        if isinstance(op, ReshapeOp):
            return build.reshape(values[0], shape)
        if isinstance(op, ElementwiseOp):
            is_cast = isinstance(op, CastOp)
            return build.cast(values[0], op.dtype) if is_cast else build.apply(op.function, *values)
        labels = _labels(op)
        assert labels is not None
        result = _narrowed(labels[0], rows)
        own = [_narrowed(each, rows) for each, (_, rows) in zip(labels[1], pairs, strict=True)]
        if isinstance(op, BmmOp):
            applied(op, f"only about {estimate(rows.length, op):,} of its rows are read")
            free = next(letter for letter in ascii_letters if letter not in op.layout)
            words = ("".join(map(str, each)).replace(ROWS, free) for each in (*own[:2], result))
            bias = None if op.bias is None else values[2]
            return build.bmm(values[0], values[1], "{},{}->{}".format(*words), bias=bias)
        if isinstance(op, DenseReduceOp):
            return build.reduce(op.kind, values[0], [own[0].index(axis) for axis in op.axes])
        arranged = build.permute(values[0], [own[0].index(x) for x in result if x in own[0]])
        return build.broadcast(
            arranged, shape, [a for a, x in enumerate(result) if x not in own[0]]
        )

    def _rows(self, build: Builder, value: SSAValue, rows: Rows) -> SSAValue:
        if (value, rows) not in self.made:
            wider = self.read.get(value) if value.owner in self.narrow else None
            if isinstance(wider, _Window):
                made = build.slice(self.made[value, wider], wider.axis, 0, rows.length)
            else:
                made = self._select(build, _checked_whole(build, value), rows)
            self.made[value, rows] = made
        return self.made[value, rows]

    def _select(self, build: Builder, value: SSAValue, rows: Rows) -> SSAValue:
        if isinstance(rows, _Window):
            return build.slice(value, rows.axis, rows.start, rows.length)
        first, gather = rows.axes[0], rows.gather
        later = [axis for axis in range(first, len(shape_of(value))) if axis not in rows.axes]
        value = build.permute(value, [*range(first), *rows.axes, *later])
        indices = [self._index(build, digits, rows) for _, digits in rows.digits]
        return build.gather(value, indices, first, gather.wrap, gather.label, gather.ordered)

    def _index(self, build: Builder, digits: tuple[Digit, ...], rows: _Picks) -> SSAValue:
        if (key := (*digits, (rows.gather.result, 0))) not in self.indices:
            parts = [build.reshape(index, [rows.length]) for index, _ in digits]
            if len(digits) > 1:  # Each is checked first, or it could spill into the next.
                manner = rows.gather.wrap, rows.gather.label
                pairs = zip(parts, digits, strict=True)
                parts = [build.check_index(part, bound, *manner) for part, (_, bound) in pairs]
            self.indices[key] = parts[0]
            for part, (_, bound) in zip(parts[1:], digits[1:], strict=True):
                self.indices[key] = build.apply(
                    "add", build.apply("mul", self.indices[key], bound), part
                )
        return self.indices[key]


def _fewest(op: Operation, rows: Rows) -> int:
    return 1 if isinstance(op, ReshapeOp) else len(rows.axes)


def _checked_whole(build: Builder, value: SSAValue) -> SSAValue:
    """A product read all of it, and so tested all of its indices. A kernel would skip some."""
    whole = BmmOp | DenseReduceOp | ScatterOp
    inlined, _ = ancestors([value], lambda source: isinstance(source.owner, whole))
    has_checks = any(isinstance(op, GatherOp | CheckIndexOp | CheckDivisorOp) for op in inlined)
    return build.apply("stored", value) if has_checks and dtype_of(value).is_float else value
