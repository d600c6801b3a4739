"""How a GEMM is cut up on a GPU, and when it goes to the vendor's BLAS. Triton and HIP share this.

A *unit* is a range of the role that is cut: m where a plan pairs it, and otherwise k. Each segment
has a unit for its first `chunk` positions. Each window of `chunk` sorted positions has one for the
later chunk that starts in it, if any does. So the grid is known without reading the plan. Chunks
of k leave partial sums, two slots to a window, which a second launch adds in order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import torch

from idxc.dialects.dtypes import F32
from idxc.program.artifact import Kernel
from idxc.runtime.blas import BlasCall, blas_call, blas_products
from idxc.runtime.gemm_layout import A, B, C, Layout, Role, Signature, extent, unit_axis
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.gpu.launcher import Address, Call, Choice, Product, Step

_BUSY = 256  # programs that fill a GPU
_LARGEST_TILE = 128
_SHORTEST_CHUNK = 256
_PARTIAL_ELEMENTS = 1 << 24
_BLAS_MATRIX = 32**3  # multiply-adds below which a BLAS's tiles are mostly empty
_BLAS_LAUNCH = 1 << 29  # multiply-adds that hide the host's time for one more call


@dataclass(frozen=True)
class Schedule:
    layout: Layout
    by_lanes: bool  # a matrix to each lane, and not a tile to each block
    tile: tuple[int, int, int]  # of batch, m and n
    chunk: int
    windows: int

    @property
    def tiles(self) -> int:
        batch, m, n = (
            -(-extent(r) // t) for r, t in zip(self.layout.roles, self.tile, strict=False)
        )
        return batch * n * (1 if self.layout.paired == "m" else m)

    @property
    def programs(self) -> int:
        return self.tiles * (self.layout.segments.size + self.windows)

    @property
    def joins(self) -> int:
        """The programs of the second launch."""
        return 0 if self.layout.paired == "m" else self.tiles * self.windows

    @property
    def partial_elements(self) -> int:
        batch, m, n, _ = map(extent, self.layout.roles)
        return 2 * self.windows * batch * m * n if self.joins else 0

    def with_tile(self, rows: int, columns: int) -> Schedule:
        """Each sum is cut where it was."""
        schedule = replace(self, tile=(1, rows, columns))
        if self.layout.paired != "m":
            return schedule
        return replace(schedule, chunk=rows, windows=-(-extent(self.layout.m) // rows))

    def numbers(self, rank: int) -> list[int]:
        """A kernel's arguments after its addresses. Roles are padded on the inside."""
        layout = self.layout
        per_entry = extent((layout.m if layout.paired == "m" else layout.k)[1:])
        numbers = [layout.segments.size, sum(layout.segments.strides), per_entry]
        numbers += [self.chunk, self.windows, *map(extent, layout.roles)]
        for role in layout.roles:
            for axis in (*role, *[unit_axis(len(layout.offsets))] * (rank - len(role))):
                numbers += [axis.size, *axis.strides]
        return numbers


@dataclass(frozen=True)
class Conditions:
    """What a kernel may be specialised on besides its schedule."""

    device: torch.device
    aligned: tuple[bool, ...]  # whether each of A, B, C and any bias starts on 16 bytes
    is_wide: bool
    allows_tf32: bool


# Gives each kernel that a schedule launches, with its count of blocks.
Bind: TypeAlias = Callable[[Schedule, Conditions], Sequence[tuple[DeviceKernel, int]]]


def _fitting(size: int, smallest: int, largest: int) -> int:
    while smallest < largest and smallest < size:
        smallest *= 2
    return smallest


def worth_blas(layout: Layout) -> BlasCall | None:
    blas = blas_call(layout)
    if blas is None or blas.work < _BLAS_MATRIX:
        return None
    return blas if blas.count == 1 or blas.work * blas.batch.size >= _BLAS_LAUNCH else None


def _is_innermost(role: Role, tensor: int) -> bool:
    return role[-1].strides[tensor] == 1


