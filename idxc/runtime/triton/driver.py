"""The Triton target's driver."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from importlib import import_module
from importlib.resources import files
from itertools import chain

import torch
from torch import Tensor

from idxc.artifact import Kernel, Launch, Program
from idxc.dtypes import DTYPES, I64
from idxc.errors import ArgumentError, ToolchainError
from idxc.runtime.driver import Launcher
from idxc.runtime.gpu.driver import KEY_BLOCK, KEY_WORDS, GpuDriver, KeyChecker
from idxc.runtime.triton.fused import FusedLauncher
from idxc.runtime.triton.variants import Run, Variant, constant, number, pointer

_OLDEST = (3, 6)
_BLOCK = 1024
_DTYPES = {getattr(torch, dtype.torch_name): dtype for dtype in DTYPES.values()}


def _require_triton() -> None:
    remedy = 'install it with `pip install "triton>=3.6"`, or choose the target "hip" or "cpu"'
    try:
        version = import_module("triton").__version__
    except ImportError as error:
        raise ToolchainError(f"the triton target needs Triton ({error}): {remedy}") from None
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ToolchainError(f"Triton {version} is too old for idxc: {remedy}")


@cache
def _plan_kernels() -> str:
    return files("idxc.runtime.triton").joinpath("plan_kernels.py").read_text(encoding="utf-8")


@cache
def _key_kernel(slots: int, verify: bool) -> str:
    """The plan kernels, and an entry point that shares its programs among the slots."""
    names = [[f"{word}{slot}" for word in KEY_WORDS] for slot in range(slots)]
    lines = [f"@triton.jit\ndef idxc_check_keys({', '.join(chain(*names))}):"]
    lines.append("program = tl.program_id(0).to(tl.int64)")
    start = "0"
    for *words, end in names:
        lines.append(f"if (program >= {start}) & (program < {end}):")
        lines.append(
            f"    check_keys(program - {start}, {', '.join(words)}, {verify}, {KEY_BLOCK})"
        )
        start = end
    return _plan_kernels() + "\n\n" + "\n    ".join(lines) + "\n"


@cache
def _build(variant: Variant, device: torch.device) -> Run:
    runner = "interpreter" if device.type == "cpu" else "card"
    run: Run = import_module(f"idxc.runtime.triton.{runner}").build(variant, device)
    return run


class TritonDriver(GpuDriver):
    def __init__(self, program: Program) -> None:
        _require_triton()
        super().__init__()
        self.program = program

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

    def prepare(self, kernels: Sequence[Kernel]) -> None:
        """What to build depends on the strides, which only the first launch knows."""

    def build(self, variant: Variant, device: torch.device) -> Run:
        return _build(variant._replace(parameters=tuple(variant.parameters)), device)

    def launcher(self, kernel: Kernel, launch: Launch) -> Launcher:
        if kernel.kind == "gemm":
            gemm = import_module("idxc.runtime.triton.gemm")
            launcher: Launcher = gemm.make_launcher(self, kernel, launch)
            return launcher
        return FusedLauncher(self.build, kernel, launch)

    def key_checker(
        self, index: torch.dtype, keys: torch.dtype, slots: int, verify: bool, device: torch.device
    ) -> KeyChecker:
        slot = [pointer(_DTYPES[index]), pointer(_DTYPES[keys]), pointer(I64)]
        slot += [number()] * (len(KEY_WORDS) - len(slot))
        variant = Variant(_key_kernel(slots, verify), "idxc_check_keys", slot * slots, threads=256)
        return self.build(variant, device)

    def check_offsets(self, offsets: Tensor, count: int, errors: int, site: int) -> None:
        parameters = [*[pointer(I64)] * 2, *[number()] * 3, constant(_BLOCK)]
        variant = Variant(_plan_kernels(), "idxc_check_offsets", parameters, threads=256)
        length = offsets.shape[0]
        arguments = (offsets.data_ptr(), errors, site, length, count, _BLOCK)
        self.build(variant, offsets.device)(-(-length // _BLOCK), arguments)
