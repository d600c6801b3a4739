"""Emits Triton: one self-contained Python file for each launch."""

from idxc.codegen.triton.entry import emit_fused
from idxc.codegen.triton.gemm import emit_gemm

SUFFIX = ".py"

__all__ = ["SUFFIX", "emit_fused", "emit_gemm"]
