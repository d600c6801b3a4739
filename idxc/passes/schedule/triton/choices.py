"""Chooses the shape of a program's block: lanes x rows x features.

Lanes hold successive entries of one row, so that several of its loads are in flight at once. Rows
are the outer axes and the tasks, flattened. Triton gives threads to the last dimensions first: with
as many rows as there are threads to spare, several rows share a warp and lanes stay in registers.
Rows of only a few vectors put the lanes after the rows, and so spread them over threads. A sum down
the columns of a matrix has only one row, so there a whole program takes one chunk, as lanes.

A block of indices with fewer elements than there are threads is loaded by each thread that needs
it. A larger one goes through shared memory, so the shapes here avoid that where they can.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from math import prod

from idxc.dialects.functions import FUNCTIONS
from idxc.passes.schedule.shared.gpu import Phases, is_scattered, vector_length
from idxc.passes.schedule.shared.kernel import Fused, Store
from idxc.targets import lane_type

CHUNK = 128
FIX_UP_THREADS = 256
_LANES = 4
# The blocks for a width that only the run knows, each with the least width that takes it.
_WIDTH_CLASSES = {8: 0, 32: 9, 128: 33}
_WIDE = 2048  # from which a map's block is all one row
_LINE_VECTORS = 8  # in a cache line
_SECTOR = 8  # the partial results that are worth a read of their own


@dataclass(frozen=True)
class Tile:
    width: int  # of the last feature axis's block
    rows: int
    fix_up_rows: int = 0
    least_width: int = 0  # that takes this tile


@dataclass(frozen=True)
class TritonTiling:
    # map; dense (rows of equal length); sorted (by a plan); or last (one entry for each segment)
    kind: str
    threads: int
    blocks: tuple[int, ...]  # of each feature axis but the last
    tiles: tuple[Tile, ...]  # several if the width is known only at run time
    lanes: int = 0
    chunk: int = 0  # the entries in one task, which a launch changes within these two bounds
    least_chunk: int = 0
    most_chunks: int = 0
    spreads_lanes: bool = False  # over threads, and not over each thread's registers
    fix_up_lanes: int = 0  # 0 if no chunk leaves a partial result
    fix_up_blocks: tuple[int, ...] = ()  # of every feature axis, if it has its own

    @property
    def row_elements(self) -> int:
        return prod(self.blocks) * self.tiles[-1].width

    def with_rows(self, change: Callable[[int], int]) -> TritonTiling:
        return replace(self, tiles=tuple(replace(t, rows=change(t.rows)) for t in self.tiles))


def _ceiling(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _floor(count: int) -> int:
    return 1 << (max(count, 1).bit_length() - 1)


def _padded(count: int, block: int) -> int:
    return count + -count % block


def _reduced_axes(fused: Fused) -> range:
    firsts = [fused.nodes[n].number for n in fused.reductions if not fused.is_over_entries(n)]
    return range(min(firsts, default=len(fused.roles)), len(fused.roles))


def _is_narrow(fused: Fused) -> bool:
    widths = [fused.widths[axis] for axis in fused.axes_of("feature")]
    padded = prod(_ceiling(width or 1) for width in widths)
    return None not in widths and padded <= _LANES * vector_length(fused)


def _broadcasts_along_last_axis(fused: Fused) -> bool:
    *leading, last = fused.axes_of("feature")
    return any(last not in n.axes and n.axes.intersection(leading) for n in fused.nodes if n.inputs)


def wanted_threads(fused: Fused) -> int:
    """A loop over segments gets few, since all wait for the program's longest segment."""
    least = 64 if fused.has_plan and Phases.of(fused).has_loop and not _is_narrow(fused) else 128
    whole = prod(_ceiling(fused.widths[axis] or 1) for axis in _reduced_axes(fused))
    return min(max(least, whole // 8), 512 if whole > 4096 else 256)


def _sums_columns(fused: Fused, kind: str) -> bool:
    """Whether its one row has a known width, so that only chunks can fill the GPU."""
    is_static = all(fused.widths[axis] for axis in fused.axes_of("feature"))
    return kind == "dense" and is_static and "outer" not in fused.roles


def _static_blocks(fused: Fused, budget: int, reduced: Sequence[int]) -> list[int]:
    """A reduced axis is held whole. Another is cut to fit, and where that saves much padding."""
    blocks: list[int] = []
    for axis in reversed(fused.axes_of("feature")):
        width = fused.widths[axis] or 1
        block = _ceiling(width)
        if axis not in reduced:
            block = min(block, _floor(budget // prod(blocks)))
            tightest = _padded(width, min(block, _floor(32 // prod(blocks))))
            while 4 * _padded(width, block) > 5 * tightest:
                block //= 2
        blocks.insert(0, block)
    return blocks


def _temporary_words(fused: Fused, nodes: Sequence[int]) -> int:
    """The most registers that an element's computed values take at once."""
    last_use = {m: n for n in nodes for m in fused.nodes[n].inputs}
    live: dict[int, int] = {}
    most = 0
    for n in nodes:
        node = fused.nodes[n]
        if n in last_use and node.op != "load" and len(fused.roles) - 1 in node.axes:
            live[n] = max(node.dtype.itemsize // 4, 1)
        most = max(most, sum(live.values()))
        live = {m: words for m, words in live.items() if last_use[m] > n}
    return most


def _elements_per_thread(
    fused: Fused, nodes: Iterable[int], stores: Iterable[Store], words: int = 0
) -> int:
    """How many fit in a thread's registers, by a rough count of what each one keeps live."""
    last = len(fused.roles) - 1
    for node in (fused.nodes[n] for n in nodes):
        if last in node.axes:
            is_long = node.op in FUNCTIONS and FUNCTIONS[node.op].cost > 1
            words += max(node.dtype.itemsize // 4, 1) * (3 if is_long else node.op == "load")
    words += sum(max(fused.nodes[store.value].dtype.itemsize // 4, 1) for store in stores)
    return _floor(128 // max(words, 1))


def _kind(fused: Fused, phases: Phases) -> str:
    if not fused.has_plan:
        return "dense" if phases.has_loop else "map"
    overwrites = all(fused.nodes[n].text == "last" for n in phases.reductions)
    is_checked = any(fused.nodes[n].op == "check" for n in phases.per_entry)
    return "last" if overwrites and not (is_checked or phases.entry_stores) else "sorted"


def choose(fused: Fused, threads: int) -> TritonTiling:
    phases, features = Phases.of(fused), fused.axes_of("feature")
    kind, vector = _kind(fused, phases), vector_length(fused)
    has_lanes, has_rows = kind in ("sorted", "dense"), kind != "map" or "outer" in fused.roles
    # The elements of one lane that fill the program's threads.
    if kind == "map":  # a long body raises the register count of every kernel in its launch
        temporaries = _temporary_words(fused, phases.epilogue)
        room = _elements_per_thread(fused, phases.epilogue, phases.final_stores, temporaries)
    else:
        room = max(_elements_per_thread(fused, phases.epilogue, phases.final_stores), 2)
    budget = threads * min(vector if has_lanes else max(2 * vector, 4), room)
    if not features or fused.widths[-1] is not None:
        reduced, widest = _reduced_axes(fused), budget
        if _sums_columns(fused, kind) and not reduced:  # narrow blocks give more programs
            widest = _LINE_VECTORS * vector
        *blocks, width = _static_blocks(fused, widest, reduced) or [1]
        classes = {width: 0}
    else:
        blocks, classes = [1] * (len(features) - 1), _WIDTH_CLASSES if has_rows else {budget: 0}
        if has_rows and not has_lanes and not is_scattered(fused):
            classes = {**classes, budget: _WIDE}
    tiles = [
        Tile(width, _floor(budget // (prod(blocks) * width)) if has_rows else 1, 0, least)
        for width, least in classes.items()
    ]
    tiling = TritonTiling(kind, threads, tuple(blocks), tuple(tiles), lanes=int(kind == "last"))
    if has_lanes:
        tiling = _with_chunks(_with_lanes(tiling, fused, phases), fused)
        return _with_fix_up(tiling, fused, phases)
    is_checked = any(node.op == "check" for node in fused.nodes)
    most = threads // 2 if is_checked and tiling.row_elements >= 2 * vector else 4 * threads
    return tiling.with_rows(lambda rows: min(rows, most))


def _accumulator_words(fused: Fused, phases: Phases) -> int:
    """The registers that one element of a lane takes, in all the accumulators."""
    return sum(lane_type(fused.nodes[n].dtype).itemsize // 4 for n in phases.reductions)


def _with_lanes(tiling: TritonTiling, fused: Fused, phases: Phases) -> TritonTiling:
    threads, size, vector = tiling.threads, tiling.row_elements, vector_length(fused)
    if _is_narrow(fused):
        tiling = replace(tiling, spreads_lanes=True, lanes=_LANES, chunk=CHUNK)
        if tiling.kind == "dense" and size < 8:  # the entries are what lies close in memory
            tiling = replace(tiling, lanes=128 // size, chunk=2048 // size)
            return tiling.with_rows(lambda _: threads // 32)
        if size <= vector:
            return replace(tiling, lanes=2 * _LANES).with_rows(lambda _: threads // _LANES)
        return tiling.with_rows(lambda rows: _floor(rows // _LANES))
    tiling = tiling.with_rows(lambda rows: min(rows, threads // 2))
    tile, words = tiling.tiles[-1], max(_accumulator_words(fused, phases), 1)
    room = min(32 // words, _elements_per_thread(fused, phases.per_entry, phases.entry_stores))
    lanes = min(_floor(room // -(-tile.rows * size // threads)), _LANES)
    if size > tile.width == lanes * vector and _broadcasts_along_last_axis(fused):
        lanes = _floor(lanes // 2)  # with an element for every thread, it needs shared memory
    return replace(tiling, lanes=lanes, chunk=CHUNK if lanes == _LANES else CHUNK // 2)


def _with_chunks(tiling: TritonTiling, fused: Fused) -> TritonTiling:
    """A launch may shorten chunks to a quarter or an eighth, but not below two loop steps."""
    if tiling.kind == "sorted" and not fused.may_regroup:
        return replace(tiling, least_chunk=tiling.chunk)
    lanes, least = tiling.lanes, tiling.chunk // (4 if tiling.kind == "sorted" else 8)
    if _sums_columns(fused, tiling.kind):
        lanes, tiling = lanes * tiling.tiles[0].rows, tiling.with_rows(lambda _: 1)
    least = max(least, 2 * lanes)
    return replace(tiling, lanes=lanes, chunk=max(tiling.chunk, least), least_chunk=least)


def _with_fix_up(tiling: TritonTiling, fused: Fused, phases: Phases) -> TritonTiling:
    if not (words := _accumulator_words(fused, phases)):
        return tiling
    room = FIX_UP_THREADS * _floor(16 // words)
    if _sums_columns(fused, tiling.kind):
        # Narrow blocks give it several programs, each with the lanes to finish in eight steps.
        reduces = any(fused.nodes[n].op == "reduce" for n in phases.epilogue)
        blocks = _static_blocks(fused, _SECTOR, _reduced_axes(fused) if reduces else ())
        lanes = min(_floor(room // prod(blocks)), 512)
        return replace(
            tiling,
            tiles=(replace(tiling.tiles[0], fix_up_rows=1),),
            most_chunks=max(8 * lanes, 1024),
            fix_up_lanes=lanes,
            fix_up_blocks=tuple(blocks),
        )
    fitting = _floor(room // tiling.row_elements)
    # A plan has a task for each window, and most find nothing to do: those go several together.
    lanes = min(fitting if tiling.kind == "dense" else max(fitting // 8, min(fitting, 16)), 128)
    room //= lanes * prod(tiling.blocks)
    tiles = (replace(t, fix_up_rows=min(_floor(room // t.width), 8)) for t in tiling.tiles)
    return replace(tiling, tiles=tuple(tiles), fix_up_lanes=lanes)
