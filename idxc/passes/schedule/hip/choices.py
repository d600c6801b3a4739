"""How the work of a fused op is spread over threads.

An op is cut into parts, by the axes that its stores run over; most ops are one part. A thread owns
a vector of adjacent elements in one row, and consecutive threads own consecutive vectors, so a wave
holds several narrow rows. Nothing here depends on the wave's width, so that changes no bit.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from idxc.dialects.dtypes import F32
from idxc.passes.schedule.shared.kernel import Fused, Store
from idxc.targets import HIP_MAX_LANES, HIP_THREADS, VECTOR_BYTES, Target

_MAX_THREAD_BYTES = 64  # of one buffer, in a thread's vector
_BUSY_THREADS = 1 << 17  # that keep a large GPU's memory busy


@dataclass(frozen=True)
class Team:
    """Adjacent lanes that share a row's feature reductions. Each takes `steps` of its vectors."""

    reductions: tuple[int, ...]
    axes: tuple[int, ...]
    vectors: int
    lanes: int

    @property
    def steps(self) -> int:
        return -(-self.vectors // self.lanes)


@dataclass(frozen=True)
class Runs:
    """How a part reduces over entries."""

    reductions: tuple[int, ...]
    batch: int  # entries whose loads are in flight together
    chunk: int
    has_strands: bool  # whether adjacent lanes share the entries of a dense row
    fix_up_lanes: int  # that combine the partial results of a very long segment
    # The bounds within which a launch chooses a dense row's chunks.
    least_chunk: int = 0
    most_chunks: int = 0


@dataclass(frozen=True)
class Part:
    stores: tuple[Store, ...]
    axes: tuple[int, ...]  # that threads are spread over; under `runs`, not the entry axis
    vector_axis: int | None
    vector: int
    team: Team | None = None
    runs: Runs | None = None


def roots_of(stores: Iterable[Store]) -> list[int]:
    return [n for store in stores for n in store.roots]


def choose_parts(fused: Fused, target: Target) -> list[Part]:
    """A store must run even where an axis that it lacks is empty, so stores share a part only if
    they agree on the axes whose extents are not compiled in.
    """
    entry = frozenset(fused.axes_of("entry"))
    alike: dict[frozenset[int], list[Store]] = {}
    for store in fused.stores:
        dynamic = frozenset(axis for axis in store.axes if fused.widths[axis] is None)
        alike.setdefault(dynamic - entry, []).append(store)
    parts = []
    for stores in alike.values():
        per_entry = [store for store in stores if store.axes & entry]
        per_row = [store for store in stores if not store.axes & entry]
        if _reductions(fused, per_row, over_entries=True):
            part = _reducing_part(fused, per_row, per_entry)
            if part.team is not None and part.team.steps > 1:
                # The row's accumulators would not fit in the registers of one team.
                apart = [s for s in per_entry if _reductions(fused, [s], over_entries=False)]
                per_entry = [store for store in per_entry if store not in apart]
                part = _reducing_part(fused, per_row, per_entry, has_team=False)
                parts += [_mapping_part(fused, apart, target)] if apart else []
            parts.append(part)
        else:
            parts += [_mapping_part(fused, some, target) for some in (per_entry, per_row) if some]
    return parts


def _reductions(fused: Fused, stores: Iterable[Store], over_entries: bool) -> tuple[int, ...]:
    roots = roots_of(store for store in stores if not store.atomic)
    needed = fused.dependencies(roots, through_reductions=True)
    return tuple(
        n for n in needed if n in fused.reductions and fused.is_over_entries(n) == over_entries
    )


def _mapping_part(fused: Fused, stores: Sequence[Store], target: Target) -> Part:
    reductions, span = _team_work(fused, _reductions(fused, stores, over_entries=False))
    axes = tuple(sorted({*span, *(axis for store in stores for axis in store.axes)}))
    is_planned = bool(axes) and fused.has_plan and fused.roles[axes[-1]] in ("segment", "entry")
    axis = axes[-1] if axes and not is_planned else None
    vector = _vector_length(fused, stores, axis)
    if stores[0].atomic:
        vector = _atomic_vector_length(fused, stores, axis, target)
    part = Part(tuple(stores), axes, axis, vector)
    if not reductions:
        return part
    # Up to four steps to a lane mean more loads in flight, and fewer shuffles.
    vectors = _static_width(fused, span) // vector
    lanes = max(min(8, _power_of_two(vectors)), _power_of_two(-(-vectors // 4)))
    return replace(part, team=Team(reductions, span, vectors, min(lanes, HIP_MAX_LANES)))


def _reducing_part(
    fused: Fused, per_row: Sequence[Store], per_entry: Sequence[Store], has_team: bool = True
) -> Part:
    stores = (*per_entry, *per_row)
    [entry] = fused.axes_of("entry")
    sums = _reductions(fused, per_row, over_entries=True)
    in_loop = fused.dependencies([*roots_of(per_entry), *sums], through_reductions=True)
    of_features = [n for n in in_loop if n in fused.reductions and n not in sums]
    reductions, span = _team_work(fused, of_features if has_team else ())
    axes = tuple(sorted({*span, *(axis for store in stores for axis in store.axes)} - {entry}))
    features = [axis for axis in axes if fused.roles[axis] == "feature"]
    is_static = all(fused.widths[axis] for axis in features)
    width = _static_width(fused, features) if is_static else math.inf
    is_ordered = any(fused.nodes[n].text == "last" for n in sums)
    may_share = not (fused.has_plan or reductions or is_ordered)

    axis = features[-1] if features else entry if may_share else None
    vector, team = _vector_length(fused, stores, axis), None
    if reductions:
        widest = max(_walked_sizes(fused, stores, span[-1]), default=8)
        while (
            _static_width(fused, span) > HIP_MAX_LANES * vector
            and _static_width(fused, span[-1:]) % (2 * vector) == 0
            and 2 * vector * widest <= _MAX_THREAD_BYTES
        ):
            vector *= 2
        vectors = _static_width(fused, span) // vector
        team = Team(reductions, span, vectors, min(_power_of_two(vectors), HIP_MAX_LANES))

    columns = width / vector if features else 1
    has_strands = may_share and columns < 8
    batch = _batch(fused, stores, axis, vector)
    fix_up_lanes = HIP_THREADS if columns <= 4 else HIP_MAX_LANES
    if fused.has_plan:
        # A thread waits for three dependent loads in each batch, so short chunks end sooner. Wide
        # rows get longer ones, to spend less on partial results.
        runs = Runs(sums, batch, 16 if width <= 128 else 32, has_strands, fix_up_lanes)
        return Part(stores, axes, axis, vector, team, runs)
    if is_static and "outer" not in fused.roles:  # one row, whose few columns can each have a block
        fix_up_lanes = HIP_THREADS if columns <= HIP_MAX_LANES else HIP_MAX_LANES
    strands = HIP_MAX_LANES if has_strands else 1
    step = strands * (vector if axis == entry else 1)
    chunk, least = (16 * step, 4 * step) if has_strands else (64, 8)
    threads = strands * (int(columns) if is_static else HIP_MAX_LANES)
    most = max(_BUSY_THREADS // threads, 1024)
    runs = Runs(sums, batch, chunk, has_strands, fix_up_lanes, least, most)
    return Part(stores, axes, axis, vector, team, runs)


def _team_work(fused: Fused, found: Sequence[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The feature reductions for a team, and their axes. A thread does any others by itself."""
    if not found:
        return (), ()
    first = min(fused.nodes[n].number for n in found)
    chosen = tuple(n for n in found if fused.nodes[n].number == first)
    return chosen, tuple(range(first, len(fused.roles)))


def _walked_sizes(
    fused: Fused, stores: Sequence[Store], axis: int, floats: bool = False
) -> list[int]:
    """The element sizes of the accesses that go along `axis` an element at a time."""
    nodes = (fused.nodes[n] for n in fused.dependencies(roots_of(stores), through_reductions=True))
    accesses = [(node.number, node.arguments) for node in nodes if node.op == "load"]
    accesses += [(store.buffer, store.coordinates) for store in stores]
    walked = (b for b, at in accesses if fused.unit_dimension(at, axis) is not None)
    dtypes = (fused.buffers[buffer].dtype for buffer in walked)
    return [dtype.itemsize for dtype in dtypes if dtype.is_float or not floats]


def _vector_length(fused: Fused, stores: Sequence[Store], axis: int | None) -> int:
    if axis is None or not (sizes := _walked_sizes(fused, stores, axis)):
        return 1
    narrowest = min(_walked_sizes(fused, stores, axis, floats=True) or sizes)
    length = min(VECTOR_BYTES // narrowest, _MAX_THREAD_BYTES // max(sizes))
    return math.gcd(length, fused.widths[axis] or length)


def _atomic_vector_length(
    fused: Fused, stores: Sequence[Store], axis: int | None, target: Target
) -> int:
    """Atomics on single elements coalesce only if adjacent lanes take adjacent elements."""
    length = target.architecture.atomic_bytes // F32.itemsize
    if axis is None or (fused.widths[axis] or length) % length:
        return 1
    can_pack = all(
        fused.buffers[store.buffer].dtype == F32
        and fused.unit_dimension(store.coordinates, axis) is not None
        for store in stores
    )
    return length if can_pack else 1


def _batch(fused: Fused, stores: Sequence[Store], axis: int | None, vector: int) -> int:
    """As many entries as about 56 registers can hold the loads of."""
    [entry] = fused.axes_of("entry")
    nodes = (fused.nodes[n] for n in fused.dependencies(roots_of(stores), through_reductions=True))
    held = 8 + sum(
        max(4, node.dtype.itemsize * (vector if axis in node.axes else 1))
        for node in nodes
        if node.op == "load" and entry in node.axes
    )
    choices = (4, 2) if fused.has_plan else (8, 4, 2)  # a plan's segments are mostly short
    return next((batch for batch in choices if batch * held <= 256), 1)


def _static_width(fused: Fused, axes: Iterable[int]) -> int:
    return math.prod(fused.widths[axis] or 0 for axis in axes)


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
