"""Launches the Triton GEMM."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod

import torch

from idxc.dialects.dtypes import DTYPES, I32, I64
from idxc.program.artifact import Kernel
from idxc.runtime.gemm_layout import A, B, C, Layout, unit_axis
from idxc.runtime.gpu.gemm import Conditions, GemmSteps, Schedule, holds_vectors
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.triton.native import active_target
from idxc.runtime.triton.variants import Parameter, Variant, constant, number, pointer

_M, _K = 1, 3  # places among a layout's roles
LARGEST_TILES = {2: 128, 4: 64, 8: 64}
_STAGES = {2: 3, 4: 2, 8: 1}  # by item size; a second stage makes f64 spill on NVIDIA GPUs


def variants(kernel: Kernel, schedule: Schedule, conditions: Conditions) -> list[Variant]:
    """The kernel that multiplies, and then the one that joins partial sums, if there are any."""
    dtype, layout = DTYPES[kernel.details["dtype"]], schedule.layout
    parameters = [pointer(dtype, aligned) for aligned in conditions.aligned]
    parameters += [
        pointer(dtype.computed, True),
        *[pointer(I64 if conditions.is_wide else I32, False)] * 3,
    ]
    vector = 16 // dtype.itemsize
    walked = _walked_roles(layout, conditions.aligned, vector)
    parameters += _numbers(schedule, walked, kernel.details["rank"], vector)
    if schedule.by_lanes:
        threads = min(256, max(64, prod(schedule.tile) // 4))
        lanes = (*parameters, *map(constant, schedule.tile))
        return [Variant(kernel.code, "gemm_lanes", lanes, threads=threads, stages=1)]
    _, m, n = schedule.tile
    has_tf32 = conditions.allows_tf32 and _has_tf32(conditions)
    options = [layout.paired, m, n, 32 if dtype.is_half else 16, "tf32" if has_tf32 else "ieee"]
    return [
        Variant(
            kernel.code,
            "gemm_tiles",
            (*parameters, *map(constant, [*options, bool(schedule.joins), joins])),
            threads=256 if m * n >= 64 * 32 else 128,
            stages=_STAGES[dtype.itemsize],
            # Single elements need an address each, for which NVIDIA's assembler would spill.
            spends_registers=not joins and len(walked) < 3,
        )
        for joins in (False, True)[: 1 + bool(schedule.joins)]
    ]


def _numbers(schedule: Schedule, walked: dict[int, int], rank: int, vector: int) -> list[Parameter]:
    """Triton reads whole vectors only where it knows of a stride of 1, and that the sizes and the
    other strides hold whole vectors. Each tensor gets all of those promises or none, and nothing
    else is promised of a size, so that changing lengths build few variants.

    The order is that of `Schedule.numbers`.
    """
    layout, unit = schedule.layout, unit_axis(len(schedule.layout.offsets))
    whole = set(walked.values())  # roles, by their places

    def promise(holds: bool) -> Parameter:
        return number(vector if holds else 1)

    has_segments, cut = (B, _M) if layout.paired == "m" else (C, _K)
    numbers = [number(), promise(has_segments in walked), promise(layout.paired_number in whole)]
    numbers += [promise(cut in whole and schedule.chunk % vector == 0), number()]
    numbers += [promise(place in whole) for place in range(len(layout.roles))]
    for place, role in enumerate(layout.roles):
        for depth, axis in enumerate(role):
            is_inner = depth > 0 and axis is role[-1]
            numbers.append(promise(is_inner and place in whole))
            numbers += [
                constant(int(stride)) if stride in (0, 1) else promise(tensor in walked)
                for tensor, stride in enumerate(axis.strides)
            ]
        numbers += map(constant, (unit.size, *unit.strides) * (rank - len(role)))
    return numbers


def _walked_roles(layout: Layout, aligned: Sequence[bool], vector: int) -> dict[int, int]:
    """For each tensor that lies in whole vectors, the place of the role along which it does."""
    return {
        tensor: place
        for tensor in (A, B, C)
        for place, role in enumerate(layout.roles)
        if aligned[tensor] and holds_vectors(layout, tensor, role, vector)
    }


def _has_tf32(conditions: Conditions) -> bool:
    if conditions.device.type == "cpu":  # the interpreter takes the option, and ignores it
        return True
    from triton.compiler import make_backend

    with torch.cuda.device(conditions.device):
        options = make_backend(active_target()).parse_options({"enable_fp_fusion": False})
    return "tf32" in options.allowed_dot_input_precisions


def gemm_steps(build: Callable[[Variant, torch.device], DeviceKernel], kernel: Kernel) -> GemmSteps:
    def bind(schedule: Schedule, conditions: Conditions) -> list[tuple[DeviceKernel, int]]:
        built = (build(each, conditions.device) for each in variants(kernel, schedule, conditions))
        return list(zip(built, (schedule.programs, schedule.joins), strict=False))

    return GemmSteps(kernel, bind, LARGEST_TILES)
