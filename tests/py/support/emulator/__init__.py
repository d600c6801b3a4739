"""Runs the hip target on CPU tensors. Only the compiler and the driver's library are replaced.

Kernels are built with ASan when the process has it preloaded, as in `emulator.sanitized`.
A misaligned access stops the process either way, as it would stop a GPU.
"""

import ctypes
import os
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

from idxc.runtime.cache import cached_file
from idxc.runtime.gpu.vendor import VendorApi
from idxc.runtime.hip import modules

HERE = Path(__file__).parent
COMPILER = "g++"
IS_SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
_FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-pipe",
    "-w",
    "-fno-exceptions",
    "-fno-strict-aliasing",
)
_KERNEL_FLAGS = (
    *("-O0", "-ffp-contract=off", "-fwrapv", "-nostdlib", "-include", str(HERE / "device.h")),
    *("-fsanitize=alignment,bounds", "-fsanitize-undefined-trap-on-error"),
    *["-fsanitize=address"] * IS_SANITIZED,
)


def _build(source, flags):
    def build(destination):
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = [COMPILER, *_FLAGS, *flags, "-I", HERE, "-x", "c++", "-", "-o", destination]
        done = subprocess.run(
            command, input=source, text=True, capture_output=True, env=environment
        )
        assert done.returncode == 0, done.stderr[:4000]

    return cached_file([*flags, (HERE / "device.h").read_text(), source], ".so", build)


class _Compiler:
    def build(self, source, architecture, defines):
        defines = dict(defines)
        chosen = [defines.pop(f"IDX_{n}", 0) for n in ("UNPACKED", "WIDE_NUMBERS", "WIDE_PLANS")]
        path = _build(source, [*_KERNEL_FLAGS, *(f"-D{name}={v}" for name, v in defines.items())])
        return "{} {} {} {}".format(*chosen, path).encode()


class Emulator(modules.Platform):
    device_type = "cpu"

    def __init__(self):
        for name in ("libm.so.6", "libgcc_s.so.1"):  # kernels are linked with nothing
            ctypes.CDLL(name, ctypes.RTLD_GLOBAL)
        path = _build((HERE / "driver.cpp").read_text(), ["-O2"])
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        # NVIDIA's is the stricter driver: it wants a context, and a mask for each shuffle.
        super().__init__(_Compiler(), VendorApi(self.library, is_amd=False))

    def architecture(self, device):
        return "emulator"

    def configure(self, wave, is_reversed):
        ctypes.c_int.in_dll(self.library, "emulator_wave").value = wave
        ctypes.c_int.in_dll(self.library, "emulator_reversed").value = is_reversed

    @property
    def launches(self):
        return ctypes.c_uint64.in_dll(self.library, "emulator_launches").value

    @property
    def atomics(self):
        return ctypes.c_uint64.in_dll(self.library, "emulator_atomics").value


_emulator = cache(Emulator)


@contextmanager
def emulate(wave=32, is_reversed=False):
    """`is_reversed` runs the last block, wave and lane first."""
    _emulator().configure(wave, is_reversed)
    with mock.patch.object(modules, "find_platform", _emulator):
        yield _emulator()
