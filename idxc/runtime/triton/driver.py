"""The Triton target's driver."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from importlib.resources import files
from itertools import chain, pairwise

import torch

from idxc.dialects.dtypes import DTYPES, I64
from idxc.errors import ArgumentError, ToolchainError
from idxc.program.artifact import Kernel, Program
from idxc.runtime.dtypes import FROM_TORCH
from idxc.runtime.gpu import scan
from idxc.runtime.gpu.driver import GUARD_SLEEPS, GpuDriver
from idxc.runtime.gpu.kernels import DeviceKernel
from idxc.runtime.gpu.launcher import Steps
from idxc.runtime.gpu.slots import (
    CHECK,
    DISTINCT,
    EXPAND,
    MERGE,
    MERGE_WAYS,
    RANK,
    RANK_COLUMNS,
    REPAIR,
    RUN_BITS,
    STATE_WORDS,
    Routine,
    SlotKernel,
)
from idxc.runtime.triton import gemm, geometry
from idxc.runtime.triton.steps import TritonSteps
from idxc.runtime.triton.variants import Variant, number, pointer, triton_version

_OLDEST = (3, 6)
# Each routine's block on a GPU, its block under the interpreter, and its other constants.
_CONSTANTS = {
    CHECK: (1024, 1024, STATE_WORDS),
    REPAIR: (1024, 1024),
    RANK: (16, 512, RANK_COLUMNS, STATE_WORDS),
    MERGE: (256, 8192, RUN_BITS, MERGE_WAYS),
    EXPAND: (256, 4096),
    DISTINCT: (1024, 4096),
}


def _require_triton() -> None:
    remedy = 'install it with `pip install "triton>=3.6"`, or choose the target "hip" or "cpu"'
    try:
        version = import_module("triton").__version__
    except ImportError as error:
        raise ToolchainError(f"the triton target needs Triton ({error}): {remedy}") from None
    if triton_version() < _OLDEST:
        raise ToolchainError(f"Triton {version} is too old for idxc: {remedy}")


@cache
def _plan_kernels() -> str:
    paths = ("codegen/triton/library.py", "runtime/triton/plan_kernels.py")
    return "\n\n".join(files("idxc").joinpath(path).read_text(encoding="utf-8") for path in paths)


@cache
def _with_slots(function: str, words: Sequence[str], slots: int, *constants: int) -> str:
    """The plan kernels, and an entry point that gives each program its slot's words."""
    names = [[f"{word}{slot}" for word in words] for slot in range(slots)]
    lines = [f"@triton.jit\ndef idxc_{function}({', '.join(chain(*names))}):"]
    lines += ["program = program_number()", "skipped = tl.full([], 0, tl.int64)"]
    lines += [f"{word} = {word}0" for word in words[:-1]]
    for (*_, end), (*later, _) in pairwise(names):
        for word, value in zip(("skipped", *words), (end, *later), strict=False):
            lines.append(f"{word} = tl.where(program >= {end}, {value}, {word})")
    arguments = ", ".join(["program - skipped", *words[:-1], *map(str, constants)])
    lines += [f"if program < {names[-1][-1]}:", f"    {function}({arguments})"]
    return _plan_kernels() + "\n\n" + "\n    ".join(lines) + "\n"


@cache
def _build(variant: Variant, device: torch.device) -> DeviceKernel:
    runner = "interpreter" if device.type == "cpu" else "native"
    kernel: DeviceKernel = import_module(f"idxc.runtime.triton.{runner}").Kernel(variant, device)
    return kernel


@cache
def _guard(device: torch.device) -> DeviceKernel:
    return _build(Variant(_plan_kernels(), "idxc_guard", (pointer(I64), number()), 32), device)


def scan_variant(kernel: Kernel) -> Variant:
    addresses = [pointer(DTYPES[kernel.details[key]]) for key in ("dtype", "dtype", "sum")]
    return Variant(kernel.code, "idxc_scan", addresses + [number()] * scan.NUMBERS, scan.THREADS)


class TritonDriver(GpuDriver):
    def __init__(self, program: Program) -> None:
        _require_triton()
        super().__init__(program)

    def check_device(self, device: torch.device) -> None:
        is_interpreted = import_module("triton").knobs.runtime.interpret
        if device.type == ("cpu" if is_interpreted else "cuda"):
            return
        if device.type == "cuda":
            remedy = "TRITON_INTERPRET is set, so unset it, or move the tensors to the CPU"
        else:
            remedy = (
                "move them to a GPU, compile for the target cpu, "
                "or set TRITON_INTERPRET=1 to run CPU tensors under Triton's interpreter"
            )
        raise ArgumentError(
            f"this was compiled for the target triton, but its tensors are on {device}: {remedy}"
        )

    def build(self, variant: Variant, device: torch.device) -> DeviceKernel:
        return _build(variant._replace(parameters=tuple(variant.parameters)), device)

    def steps(self, kernel: Kernel) -> Steps:
        if kernel.kind == "scan":
            return scan.ScanSteps(kernel, partial(self.build, scan_variant(kernel)))
        return (gemm.gemm_steps if kernel.kind == "gemm" else TritonSteps)(self.build, kernel)

    def slot_kernel(
        self, routine: Routine, device: torch.device, slots: int, dtypes: tuple[torch.dtype, ...]
    ) -> SlotKernel:
        kinds = (dtypes[k] if isinstance(k, int) else k for k in routine.arrays.values())
        slot = [pointer(FROM_TORCH[kind]) for kind in kinds] + [number()] * (
            len(routine.numbers) + 1
        )
        block, interpreted, *constants = _CONSTANTS[routine]
        block = interpreted if device.type == "cpu" and geometry.INTERPRETED_ELEMENTS else block
        source = _with_slots(routine.name, routine.words, slots, block, *constants)
        variant = Variant(
            source, f"idxc_{routine.name}", slot * slots, threads=256, spends_registers=True
        )
        if routine is REPAIR:  # whose items are its programs
            variant, block = variant._replace(threads=512), 1
        return SlotKernel(self.build(variant, device), block)

    def guard(self, device: torch.device, errors: int) -> None:
        _guard(device)(1, (errors, GUARD_SLEEPS))
