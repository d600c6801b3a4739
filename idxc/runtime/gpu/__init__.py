"""What the Triton and HIP runtimes share: targets, plans and errors, all kept on the device.

It works on CPU tensors too, for Triton's interpreter and the wave emulator.
"""

from idxc.runtime.gpu.devices import (
    allocate,
    current_stream,
    nearest_architecture,
    require_reproducible,
    target_for,
)
from idxc.runtime.gpu.driver import GpuDriver
from idxc.runtime.gpu.errors import Sites, index_sites, poll, synchronize
from idxc.runtime.gpu.plan_cache import forget_plans, track_version
from idxc.runtime.gpu.plans import Plan

__all__ = [
    "GpuDriver",
    "Plan",
    "Sites",
    "allocate",
    "current_stream",
    "forget_plans",
    "index_sites",
    "nearest_architecture",
    "poll",
    "require_reproducible",
    "synchronize",
    "target_for",
    "track_version",
]
