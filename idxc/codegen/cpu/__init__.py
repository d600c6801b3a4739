"""C with OpenMP, written so that any compiler vectorises it and the bits do not depend on how."""

from idxc.codegen.cpu.gemm import emit_gemm
from idxc.codegen.cpu.launch import emit_fused

SUFFIX = ".c"
__all__ = ["SUFFIX", "emit_fused", "emit_gemm"]
