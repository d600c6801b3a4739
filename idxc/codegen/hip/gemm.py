"""The HIP GEMM. Its launcher builds a variant for each tile shape and pattern of unit strides."""

from __future__ import annotations

from idxc.codegen.c_family import C_TYPES
from idxc.codegen.gemm import gemm_details, gemm_title, role_rank
from idxc.codegen.hip.prelude import header, prelude
from idxc.codegen.text import Source, Writer
from idxc.dialects.launches import GemmOp
from idxc.program.artifact import INCLUDE


def print_gemm(gemm: GemmOp) -> Source:
    dtype, out = gemm.dtype, Writer()
    out.line(f"// {gemm_title(gemm.element, gemm.biased)}", "", INCLUDE, "")
    out.line(f"typedef {C_TYPES[dtype]} Element;", f"typedef {C_TYPES[dtype.computed]} Real;")
    widened, narrowed = (
        (f"idx_{dtype}_to_f32(x)", f"idx_f32_to_{dtype}(x)") if dtype.is_half else ("x", "x")
    )
    out.line(f"IDX_DEVICE Real widen(Element x) {{ return {widened}; }}")
    out.line(f"IDX_DEVICE Element narrow(Real x) {{ return {narrowed}; }}")
    out.line(f"enum {{ HAS_BIAS = {gemm.biased:d} }};")
    out.line(f"enum {{ RANK = {role_rank(gemm)} }};  // the axes of each role", "", header("gemm"))
    return Source(out.text(), gemm_details(gemm), prelude())
