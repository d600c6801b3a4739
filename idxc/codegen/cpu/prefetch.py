"""Asks early for the rows that an index or a plan will lead to, which no hardware can guess."""

from __future__ import annotations

import math

from idxc.codegen import c_family
from idxc.codegen.cpu.body import Body
from idxc.codegen.kernel import Node

LINE = 64
MAX_BYTES = 512  # of a row; the hardware follows on from there
DYNAMIC_BYTES = 128


def write_prefetches(body: Body, axis: int, near: str, far: str | None = None) -> None:
    """`near` is a later position on `axis`. With a plan, `far` is later still: single values are
    fetched that early, since the rows' addresses may need them.
    """
    kernel, lines = body.kernel, list[str]()
    for node in kernel.nodes:
        if node.op != "load" or axis not in body.axes[kernel.nodes.index(node)]:
            continue
        is_indexed = any(kernel.nodes[n].op == "check" for n in kernel.cone(node.arguments))
        if not is_indexed and far is None:
            continue
        position = near if is_indexed or node.axes & set(body.features) else far
        at = [_ahead(body, n, axis, position or near) for n in node.arguments]
        if node.guard is None and None not in at:
            offset = body.layout.offset(node.number, [text for text in at if text])
            size = _row_bytes(body, node)
            lines += [f"IDX_PREFETCH(b{node.number}, {offset}, {b});" for b in range(0, size, LINE)]
    body.code.line(*dict.fromkeys(lines))


def _row_bytes(body: Body, load: Node) -> int:
    walked = [axis for axis in body.features if axis in load.axes]
    if any(body.kernel.unit_dimension(load.arguments, axis) is None for axis in walked):
        return 0
    if walked and body.layout.schedule.tile:
        return DYNAMIC_BYTES
    width = math.prod(body.kernel.widths[axis] or 1 for axis in walked)
    return min(width * load.dtype.itemsize, MAX_BYTES)


def _ahead(body: Body, n: int, axis: int, position: str) -> str | None:
    """Node `n` with `axis` at `position` and the features at their start, if that is safe to
    work out. Indices go unchecked, as a prefetch cannot fault, so no load may depend on one.
    """
    kernel, node = body.kernel, body.kernel.nodes[n]
    if n == axis:
        return position
    if n in body.features:
        return body.tile()[0] if n == body.features[-1] else "0"
    if axis not in node.axes and not node.axes & set(body.features):
        is_stale = any(kernel.roles[other] == "segment" for other in node.axes)
        return f"v{n}" if n in body.known and not is_stale else None
    arguments = [_ahead(body, m, axis, position) for m in node.arguments]
    texts = [text for text in arguments if text]
    if None in arguments or node.guard is not None or node.op == "reduce" or node.dtype.is_float:
        return None
    if node.op == "check":
        return f"(int64_t){texts[0]}"
    if node.op == "load":
        cone = (kernel.nodes[m].op for m in kernel.cone(node.arguments))
        is_safe = not {"check", "load"}.intersection(cone)
        return f"b{node.number}[{body.layout.offset(node.number, texts)}]" if is_safe else None
    dtypes = [kernel.nodes[m].dtype for m in node.arguments]
    return f"({c_family.expression(node, texts, dtypes)})"
