"""Prints a stage's scalars as operations on masked blocks."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from xdsl.ir import BlockArgument, SSAValue

from idxc.codegen.printer import KernelInfo, StagePrinter, checks_behind, constant_of, dependencies
from idxc.codegen.text import Writer
from idxc.codegen.triton import scalars
from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import BOOL, I8, I64
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.schedule import element_of
from idxc.targets import lane_type

Dimensions = frozenset[int]
_BLOCK = -1  # among a value's dimensions, it says only that the value is not a scalar


@dataclass(frozen=True)
class BlockValue:
    """A scalar, or a block of full rank that has length 1 in all but `dimensions`."""

    text: str
    dimensions: Dimensions = frozenset()


def spanned(values: Iterable[BlockValue]) -> Dimensions:
    return Dimensions().union(*(value.dimensions for value in values))


def both(masks: Iterable[BlockValue]) -> BlockValue:
    distinct = list(dict.fromkeys(masks))
    return BlockValue(" & ".join(mask.text for mask in distinct), spanned(distinct))


def _is_natural(root: SSAValue) -> bool:
    """Whether it is made of positions alone, so that no sign or zero divisor can arise."""

    def is_safe(value: SSAValue) -> bool:
        op = value.owner
        if isinstance(op, ConstantOp):
            return 0 <= op.value < 1 << 20
        if isinstance(op, ElementwiseOp) and op.function in ("floordiv", "rem"):
            return (constant_of(op.operands[1]) or 0) > 0
        is_growing = isinstance(op, ElementwiseOp) and op.function in ("add", "mul")
        return is_growing or isinstance(value, BlockArgument)

    needed = dependencies([root])
    return len(needed) < 16 and all(map(is_safe, needed))


class BlockPrinter(StagePrinter):
    """Whoever prints the loops says what the positions are, and where the axes end."""

    COMMENT = "#"

    def __init__(self, kernel: KernelInfo, stage: sched.StageOp, out: Writer) -> None:
        super().__init__(kernel, stage, out)
        self.shape: list[str] = []  # of the whole block
        self.dimension_of: dict[int, int] = {}  # for each feature axis that spans one
        self.values: dict[SSAValue, BlockValue] = {}
        self.positions: dict[int, BlockValue] = {}
        self.masks: dict[int, BlockValue] = {}  # of the axes that can overrun
        self.active: BlockValue | None = None  # the rows that the current block of ops is for
        self.is_inside: dict[SSAValue, BlockValue] = {}  # for each check
        self.unreported: list[str] = []

    def let(self, name: str, text: str, dimensions: Iterable[int] = ()) -> BlockValue:
        self.out.line(f"{name} = {text}")
        return BlockValue(name, frozenset(dimensions))

    def define(self, value: SSAValue, text: str, dimensions: Iterable[int] = ()) -> None:
        self.values[value] = self.let(self.names[value], text, dimensions)

    def shape_of(self, dimensions: Dimensions) -> str:
        lengths = (length if n in dimensions else "1" for n, length in enumerate(self.shape))
        return f"block({', '.join(lengths)})"

    def arange(self, dimension: int) -> str:
        length, rank = self.shape[dimension], len(self.shape)
        return f"along({length}, {dimension}, {rank})" if rank > 1 else f"tl.arange(0, {length})"

    def spread(self, value: BlockValue, dimensions: Dimensions) -> str:
        if dimensions <= value.dimensions:
            return value.text
        return f"tl.broadcast_to({value.text}, {self.shape_of(dimensions | value.dimensions)})"

    def mask(
        self,
        axes: frozenset[int],
        inputs: Sequence[SSAValue],
        guard: SSAValue | None = None,
        is_store: bool = False,
    ) -> BlockValue:
        """Where an access may run: inside its axes, and behind no failed check."""
        implied = self.kernel.segment if self.kernel.entry in axes else None
        masks = [
            self.masks[axis] for axis in sorted(axes) if axis in self.masks and axis != implied
        ]
        masks += [self.is_inside[check] for check in checks_behind(inputs)]
        masks += [] if guard is None else [self.values[guard]]
        used = [*masks, *(self.values[value] for value in inputs)]
        if self.active and (is_store or self.active.dimensions & spanned(used)):
            masks.insert(0, self.active)
        return both(masks)

    def print_size(self, op: sched.SizeOp) -> None:
        self.values[op.result] = BlockValue(f"n{op.number}")

    def print_segment_size(self, op: sched.SegmentSizeOp) -> None:
        self.define(op.result, "size.to(tl.int64)", self.positions[self.kernel.segment].dimensions)

    def print_constant(self, op: ConstantOp) -> None:
        self.define(op.result, scalars.constant(op.value, op.dtype))

    def print_elementwise(self, op: ElementwiseOp) -> None:
        inputs, dtype = [self.values[value] for value in op.operands], element_of(op.operands[-1])
        texts = [value.text for value in inputs]
        if op.function == "cast":
            text = scalars.cast(texts[0], dtype, op.dtype)
        elif op.function in ("floordiv", "rem") and _is_natural(op.result):
            text = f"{texts[0]} {'%' if op.function == 'rem' else '//'} {texts[1]}"
        else:
            text = op.FUNCTION.spell("triton", texts, dtype)
        self.define(op.result, text, spanned(inputs))

    def _address(self, op: sched.AccessOp) -> BlockValue:
        at = [self.values[value] for value in op.coordinates]
        terms = [
            f"{position.text} * {self.kernel.stride(op.buffer, n)}" for n, position in enumerate(at)
        ]
        return BlockValue(" + ".join([self.names[op.buffer], *terms]), spanned(at))

    def print_load(self, op: sched.LoadOp) -> None:
        address = self._address(op)
        mask = self.mask(self.kernel.variation[op.result], op.coordinates, op.guard)
        masking = f", mask={mask.text}, other=0" if mask.text else ""
        text = f"tl.load({self.spread(address, mask.dimensions)}{masking})"
        self.define(
            op.result, f"{text} != 0" if op.dtype == BOOL else text, spanned([address, mask])
        )

    def print_check(self, op: sched.CheckOp) -> None:
        name, index, bound = self.names[op.result], self.values[op.index], self.values[op.bound]
        text, dimensions = scalars.cast(index.text, element_of(op.index), I64), index.dimensions
        live = self.mask(self.kernel.variation[op.result], [op.index], op.guard)
        if op.guard is not None:
            guard = self.values[op.guard]
            text, dimensions = f"tl.where({guard.text}, {text}, 0)", spanned([index, guard])
        self.out.line(f"{name}, {name}_ok = check_index({text}, {bound.text}, {op.wrap})")
        self.values[op.result] = BlockValue(name, dimensions)
        self.is_inside[op.result] = BlockValue(f"{name}_ok", dimensions)
        is_bad = " & ".join(filter(None, [live.text, f"({name}_ok == 0)"]))
        self.unreported.append(
            f"report(errors, site + {2 * op.origin}, {text}, {bound.text}, {is_bad})"
        )

    def report(self) -> None:
        """Comes after a block's work, since no load can move above a store."""
        self.out.line(*self.unreported)
        self.unreported.clear()

    def print_across(self, op: sched.AcrossOp) -> None:
        value, wide = self.values[op.term], lane_type(op.dtype)
        reduced = frozenset(
            self.dimension_of[axis] for axis in op.axes if axis in self.dimension_of
        )
        text = scalars.cast(self.spread(value, reduced), op.dtype, wide)
        if inside := both(self.masks[axis] for axis in op.axes if axis in self.masks).text:
            text = f"tl.where({inside}, {text}, {scalars.literal(op.dtype.identity(op.kind))})"
        for dimension in sorted(reduced, reverse=True):
            text = scalars.fold(op.kind, text, dimension, wide)
        # Folding keeps the rank, so even a value that spans nothing is now a block.
        kept = value.dimensions - reduced | {_BLOCK} if reduced else value.dimensions
        self.define(op.result, scalars.cast(text, wide, op.dtype), kept)

    def print_store(self, op: sched.StoreOp) -> None:
        address, value = self._address(op), self.values[op.value]
        mask = self.mask(self.kernel.axes_of_store(op), op.coordinates, is_store=True)
        dimensions = spanned([value, mask])
        if op.atomic:
            dimensions |= frozenset(range(len(self.shape)))
        text = scalars.cast(value.text, BOOL, I8) if element_of(op.buffer) == BOOL else value.text
        operands = f"{self.spread(address, dimensions)}, {text}"
        if mask.text:
            operands += f", mask={mask.text}"
        self.out.line(
            f'tl.atomic_add({operands}, sem="relaxed")' if op.atomic else f"tl.store({operands})"
        )
