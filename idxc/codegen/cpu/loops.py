"""Writes one kernel: the functions that measure, run and finish it."""

from __future__ import annotations

from dataclasses import replace

from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.reduction import Reduction
from idxc.codegen.cpu.rows import Map
from idxc.codegen.cpu.unsorted import measure_unsorted, run_in_entry_order, run_unsorted
from idxc.codegen.text import Writer


def write_kernel(code: Writer, layout: Layout) -> None:
    kernel, name, unsorted = layout.kernel, layout.name, layout.schedule.unsorted
    pairs = enumerate(zip(kernel.roles, kernel.widths, strict=True))
    axes = ", ".join(f"v{n}: {role} {width or ''}".rstrip() for n, (role, width) in pairs)
    code.line(f"/* Axes: {axes or 'none'}.\n   Schedule: {layout.schedule}. */")
    layout.write_macros(code)
    loops = Map(code, layout) if layout.entry is None else Reduction(code, layout)
    with code.braces(f"\nstatic int {name}_measure(idx_call *call)"):
        layout.write_sizes(code)
        loops.measure()
        if isinstance(loops, Reduction) and unsorted:
            measure_unsorted(loops)
        code.line(f"return !call->work || ({layout.holds()});")
    if isinstance(loops, Reduction) and unsorted:
        with loops.function("run_unsorted"):
            run_unsorted(loops)
    if layout.schedule.bundled:
        rows = replace(layout.schedule, features=(), tile=None, bundled=False)
        by_row = Reduction(code, Layout(name, kernel, replace(rows, rows=kernel.axes_of("outer"))))
        with by_row.function("run_in_entry_order"):
            run_in_entry_order(by_row)
    with loops.function("run"):
        if layout.schedule.bundled:
            suits = f"call->plan->longest <= {layout.schedule.chunk} && !call->plan->wraps"
            with code.braces(f"if ({suits} && n{layout.vector} >= call->threads)"):
                code.line(f"{name}_run_in_entry_order(call, part, parts);", "return;")
        if unsorted:
            with code.braces("if (!call->plan->offsets)"):
                code.line(f"{name}_run_unsorted(call, part, parts);", "return;")
        loops.run()
    finish = "0"
    if isinstance(loops, Reduction) and loops.is_chunked:
        finish = f"{name}_finish"
        with loops.function("finish"):
            loops.finish()
    code.line(f"\nstatic const idx_kernel {name} = {{{name}_measure, {name}_run, {finish}}};\n")
