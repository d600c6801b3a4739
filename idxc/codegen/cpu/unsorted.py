"""The loop skeletons that take narrow entries in their own order, to the sorted schedule's bits."""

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
    """Each thread owns a range of segments, whose sums it sets aside after each whole chunk."""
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
    with body.scope(
        "#pragma omp simd\n" * _is_plain(loops) + "for (int64_t k = 0; k < owned; ++k)"
    ):
        body.define(loops.segment, "first + k")
        code.line("const int64_t begin = 0, end = cells[k].size;")
        body.arrays.update({n: field(n, "cells[k]") for n in loops.sums})
        body.run(loops.epilogue)


def run_in_entry_order(loops: Reduction) -> None:
    """Rows with no features, where no segment is longer than a chunk: nothing is set aside, so a
    row is just added up in place. Only the plan's checked copy of the index is needed.
    """
    code, body, nodes = loops.code, loops.body, loops.kernel.nodes
    assert loops.segment is not None
    segments = f"for (int64_t k = 0; k < {loops.segments}; ++k)"
    for n in loops.sums:
        ctype = C_TYPES[nodes[n].dtype]
        cells = f"idx_cells(call, {loops.segments}, sizeof({ctype}))"
        code.line(f"{ctype} *const sum{n} IDX_FREED_ON_RETURN = {cells};", f"if (!sum{n}) return;")
    code.line(
        f"const idx_position *keys = (const idx_position *)call->plan->order - {loops.entries};",
        "const idx_position *offsets = (const idx_position *)call->plan->offsets;",
        "const int64_t last = idx_share(rows, part + 1, parts);",
    )
    steps = [body.accumulation(n, f"sum{n}[k]") for n in loops.sums]
    with body.scope("for (int64_t row = idx_share(rows, part, parts); row < last; ++row)"):
        loops.decode("row", list(loops.schedule.rows))
        body.hoist(steps + loops.epilogue)
        with body.scope(f"#pragma omp simd\n{segments}"):
            code.line(*(f"sum{n}[k] = {body.identity(n)};" for n in loops.sums))
        with body.scope(f"#pragma GCC unroll 4\nfor (int64_t e = 0; e < {loops.entries}; ++e)"):
            code.line("const int64_t k = keys[e];")
            body.define(loops.segment, "k")
            body.define(loops.entry, "e")
            body.run(steps)
        with body.scope("#pragma omp simd\n" * _is_plain(loops) + segments):
            body.define(loops.segment, "k")
            code.line("const int64_t begin = offsets[k], end = offsets[k + 1];")
            body.arrays.update({n: f"sum{n}[k]" for n in loops.sums})
            body.run(loops.epilogue)


def _is_plain(loops: Reduction) -> bool:
    """Whether the epilogue can run on many segments at once."""
    return not loops.schedule.features and all(node.op != "check" for node in loops.kernel.nodes)
