"""The C GEMM: one source for each element type, which takes every layout as run-time strides."""

from __future__ import annotations

from functools import cache
from importlib.resources import files

from idxc.codegen.gemm import gemm_details
from idxc.codegen.kernel import Gemm, Source
from idxc.dtypes import DType
from idxc.targets import Target

_PARTS = ("vectors.h", "layout.h", "packing.h", "tiles.h", "lanes.h", "schedule.h")


@cache
def _text(dtype: DType) -> str:
    heading = f"// Batched GEMM on {dtype}, in any layout.\n#define ELEMENT_{dtype.name.upper()}\n"
    return "\n".join([heading, *(files(__name__).joinpath(part).read_text() for part in _PARTS)])


def emit_gemm(gemm: Gemm, target: Target) -> Source:
    return Source(_text(gemm.dtype), gemm_details(gemm))
