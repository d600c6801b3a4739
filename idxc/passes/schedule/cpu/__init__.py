"""Schedules for the CPU: threads share rows or chunks, and each loops over a row's features."""

from __future__ import annotations

from idxc.dialects.schedule import KernelOp
from idxc.errors import UnsupportedError
from idxc.passes.schedule.cpu import bundles, cells
from idxc.passes.schedule.cpu.body import Body
from idxc.passes.schedule.cpu.choices import choose_schedule, unit_strides
from idxc.passes.schedule.cpu.rows import Reduction, write_map
from idxc.passes.schedule.shared.kernel import Fused
from idxc.passes.schedule.shared.nest import set_only


def needed_axes(fused: Fused) -> list[int]:
    """The axes that must not be empty, since a store that lacks them stands in a loop over them.

    Only a kernel that was written by hand has any.
    """
    shared = (
        axis for axis, role in enumerate(fused.roles) if role != "entry" and not fused.widths[axis]
    )
    return [axis for axis in shared if any(axis not in store.axes for store in fused.stores)]


def schedule(fused: Fused, name: str) -> KernelOp:
    if any(store.atomic for store in fused.stores):
        raise UnsupportedError("the cpu target has no atomics: compile the module before fusion")
    chosen = choose_schedule(fused)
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
    hints = set_only(
        unit_strides=unit_strides(fused), merged=chosen.merged, payload=len(fused.payload)
    )
    return body.kernel(name, **hints)
