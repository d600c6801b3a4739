"""Chooses the shape of a program's block: lanes x rows x features.

Lanes hold successive entries of one row, so that several of its loads are in flight at once. Rows
are the outer axes and the tasks, flattened. Triton gives threads to the last dimensions first: with
as many rows as there are threads to spare, several rows share a warp and lanes stay in registers.
Rows of only a few vectors put the lanes after the rows, and so spread them over threads.

A block of indices with fewer elements than there are threads is loaded by each thread that needs
it. A larger one goes through shared memory, so the shapes here avoid that where they can.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import prod

from idxc.codegen.gpu_schedule import Phases, vector_length
from idxc.codegen.kernel import Fused
from idxc.codegen.triton.scalars import accumulator_type

CHUNK = 128
FIX_UP_THREADS = 256
_LANES = 4
# A width that only the run knows takes the first of these blocks that holds it, or else the last.
_WIDTH_CLASSES = (8, 32, 128)


@dataclass(frozen=True)
class Tile:
    width: int  # of the last feature axis's block
    rows: int
    fix_up_rows: int


@dataclass(frozen=True)
class Schedule:
    # map; dense (rows of equal length); sorted (by a plan); or last (one entry for each segment)
    kind: str
    threads: int
    blocks: tuple[int, ...]  # of each feature axis but the last
    tiles: tuple[Tile, ...]  # several if the width is known only at run time
    lanes: int = 0
    chunk: int = 0  # the entries in one task; a dense launch raises it for very long rows
    spreads_lanes: bool = False  # over threads, and not over each thread's registers
    fix_up_lanes: int = 0  # 0 if no chunk leaves a partial result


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
    """Few for a loop over segments, since a program runs as long as its longest one."""
    least = 64 if fused.has_plan and Phases.of(fused).has_loop and not _is_narrow(fused) else 128
    whole = prod(_ceiling(fused.widths[axis] or 1) for axis in _reduced_axes(fused))
    return min(max(least, whole // 8), 512 if whole > 4096 else 256)


def _static_blocks(fused: Fused, budget: int) -> list[int]:
    """A reduced axis is held whole. Another is cut to fit, and where that saves much padding."""
    blocks: list[int] = []
    reduced = _reduced_axes(fused)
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


def _kind(fused: Fused, phases: Phases) -> str:
    if not fused.has_plan:
        return "dense" if phases.has_loop else "map"
    overwrites = all(fused.nodes[n].text == "last" for n in phases.reductions)
    is_checked = any(fused.nodes[n].op == "check" for n in phases.per_entry)
    return "last" if overwrites and not (is_checked or phases.entry_stores) else "sorted"


def choose(fused: Fused, threads: int) -> Schedule:
    phases, features = Phases.of(fused), fused.axes_of("feature")
    kind, vector = _kind(fused, phases), vector_length(fused)
    has_lanes = kind in ("sorted", "dense")
    # The elements of one lane that fill the program's threads.
    budget = threads * vector if has_lanes else threads * max(2 * vector, 4)
    if not features or fused.widths[-1] is not None:
        *blocks, width = _static_blocks(fused, budget) or [1]
        widths: tuple[int, ...] = (width,)
    else:
        blocks = [1] * (len(features) - 1)
        widths = (budget,) if kind == "map" and "outer" not in fused.roles else _WIDTH_CLASSES
    sizes = [prod(blocks) * width for width in widths]
    if not has_lanes:
        has_rows = kind != "map" or "outer" in fused.roles
        rows = [min(_floor(budget // size), 4 * threads) if has_rows else 1 for size in sizes]
        if any(node.op == "check" for node in fused.nodes) and sizes[0] >= 2 * vector:
            rows = [min(count, threads // 2) for count in rows]
        tiles = tuple(map(Tile, widths, rows, [0] * len(rows)))
        return Schedule(kind, threads, tuple(blocks), tiles, lanes=int(kind == "last"))

    # The registers that one element of a lane takes, in all the accumulators.
    words = sum(accumulator_type(fused.nodes[n].dtype).itemsize // 4 for n in phases.reductions)
    is_narrow, chunk = _is_narrow(fused), CHUNK
    if kind == "dense" and sizes[-1] < 8:  # the entries are what lies close together in memory
        lanes = 128 // sizes[-1]
        rows, chunk = [threads // 32], 16 * lanes
    elif is_narrow and sizes[0] <= vector:
        lanes, rows = 2 * _LANES, [threads // _LANES]
    elif is_narrow:
        lanes, rows = _LANES, [budget // sizes[0] // _LANES]
    else:
        rows = [min(_floor(budget // size), threads // 2) for size in sizes]
        held = -(-rows[-1] * sizes[-1] // threads) * max(words, 1)
        lanes = min(_floor(32 // held), _LANES)
        if sizes[-1] > widths[-1] == lanes * vector and _broadcasts_along_last_axis(fused):
            lanes = max(lanes // 2, 1)  # or such a block would have an element for every thread
        chunk = CHUNK if lanes == _LANES else CHUNK // 2
    fix_up_lanes, fix_up_rows = 0, [0] * len(sizes)
    if words:
        room = FIX_UP_THREADS * _floor(16 // words)
        # A plan has a task for each window, and most find nothing to do: those go several together.
        spread = _floor(room // sizes[-1] // (1 if kind == "dense" else 8))
        fix_up_lanes = min(max(spread, min(_floor(room // sizes[-1]), 16)), 128)
        fix_up_rows = [min(_floor(room // size // fix_up_lanes), 8) for size in sizes]
    tiles = tuple(map(Tile, widths, rows, fix_up_rows))
    return Schedule(kind, threads, tuple(blocks), tiles, lanes, chunk, is_narrow, fix_up_lanes)