def holds_vectors(layout: Layout, tensor: int, role: Role, length: int) -> bool:
    """Whether every run of that many elements along a role is contiguous and aligned."""
    inner = role[-1]
    is_plan = layout.paired and len(role) == 1 and role is getattr(layout, layout.paired)
    if inner.strides[tensor] != 1 or is_plan:
        return False
    axes = [axis for axes in (*layout.roles, [layout.segments]) for axis in axes]
    numbers = [inner.size, *(axis.strides[tensor] for axis in axes if axis is not inner)]
    return sum(number % length for number in numbers) == 0


def schedule_for(layout: Layout, largest_tile: int) -> Schedule:
    if layout.paired != "m" and _is_innermost(layout.m, C):
        layout = layout.transposed()
    batch, m, n, k = map(extent, layout.roles)
    across = _is_innermost(layout.batch, A) or _is_innermost(layout.batch, B)
    if not layout.paired and batch >= 16 and (across or (max(m, n) <= 8 and k <= 256)):
        return Schedule(layout, True, (32, _fitting(m, 1, 16), _fitting(n, 1, 16)), max(k, 1), 0)

    segments = layout.segments.size
    largest = largest_tile if batch * m * n >= _BUSY * largest_tile**2 else 64
    # Taking k apart into its axes costs registers at every step.
    widest = min(largest, largest_tile // 2) if len(layout.k) > 1 else largest
    rows = -(-m // max(segments, 1)) if layout.paired == "m" else m
    tile = (1, _fitting(rows, 16, largest), _fitting(n, 16, widest))
    whole = Schedule(layout, False, tile, max(k, 1), 0).with_tile(*tile[1:])
    if layout.paired == "m" or k < 2 * _SHORTEST_CHUNK:
        return whole
    chunks = min(_BUSY // whole.tiles, _PARTIAL_ELEMENTS // (2 * batch * m * n))
    if chunks < 2:
        return whole
    chunk = _SHORTEST_CHUNK * -(-k // (chunks * _SHORTEST_CHUNK))
    return Schedule(layout, False, tile, chunk, -(-k // chunk))


def _other_tiles(schedule: Schedule, largest: int) -> list[Choice]:
    if schedule.by_lanes:
        return []
    _, m, n = schedule.tile
    tiles = [(2 * m, n), (m, 2 * n), (m // 2, n), (m, n // 2), (m // 2, n // 2)]
    return [
        (("rows", rows), ("columns", columns))
        for rows, columns in tiles
        if min(rows, columns) >= 16 and max(rows, columns) <= min(2 * largest, _LARGEST_TILE)
    ]


class GemmSteps:
    """`largest_tiles` gives, for each item size, the side of the largest tile that never spills."""

    adds_floats = False

    def __init__(self, kernel: Kernel, bind: Bind, largest_tiles: Mapping[int, int]) -> None:
        self._signature, self._bind = Signature(kernel), bind
        self._rank = kernel.details["rank"]
        self._largest_tile = largest_tiles[self._signature.dtype.itemsize]

    def __call__(self, call: Call) -> Iterator[Step | Product]:
        layout = self._signature.layout(call.members[0].numbers)
        if layout.is_empty:
            return
        if blas := worth_blas(layout):
            multiply, products = blas_products(layout, blas)
            yield from (Product(multiply, views) for views in products)
        else:
            schedule = schedule_for(layout, self._largest_tile)
            call.choices += _other_tiles(schedule, self._largest_tile)
            if call.choice:
                schedule = schedule.with_tile(call.choice["rows"], call.choice["columns"])
            yield from self._own_kernels(call, schedule)

    def _own_kernels(self, call: Call, schedule: Schedule) -> Iterator[Step]:
        [member], dtype = call.members, self._signature.dtype
        tensors = schedule.layout.places
        aligned = tuple(member.misalignment(tensor) == 0 for tensor in tensors)
        allows_tf32 = dtype == F32 and not schedule.by_lanes and call.allows_tf32()
        conditions = Conditions(call.device, aligned, call.has_wide_plans, allows_tf32)
        words: list[Address | int] = [member.buffers[tensor] for tensor in tensors]
        words.append(call.reserve(schedule.partial_elements * dtype.computed.itemsize))
        words += [*(member.plan or (0, 0, 0)), *schedule.numbers(self._rank)]
        for kernel, blocks in self._bind(schedule, conditions):
            yield Step(kernel, blocks, words)
