"""HIP in the shared suite: on the wave emulator under ASan, or on a GPU for `make gpu-check`."""

import shutil

import emulator
import torch
from backend_triton import HAS_GPU, load_waiting
from emulator import sanitized
from harness import Backend

from idxc.runtime.gpu import target_for
from idxc.targets import find_target

SCHEDULES = {"sorted": False, "atomic": True}


def backends():
    if HAS_GPU:
        device = torch.device("cuda")
        return [
            Backend(f"hip-{name}", target_for(device, "hip", atomics), "cuda", load_waiting)
            for name, atomics in SCHEDULES.items()
        ]
    return [
        Backend(
            f"hip-{name}",
            find_target("hip", "sm_90", atomics),
            load=sanitized.load,
            guard_zones=False,
            is_quick=lambda case: case.hot,  # each case costs a build under ASan
            skip="" if shutil.which(emulator.COMPILER) else "the wave emulator needs g++",
        )
        for name, atomics in SCHEDULES.items()
    ]
