"""What the printers of all targets share: walking a stage, and naming its values."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

from xdsl.ir import Block, Operation, SSAValue

from idxc.codegen.names import Names
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.elementwise import ConstantOp, ElementwiseOp
from idxc.dialects.locations import line_of


class KernelInfo:
    """A `sched.kernel`, with what every printer asks of it. Its run-time numbers are each buffer's
    offset and strides, and then its sizes.
    """

    def __init__(self, op: sched.KernelOp, names: Names) -> None:
        self.op, self.names, self.stages = op, names, op.stages
        self.roles, self.has_plan, self.size_count = op.roles, op.has_plan, op.sizes
        self.widths = [width or None for width in op.widths]
        self.outer, self.features = op.axes_of("outer"), op.axes_of("feature")
        self.segment, self.entry = (next(iter(op.axes_of(r)), -1) for r in ("segment", "entry"))
        self.buffers = list(op.buffers)
        self.written = self.buffers[len(self.buffers) - op.writes :]
        self.first_number: dict[SSAValue, int] = {}
        self.first_size = 0
        for buffer in self.buffers:
            names.add(buffer, "out" if buffer in self.written else "in")
            self.first_number[buffer] = self.first_size
            self.first_size += 1 + sched.rank_of(buffer)

    def stride_number(self, buffer: SSAValue, dimension: int) -> int:
        return self.first_number[buffer] + 1 + dimension

    def stride(self, buffer: SSAValue, dimension: int) -> str:
        return f"{self.names[buffer]}_stride{dimension}"

    def position(self, axis: int) -> str:
        role = self.roles[axis]
        return role if role in ("segment", "entry") else f"{role}{axis}"

    @cached_property
    def variation(self) -> dict[SSAValue, sched.Axes]:
        return sched.variation(self.op)

    def axes_of_store(self, op: sched.StoreOp) -> sched.Axes:
        """It must run once for each point of these."""
        if op.atomic:
            return sched.Axes(range(len(self.roles)))
        return sched.Axes().union(*(self.variation[value] for value in op.operands[1:]))

    def adds_floats(self) -> bool:
        stores = sched.inside(self.op, sched.StoreOp)
        return any(op.atomic and sched.element_of(op.buffer).is_float for op in stores)


@cache
def _method(kind: type[Operation]) -> str:
    return "print_" + (
        "elementwise" if issubclass(kind, ElementwiseOp) else kind.name.partition(".")[2]
    )


class StagePrinter:
    """Prints the op `sched.for` by the method `print_for`, and so on.

    The target's `limits.py` has already refused whatever these methods cannot print.
    """

    COMMENT = "//"

    def __init__(self, kernel: KernelInfo, stage: sched.StageOp, out: Writer) -> None:
        self.kernel, self.stage, self.out, self.names = kernel, stage, out, kernel.names
        self._line = ""
        self._ops: dict[type[Operation], list[Operation]] = {}
        for op in sched.inside(stage, Operation):
            self._ops.setdefault(type(op), []).append(op)

    def all_of(self, *kinds: type[Any]) -> list[Any]:
        """The stage's ops of these kinds, at any depth."""
        return [op for kind in kinds for op in self._ops.get(kind, ())]

    def first_of(self, *kinds: type[Any]) -> Any:
        return next(iter(self.all_of(*kinds)), None)

    def print_block(self, block: Block) -> None:
        self._line = ""
        self.print_ops(block.ops)

    def print_ops(self, ops: Iterable[Operation]) -> None:
        for op in ops:
            if (line := line_of(op.location)) and line != self._line:
                self._line = line
                place = re.sub(r"[^\w.:<>-]", "_", line, flags=re.ASCII)
                self.out.line(f"{self.COMMENT} from {place}")
            getattr(self, _method(type(op)))(op)


def constant_of(value: SSAValue) -> float | None:
    return value.owner.value if isinstance(value.owner, ConstantOp) else None


def checks_behind(values: Iterable[SSAValue]) -> list[SSAValue]:
    """The checks that must all have passed before `values` may be used as coordinates."""
    return [value for value in dependencies(values) if isinstance(value.owner, sched.CheckOp)]


def dependencies(values: Iterable[SSAValue]) -> list[SSAValue]:
    """The scalars that these are computed from, and they too. It stops at reductions."""
    found, pending = dict[SSAValue, None](), list(values)
    while pending:
        if (value := pending.pop()) not in found:
            found[value] = None
            if isinstance(value.owner, ElementwiseOp | sched.CheckOp):
                pending += value.owner.operands
            elif isinstance(value.owner, sched.LoadOp):
                pending += value.owner.arguments
    return list(reversed(found))
