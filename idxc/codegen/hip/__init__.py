"""HIP source, which builds for NVIDIA's GPUs too."""

from idxc.codegen.hip.fused import emit_fused
from idxc.codegen.hip.gemm import emit_gemm

SUFFIX = ".hip"

__all__ = ["SUFFIX", "emit_fused", "emit_gemm"]
