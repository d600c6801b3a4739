"""A Triton function, with all that its machine code depends on.

Triton would work this out again at each launch, and would rebuild whenever a count became 1 or a
multiple of 16. Here the launchers say just what to specialise on.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from idxc.dialects.dtypes import DType
from idxc.runtime import progress
from idxc.runtime.cache import cached_file
from idxc.runtime.triton.worker import compile_function, load_module

_REGISTERS = 1 << 16  # of one multiprocessor
_ELEMENTS = {"f16": "fp16", "f32": "fp32", "f64": "fp64", "i1": "i8", "ui8": "u8"}


class Parameter(NamedTuple):
    type: str  # as a Triton signature spells it
    divisor: int = 1
    value: Any = None
    is_near: bool = False  # every access through this pointer is within 2 GiB of it
    is_atomic: bool = False


def pointer(dtype: DType, aligned: bool = False) -> Parameter:
    """`aligned` promises 16 bytes. An i1 is held in a byte."""
    return Parameter("*" + _ELEMENTS.get(dtype.name, dtype.name), 16 if aligned else 1)


def number(divisor: int = 1) -> Parameter:
    return Parameter("i64", divisor)


def constant(value: Any) -> Parameter:
    return Parameter("constexpr", value=value)


class Variant(NamedTuple):
    source: str
    function: str
    parameters: Sequence[Parameter]
    threads: int = 128
    stages: int = 1
    # Left to itself, NVIDIA's assembler saves registers by waiting for each load before the next.
    spends_registers: bool = False


def triton_version() -> tuple[int, ...]:
    import triton

    return tuple(map(int, triton.__version__.split(".")[:2]))


def source_path(source: str) -> Path:
    def write(path: Path) -> None:
        path.write_text(source, encoding="utf-8")

    return cached_file([source], ".py", write)


@cache
def load_source(source: str, is_interpreted: bool) -> ModuleType:
    """`triton.jit` reads its function from a file, and picks the interpreter as it decorates."""
    return load_module(source_path(source))


def _promises(parameter: Parameter, is_amd: bool) -> list[list[Any]]:
    """AMD has no vector atomics, so a lane's adjacent floats would keep them from coalescing. Its
    buffer loads take 32-bit offsets, and need no branch for a mask.
    """
    promised: list[list[Any]] = []
    if parameter.divisor > 1 and not (is_amd and parameter.is_atomic):
        promised.append(["tt.divisibility", parameter.divisor])
    if is_amd and parameter.is_near:
        promised.append(["tt.pointer_range", 32])
    return promised


@progress.stage("building a kernel")
def compile_variant(variant: Variant, target: Any) -> Any:
    """Triton's `CompiledKernel` for its `GPUTarget`. It needs no GPU."""
    function = getattr(load_source(variant.source, False), variant.function)
    return compile_function(function, target, job_for(variant, target))


def job_for(variant: Variant, target: Any) -> dict[str, Any]:
    parameters, is_amd = dict(enumerate(variant.parameters)), target.backend == "hip"
    options = {
        "num_warps": max(variant.threads // target.warp_size, 1),
        "num_stages": variant.stages,
        # A value's bits must not depend on what it is fused with.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    if variant.spends_registers and target.backend == "cuda":
        options["maxnreg"] = min(255, _REGISTERS // variant.threads)
    return {
        "types": [parameter.type for parameter in variant.parameters],
        "constants": {n: p.value for n, p in parameters.items() if p.type == "constexpr"},
        "promises": {n: own for n, p in parameters.items() if (own := _promises(p, is_amd))},
        "options": options,
    }
