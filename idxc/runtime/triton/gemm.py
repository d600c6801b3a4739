"""Launches the Triton GEMM."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd, prod
from typing import TYPE_CHECKING

from idxc.artifact import Kernel, Launch
from idxc.dtypes import DTYPES, I32, I64
from idxc.runtime.driver import Launcher
from idxc.runtime.gpu import nearest_architecture
from idxc.runtime.gpu.gemm import Conditions, Run, Schedule, gpu_launcher
from idxc.runtime.triton.variants import Variant, constant, number, pointer

if TYPE_CHECKING:
    from idxc.runtime.triton.driver import TritonDriver

_SIZES = 9  # the numbers that come before the axes
LARGEST_TILES = {2: 128, 4: 64, 8: 64}
_STAGES = {2: 3, 4: 2, 8: 1}  # by item size; a second stage makes f64 spill on NVIDIA cards


def variants(kernel: Kernel, schedule: Schedule, conditions: Conditions) -> list[Variant]:
    """The kernel that multiplies, and then the one that joins partial sums, if there are any."""
    dtype, layout = DTYPES[kernel.details["dtype"]], schedule.layout
    numbers = schedule.numbers(kernel.details["rank"])
    parameters = [pointer(dtype, aligned) for aligned in conditions.aligned]
    parameters += [
        pointer(dtype.computed, True),
        *[pointer(I64 if conditions.is_wide else I32, False)] * 3,
    ]
    # Triton reads whole vectors only where it knows of a stride of 1, and of the others' divisors.
    parameters += [
        constant(value) if value <= 1 and position >= _SIZES else number(max(gcd(value, 16), 1))
        for position, value in enumerate(numbers)
    ]
    if schedule.by_lanes:
        threads = min(256, max(64, prod(schedule.tile) // 4))
        lanes = (*parameters, *map(constant, schedule.tile))
        return [Variant(kernel.source, "gemm_lanes", lanes, threads=threads, stages=1)]
    _, m, n = schedule.tile
    has_tf32 = conditions.allows_tf32 and _has_tf32(conditions)
    options = [layout.paired, m, n, 32 if dtype.is_half else 16, "tf32" if has_tf32 else "ieee"]
    return [
        Variant(
            kernel.source,
            "gemm_tiles",
            (*parameters, *map(constant, [*options, bool(schedule.joins), joins])),
            threads=256 if m * n >= 64 * 32 else 128,
            stages=_STAGES[dtype.itemsize],
        )
        for joins in (False, True)[: 1 + bool(schedule.joins)]
    ]


def _has_tf32(conditions: Conditions) -> bool:
    if conditions.device.type == "cpu":  # the interpreter takes the option, and ignores it
        return True
    architecture = nearest_architecture(conditions.device)
    return architecture.vendor == "nvidia" or architecture.name == "gfx942"


def make_launcher(driver: TritonDriver, kernel: Kernel, launch: Launch) -> Launcher:
    def bind(schedule: Schedule, conditions: Conditions) -> Run:
        numbers = schedule.numbers(kernel.details["rank"])
        steps = [
            (driver.build(variant, conditions.device), programs, len(variant.parameters))
            for variant, programs in zip(
                variants(kernel, schedule, conditions),
                (schedule.programs, schedule.joins),
                strict=False,
            )
        ]

        def run(addresses: Sequence[int]) -> None:
            arguments = [*addresses, *numbers]
            for step, programs, count in steps:
                step(programs, arguments + [0] * (count - len(arguments)))

        return run

    return gpu_launcher(kernel, bind, LARGEST_TILES)
