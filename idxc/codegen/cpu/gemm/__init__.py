"""The C GEMM: one source for each element type, which takes every layout as run-time strides."""

from __future__ import annotations

from functools import cache

from idxc.codegen.gemm import gemm_details, gemm_title
from idxc.codegen.text import Source, packaged_text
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
    "zeros",
    "entry",
)


@cache
def gemm_source(element: str, biased: bool) -> str:
    heading = f"// {gemm_title(element, biased)}\n"
    heading += f"#define ELEMENT_{element.upper()}\n#define HAS_BIAS {biased:d}\n"
    return "\n".join([heading, *(packaged_text(__name__, f"{part}.h") for part in _PARTS)])


def print_gemm(gemm: GemmOp) -> Source:
    return Source(gemm_source(gemm.element, gemm.biased), gemm_details(gemm))
