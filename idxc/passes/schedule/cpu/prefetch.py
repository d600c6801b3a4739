"""Asks early for the rows that an index or a plan will lead to, which no hardware can guess."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xdsl.ir import SSAValue

from idxc.dialects import schedule as sched
from idxc.dialects.dtypes import I64
from idxc.dialects.elementwise import ELEMENTWISE, CastOp
from idxc.dialects.types import dtype_of
from idxc.passes.schedule.cpu.body import Body
from idxc.passes.schedule.cpu.choices import LINE, MAX_PREFETCHED_BYTES, row_bytes
from idxc.passes.schedule.shared.kernel import Node


def write_prefetches(body: Body, moving: Sequence[int]) -> None:
    """With a plan, single values are fetched twice as early, since addresses may need them."""
    fused, distance, done = body.fused, body.tiling.look_ahead, set[object]()
    near, far = _Ahead(body, moving, distance), _Ahead(body, moving, 2 * distance)
    accesses = [*zip(fused.nodes, body.axes, strict=True), *_stores_out_of_order(body)]
    for n, (node, axes) in enumerate(accesses):
        if node.op != "load" or moving[-1] not in axes or body.tiling.bundled:
            continue
        is_indexed = fused.has_check(fused.dependencies(node.arguments))
        if not (is_indexed or fused.has_plan):
            continue
        ahead = near if is_indexed or node.axes & set(body.features) else far
        is_safe = node.guard is None and all(map(ahead.is_safe, node.arguments))
        if is_safe and (size := _row_bytes(body, node)):
            source, at = body.buffers[node.number], tuple(map(ahead.value, node.arguments))
            if (line := (source, at[:-1], _line_in_row(body, node) or at[-1])) not in done:
                done.add(line)
                body.add(sched.PrefetchOp, source=source, at=at, bytes=size, **_column(body, n))


def _stores_out_of_order(body: Body) -> Iterator[tuple[Node, frozenset[int]]]:
    """Each store as a load: in a plan's order it too has to wait for its cache line."""
    for store in body.fused.stores if body.fused.has_plan else ():
        if not body.can_stream(store):
            dtype = body.fused.buffers[store.buffer].dtype
            yield Node("load", dtype, store.axes, store.coordinates, store.buffer), store.axes


def _line_in_row(body: Body, load: Node) -> tuple[int] | None:
    """Fixed columns, as an unrolled product reads them, share a request for each half line."""
    column = body.nodes[load.arguments[-1]]
    if column.op != "constant" or len(load.arguments) < 2:
        return None
    return (int(column.text) * load.dtype.itemsize // (LINE // 2),)


def _column(body: Body, n: int) -> dict[str, int]:
    return {"column": body.fused.payload.index(n)} if n in body.fused.payload else {}


def _row_bytes(body: Body, load: Node) -> int:
    walked = [axis for axis in body.features if axis in load.axes]
    has_steps = all(body.fused.unit_dimension(load.arguments, axis) is not None for axis in walked)
    if not (has_steps or _is_within_row(body, load)):
        return 0
    size = row_bytes(body.fused, load)
    # Rows that do not tile the lines start anywhere in one, and so may reach into one more.
    is_ragged = size > LINE // 4 and size % LINE != 0 and LINE % size != 0
    return min(size + (LINE - 1) * is_ragged, MAX_PREFETCHED_BYTES)


def _is_within_row(body: Body, load: Node) -> bool:
    """Whether the features only pick from the last dimension, as after a reshape or a slice."""
    *rows, last = load.arguments
    steps = (body.nodes[n].op for n in body.fused.dependencies([last]))
    is_affine = {"axis", "constant", "add", "mul"}.issuperset(steps)
    return is_affine and all(body.nodes[n].axes.isdisjoint(body.features) for n in rows)


class _Ahead:
    """The nodes so many steps later, and at the start of the features."""

    def __init__(self, body: Body, moving: Sequence[int], steps: int) -> None:
        self.body, self.moving, self.steps = body, moving, steps
        self.changing = {*moving, *body.features}
        self.values: dict[int, SSAValue] = {}

    def is_safe(self, n: int) -> bool:
        """Indices go unchecked, as a prefetch cannot fault, so no load may depend on one."""
        fused, node = self.body.fused, self.body.nodes[n]
        if n in self.changing or n in fused.payload:
            return True
        if node.axes.isdisjoint(self.changing):
            is_stale = any(fused.roles[axis] == "segment" for axis in node.axes)
            return n in self.body.values and not is_stale
        if node.guard is not None or node.op == "reduce" or node.dtype.is_float:
            return False
        behind = (fused.nodes[m].op for m in fused.dependencies(node.arguments))
        is_direct = node.op != "load" or {"check", "load"}.isdisjoint(behind)
        return is_direct and all(map(self.is_safe, node.arguments))

    def value(self, n: int) -> SSAValue:
        body, node = self.body, self.body.nodes[n]
        if n in self.values:
            return self.values[n]
        if n in self.changing:
            axes, steps = (self.moving, self.steps) if n in self.moving else ([n], 0)
            body.block.add_op(ahead := sched.AheadOp.of(axes, steps))
            self.values.update(zip(axes, ahead.results, strict=True))
            return self.values[n]
        if node.axes.isdisjoint(self.changing):
            body.compute_ready([n])
            return body.values[n]
        if node.op == "check":
            index = self.value(node.arguments[0])
            is_wide = dtype_of(index) == I64
            self.values[n] = index if is_wide else body.add(CastOp, I64, inputs=[index]).result
        elif node.op == "load":
            at = list(map(self.value, node.arguments))
            self.values[n] = body.load(n, at, **_column(body, n)).result
        else:
            inputs = list(map(self.value, node.arguments))
            self.values[n] = body.add(ELEMENTWISE[node.op], node.dtype, inputs=inputs).result
        return self.values[n]
