"""The loop skeletons that have a plan, but take narrow entries in their own order."""

from __future__ import annotations

from idxc.codegen.cpu.cells import CountedCells, ShortCells
from idxc.codegen.cpu.reduction import Reduction


def measure_unsorted(loops: Reduction) -> None:
    with loops.code.braces("if (!call->plan->offsets)"):
        loops.code.line(
            f"call->work = ({loops.entries} + {loops.segments}) * {loops.row_work()};",
            f"call->most_tasks = idx_min(call->threads, {loops.segments} + 1);",
            "call->partial_bytes = 0;",
        )


def run_unsorted(loops: Reduction) -> None:
    """Each thread owns a range of segments, and picks their entries out of the whole index."""
    code, body, cells = loops.code, loops.body, CountedCells(loops)
    assert loops.segment is not None
    code.line(
        f"const int64_t first = idx_share({loops.segments}, part, parts);",
        f"const int64_t owned = idx_share({loops.segments}, part + 1, parts) - first;",
        "idx_picks picks;",
    )
    cells.allocate("owned")
    cells.clear()
    body.hoist(cells.steps + loops.epilogue)
    with body.scope(f"for (int64_t from = 0; from < {loops.entries}; from += IDX_PICKS)"):
        code.line(
            f"const int64_t to = idx_min(from + IDX_PICKS, {loops.entries});",
            f"const int picked = idx_pick(call, from, to, {loops.segments}, first, owned, &picks);",
            "if (picked < 0) return;",
        )
        with body.scope("for (int pick = 0; pick < picked; ++pick)"):
            code.line("const int64_t k = picks.cell[pick];")
            body.define(loops.segment, "first + k")
            body.define(loops.entry, "from + picks.entry[pick]")
            code.line("idx_prefetch(cells, (int64_t)picks.cell[pick + 16], 1);")
            cells.add()
    cells.deliver("first")


def run_in_entry_order(loops: Reduction) -> None:
    """Rows with no features, where no segment is longer than a chunk. Only the plan's checked copy
    of the index is needed.
    """
    code, body, cells = loops.code, loops.body, ShortCells(loops)
    assert loops.segment is not None
    code.line(
        f"const idx_position *keys = (const idx_position *)call->plan->order - {loops.entries};",
        "const idx_position *offsets = (const idx_position *)call->plan->offsets;",
        f"const int64_t owned = {loops.segments}, last = idx_share(rows, part + 1, parts);",
    )
    cells.allocate("owned")
    with body.scope("for (int64_t row = idx_share(rows, part, parts); row < last; ++row)"):
        loops.decode("row", list(loops.schedule.rows))
        body.hoist(cells.steps + loops.epilogue)
        cells.clear()
        with body.scope(f"#pragma GCC unroll 4\nfor (int64_t e = 0; e < {loops.entries}; ++e)"):
            code.line("const int64_t k = keys[e];")
            body.define(loops.segment, "k")
            body.define(loops.entry, "e")
            cells.add()
        cells.deliver("0", "begin = offsets[k], end = offsets[k + 1]")
