"""How a GEMM is cut up on a GPU, and when it goes to the vendor's BLAS. Triton and HIP share this.

A *unit* is a range of the role that is cut: m where a plan pairs it, and otherwise k. Each segment
has a unit for its first `chunk` positions. Each window of `chunk` sorted positions has one for the
later chunk that starts in it, if any does. So the grid is known without reading the plan. Chunks
of k leave partial sums, two slots to a window, which a second launch adds in order.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import gcd
from typing import TypeAlias

import torch
from torch import Tensor

from idxc.dialects.dtypes import F32, DType
from idxc.program.artifact import Kernel
from idxc.runtime.blas import blas_call, blas_runner
from idxc.runtime.driver import Launcher, Plan
from idxc.runtime.gemm_layout import (
    REMEMBERED_LAYOUTS,
    UNIT,
    A,
    B,
    C,
    Layout,
    Role,
    Signature,
    extent,
)
from idxc.runtime.gpu.devices import allocate

_BUSY = 256  # programs that fill a GPU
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

    def numbers(self, rank: int) -> list[int]:
        """A kernel's arguments after its seven addresses. Roles are padded on the inside."""
        layout = self.layout
        per_entry = extent((layout.m if layout.paired == "m" else layout.k)[1:])
        numbers = [layout.segments.size, sum(layout.segments.strides), per_entry]
        numbers += [self.chunk, self.windows, *map(extent, layout.roles)]
        for role in layout.roles:
            for axis in (*role, *[UNIT] * (rank - len(role))):
                numbers += [axis.size, *axis.strides]
        return numbers


@dataclass(frozen=True)
class Conditions:
    """What a kernel may be specialised on besides its schedule."""

    device: torch.device
    aligned: tuple[bool, ...]  # whether each of A, B and C starts on 16 bytes
    is_wide: bool
    allows_tf32: bool


# Takes the addresses of A, B, C, the partial sums, and the plan's order, keys and offsets.
Run: TypeAlias = Callable[[Sequence[int]], None]


def _fitting(size: int, smallest: int, largest: int) -> int:
    return max(smallest, min(largest, 1 << max(size - 1, 0).bit_length()))


def _is_innermost(role: Role, tensor: int) -> bool:
    return role[-1].strides[tensor] == 1


def holds_vectors(layout: Layout, tensor: int, role: Role, length: int) -> bool:
    """Whether every run of that many elements along a role is contiguous and aligned."""
    inner = role[-1]
    is_plan = layout.paired and len(role) == 1 and role is getattr(layout, layout.paired)
    if inner.strides[tensor] != 1 or is_plan:
        return False
    others = [axis for axes in (*layout.roles, [layout.segments]) for axis in axes]
    others.remove(inner)
    return gcd(inner.size, *(axis.strides[tensor] for axis in others)) % length == 0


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
    if layout.paired == "m":
        return Schedule(layout, False, tile, tile[1], -(-m // tile[1]))

    whole = Schedule(layout, False, tile, max(k, 1), 0)
    chunks = min(_BUSY // whole.tiles, _PARTIAL_ELEMENTS // (2 * batch * m * n))
    if chunks < 2 or k < 2 * _SHORTEST_CHUNK:
        return whole
    chunk = _SHORTEST_CHUNK * -(-k // (chunks * _SHORTEST_CHUNK))
    return Schedule(layout, False, tile, chunk, -(-k // chunk))


def _allows_tf32() -> bool:
    return bool(torch.backends.cuda.matmul.fp32_precision == "tf32")


def gpu_launcher(
    kernel: Kernel, bind: Callable[[Schedule, Conditions], Run], largest_tiles: Mapping[int, int]
) -> Launcher:
    """`largest_tiles` gives, for each item size, the side of the largest tile that never spills."""
    signature = Signature(kernel)

    @lru_cache(maxsize=REMEMBERED_LAYOUTS)
    def prepare(numbers: tuple[int, ...]) -> Callable[..., None]:
        layout = signature.layout(numbers)
        if layout.is_empty:
            return lambda *arguments: None
        call = blas_call(layout)
        suits = call and call.work >= _BLAS_MATRIX
        if call and suits and (call.count == 1 or call.work * call.batch.size >= _BLAS_LAUNCH):
            return blas_runner(layout, call)
        schedule = schedule_for(layout, largest_tiles[signature.dtype.itemsize])
        return _own_kernel(schedule, signature.dtype, bind)

    return lambda tensors, numbers, plans: prepare(numbers)(*tensors, *plans)


def _own_kernel(
    schedule: Schedule, dtype: DType, bind: Callable[[Schedule, Conditions], Run]
) -> Callable[..., None]:
    bound: dict[Conditions, Run] = {}
    offsets = [offset * dtype.itemsize for offset in schedule.layout.offsets]
    partial_elements, computed = (
        schedule.partial_elements,
        getattr(torch, dtype.computed.torch_name),
    )

    def run(a: Tensor, b: Tensor, c: Tensor, plan: Plan = None) -> None:
        if schedule.layout.is_swapped:
            a, b = b, a
        starts = [t.data_ptr() + offset for t, offset in zip((a, b, c), offsets, strict=True)]
        aligned, is_wide = tuple(start % 16 == 0 for start in starts), bool(plan and plan.is_wide)
        conditions = Conditions(c.device, aligned, is_wide, dtype == F32 and _allows_tf32())
        if conditions not in bound:
            bound[conditions] = bind(schedule, conditions)
        partials = allocate(partial_elements, computed, c.device) if partial_elements else None
        scratch = 0 if partials is None else partials.data_ptr()
        bound[conditions]([*starts, scratch, *(plan.addresses if plan else (0, 0, 0))])

    return run
