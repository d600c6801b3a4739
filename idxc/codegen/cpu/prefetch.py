"""Asks early for the rows that an index or a plan will lead to, which no hardware can guess."""

from __future__ import annotations

from collections.abc import Mapping

from idxc.codegen import c_family
from idxc.codegen.cpu.body import Body
from idxc.codegen.cpu.schedule import LINE, MAX_PREFETCHED_BYTES, row_bytes
from idxc.codegen.kernel import Node

Positions = Mapping[int, str]  # for some axes, and loads along them, the value at a later position


def write_prefetches(body: Body, near: Positions, far: Positions | None = None) -> None:
    """With a plan, `far` is later still: single values are fetched that early, since the rows'
    addresses may need them.
    """
    kernel, lines = body.kernel, list[str]()
    moving = max(n for n in near if kernel.nodes[n].op == "axis")
    for number, (node, axes) in enumerate(zip(kernel.nodes, body.axes, strict=True)):
        if node.op != "load" or moving not in axes or body.layout.schedule.bundled:
            continue
        is_indexed = any(kernel.nodes[n].op == "check" for n in kernel.dependencies(node.arguments))
        if not is_indexed and far is None:
            continue
        positions = near if is_indexed or node.axes & set(body.features) else far or near
        at = [_ahead(body, n, positions) for n in node.arguments]
        if node.guard is None and None not in at and (size := _row_bytes(body, node)):
            offset = body.layout.offset(node.number, [text for text in at if text])
            unless_carried = f"if (!word{number}) " * (number in near)
            lines.append(f"{unless_carried}idx_prefetch(b{node.number}, {offset}, {size});")
    body.code.line(*dict.fromkeys(lines))


def _row_bytes(body: Body, load: Node) -> int:
    walked = [axis for axis in body.features if axis in load.axes]
    if any(body.kernel.unit_dimension(load.arguments, axis) is None for axis in walked):
        return 0
    size = row_bytes(body.kernel, load)
    # Rows that do not tile the lines start anywhere in one, and so may reach into one more.
    is_ragged = size > LINE // 4 and size % LINE != 0 and LINE % size != 0
    return min(size + (LINE - 1) * is_ragged, MAX_PREFETCHED_BYTES)


def _ahead(body: Body, n: int, positions: Positions) -> str | None:
    """Node `n` at those positions and at the features' start, if that is safe to work out.

    Indices go unchecked, as a prefetch cannot fault, so no load may depend on one.
    """
    kernel, node = body.kernel, body.kernel.nodes[n]
    if n in positions:
        return positions[n]
    if n in body.features:
        return body.tile()[0] if n == body.features[-1] else "0"
    if node.axes.isdisjoint([*positions, *body.features]):
        is_stale = any(kernel.roles[axis] == "segment" for axis in node.axes)
        return f"v{n}" if n in body.known and not is_stale else None
    arguments = [_ahead(body, m, positions) for m in node.arguments]
    texts = [text for text in arguments if text]
    if None in arguments or node.guard is not None or node.op == "reduce" or node.dtype.is_float:
        return None
    if node.op == "check":
        return f"(int64_t){texts[0]}"
    if node.op == "load":
        needed = (kernel.nodes[m].op for m in kernel.dependencies(node.arguments))
        is_safe = not {"check", "load"}.intersection(needed)
        return f"b{node.number}[{body.layout.offset(node.number, texts)}]" if is_safe else None
    dtypes = [kernel.nodes[m].dtype for m in node.arguments]
    return f"({c_family.expression(node, texts, dtypes)})"
