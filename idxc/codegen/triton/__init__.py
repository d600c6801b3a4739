"""Triton: one self-contained Python file for each launch."""

from idxc.codegen.triton.gemm import print_gemm
from idxc.codegen.triton.launch import print_launch
from idxc.codegen.triton.scan import print_scan

SUFFIX = ".py"
__all__ = ["SUFFIX", "print_gemm", "print_launch", "print_scan"]
