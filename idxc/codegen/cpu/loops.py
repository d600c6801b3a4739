"""Writes one kernel: the functions that measure, run and finish it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from idxc.codegen.cpu.keyed import measure_keyed, run_keyed
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.reduction import Reduction
from idxc.codegen.cpu.rows import Map
from idxc.codegen.cpu.unsorted import measure_unsorted, run_in_entry_order, run_unsorted
from idxc.codegen.text import Writer


def write_kernel(code: Writer, layout: Layout) -> None:
    kernel, name, finish = layout.kernel, layout.name, "0"
    pairs = enumerate(zip(kernel.roles, kernel.widths, strict=True))
    axes = ", ".join(f"v{n}: {role} {width or ''}".rstrip() for n, (role, width) in pairs)
    code.line(f"/* Axes: {axes or 'none'}.\n   Schedule: {layout.schedule}. */")
    layout.write_macros(code)
    if layout.entry is None:
        rows = Map(code, layout)
        with _measuring(code, layout):
            rows.measure()
        with rows.function("run"):
            rows.run()
    elif kernel.key is not None:
        loops = Reduction(code, layout)
        with _measuring(code, layout):
            measure_keyed(loops)
        with loops.function("run"):
            run_keyed(loops)
    else:
        loops = Reduction(code, layout)
        _write_reduction(loops)
        finish = f"{name}_finish" if loops.is_chunked else finish
    code.line(f"\nstatic const idx_kernel {name} = {{{name}_measure, {name}_run, {finish}}};\n")


@contextmanager
def _measuring(code: Writer, layout: Layout) -> Iterator[None]:
    with code.braces(f"\nstatic int {layout.name}_measure(idx_call *call)"):
        layout.write_sizes(code)
        yield
        code.line(f"return !call->work || ({layout.holds()});")


def _write_reduction(loops: Reduction) -> None:
    code, layout, schedule, name = loops.code, loops.layout, loops.schedule, loops.layout.name
    with _measuring(code, layout):
        loops.measure()
        if schedule.unsorted:
            measure_unsorted(loops)
    shortcuts = {}  # each other way to run, and when it is taken
    if schedule.unsorted:
        with loops.function("run_unsorted"):
            run_unsorted(loops)
        shortcuts["run_unsorted"] = "!call->plan->offsets"
    if schedule.bundled:
        outer = loops.kernel.axes_of("outer")
        rows = replace(schedule, rows=outer, features=(), tile=None, bundled=False)
        by_row = Reduction(code, Layout(name, loops.kernel, rows))
        with by_row.function("run_in_entry_order"):
            run_in_entry_order(by_row)
        suits = f"call->plan->longest <= {schedule.chunk} && !call->plan->wraps"
        shortcuts["run_in_entry_order"] = f"{suits} && n{layout.vector} >= call->threads"
    with loops.function("run"):
        for function, condition in shortcuts.items():
            with code.braces(f"if ({condition})"):
                code.line(f"{name}_{function}(call, part, parts);", "return;")
        loops.run()
    if loops.is_chunked:
        with loops.function("finish"):
            loops.finish()
