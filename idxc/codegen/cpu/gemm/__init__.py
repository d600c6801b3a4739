"""The C GEMM: one source for each element type, which takes every layout as run-time strides."""

from __future__ import annotations

from functools import cache

from idxc.codegen.gemm import gemm_details
from idxc.codegen.text import Source, packaged_text
from idxc.dialects.dtypes import DType
from idxc.dialects.launches import GemmOp

_PARTS = (
    "vectors",
    "layout",
    "lookahead",
    "packing",
    "subnormals",
    "tiles",
    "blocks",
    "lanes",
    "dots",
    "choices",
    "schedule",
    "tasks",
    "launch",
)


@cache
def _text(dtype: DType) -> str:
    heading = f"// Batched GEMM on {dtype}, in any layout.\n#define ELEMENT_{dtype.name.upper()}\n"
    return "\n".join([heading, *(packaged_text(__name__, f"{part}.h") for part in _PARTS)])


def print_gemm(gemm: GemmOp) -> Source:
    return Source(_text(gemm.dtype), gemm_details(gemm))
