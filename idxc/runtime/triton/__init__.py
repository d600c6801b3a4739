"""Runs Triton kernels: on a GPU, or on CPU tensors under Triton's interpreter."""

from idxc.runtime.triton.driver import TritonDriver as make_driver

__all__ = ["make_driver"]
