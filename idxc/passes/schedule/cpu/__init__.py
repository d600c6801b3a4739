"""Schedules for the CPU: threads share rows or chunks, and each loops over a row's features."""

from __future__ import annotations

from idxc.dialects.schedule import KernelOp
from idxc.errors import UnsupportedError
from idxc.passes.schedule.cpu import bundles, cells
from idxc.passes.schedule.cpu.body import Body
from idxc.passes.schedule.cpu.choices import choose_tiling, unit_strides
from idxc.passes.schedule.cpu.rows import Reduction, write_map
from idxc.passes.schedule.shared.kernel import Fused


def schedule(fused: Fused, name: str) -> KernelOp:
    if any(store.atomic for store in fused.stores):
        raise UnsupportedError("the cpu target has no atomics: compile the module before fusion")
    chosen = choose_tiling(fused)
    body = Body(fused, chosen)
    if "entry" not in fused.roles:
        write_map(body)
        bundles.write_gather(body)
    elif fused.key is not None:
        cells.write_keyed(body)
    else:
        Reduction(body).write()
        if chosen.unsorted:
            cells.write_unsorted(body)
        elif chosen.bundled:
            bundles.write_scatter(body)
    return body.kernel(
        name, unit_strides=unit_strides(fused), merged=chosen.merged, payload=len(fused.payload)
    )
