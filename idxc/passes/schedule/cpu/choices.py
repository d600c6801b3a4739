"""How a kernel's axes become loops on the CPU."""

from __future__ import annotations

import math
from dataclasses import dataclass

from idxc.errors import UnsupportedError
from idxc.passes.scatter_to_segments import MAX_UNSORTED_BYTES
from idxc.passes.schedule.shared.kernel import Fused, Node

# These four fix the order of every sum, and so the bits of every result.
LANES = 16
RUN = 16  # the terms of a dense sum that are added in a row, as in eager
SEGMENT_CHUNK = 256
DENSE_CHUNK = 256

REDUCTION_TILE = 1024  # a row's sums stay in the first-level cache
MAP_TILE = 4096
TRANSPOSE_TILE = 256  # each element is a line, which must stay in cache for the rows that follow
LINE = 64
ROW_BUNDLE = 4
BYTES_IN_FLIGHT = 8192  # how much is prefetched ahead
MAX_LOOK_AHEAD = 32  # entries; a plan's order is padded for twice this
MAX_PREFETCHED_BYTES = 2048  # of a row; the hardware follows on from there


@dataclass(frozen=True)
class CpuTiling:
    rows: tuple[int, ...]  # axes that are flattened and shared among threads
    features: tuple[int, ...]  # axes that are looped over within a row; the last is vectorised
    tile: int | None  # the last feature axis is cut into tiles, if its size is not compiled in
    merged: tuple[int, ...]  # axes that join the last one where the strides allow
    chunk: int | None  # entries are reduced this many at a time
    look_ahead: int  # how many entries or rows ahead to prefetch
    # With no feature axis, the last outer axis is looped over as one, a few rows at a time.
    bundled: bool = False
    unsorted: bool = False  # the kernel can also do without the sort


def choose_tiling(kernel: Fused) -> CpuTiling:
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
    ahead, entries_at_once = _look_ahead(kernel), chunk if has_entries else None
    if kernel.key is not None:
        if not is_static:
            raise UnsupportedError("a kernel with idx.key needs static features")
        return CpuTiling(outer, features, None, (), SEGMENT_CHUNK, ahead)
    if kernel.has_plan and outer and not features and not _works_per_entry(kernel):
        return CpuTiling(outer[:-1], outer[-1:], ROW_BUNDLE, (), chunk, ahead, bundled=True)
    if is_static:
        unsorted = _can_skip_sort(kernel)
        return CpuTiling(outer, features, None, merged, entries_at_once, ahead, unsorted=unsorted)
    tile = REDUCTION_TILE if has_entries else TRANSPOSE_TILE if _transposes(kernel) else MAP_TILE
    return CpuTiling(outer + features[:-1], features[-1:], tile, merged, entries_at_once, ahead)


def _transposes(kernel: Fused) -> bool:
    """Whether it reads down the columns of a matrix."""
    row, last = len(kernel.roles) - 2, len(kernel.roles) - 1
    return any(at[-2:] == (last, row) for _, at in kernel.accesses())


def row_bytes(kernel: Fused, node: Node) -> int:
    """The size of a node over its feature axes, with a guess for one that is not compiled in."""
    features = (axis for axis in kernel.axes_of("feature") if axis in node.axes)
    return node.dtype.itemsize * math.prod(kernel.widths[axis] or 64 for axis in features)


def _look_ahead(kernel: Fused) -> int:
    moving = (kernel.axes_of("entry") or kernel.axes_of("outer"))[-1:]
    loads = (n for n in kernel.nodes if n.op == "load" and n.axes.issuperset(moving))
    size = sum(min(row_bytes(kernel, load), MAX_PREFETCHED_BYTES) for load in loads)
    return max(4, min(MAX_LOOK_AHEAD, BYTES_IN_FLIGHT // max(size, 1)))


def _works_per_entry(kernel: Fused) -> bool:
    """Whether anything but the reductions over entries happens for each entry."""
    [entry] = kernel.axes_of("entry")
    in_order = all(map(kernel.is_over_entries, kernel.reductions))
    terms = kernel.dependencies(kernel.nodes[n].arguments[0] for n in kernel.reductions)
    needs_size = any(kernel.nodes[n].op == "segment_size" for n in terms)
    return not in_order or needs_size or any(entry in store.axes for store in kernel.stores)


def _can_skip_sort(kernel: Fused) -> bool:
    """Narrow rows are quicker to add up where they lie than to sort."""
    if not kernel.has_plan or kernel.axes_of("outer") or _works_per_entry(kernel):
        return False
    width = math.prod(width or 1 for width in kernel.widths)
    sums = sum(kernel.nodes[n].dtype.itemsize for n in kernel.reductions)
    return width * sums <= MAX_UNSORTED_BYTES


def _mergeable(kernel: Fused, axes: tuple[int, ...]) -> tuple[int, ...]:
    """The axes before the last that are only ever used beside it, as plain coordinates."""
    if not kernel.axes_of("feature") or not all(map(kernel.is_over_entries, kernel.reductions)):
        return ()
    computed_on = {n for node in kernel.nodes if node.op != "load" for n in node.inputs}
    computed_on |= {store.value for store in kernel.stores}
    last, found = axes[-1], list[int]()
    for axis in reversed(axes[:-1]):
        alike = all(at.count(axis) == at.count(last) <= 1 for _, at in kernel.accesses())
        if not alike or computed_on & {axis, last}:
            break
        found.append(axis)
    return tuple(found)


def static_width(kernel: Fused, tiling: CpuTiling) -> int:
    """The elements in a row, or in a tile of one."""
    return tiling.tile or math.prod(kernel.widths[axis] or 1 for axis in tiling.features)


def unit_strides(kernel: Fused) -> tuple[int, ...]:
    """Pairs of a buffer and its innermost dimension, where the inner loop walks that."""
    found, innermost = dict[tuple[int, int], None](), {len(kernel.roles) - 1}
    if not kernel.axes_of("feature"):
        innermost.update(kernel.axes_of("segment"))
    for buffer, at in kernel.accesses():
        inner = [d for d, n in enumerate(at) if kernel.nodes[n].text != "0"][-1:]
        if inner and kernel.nodes[at[inner[0]]].axes & innermost:
            found[buffer, inner[0]] = None
    return tuple(number for pair in found for number in pair)
