"""Asks early for the rows that an index or a plan will lead to, which no hardware can guess."""

from __future__ import annotations

from idxc.codegen import c_family
from idxc.codegen.cpu.body import Body
from idxc.codegen.cpu.schedule import LINE, MAX_PREFETCHED_BYTES, row_bytes
from idxc.codegen.kernel import Node


def write_prefetches(body: Body, axis: int, near: str, far: str | None = None) -> None:
    """`near` is a later position on `axis`. With a plan, `far` is later still: single values are
    fetched that early, since the rows' addresses may need them.
    """
    kernel, lines = body.kernel, list[str]()
    for node, axes in zip(kernel.nodes, body.axes, strict=True):
        if node.op != "load" or axis not in axes or body.layout.schedule.bundled:
            continue
        is_indexed = any(kernel.nodes[n].op == "check" for n in kernel.cone(node.arguments))
        if not is_indexed and far is None:
            continue
        position = near if is_indexed or node.axes & set(body.features) else far
        at = [_ahead(body, n, axis, position or near) for n in node.arguments]
        if node.guard is None and None not in at:
            offset = body.layout.offset(node.number, [text for text in at if text])
            size = _row_bytes(body, node)
            lines += [f"idx_prefetch(b{node.number}, {offset}, {size});"] * (size > 0)
    body.code.line(*dict.fromkeys(lines))


def _row_bytes(body: Body, load: Node) -> int:
    walked = [axis for axis in body.features if axis in load.axes]
    if any(body.kernel.unit_dimension(load.arguments, axis) is None for axis in walked):
        return 0
    size = row_bytes(body.kernel, load)
    # Rows that do not fill whole lines start anywhere in one, and so may reach into one more.
    return min(
        size + (LINE - 1) * (size > LINE // 4 and size % LINE != 0 != LINE % size),
        MAX_PREFETCHED_BYTES,
    )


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
