"""What both GPU schedulers ask of a fused op."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from idxc.errors import UnsupportedError
from idxc.passes.schedule.shared.kernel import Fused, Store
from idxc.targets import VECTOR_BYTES


@dataclass(frozen=True)
class Phases:
    """Nodes, in order, by when they are computed. Without an entry axis all is epilogue."""

    prologue: tuple[int, ...]  # what the loop needs that does not vary along it
    per_entry: tuple[int, ...]
    reductions: tuple[int, ...]  # over the entries
    epilogue: tuple[int, ...]  # all that a fix-up computes, so it may repeat the prologue
    entry_stores: tuple[Store, ...]
    final_stores: tuple[Store, ...]

    @staticmethod
    def of(fused: Fused) -> Phases:
        entry = frozenset(fused.axes_of("entry"))
        reductions = tuple(n for n in fused.reductions if fused.is_over_entries(n))
        entry_stores = tuple(store for store in fused.stores if store.axes & entry)
        final_stores = tuple(store for store in fused.stores if not store.axes & entry)
        checks = [n for n, node in enumerate(fused.nodes) if node.op == "check"]

        def needed(stores: Iterable[Store], others: Iterable[int]) -> list[int]:
            pending = [*others, *(n for s in stores for n in s.roots)]
            found = set[int]()
            while pending:
                if (n := pending.pop()) not in found:
                    found.add(n)
                    pending += () if n in reductions else fused.nodes[n].inputs
            return sorted(found)

        summands = [fused.nodes[n].arguments[0] for n in reductions]
        loop = needed(
            entry_stores, [*summands, *(n for n in checks if fused.nodes[n].axes & entry)]
        )
        if set(loop) & set(reductions):
            raise UnsupportedError("an atomic store cannot use a reduction over the entries")
        last = needed(final_stores, [n for n in checks if n not in loop])
        return Phases(
            prologue=tuple(n for n in loop if not fused.nodes[n].axes & entry),
            per_entry=tuple(n for n in loop if fused.nodes[n].axes & entry),
            reductions=reductions,
            epilogue=tuple(n for n in last if n not in reductions),
            entry_stores=entry_stores,
            final_stores=final_stores,
        )

    @property
    def has_loop(self) -> bool:
        return bool(self.per_entry or self.reductions or self.entry_stores)


def is_scattered(fused: Fused) -> bool:
    """Whether neighbours along the last axis each have an index of their own."""
    return any(node.op == "check" and len(fused.roles) - 1 in node.axes for node in fused.nodes)


def walked_dimensions(fused: Fused) -> set[tuple[int, int]]:
    """Each buffer and dimension that an access walks, an element at a time, along the last axis."""
    last = len(fused.roles) - 1
    found = ((buffer, fused.unit_dimension(at, last)) for buffer, at in fused.accesses())
    return {(buffer, dimension) for buffer, dimension in found if dimension is not None}


def vector_length(fused: Fused) -> int:
    """The elements that a thread takes along the last axis, so that it moves 16 bytes at once."""
    sizes = [fused.buffers[buffer].dtype.itemsize for buffer, _ in walked_dimensions(fused)]
    return VECTOR_BYTES // max(min(sizes, default=4), 2)
