"""HIP source, which builds for NVIDIA's GPUs too."""

from idxc.codegen.hip.gemm import print_gemm
from idxc.codegen.hip.launch import print_launch
from idxc.codegen.hip.scan import print_scan

SUFFIX = ".hip"
__all__ = ["SUFFIX", "print_gemm", "print_launch", "print_scan"]
