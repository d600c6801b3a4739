"""What a kernel computes, in words, for explanations and profiles."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.ir import SSAValue

from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.indexing import CheckIndexOp
from idxc.dialects.kernels import FusedOp, LoadOp, ReduceOp, SegmentSizeOp, StoreOp

_LONGEST_LABEL = 8  # words


def contents_of(op: FusedOp) -> Iterator[str]:
    """What a kernel computes, less the arithmetic on coordinates."""
    stored = [inner.value for inner in op.body.ops if isinstance(inner, StoreOp)]
    computed, indices = set(stored), set[SSAValue]()
    for inner in reversed(list(op.body.ops)):
        if isinstance(inner, ElementwiseOp | ReduceOp) and inner.result in computed:
            computed.update(inner.operands)
    entry = op.positions("entry")
    for inner in op.body.ops:
        if isinstance(inner, SegmentSizeOp):
            yield "count"
        elif isinstance(inner, CheckIndexOp) or indices.intersection(inner.operands):
            if isinstance(inner, LoadOp):
                yield "gather"
            elif isinstance(inner, StoreOp):
                yield "scatter add" if inner.atomic else "scatter"
            elif computed.isdisjoint(inner.results):
                indices.update(inner.results)
        if isinstance(inner, ReduceOp):
            by_segment = op.positions("segment") and inner.axes == entry
            yield f"{'scatter' if by_segment else 'reduce'} {inner.kind}"
        elif isinstance(inner, ElementwiseOp) and inner.result in computed:
            yield inner.function


def label_of(op: FusedOp) -> str:
    """Such as `gather_mul_scatter_add`. A long one keeps its indexing and its reductions."""
    words = list(dict.fromkeys(contents_of(op)))
    arithmetic = [word for word in words if not word.startswith(("gather", "scatter", "reduce"))]
    dropped = arithmetic[_LONGEST_LABEL - len(words) + len(arithmetic) :]
    return "_".join(word for word in words if word not in dropped).replace(" ", "_") or "copy"
