"""How a kernel's axes become loops on the CPU."""

from __future__ import annotations

import math
from dataclasses import dataclass

from idxc.codegen.kernel import Fused

# These three fix the order of every sum, and so the bits of every result.
LANES = 16
SEGMENT_CHUNK = 256
DENSE_CHUNK = 256

REDUCTION_TILE = 1024  # a row's sums stay in the first-level cache
MAP_TILE = 4096
LOOK_AHEAD = 8  # entries; a plan's order is padded for twice this


@dataclass(frozen=True)
class Schedule:
    rows: tuple[int, ...]  # axes that are flattened and shared among threads
    features: tuple[int, ...]  # axes that are looped over within a row; the last is vectorised
    tile: int | None  # the last feature axis is cut into tiles, if its size is not compiled in
    merged: tuple[int, ...]  # axes that join the last one where the strides allow
    chunk: int | None  # entries are reduced this many at a time

    def __str__(self) -> str:
        return ", ".join(f"{name} = {value}" for name, value in vars(self).items() if value)


def choose_schedule(kernel: Fused) -> Schedule:
    outer, features = kernel.axes_of("outer"), kernel.axes_of("feature")
    has_entries = "entry" in kernel.roles
    chunk = SEGMENT_CHUNK if kernel.has_plan else DENSE_CHUNK * (1 if features else LANES)
    widths = [kernel.widths[axis] for axis in features]
    is_static = None not in widths
    merged = _mergeable(kernel, features if has_entries else outer + features)
    if is_static and widths and (widths[-1] or 0) % LANES == 0:
        merged = ()
    if set(merged) & set(outer) and len(merged) + 1 == len(kernel.roles):
        is_static = False  # narrow rows that follow one another are best taken as one long row
    elif is_static:
        merged = tuple(axis for axis in merged if axis in features)
    if is_static:
        return Schedule(outer, features, None, merged, chunk if has_entries else None)
    tile = REDUCTION_TILE if has_entries else MAP_TILE
    rows = outer + features[:-1]
    return Schedule(rows, features[-1:], tile, merged, chunk if has_entries else None)


def accesses(kernel: Fused) -> list[tuple[int, tuple[int, ...]]]:
    """The buffer and the coordinates of each load and store."""
    loads = [(node.number, node.arguments) for node in kernel.nodes if node.op == "load"]
    return loads + [(store.buffer, store.coordinates) for store in kernel.stores]


def _mergeable(kernel: Fused, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The axes before the last that are only ever used beside it, as plain coordinates."""
    if not kernel.axes_of("feature") or not all(map(kernel.is_over_entries, kernel.reductions)):
        return ()
    computed_on = {n for node in kernel.nodes if node.op != "load" for n in node.inputs}
    computed_on |= {store.value for store in kernel.stores}
    last, found = axes[-1], list[int]()
    for axis in reversed(axes[:-1]):
        alike = all(at.count(axis) == at.count(last) <= 1 for _, at in accesses(kernel))
        if not alike or computed_on & {axis, last}:
            break
        found.append(axis)
    return tuple(found)


def static_width(kernel: Fused, schedule: Schedule) -> int:
    """The elements in a row, or in a tile of one."""
    return schedule.tile or math.prod(kernel.widths[axis] or 1 for axis in schedule.features)
