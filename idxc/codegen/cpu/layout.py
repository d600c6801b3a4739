"""A kernel's arguments as C variables, and what its code assumes of their strides.

Each assumption is a macro. When a call breaks one, the kernel says so without running, and the
runtime builds it again with that macro changed. No argument is ever copied.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.schedule import Schedule, accesses
from idxc.codegen.kernel import Fused
from idxc.codegen.text import Writer


class Layout:
    """Names: `b2` is a buffer, `s2_0` one of its strides, and `n1` a size or an axis's extent."""

    def __init__(self, name: str, kernel: Fused, schedule: Schedule) -> None:
        self.name, self.kernel, self.schedule = name, kernel, schedule
        self._starts = [0]
        for buffer in kernel.buffers:
            self._starts.append(self._starts[-1] + 1 + buffer.rank)
        entry = kernel.axes_of("entry")
        self.entry = entry[0] if entry else None
        dense_entry = None if kernel.axes_of("segment") else self.entry
        self.vector = schedule.features[-1] if schedule.features else dense_entry
        self._merges_statically = bool(schedule.merged) and schedule.tile is None
        self._merged_macro = f"{name.upper()}_MERGED"

    def _stride(self, buffer: int, dimension: int) -> int:
        """Where a stride is among the numbers."""
        return self._starts[buffer] + 1 + dimension

    def stride(self, buffer: int, dimension: int) -> str:
        return f"numbers[{self._stride(buffer, dimension)}]"

    @cached_property
    def _steps(self) -> dict[tuple[int, int], str]:
        """The strides taken to be 1: a buffer's innermost, where the inner loop walks it."""
        steps, innermost = {}, {len(self.kernel.roles) - 1}
        if not self.kernel.axes_of("feature"):
            innermost.update(self.kernel.axes_of("segment"))
        for buffer, at in accesses(self.kernel):
            inner = [d for d, n in enumerate(at) if self.kernel.nodes[n].text != "0"][-1:]
            if inner and self.kernel.nodes[at[inner[0]]].axes & innermost:
                steps[buffer, inner[0]] = f"{self.name.upper()}_STEP_{buffer}_{inner[0]}"
        return steps

    def _merge_conditions(self, axis: int) -> list[tuple[int, int]]:
        """Pairs of strides: the first must be the second times the extent inside `axis`."""
        pairs = (
            (self._stride(buffer, at.index(axis)), self._stride(buffer, at.index(self.vector)))
            for buffer, at in accesses(self.kernel)
            if axis in at
        )
        return list(dict.fromkeys(pairs))

    def _static_merges(self) -> list[tuple[int, int, int]]:
        if not self._merges_statically:
            return []
        widths = self.kernel.widths
        return [
            (outer, inner, math.prod(width or 1 for width in widths[axis + 1 :]))
            for axis in self.schedule.merged
            for outer, inner in self._merge_conditions(axis)
        ]

    def assumptions(self, first: int) -> list[dict[str, Any]]:
        """For the runtime: which of the launch's numbers each macro speaks of."""
        steps = [
            {"macro": macro, "stride": first + self._stride(*where)}
            for where, macro in self._steps.items()
        ]
        return steps + [
            {"macro": self._merged_macro, "stride": first + a, "inner": first + b, "times": times}
            for a, b, times in self._static_merges()
        ]

    def write_macros(self, code: Writer) -> None:
        for macro in [*self._steps.values(), *[self._merged_macro] * self._merges_statically]:
            code.line(f"#ifndef {macro}", f"#define {macro} 1", "#endif")

    def holds(self) -> str:
        """Whether a call meets the assumptions."""
        tests = [
            f"({macro} < 0 || numbers[{self._stride(*where)}] == {macro})"
            for where, macro in self._steps.items()
        ]
        tests += [
            f"(!{self._merged_macro} || numbers[{outer}] == {times} * numbers[{inner}])"
            for outer, inner, times in self._static_merges()
        ]
        if self.kernel.has_plan:
            fits = "call->plan->position_bytes == sizeof(idx_position)"
            tests.append(f"({fits} || !call->plan->offsets)" if self.schedule.unsorted else fits)
        return "\n    && ".join(tests) or "1"

    def write_sizes(self, code: Writer) -> None:
        kernel, schedule = self.kernel, self.schedule
        code.line("const int64_t *const numbers __attribute__((unused)) = call->numbers;")
        sizes = [f"numbers[{self._starts[-1] + n}]" for n in range(kernel.size_count)]
        if schedule.tile is None:
            for axis in schedule.features:
                sizes[axis] = str(kernel.widths[axis])
        if self._merges_statically and self.vector is not None:
            whole = math.prod(int(sizes[axis]) for axis in (*schedule.merged, self.vector))
            for axis, extent in [*((axis, 1) for axis in schedule.merged), (self.vector, whole)]:
                sizes[axis] = f"{self._merged_macro} ? {extent} : {sizes[axis]}"
        if sizes:
            declared = ", ".join(f"n{n} = {size}" for n, size in enumerate(sizes))
            code.line(f"int64_t {declared};")
        if schedule.tile is not None:
            self._write_merges(code)
            code.line(f"const int64_t tiles = idx_ceil_div(n{self.vector}, {schedule.tile});")
        rows = [f"n{axis}" for axis in schedule.rows] + ["tiles"] * (schedule.tile is not None)
        code.line(f"const int64_t rows = {' * '.join(rows) or 1};")

    def _write_merges(self, code: Writer) -> None:
        inner = f"n{self.vector}"
        for axis in self.schedule.merged:
            pairs = self._merge_conditions(axis)
            dense = " && ".join(f"numbers[{a}] == {inner} * numbers[{b}]" for a, b in pairs)
            code.line(f"if ({dense or 1}) {inner} *= n{axis}, n{axis} = 1;")

    def write_buffers(self, code: Writer) -> None:
        for number, buffer in enumerate(self.kernel.buffers):
            pointer = f"{'' if buffer.is_written else 'const '}{C_TYPES[buffer.dtype]} *"
            start = f"({pointer})call->pointers[{number}] + numbers[{self._starts[number]}]"
            code.line(f"{pointer}b{number} = {start};")
            strides = []
            for dimension in range(buffer.rank):
                stride = self.stride(number, dimension)
                if macro := self._steps.get((number, dimension)):
                    stride = f"{macro} < 0 ? {stride} : {macro}"
                strides.append(f"s{number}_{dimension} = {stride}")
            if strides:
                code.line(f"const int64_t {', '.join(strides)};")

    @staticmethod
    def offset(buffer: int, coordinates: list[str]) -> str:
        return " + ".join(f"{at} * s{buffer}_{d}" for d, at in enumerate(coordinates)) or "0"
