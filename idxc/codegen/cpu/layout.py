"""A kernel's arguments as C variables, and what its code assumes of their strides.

Each assumption is a macro. When a call breaks one, the kernel says so without running, and the
runtime builds it again with that macro changed. No argument is ever copied.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.printer import KernelInfo
from idxc.codegen.text import Writer
from idxc.dialects import schedule as sched
from idxc.dialects.schedule import axis_of


class Layout:
    """`n1` is a size, or an extent. The `merged` axes join the last where the strides allow."""

    def __init__(self, name: str, kernel: KernelInfo) -> None:
        self.name, self.kernel = name, kernel
        self.general = next(stage for stage in kernel.stages if stage.when == "always")
        self.merged, self.last = kernel.op.merged, len(kernel.roles) - 1
        is_tiled = any(op.tile for op in sched.inside(self.general, sched.ParallelOp))
        self._merged_macro = f"{name.upper()}_MERGED" if self.merged and not is_tiled else ""
        pairs = kernel.op.unit_strides
        self._steps = {
            (kernel.buffers[buffer], dimension): f"{name.upper()}_STEP_{buffer}_{dimension}"
            for buffer, dimension in zip(pairs[::2], pairs[1::2], strict=True)
        }

    def number(self, buffer: SSAValue, dimension: int) -> str:
        return f"numbers[{self.kernel.stride_number(buffer, dimension)}]"

    def _merge_conditions(self, axis: int) -> list[tuple[int, int]]:
        """Pairs of strides: the first must be the second times the extent inside `axis`."""
        found = set[tuple[int, int]]()
        for op in sched.inside(self.general, sched.LoadOp | sched.StoreOp):
            axes = list(map(axis_of, op.coordinates))
            if axis in axes and self.last in axes:
                outer, inner = (
                    self.kernel.stride_number(op.buffer, axes.index(a)) for a in (axis, self.last)
                )
                found.add((outer, inner))
        return sorted(found)

    def _static_merges(self) -> list[tuple[int, int, int]]:
        widths = self.kernel.widths
        return [
            (outer, inner, math.prod(width or 1 for width in widths[axis + 1 :]))
            for axis in (self.merged if self._merged_macro else ())
            for outer, inner in self._merge_conditions(axis)
        ]

    def assumptions(self, first: int) -> list[dict[str, Any]]:
        """For the runtime: which of the launch's numbers each macro speaks of."""
        steps = [
            {"macro": macro, "stride": first + self.kernel.stride_number(*where)}
            for where, macro in self._steps.items()
        ]
        return steps + [
            {"macro": self._merged_macro, "stride": first + a, "inner": first + b, "times": times}
            for a, b, times in self._static_merges()
        ]

    @property
    def can_skip_sort(self) -> bool:
        return any(stage.when == "unsorted" for stage in self.kernel.stages)

    def write_macros(self, out: Writer) -> None:
        for macro in filter(None, [*self._steps.values(), self._merged_macro]):
            out.line(f"#ifndef {macro}", f"#define {macro} 1", "#endif")

    def holds(self) -> str:
        """Whether a call meets the assumptions."""
        tests = [
            f"({macro} < 0 || {self.number(*at)} == {macro})" for at, macro in self._steps.items()
        ]
        tests += [
            f"(!{self._merged_macro} || numbers[{outer}] == {times} * numbers[{inner}])"
            for outer, inner, times in self._static_merges()
        ]
        if self.kernel.has_plan:
            fits = "call->plan->position_bytes == sizeof(idx_position)"
            tests.append(f"({fits} || !call->plan->offsets)" if self.can_skip_sort else fits)
        return "\n    && ".join(tests) or "1"

    def write_sizes(self, out: Writer) -> None:
        kernel, last = self.kernel, self.last
        out.line("const int64_t *const numbers __attribute__((unused)) = call->numbers;")
        sizes = [f"numbers[{kernel.first_size + n}]" for n in range(kernel.size_count)]
        is_merged_at_run_time = self.merged and not self._merged_macro
        for axis, width in enumerate(() if is_merged_at_run_time else kernel.widths):
            sizes[axis] = str(width or sizes[axis])
        if self._merged_macro:
            whole = math.prod(int(sizes[axis]) for axis in (*self.merged, last))
            for axis, extent in [*((axis, 1) for axis in self.merged), (last, whole)]:
                sizes[axis] = f"{self._merged_macro} ? {extent} : {sizes[axis]}"
        if sizes:
            out.line(f"int64_t {', '.join(f'n{n} = {size}' for n, size in enumerate(sizes))};")
        for axis in self.merged if is_merged_at_run_time else ():
            pairs = self._merge_conditions(axis)
            dense = " && ".join(f"numbers[{a}] == n{last} * numbers[{b}]" for a, b in pairs)
            out.line(f"if ({dense or 1}) n{last} *= n{axis}, n{axis} = 1;")

    def write_buffers(self, out: Writer) -> None:
        kernel = self.kernel
        for number, buffer in enumerate(kernel.buffers):
            pointer = f"{C_TYPES[sched.element_of(buffer)]} *"
            pointer = pointer if buffer in kernel.written else f"const {pointer}"
            start = f"({pointer})call->pointers[{number}] + numbers[{kernel.first_number[buffer]}]"
            out.line(f"{pointer}{kernel.names[buffer]} = {start};")
            for dimension in range(sched.rank_of(buffer)):
                stride = self.number(buffer, dimension)
                if macro := self._steps.get((buffer, dimension)):
                    stride = f"{macro} < 0 ? {stride} : {macro}"
                out.line(f"const int64_t {kernel.stride(buffer, dimension)} = {stride};")

    def offset(self, buffer: SSAValue, coordinates: Sequence[str]) -> str:
        terms = (f"{at} * {self.kernel.stride(buffer, d)}" for d, at in enumerate(coordinates))
        return " + ".join(terms) or "0"
