"""The loop skeleton that reduces narrow rows with no sort.

Each thread owns a range of segments, and takes its entries in their own order. A segment's sums
are set aside whenever it has had a whole chunk, so the bits are those of the sorted schedule.
"""

from __future__ import annotations

from idxc.codegen import c_family
from idxc.codegen.c_family import C_TYPES
from idxc.codegen.cpu.reduction import Reduction


def measure_unsorted(loops: Reduction) -> None:
    with loops.code.braces("if (!call->plan->offsets)"):
        loops.code.line(
            f"call->work = ({loops.entries} + {loops.segments}) * {loops.row_work()};",
            f"call->most_tasks = idx_min(call->threads, {loops.segments} + 1);",
            "call->partial_bytes = 0;",
        )


def run_unsorted(loops: Reduction) -> None:
    code, body, chunk, nodes = loops.code, loops.body, loops.chunk, loops.kernel.nodes
    assert loops.segment is not None

    def field(n: int, cell: str) -> str:
        return f"{cell}.sum{n}" + f"[{body.feature_position()}]" * loops.is_row(n)

    def combined(n: int, earlier: str, later: str) -> str:
        return c_family.combine(nodes[n].text, nodes[n].dtype, earlier, later)

    def reset(cell: str) -> None:
        loops.assign({n: (field(n, cell), body.identity(n)) for n in loops.sums})

    with code.indented("typedef struct {", "} cell;"):
        for n in loops.sums:
            code.line(f"{C_TYPES[nodes[n].dtype]} sum{n}{f'[{loops.width}]' * loops.is_row(n)};")
        code.line("uint32_t size;")
    code.line(
        f"const int64_t first = idx_share({loops.segments}, part, parts);",
        f"const int64_t owned = idx_share({loops.segments}, part + 1, parts) - first;",
        "/* The sums set aside are touched only for long segments. */",
        "cell *const cells IDX_FREED_ON_RETURN = idx_cells(call, 2 * owned, sizeof(cell));",
        "if (!cells) return;",
        "cell *const aside = cells + owned;",
    )
    with body.scope("for (int64_t k = 0; k < owned; ++k)"):
        reset("cells[k]")
        code.line("cells[k].size = 0;")
    steps = [body.accumulation(n, field(n, "own[0]")) for n in loops.sums]
    body.hoist(steps + loops.epilogue)
    code.line("idx_picks picks;")
    with body.scope(f"for (int64_t from = 0; from < {loops.entries}; from += IDX_PICKS)"):
        end, range_ = (
            f"idx_min(from + IDX_PICKS, {loops.entries})",
            f"{loops.segments}, first, owned",
        )
        code.line(f"const int picked = idx_pick(call, from, {end}, {range_}, &picks);")
        code.line("if (picked < 0) return;")
        with body.scope("for (int pick = 0; pick < picked; ++pick)"):
            code.line("const int64_t k = picks.cell[pick];", "cell *const own = cells + k;")
            body.define(loops.segment, "first + k")
            body.define(loops.entry, "from + picks.entry[pick]")
            code.line("const uint32_t size = own->size++;")
            with body.scope(f"if (IDX_RARELY((size % {chunk} == 0) & (size != 0)))"):
                with body.scope(f"if (size == {chunk})"):
                    reset("aside[k]")
                pairs = {n: (field(n, "aside[k]"), field(n, "own[0]")) for n in loops.sums}
                loops.assign({n: (pair[0], combined(n, *pair)) for n, pair in pairs.items()})
                reset("own[0]")
            body.run(steps)
    with body.scope("for (int64_t k = 0; k < owned; ++k)"):
        body.define(loops.segment, "first + k")
        code.line("const int64_t begin = 0, end = cells[k].size;")
        with body.scope(f"if (IDX_RARELY(end - begin > {chunk}))"):
            pairs = {n: (field(n, "aside[k]"), field(n, "cells[k]")) for n in loops.sums}
            loops.assign({n: (pair[1], combined(n, *pair)) for n, pair in pairs.items()})
        body.arrays.update({n: field(n, "cells[k]") for n in loops.sums})
        body.run(loops.epilogue)
