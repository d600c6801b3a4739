"""The loop skeleton for a plan that was left unsorted: narrow entries go in their own order."""

from __future__ import annotations

from idxc.codegen.cpu.cells import CountedCells
from idxc.codegen.cpu.reduction import Reduction


def measure_unsorted(loops: Reduction) -> None:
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
