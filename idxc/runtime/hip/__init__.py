"""Runs `.hip` kernels: through hiprtc on ROCm, and through NVRTC on CUDA."""

from idxc.program.artifact import Program
from idxc.runtime.driver import Driver
from idxc.runtime.hip.driver import HipDriver


def make_driver(program: Program) -> Driver:
    return HipDriver(program)
