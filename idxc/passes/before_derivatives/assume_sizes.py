"""Give a typical value to each size that has none: an index has more entries than segments."""

from __future__ import annotations

from collections.abc import Iterator

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp

from idxc.dialects.builder import functions
from idxc.dialects.indexing import IndexedOp, SegmentIdsOp
from idxc.dialects.sizes import Shape, names_in
from idxc.dialects.types import PlanType, shape_of
from idxc.dialects.typical import DEFAULT_SIZE, set_typical, typical_sizes
from idxc.dialects.verifier import bound_names
from idxc.passes.base import IdxPass
from idxc.targets import Target

ENTRIES_PER_SEGMENT = 8


class AssumeSizes(IdxPass):
    name = "assume-sizes"
    summary = "Give each size that has no typical value a default one"

    def run(self, module: ModuleOp, target: Target) -> None:
        for function in functions(module):
            sizes = typical_sizes(function)
            if missing := sorted(bound_names(function) - sizes.keys()):
                set_typical(function, _completed(sizes, missing, set(_counts(function))))


def _counts(function: FuncOp) -> Iterator[tuple[str, str]]:
    """Pairs of a name in an index's count of entries, and another in its count of segments."""
    block = function.body.block
    plans = (v.type for v in (*block.args, *(r for op in block.ops for r in op.results)))
    shapes: list[tuple[Shape, Shape]] = []
    shapes += [((p.entries,), (p.segments,)) for p in plans if isinstance(p, PlanType)]
    for op in block.ops:
        if isinstance(op, IndexedOp):
            indexed = shape_of(op.operands[0])[op.axis : op.axis + len(op.indices)]
            shapes.append((shape_of(op.indices[0]), indexed))
        elif isinstance(op, SegmentIdsOp):
            shapes.append((op.shape, shape_of(op.offsets)))
    for entries, segments in set(shapes):
        many, few = set(names_in(*entries)), set(names_in(*segments))
        yield from ((e, s) for e in many - few for s in few - many)


def _completed(
    sizes: dict[str, int], missing: list[str], pairs: set[tuple[str, str]]
) -> dict[str, int]:
    """Each name follows from a neighbour that has a value, as edges do from nodes."""

    def implied(name: str) -> int | None:
        if segments := [sizes[s] for e, s in pairs if e == name and s in sizes]:
            return max(segments) * ENTRIES_PER_SEGMENT
        entries = [sizes[e] for e, s in pairs if s == name and e in sizes]
        return min(entries) // ENTRIES_PER_SEGMENT if entries else None

    indices = {entries for entries, _ in pairs}
    while missing:
        found = {name: size for name in missing if (size := implied(name)) is not None}
        sizes |= found or {min(missing, key=indices.__contains__): DEFAULT_SIZE}
        missing = [name for name in missing if name not in sizes]
    return sizes
