"""Scratch memory in which narrow segments are added up in the entries' own order.

Both kinds give the sorted schedule's bits. In their code `k` counts from the first segment that the
thread owns, and `owned` is how many it owns.
"""

from __future__ import annotations

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.reduction import Reduction
from idxc.codegen.text import Writer

_EACH_CELL = "for (int64_t k = 0; k < owned; ++k)"


def allocate(code: Writer, name: str, ctype: str, count: str) -> None:
    memory = f"idx_scratch(call, {count}, sizeof({ctype}))"
    code.line(f"{ctype} *const {name} IDX_FREED_ON_RETURN = {memory};", f"if (!{name}) return;")


class ShortCells:
    """For segments known to be no longer than a chunk, which need not be counted."""

    def __init__(self, loops: Reduction) -> None:
        self.loops, self.code, self.body = loops, loops.code, loops.body
        self.steps = [self.body.accumulation(n, self._total(n)) for n in loops.sums]

    def _total(self, n: int) -> str:
        row = f" * {self.loops.width} + {self.body.feature_position()}"
        return f"sum{n}[k{row * self.loops.is_row(n)}]"

    def allocate(self, most: str) -> None:
        for n in self.loops.sums:
            count = f"{most} * {self.loops.width ** self.loops.is_row(n)}"
            allocate(self.code, f"sum{n}", C_TYPES[self.loops.kernel.nodes[n].dtype], count)

    def clear(self) -> None:
        with self.body.scope(_EACH_CELL):
            self.loops.assign({n: (self._total(n), self.body.identity(n)) for n in self.loops.sums})

    def add(self) -> None:
        self.body.run(self.steps)

    def deliver(self, first: str, bounds: str = "") -> None:
        """Run the epilogue. `bounds` defines `begin` and `end`, which give a segment's size."""
        loops = self.loops
        assert loops.segment is not None
        checks = (
            n for n in loops.kernel.dependencies(n for sink in loops.epilogue for n in sink.needs)
        )
        is_scalar = loops.schedule.features or any(
            loops.kernel.nodes[n].op == "check" for n in checks
        )
        with self.body.scope("#pragma omp simd\n" * (not is_scalar) + _EACH_CELL):
            self.body.define(loops.segment, f"{first} + k")
            self.code.line(*[f"const int64_t {bounds};"] * bool(bounds))
            self.body.arrays.update({n: self._total(n) for n in loops.sums})
            self.body.run(loops.epilogue)


class CountedCells(ShortCells):
    """A cell counts its entries, and sets its sums aside after each whole chunk."""

    def _total(self, n: int, cell: str = "cells[k]") -> str:
        return f"{cell}.sum{n}" + f"[{self.body.feature_position()}]" * self.loops.is_row(n)

    def _reset(self, cell: str) -> None:
        self.loops.assign(
            {n: (self._total(n, cell), self.body.identity(n)) for n in self.loops.sums}
        )
        self.code.line(f"{cell}.size = 0;")

    def _add_chunk(self, into: str) -> None:
        """Combine what was set aside with the current chunk."""
        nodes, steps = self.loops.kernel.nodes, {}
        for n in self.loops.sums:
            pair = self._total(n, "aside[k]"), self._total(n)
            steps[n] = self._total(n, into), c_family.combine(nodes[n].text, nodes[n].dtype, *pair)
        self.loops.assign(steps)

    def allocate(self, most: str) -> None:
        code, loops = self.code, self.loops
        code.line("enum { IDX_LONG = 1 << 16 };")
        with code.indented("typedef struct {", "} cell;"):
            for n in loops.sums:
                row = f"[{loops.width}]" * loops.is_row(n)
                code.line(f"{C_TYPES[loops.kernel.nodes[n].dtype]} sum{n}{row};")
            code.line(
                "uint32_t size; /* of the current chunk, plus IDX_LONG if there were others */"
            )
        allocate(code, "cells", "cell", f"2 * {most}")
        code.line(f"cell *const aside = cells + {most}; /* touched only for long segments */")

    def clear(self) -> None:
        self.code.line("int any_long = 0;")
        with self.body.scope(_EACH_CELL):
            self._reset("cells[k]")

    def add(self) -> None:
        code, body, chunk = self.code, self.body, self.loops.chunk
        with body.scope(f"if (IDX_RARELY((uint16_t)++cells[k].size > {chunk}))"):
            with body.scope("if (cells[k].size < IDX_LONG)"):
                self._reset("aside[k]")
            self._add_chunk("aside[k]")
            code.line("++aside[k].size; /* in chunks */")
            self._reset("cells[k]")
            code.line("cells[k].size = IDX_LONG + 1, any_long = 1;")
        super().add()

    def deliver(self, first: str, bounds: str = "") -> None:
        with self.body.scope("for (int64_t k = 0; any_long && k < owned; ++k)"):
            self.code.line("if (cells[k].size < IDX_LONG) continue;")
            self._add_chunk("cells[k]")
        earlier = f"cells[k].size < IDX_LONG ? 0 : -(int64_t)aside[k].size * {self.loops.chunk}"
        super().deliver(first, f"begin = {earlier}, end = (uint16_t)cells[k].size")
