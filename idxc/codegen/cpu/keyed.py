"""The loop skeleton for kernels with a key: a thread owns whole rows, and adds each up in turn."""

from __future__ import annotations

from idxc.codegen.cpu.body import Sink
from idxc.codegen.cpu.cells import CountedCells, ShortCells
from idxc.codegen.cpu.reduction import Reduction


def measure_keyed(loops: Reduction) -> None:
    work = f"{loops.entries} * {loops.row_work()} + {loops.segments} * {loops.width} / 2 + 1"
    loops.code.line(f"call->work = rows * ({work});", "call->most_tasks = rows;")
    loops.measure_output()


def run_keyed(loops: Reduction) -> None:
    if all(node.op != "segment_size" for node in loops.kernel.nodes):
        with loops.body.scope(f"if ({loops.entries} <= {loops.chunk})"):
            _write_rows(loops, ShortCells(loops))
            loops.code.line("return;")
    _write_rows(loops, CountedCells(loops))


def _write_rows(loops: Reduction, cells: ShortCells) -> None:
    code, body, key = loops.code, loops.body, loops.kernel.key
    assert key is not None and loops.segment is not None
    find_cell = Sink((key,), body.axes[key], f"const int64_t k = v{key};")
    sinks = [find_cell, *cells.steps, *loops.epilogue]
    code.line(f"const int64_t owned = {loops.segments}, last = idx_share(rows, part + 1, parts);")
    cells.allocate("owned")
    body.hoist(sinks)
    with body.scope("for (int64_t row = idx_share(rows, part, parts); row < last; ++row)"):
        loops.decode("row", list(loops.schedule.rows))
        body.hoist(sinks)
        cells.clear()
        # An entry varies with its segment, but nothing that is computed from it reads the segment.
        entries = f"#pragma GCC unroll 4\nfor (int64_t e = 0; e < {loops.entries}; ++e)"
        with body.scope(entries, loops.segment):
            body.define(loops.entry, "e")
            body.run([find_cell])
            cells.add()
        cells.deliver("0")
