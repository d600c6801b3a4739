"""A machine with two GPUs of one vendor, in a process that has none.

`drivers` stands in for libcuda or libamdhip64. Triton's real launchers and idxc's own load real
machine code into it, and it refuses what the vendor documents as an error. `kernels` then runs each
accepted launch, with the parameters that the driver received, on the interpreter or the emulator.
`torch_cuda` makes torch seem built for that vendor, and CPU tensors seem to be on a GPU.

It changes the whole process, so `IDXC_STAND_IN` names an architecture for a new one.
"""

import os
from functools import cache

ARCHITECTURE = os.environ.get("IDXC_STAND_IN", "")


@cache
def machine():
    from stand_in.drivers import AmdDriver, NvidiaDriver
    from stand_in.kernels import Kernels
    from stand_in.torch_cuda import Machine

    kind = NvidiaDriver if ARCHITECTURE.startswith("sm_") else AmdDriver
    return Machine(kind(ARCHITECTURE, Kernels(kind is NvidiaDriver)))
