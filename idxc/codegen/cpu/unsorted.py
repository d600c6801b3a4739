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

    def add_chunk(into: str) -> None:
        """Combine what was set aside with the current chunk."""
        steps = {}
        for n in loops.sums:
            pair = field(n, "aside[k]"), field(n, "own[0]")
            steps[n] = field(n, into), c_family.combine(nodes[n].text, nodes[n].dtype, *pair)
        loops.assign(steps)

    def reset(cell: str) -> None:
        loops.assign({n: (field(n, cell), body.identity(n)) for n in loops.sums})
        code.line(f"{cell}.size = 0;")

    with code.indented("typedef struct {", "} cell;"):
        for n in loops.sums:
            code.line(f"{C_TYPES[nodes[n].dtype]} sum{n}{f'[{loops.width}]' * loops.is_row(n)};")
        code.line("uint32_t size; /* of the current chunk, plus IDX_LONG if there were others */")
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
    steps = [body.accumulation(n, field(n, "own[0]")) for n in loops.sums]
    body.hoist(steps + loops.epilogue)
    code.line("idx_picks picks;", "int any_long = 0;")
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
            code.line("idx_prefetch(cells, (int64_t)picks.cell[pick + 16], 1);")
            with body.scope(f"if (IDX_RARELY((uint16_t)++own->size > {chunk}))"):
                with body.scope("if (own->size < IDX_LONG)"):
                    reset("aside[k]")
                add_chunk("aside[k]")
                code.line(f"aside[k].size += {chunk};")
                reset("own[0]")
                code.line("own->size = IDX_LONG + 1, any_long = 1;")
            body.run(steps)
    with body.scope("for (int64_t k = 0; any_long && k < owned; ++k)"):
        code.line("cell *const own = cells + k;", "if (own->size < IDX_LONG) continue;")
        add_chunk("own[0]")
        code.line("own->size += aside[k].size - IDX_LONG;")
    is_plain = not loops.schedule.features and all(node.op != "check" for node in nodes)
    with body.scope("#pragma omp simd\n" * is_plain + "for (int64_t k = 0; k < owned; ++k)"):
        body.define(loops.segment, "first + k")
        code.line("const int64_t begin = 0, end = cells[k].size;")
        body.arrays.update({n: field(n, "cells[k]") for n in loops.sums})
        body.run(loops.epilogue)
