"""Loop nests that need no sort: narrow segments are added up in the entries' own order.

Each segment has a cell. With a `chunk`, a cell counts its entries, and sets its sums aside
after each whole chunk, which gives the sorted schedule's bits.
"""

from __future__ import annotations

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.passes.schedule.cpu.body import Body, needs_of


def write_keyed(body: Body) -> None:
    """A thread owns whole rows, and adds each one up in turn."""
    with body.stage(chunk=body.tiling.chunk):
        _write_rows(body)
    if all(node.op != "segment_size" for node in body.nodes):
        with body.stage(when="short", most_entries=body.tiling.chunk):
            _write_rows(body)


def _write_rows(body: Body) -> None:
    key, [segment], [entry] = body.fused.key, *map(body.fused.axes_of, ("segment", "entry"))
    assert key is not None
    steps = list(map(body.accumulation, body.sums))
    needs = [key, *needs_of(steps + body.epilogue)]
    body.compute_ready(needs)
    with body.parallel(body.tiling.rows):
        body.compute_ready(needs)
        totals = body.start(body.sums)
        with body.loop(entry, unroll=4):
            # An entry varies with its segment, but nothing that is computed from it reads that.
            body.values[segment] = body.values[entry]
            body.compute_ready([key])
            with body.scope(sched.InSegmentOp, segment=body.values[key]):
                body.run(steps)
        _deliver(body, totals)


def write_unsorted(body: Body) -> None:
    """Each thread owns a range of segments, and picks their entries out of the whole index."""
    steps = list(map(body.accumulation, body.sums))
    with body.stage(when="unsorted", chunk=body.tiling.chunk):
        totals = body.start(body.sums)
        body.hoist(steps + body.epilogue)
        with body.loop(*body.fused.axes_of("segment"), *body.fused.axes_of("entry")):
            body.run(steps)
        _deliver(body, totals)


def _deliver(body: Body, totals: dict[int, SSAValue]) -> None:
    has_check = body.fused.has_check(body.fused.dependencies(needs_of(body.epilogue)))
    with body.loop(*body.fused.axes_of("segment"), vector=not (body.features or has_check)):
        body.arrays.update(totals)
        body.run(body.epilogue)
