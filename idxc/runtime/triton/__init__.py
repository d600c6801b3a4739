"""Runs Triton kernels: on a card, or on CPU tensors under Triton's interpreter."""

from idxc.runtime.triton.driver import TritonDriver as make_driver

__all__ = ["make_driver"]
