"""Writes one kernel: the functions that measure, run and finish it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from idxc.codegen.cpu.bundles import BUNDLE_BLOCK, BundledGather, BundledScatter
from idxc.codegen.cpu.keyed import measure_keyed, run_keyed
from idxc.codegen.cpu.layout import Layout
from idxc.codegen.cpu.reduction import Reduction
from idxc.codegen.cpu.rows import Loops, Map
from idxc.codegen.cpu.unsorted import measure_unsorted, run_unsorted
from idxc.codegen.text import Writer


class _Shortcut(NamedTuple):
    """A quicker way to run a kernel, which some calls can take."""

    loops: Loops
    condition: str
    measure: Callable[[], None]
    run: Callable[[], None]


def write_kernel(code: Writer, layout: Layout) -> None:
    kernel, name, finish = layout.kernel, layout.name, "0"
    pairs = enumerate(zip(kernel.roles, kernel.widths, strict=True))
    axes = ", ".join(f"v{n}: {role} {width or ''}".rstrip() for n, (role, width) in pairs)
    code.line(f"/* Axes: {axes or 'none'}.\n   Schedule: {layout.schedule}. */")
    layout.write_macros(code)
    if layout.entry is None:
        _write_map(Map(code, layout))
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


def _write_map(loops: Map) -> None:
    schedule, shortcut = loops.schedule, None
    if schedule.rows and len(schedule.features) == 1 and not (schedule.merged or loops.lanes):
        tiled = Layout(loops.layout.name, loops.kernel, replace(schedule, tile=BUNDLE_BLOCK))
        bundles = BundledGather(Map(loops.code, tiled))
        if bundles.loads:
            shortcut = _Shortcut(bundles.loops, bundles.suits(), bundles.measure, bundles.run)
    _write_functions(loops, shortcut)


def _write_reduction(loops: Reduction) -> None:
    schedule, shortcut = loops.schedule, None
    if schedule.unsorted:
        measure, run = partial(measure_unsorted, loops), partial(run_unsorted, loops)
        shortcut = _Shortcut(loops, "!call->plan->offsets", measure, run)
    elif schedule.bundled:
        outer = loops.kernel.axes_of("outer")
        rows = replace(schedule, rows=outer, features=(), tile=None, bundled=False)
        bundles = BundledScatter(
            Reduction(loops.code, Layout(loops.layout.name, loops.kernel, rows))
        )
        shortcut = _Shortcut(bundles.loops, bundles.suits(), bundles.measure, bundles.run)
    _write_functions(loops, shortcut)
    if loops.is_chunked:
        with loops.function("finish"):
            loops.finish()


def _write_functions(loops: Map | Reduction, shortcut: _Shortcut | None) -> None:
    code, layout = loops.code, loops.layout
    with _measuring(code, layout):
        loops.measure()
        if shortcut:
            with code.braces(f"if ({shortcut.condition})"):
                shortcut.measure()
    if shortcut:
        with shortcut.loops.function("shortcut"):
            shortcut.run()
    with loops.function("run"):
        if shortcut:
            with code.braces(f"if ({shortcut.condition})"):
                code.line(f"{layout.name}_shortcut(call, part, parts);", "return;")
        loops.run()
