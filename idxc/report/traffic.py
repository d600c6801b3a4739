"""The bytes that one fused op reads and writes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from math import prod
from typing import NamedTuple

from idxc.passes.schedule.shared.kernel import Fused
from idxc.report.cost import Cost, distinct_elements, indirect, streamed

PLAN_ITEM = 4  # bytes


class Memory(NamedTuple):
    """A tensor, or a view of one, at a call's sizes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    itemsize: int

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return distinct_elements(self.shape, self.strides) * self.itemsize


def points(fused: Fused, extents: Sequence[int], axes: Iterable[int]) -> int:
    """Under a plan or a key, an entry decides its segment."""
    roles = {axis: fused.roles[axis] for axis in axes}
    has_entries = "entry" in roles.values()
    return prod(extents[a] for a, role in roles.items() if role != "segment" or not has_entries)


def traffic(fused: Fused, extents: Sequence[int], buffers: Sequence[Memory]) -> Cost:
    """Each buffer is the whole tensor that the op has a view of."""
    direct, gathered = Counter[int](), Counter[int]()
    for node in (node for node in fused.nodes if node.op == "load"):
        count, shape = points(fused, extents, node.axes), buffers[node.number].shape
        if not any(fused.nodes[n].op == "load" for n in fused.dependencies(node.arguments)):
            direct[node.number] += count
            continue
        if node.guard is not None and len(shape) > 1:  # as in a piece of a concatenation
            rows = (axis for axis in node.axes if fused.roles[axis] != "feature")
            count = min(count, points(fused, extents, rows) * prod(shape[1:]))
        gathered[node.number] += count

    cost = Cost()
    for number in direct.keys() | gathered.keys():
        whole, itemsize = buffers[number].nbytes, buffers[number].itemsize
        reads = indirect(whole, gathered[number] * itemsize)
        reads += streamed(min(whole, direct[number] * itemsize))
        cost += Cost(bytes=min(whole, reads.bytes), far_bytes=reads.far_bytes)
    for store in fused.stores:
        buffer = buffers[store.buffer]
        size = points(fused, extents, store.axes) * buffer.itemsize
        if store.atomic:
            cost += indirect(buffer.nbytes, size, writes=True)
        else:
            cost += streamed(min(size, buffer.nbytes))
    if fused.has_plan:
        planned = (*fused.axes_of("entry"), *fused.axes_of("segment"))
        cost += streamed(PLAN_ITEM * sum(extents[axis] for axis in planned))
    return cost
