"""Loop nests for many rows that share an index along their last axis, as in `x[:, i]`.

A thread takes a bundle of four rows and transposes them, so that an entry moves one vector
and not four elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from xdsl.dialects.builtin import i64
from xdsl.ir import Block, SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import ConstantOp
from idxc.dialects.types import scalar_type
from idxc.passes.schedule.cpu.body import Body, needs_of
from idxc.passes.schedule.cpu.choices import ROW_BUNDLE

BUNDLE_BLOCK = 128
MIN_ENTRIES = 32
MAX_TABLE = 1 << 15  # elements in a row; four such rows stay in the second-level cache


def _bundles(body: Body, rows: Sequence[int]) -> AbstractContextManager[Any]:
    return body.scope(sched.ParallelOp, axes=rows[:-1], tile=ROW_BUNDLE, along=rows[-1])


def _blocks(body: Body, axis: int) -> AbstractContextManager[Any]:
    return body.scope(sched.TilesOp, tile=BUNDLE_BLOCK, along=axis)


def _gathered_loads(body: Body) -> dict[int, int]:
    """The loads that a bundle can take, each with the dimension that it gathers along. There are
    none unless they account for every check along the last axis.
    """
    nodes, vector, found = body.nodes, body.vector, {}
    for n, load in enumerate(nodes):
        if load.op == "load" and load.guard is None and body.tiling.rows[-1] in load.axes:
            moving = [d for d, at in enumerate(load.arguments) if vector in nodes[at].axes]
            index = nodes[load.arguments[moving[0]]] if len(moving) == 1 else None
            is_shared = (
                index and index.op == "check" and index.guard is None and index.axes == {vector}
            )
            if is_shared and load.dtype.itemsize == 4:
                found[n] = moving[0]
    covered = {nodes[n].arguments[dimension] for n, dimension in found.items()}
    checks = {n for n, node in enumerate(nodes) if node.op == "check" and vector in node.axes}
    return found if checks == covered else {}


def write_gather(body: Body) -> None:
    chosen = body.tiling
    if not chosen.rows or len(chosen.features) != 1 or chosen.merged or body.lanes:
        return
    if (body.fused.widths[-1] or MIN_ENTRIES) < MIN_ENTRIES or not (loads := _gathered_loads(body)):
        return
    body.follow(replace(chosen, tile=BUNDLE_BLOCK))
    indices = {n: body.nodes[n].arguments[dimension] for n, dimension in loads.items()}
    # It copies whole rows, which pays only if the index picks much of each.
    with body.stage(when="bundled", least_entries=MIN_ENTRIES, longest_row=MAX_TABLE):
        body.hoist(body.stores)
        for index in dict.fromkeys(indices.values()):
            body.keep([index])
        with _bundles(body, chosen.rows):
            body.hoist(body.stores)
            tables = {n: _table(body, n, dimension) for n, dimension in loads.items()}
            with _blocks(body, chosen.features[0]):
                for n, table in tables.items():
                    fields = {"table": table, "keys": body.arrays[indices[n]]}
                    body.arrays[n] = body.add_array(sched.LookupOp, body.nodes[n].dtype, **fields)
                with body.loop(chosen.rows[-1]):
                    body.run(body.stores)


def _table(body: Body, n: int, dimension: int) -> SSAValue:
    load, row = body.nodes[n], body.tiling.rows[-1:]
    index = load.arguments[dimension]
    bound = body.nodes[index].arguments[1]
    body.compute([bound])
    kind, fields = sched.ArrayType(scalar_type(load.dtype)), {"axes": row, "dimension": dimension}
    table = sched.TableOp.around(Block(arg_types=[i64]), kind, length=body.values[bound], **fields)
    body.block.add_op(table)
    with body.inside(table.body, row):
        body.values[index] = body.add(ConstantOp, I64, value=0).result
        body.compute_ready(load.arguments)
        body.load(n, [body.values[m] for m in load.arguments])
    return table.result


def write_scatter(body: Body) -> None:
    """Adds entries in their unsorted order, but chunk by chunk, so the bits are the sort's."""
    rows, [segment], [entry] = map(body.fused.axes_of, ("outer", "segment", "entry"))
    body.follow(replace(body.tiling, rows=rows, features=(), tile=None, bundled=False))
    steps = list(map(body.accumulation, body.sums))

    def is_vector(needs: Sequence[int]) -> bool:
        return not body.fused.has_check(body.fused.dependencies(needs))

    with body.stage(when="bundled", chunk=body.tiling.chunk), _bundles(body, rows):
        body.hoist(steps + body.epilogue)
        totals = body.start(body.sums)
        with _blocks(body, entry):
            wanted = sorted(set(needs_of(steps)) - body.values.keys())
            axes = (rows[-1], entry)
            terms = {
                n: body.add_array(sched.ArrayOp, body.nodes[n].dtype, axes=axes) for n in wanted
            }
            with body.loop(rows[-1], repeats_last=True):
                body.hoist(steps)
                with body.loop(segment, entry, vector=is_vector(wanted)):
                    body.hoist(steps)
                    for n, array in terms.items():
                        body.add(sched.WriteOp, value=body.values[n], array=array)
            body.arrays.update(_transposed(body, terms))
            with body.loop(segment, entry, unroll=4), body.loop(rows[-1], vector=True):
                body.compute(wanted)
                body.write(steps)
        body.totals(sched.FoldOp, totals.values())
        with _blocks(body, segment):
            body.arrays.update(_transposed(body, totals))
            with body.loop(rows[-1]):
                body.hoist(body.epilogue)
                with body.loop(segment, vector=is_vector(needs_of(body.epilogue))):
                    body.run(body.epilogue)


def _transposed(body: Body, arrays: dict[int, SSAValue]) -> dict[int, SSAValue]:
    return {
        n: body.add_array(sched.TransposeOp, body.nodes[n].dtype, array=array)
        for n, array in arrays.items()
    }
