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
def _text(heading: str) -> str:
    return "\n".join([heading, *(packaged_text(__name__, f"{part}.h") for part in _PARTS)])


def print_gemm(gemm: GemmOp) -> Source:
    defines = f"#define ELEMENT_{gemm.element.upper()}\n#define HAS_BIAS {gemm.biased:d}\n"
    return Source(_text(f"// {gemm_title(gemm)}\n{defines}"), gemm_details(gemm))
