"""Launches the HIP GEMM."""

from __future__ import annotations

from idxc.dialects.dtypes import DTYPES
from idxc.program.artifact import Kernel
from idxc.runtime.gemm_layout import A, B, C, Layout, Role, extent
from idxc.runtime.gpu.gemm import Conditions, GemmSteps, Schedule, holds_vectors
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.hip.modules import entry

_THREADS = 256
_OTHER_ADDRESSES = 4  # of the partial sums and the plan
LARGEST_TILES = {2: 128, 4: 128, 8: 64}


def _pack(layout: Layout, tensor: int, role: Role, most: int) -> int:
    return most if holds_vectors(layout, tensor, role, most) else 1


def defines(kernel: Kernel, schedule: Schedule, conditions: Conditions) -> dict[str, int]:
    layout, (_, rows, columns) = schedule.layout, schedule.tile
    most = 16 // DTYPES[kernel.details["dtype"]].itemsize
    values = {"TILE_M": rows, "TILE_N": columns, "BY_LANES": schedule.by_lanes}
    values["PAIRED"] = layout.paired_number
    values["WIDE_PLAN"] = conditions.is_wide
    for name, tensor, role in (("A", A, layout.m), ("B", B, layout.n)):
        along_k = role[-1].strides[tensor] != 1
        pack = _pack(layout, tensor, layout.k if along_k else role, most)
        values[f"{name}_ALONG_K"] = along_k and not schedule.by_lanes
        values[f"{name}_PACK"] = pack if conditions.aligned[tensor] else 1
    pack = _pack(layout, C, layout.n, max(min(most, 4, columns // 16), 1))
    values["C_PACK"] = pack if conditions.aligned[C] else 1
    return {f"IDX_{name}": int(value) for name, value in values.items()}


def _blocks(schedule: Schedule) -> int:
    if not schedule.by_lanes:
        return schedule.programs
    # A team of 32 lanes takes at most 4 rows and 8 columns.
    batch, m, n, _ = map(extent, schedule.layout.roles)
    teams = -(-batch // 32) * -(-m // 4) * -(-n // 8)
    return -(-teams * 32 // _THREADS)


def gemm_steps(kernel: Kernel) -> GemmSteps:
    def bind(schedule: Schedule, conditions: Conditions) -> list[tuple[DeviceKernel, int]]:
        words = len(schedule.layout.places) + _OTHER_ADDRESSES
        words += len(schedule.numbers(kernel.details["rank"]))
        variant = tuple(defines(kernel, schedule, conditions).items())
        return [
            (entry(kernel.code, name, conditions.device, _THREADS, words, variant), blocks)
            for name, blocks in (("idx_gemm", _blocks(schedule)), ("idx_gemm_join", schedule.joins))
            if blocks
        ]

    return GemmSteps(kernel, bind, LARGEST_TILES)
