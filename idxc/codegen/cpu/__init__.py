"""C with OpenMP, written so that any compiler vectorises it and the bits do not depend on how."""

from idxc.codegen.cpu.gemm import print_gemm
from idxc.codegen.cpu.launch import print_launch
from idxc.codegen.cpu.scan import print_scan

SUFFIX = ".c"
__all__ = ["SUFFIX", "print_gemm", "print_launch", "print_scan"]
