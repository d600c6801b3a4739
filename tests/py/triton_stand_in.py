"""Launches real kernels through Triton's real launcher, into a stand-in for NVIDIA's driver.

It shows that the driver gets the right grid, stream and parameters. It runs no kernel.
"""

import ctypes
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from cases import CASES
from harness import compile_case
from triton_assembly import recording

from idxc.runtime.host import load_functions
from idxc.runtime.triton import card
from idxc.targets import find_target

STREAM = 0x7E57_0000_0001
UNUSED = """cuCtxGetDevice cuCtxGetLimit cuCtxSetCurrent cuCtxSetLimit cuDeviceGet cuDeviceGetCount
cuDevicePrimaryCtxRetain cuDriverGetVersion cuFuncSetAttribute cuFuncSetCacheConfig cuGetErrorString
cuInit cuModuleUnload cuPointerGetAttribute cuPointerGetAttributes cuStreamIsCapturing"""
DRIVER = """
struct config { unsigned grid[3], block[3], shared; void *stream; };
long count, seen[1024];
int cuCtxGetCurrent(long *context) { *context = 1; return 0; }
int cuModuleLoadData(long *module) { *module = 1; return 0; }
int cuModuleGetFunction(long *function) { static long last; *function = ++last; return 0; }
int cuFuncGetAttribute(int *value) { *value = 1024; return 0; }
int cuDeviceGetAttribute(int *value) { *value = 49152; return 0; }
int cuLaunchKernelEx(struct config *config, long function, long **parameters) {
    seen[0] = function, seen[1] = config->grid[0], seen[2] = config->block[0];
    seen[3] = (long)config->stream;
    for (long n = 0; n < count; n++) seen[4 + n] = *parameters[n];
    return 0;
}
""" + "".join(f"int {name}() {{ return 0; }}\n" for name in UNUSED.split())


def load_stand_in(directory):
    path = Path(directory, "libcuda.so.1")
    command = [os.environ.get("CC", "cc"), "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*command, "-xc", "-", "-o", path], input=DRIVER, text=True, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(directory)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def pretend_to_have_two_cards():
    current = [0]

    @contextmanager
    def switch(device):
        current.append(device.index)
        yield
        current.pop()

    torch.cuda.is_available = lambda: True
    torch.cuda.get_device_capability = lambda device: (9, 0)
    torch.cuda.current_device = torch._C._cuda_getDevice = lambda: current[-1]
    torch.cuda.device = switch
    torch._C._cuda_getCurrentRawStream = lambda index: STREAM + index + 16 * current[-1]


def main(directory):
    case, launches = next(case for case in CASES if case.name == "add_width_100"), []
    with recording(launches):
        function = load_functions(compile_case(case, find_target("triton", atomics=False), False))
        index = torch.zeros(300, dtype=torch.int32)
        function["main"](torch.empty(50, 100), index, torch.empty(300, 100))
    assert [v.function for v, _, _ in launches] == ["idxc_check_keys", "idxc_fused", "idxc_fix_up"]

    library = load_stand_in(directory)
    pretend_to_have_two_cards()
    import triton

    for number, (variant, programs, arguments) in enumerate(launches, 1):
        pairs = zip(variant.parameters, arguments, strict=True)
        passed = [argument for parameter, argument in pairs if parameter.type != "constexpr"]
        ctypes.c_long.in_dll(library, "count").value = len(passed)
        card.build(variant, torch.device("cuda", 1))(programs, arguments)
        seen = list((ctypes.c_long * (4 + len(passed))).in_dll(library, "seen"))
        assert seen == [number, programs, variant.threads, STREAM + 17, *passed]
        target = triton.runtime.driver.active.get_current_target()
        ptx = card.compile_variant(variant, target).asm["ptx"]
        # Triton adds two pointers of its own.
        assert len(re.findall(rf"\.param \.u64 .*{variant.function}_param", ptx)) == len(passed) + 2


if __name__ == "__main__":
    main(sys.argv[1])
