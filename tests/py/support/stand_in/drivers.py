"""NVIDIA's driver API and AMD's runtime API, as strict as their documentation.

The limits and statuses are those of cuda.h, hip_runtime_api.h and the CUDA programming guide's
table of compute capabilities. Where a real driver may be more lenient, this one is not.
"""

import ctypes
import itertools
import mmap
import os
import re
import struct
import threading
from dataclasses import dataclass, field
from functools import partial
from math import prod

from stand_in.images import Entry, Image, read_image
from stand_in.kernels import Trap
from stand_in.library import Refused, build_c, export, triton_headers

DEVICES = 2
INVALID_VALUE, INVALID_DEVICE, INVALID_IMAGE, INVALID_CONTEXT = 1, 101, 200, 201
NO_BINARY, INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS = 209, 400, 500, 700
OUT_OF_RESOURCES, LAUNCH_FAILED, NOT_SUPPORTED = 701, 719, 801
CAPTURE_UNSUPPORTED, CAPTURE_INVALIDATED, CAPTURE_IMPLICIT = 900, 901, 906
RELAXED = 2
MAPPED = 2


def require(holds, status, reason):
    if not holds:
        raise Refused(status, reason)


def put(address, value, kind=ctypes.c_uint64):
    require(address, INVALID_VALUE, "a result's pointer is null")
    kind.from_address(address).value = value


def put_int(address, value):
    put(address, value, ctypes.c_int)


def address_of(buffer):
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))


@dataclass(eq=False)
class Context:
    device: int
    primary: "Context | None" = None  # that a green context is a part of

    @property
    def whole(self):
        return self.primary or self


@dataclass(eq=False)
class Stream:
    context: Context


@dataclass(eq=False)
class Module:
    image: Image
    context: Context
    code: object  # what `Kernels` runs
    is_loaded: bool = True


@dataclass(eq=False)
class Function:
    module: Module
    name: str
    entry: Entry
    dynamic_shared: int


@dataclass(frozen=True)
class Launch:
    function: Function
    grid: tuple[int, ...]
    threads: int
    stream: int
    context: Context
    parameters: list[bytes]


@dataclass
class Capture:
    stream: int
    work: list = field(default_factory=list)
    is_valid: bool = True


class _Thread(threading.local):
    capture_mode = 0

    def __init__(self):
        self.contexts = [None]


class Driver:
    """What the vendors have in common. HIP's current device is held as a context too."""

    def __init__(self, architecture, kernels):
        self.architecture, self.kernels = architecture, kernels
        self.refusals, self.launches = [], []
        self.capture, self.failure = None, 0
        self.queue = None  # while the device is busy, what waits for it
        self.runs_kernels = True
        self.aborts = False  # at a trap, as older versions of ROCm do
        self.thread, self.objects = _Thread(), {}
        self._handles, self._host_memory = itertools.count(0x7E57_0000_0000, 16), {}
        self.primaries = [Context(device) for device in range(DEVICES)]
        self._text = ctypes.create_string_buffer(512)
        self.library, self.path = export(self, self.prefix, self.file_name)

    def handle(self, thing):
        known = (handle for handle, other in self.objects.items() if other is thing)
        handle = next(known, None) or next(self._handles)
        self.objects[handle] = thing
        return handle

    def find(self, handle, kind):
        thing = self.objects.get(handle)
        require(isinstance(thing, kind), INVALID_HANDLE, f"{handle:#x} is no {kind.__name__}")
        return thing

    @property
    def current(self):
        return self.thread.contexts[-1]

    def make_current(self, context):
        self.thread.contexts[-1] = context

    def context(self):
        """For a call that needs a working one."""
        require(not self.failure, self.failure, "a kernel has failed")
        require(self.current, INVALID_CONTEXT, "the thread has no context")
        return self.current

    def refuse_in_capture(self, what, unless_relaxed=True):
        if self.capture and not (unless_relaxed and self.thread.capture_mode == RELAXED):
            self.capture.is_valid = False
            raise Refused(CAPTURE_UNSUPPORTED, f"{what} is not permitted during a capture")

    def exchange_capture_mode(self, address):
        mode = ctypes.c_int.from_address(address)
        require(0 <= mode.value <= RELAXED, INVALID_VALUE, "no such mode")
        self.thread.capture_mode, mode.value = mode.value, self.thread.capture_mode

    def explain(self):
        self._text.value = (self.refusals[-1] if self.refusals else "an error").encode()
        return ctypes.addressof(self._text)

    def load_module(self, result, address):
        context = self.context()
        self.refuse_in_capture("loading a module")
        image = read_image(address) if address else None
        require(image, INVALID_IMAGE, "that is no image")
        require(self.can_run(image.architecture), NO_BINARY, f"it is for {image.architecture}")
        put(result, self.handle(Module(image, context, self.kernels.code_of(image.contents))))

    def unload_module(self, handle):
        self.context()
        self.refuse_in_capture("unloading a module")
        self._loaded(self.find(handle, Module)).is_loaded = False

    def get_function(self, result, handle, name):
        self.context()
        module, name = self._loaded(self.find(handle, Module)), ctypes.string_at(name).decode()
        require(name in module.image.entries, NOT_FOUND, f"there is no {name}")
        entry = module.image.entries[name]
        room = self.default_shared - entry.static_shared
        put(result, self.handle(Function(module, name, entry, room)))

    def _loaded(self, module):
        require(module.is_loaded, INVALID_HANDLE, "the module has been unloaded")
        return module

    def function_attribute(self, result, attribute, handle):
        function = self.find(handle, Function)
        self._loaded(function.module)
        known = {0: function.entry.max_threads, 1: function.entry.static_shared}
        put_int(result, known.get(attribute, 0))

    def allocate_host(self, result, size, flags):
        """The device sees it at another address, as it may, and it starts with stale contents."""
        self.context()
        self.refuse_in_capture("allocating pinned memory")
        require(size, INVALID_VALUE, "the size is 0")
        with os.fdopen(os.memfd_create("pinned"), "wb+") as file:
            file.write(b"\xab" * size)
            file.flush()
            host, device = (mmap.mmap(file.fileno(), size) for _ in range(2))
        self._host_memory[address_of(host)] = (host, device, flags)
        put(result, address_of(host))

    def device_pointer(self, result, host, flags):
        self.context()
        is_mapped = host in self._host_memory and self._host_memory[host][2] & MAPPED
        require(is_mapped and not flags, INVALID_VALUE, "that memory is not mapped")
        put(result, address_of(self._host_memory[host][1]))

    def launch(self, handle, grid, block, shared, stream, addresses, extra):
        current, function = self.context(), self.find(handle, Function)
        entry, threads = function.entry, prod(block)
        context = self.find(stream, Stream).context if stream else current
        is_at_home = self._loaded(function.module).context.whole is context.whole is current.whole
        require(is_at_home, INVALID_HANDLE, "the function, stream and thread differ in context")
        require(self.fits(grid, block), INVALID_VALUE, f"a grid of {grid} blocks of {block}")
        require(threads <= entry.max_threads, OUT_OF_RESOURCES, f"{threads} threads are too many")
        require(entry.required_threads in (None, threads), INVALID_VALUE, "the wrong block")
        require(shared <= function.dynamic_shared, INVALID_VALUE, f"{shared} bytes are shared")
        size = sum(entry.parameters)
        require(size <= self.parameter_bytes, INVALID_VALUE, f"{size} bytes of parameters")
        require(not (addresses and extra), INVALID_VALUE, "parameters are given twice")
        require(not extra, NOT_SUPPORTED, "this stand-in does not read `extra`")
        require(addresses or not size, INVALID_VALUE, "there are no parameters")
        pointers = (ctypes.c_void_p * len(entry.parameters)).from_address(addresses)
        require(all(pointers), INVALID_VALUE, "a parameter is null")
        parameters = list(map(ctypes.string_at, pointers, entry.parameters))
        if self.capture:
            require(self.capture.is_valid, CAPTURE_INVALIDATED, "the capture has failed")
            self.capture.is_valid = bool(stream)
            require(stream, CAPTURE_IMPLICIT, "the legacy stream is used during a capture")
        launch = Launch(function, grid, threads, stream, context, parameters)
        self.launches.append(launch)
        if self.capture and stream == self.capture.stream:
            self.capture.work.append(partial(self._run, launch))
        else:
            self.submit(partial(self._run, launch))

    def submit(self, work):
        if self.queue is not None:
            self.queue.append(work)
        elif not self.failure:
            work()

    def wait(self):
        self.refuse_in_capture("waiting for the device", unless_relaxed=False)
        queue, self.queue = self.queue, None
        for work in queue or ():
            self.submit(work)
        require(not self.failure, self.failure, "a kernel has failed")

    def _run(self, launch):
        words = b"".join(parameter for parameter in launch.parameters if len(parameter) % 8 == 0)
        is_unmapped = any(
            0 <= word - start < len(host)
            for (word,) in struct.iter_unpack("Q", words)
            for start, (host, *_) in self._host_memory.items()
        )
        if is_unmapped or not launch.function.module.is_loaded:
            self.failure = ILLEGAL_ADDRESS
        elif self.runs_kernels:
            try:
                self.kernels.run(launch)
            except Trap:
                if self.aborts:
                    os.abort()
                self.failure = LAUNCH_FAILED


class NvidiaDriver(Driver):
    prefix, file_name = "cu", "libcuda.so.1"
    default_shared, parameter_bytes = 48 << 10, 32764

    def __init__(self, architecture, kernels):
        self.capability = int(architecture.removeprefix("sm_"))
        self.most_shared = {80: 163, 90: 227, 100: 227}.get(self.capability, 99) << 10
        super().__init__(architecture, kernels)
        os.environ["TRITON_LIBCUDA_PATH"] = str(self.path.parent)

    def can_run(self, architecture):
        if not (match := re.fullmatch(r"(sm|compute)_(\d+)", architecture)):
            return False
        is_same_major = int(match[2]) // 10 == self.capability // 10
        return int(match[2]) <= self.capability and (is_same_major or match[1] == "compute")

    def fits(self, grid, block):
        limits = (2**31 - 1, 65535, 65535, 1024, 1024, 64)
        return prod(block) <= 1024 and all(
            1 <= length <= limit for length, limit in zip((*grid, *block), limits, strict=True)
        )

    def cuInit(self, flags: int):
        require(not flags, INVALID_VALUE, "the flags must be 0")

    def cuDriverGetVersion(self, result):
        put_int(result, 13000)

    def cuGetErrorString(self, status: int, result):
        put(result, self.explain())

    def cuDeviceGet(self, result, ordinal: int):
        require(ordinal < DEVICES, INVALID_DEVICE, f"there is no device {ordinal}")
        put_int(result, ordinal)

    def cuDeviceGetAttribute(self, result, attribute: int, device: int):
        require(device < DEVICES, INVALID_DEVICE, f"there is no device {device}")
        major, minor = divmod(self.capability, 10)
        known = {10: 32, 12: 65536, 16: 132, 75: major, 76: minor}
        known |= {81: self.most_shared + 1024, 97: self.most_shared}
        put_int(result, known.get(attribute, 1))

    def cuDevicePrimaryCtxRetain(self, result, device: int):
        require(device < DEVICES, INVALID_DEVICE, f"there is no device {device}")
        put(result, self.handle(self.primaries[device]))

    def cuCtxGetCurrent(self, result):
        put(result, self.handle(self.current) if self.current else 0)

    def cuCtxSetCurrent(self, handle):
        self.make_current(self.find(handle, Context) if handle else None)

    def cuCtxPushCurrent_v2(self, handle):
        self.thread.contexts.append(self.find(handle, Context))

    def cuCtxPopCurrent_v2(self, result):
        require(len(self.thread.contexts) > 1, INVALID_CONTEXT, "no context was pushed")
        put(result, self.handle(self.thread.contexts.pop()))

    def cuCtxSynchronize(self):
        self.context()
        self.wait()

    def cuCtxGetDevice(self, result):
        put_int(result, self.context().device)

    def cuThreadExchangeStreamCaptureMode(self, mode):
        self.exchange_capture_mode(mode)

    def cuMemHostAlloc(self, result, size, flags: int):
        require(flags < 8, INVALID_VALUE, "no such flag")
        self.allocate_host(result, size, flags)

    def cuMemHostGetDevicePointer_v2(self, result, host, flags: int):
        self.device_pointer(result, host, flags)

    def cuModuleLoadData(self, result, image):
        self.load_module(result, image)

    def cuModuleUnload(self, module):
        self.unload_module(module)

    def cuModuleGetFunction(self, result, module, name):
        self.get_function(result, module, name)

    def cuFuncGetAttribute(self, result, attribute: int, function):
        self.function_attribute(result, attribute, function)

    def cuFuncSetAttribute(self, handle, attribute: int, value: int):
        function, max_dynamic_shared = self.find(handle, Function), 8
        require(attribute == max_dynamic_shared, INVALID_VALUE, "no such attribute here")
        fits = value + function.entry.static_shared <= self.most_shared
        require(fits, INVALID_VALUE, f"{value} bytes cannot be shared")
        function.dynamic_shared = value

    def cuFuncSetCacheConfig(self, function):
        self.find(function, Function)

    def cuLaunchKernel(
        self, f, x: int, y: int, z: int, bx: int, by: int, bz: int, shared: int, stream, p, extra
    ):
        self.launch(f, (x, y, z), (bx, by, bz), shared, stream, p, extra)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        *sizes, shared, stream, _, attributes = struct.unpack("7IQQI", ctypes.string_at(config, 52))
        require(not attributes, NOT_SUPPORTED, "this stand-in knows no launch attribute")
        self.launch(function, tuple(sizes[:3]), sizes[3:], shared, stream, parameters, extra)

    def _unused(self):
        raise Refused(NOT_SUPPORTED, "Triton links this, but should not call it")

    cuCtxGetLimit = cuCtxSetLimit = cuDeviceGetCount = cuStreamIsCapturing = _unused
    cuPointerGetAttribute = cuPointerGetAttributes = _unused

    def cuGetExportTable(self):
        return NOT_SUPPORTED  # NVRTC asks for the driver's cache, and does without


_PROPERTIES = """
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <string.h>
void describe(hipDeviceProp_t* device, const char* name, int wave, int shared) {
    memset(device, 0, sizeof *device);
    strcpy(device->gcnArchName, name);
    device->warpSize = wave, device->sharedMemPerBlock = shared;
}
"""


class AmdDriver(Driver):
    prefix, file_name = "hip", "libamdhip64.so"
    parameter_bytes = 4096

    def __init__(self, architecture, kernels):
        self.default_shared = (160 if architecture == "gfx950" else 64) << 10
        self.wave = 64 if architecture.startswith("gfx9") else 32
        super().__init__(architecture, kernels)
        os.environ["TRITON_LIBHIP_PATH"] = str(self.path)

    def context(self):
        if not self.current:  # a new thread is on device 0
            self.make_current(self.primaries[0])
        return super().context()

    def can_run(self, architecture):
        return architecture == self.architecture

    def fits(self, grid, block):
        threads = [length * size for length, size in zip(grid, block, strict=True)]
        is_short = grid[0] < 2**31 and max(grid[1:]) <= 65536 and max(threads) < 2**32
        return is_short and min(threads) > 0 and prod(block) <= 1024

    def hipDriverGetVersion(self, result):
        put_int(result, 70_000_000)

    def hipGetProcAddress(self, name, result):
        name = ctypes.string_at(name).decode()
        require(hasattr(self, name), INVALID_VALUE, f"there is no {name}")
        put(result, ctypes.cast(self.library[name], ctypes.c_void_p).value)

    def hipGetErrorString(self):
        return self.explain()

    def hipDrvGetErrorString(self, status: int, result):
        put(result, self.explain())

    hipDeviceSynchronize = NvidiaDriver.cuCtxSynchronize

    def hipGetLastError(self):
        return self.failure

    def hipGetDeviceProperties(self, result, device: int):
        require(device < DEVICES, INVALID_DEVICE, f"there is no device {device}")
        describe = ctypes.CDLL(build_c(_PROPERTIES, "-I", triton_headers("amd"))).describe
        name = f"{self.architecture}:sramecc+:xnack-".encode()
        describe(ctypes.c_void_p(result), name, self.wave, self.default_shared)

    def hipThreadExchangeStreamCaptureMode(self, mode):
        self.exchange_capture_mode(mode)

    def hipHostMalloc(self, result, size, flags: int):
        require(flags >> 30 != 3, INVALID_VALUE, "memory is coherent or it is not")
        self.allocate_host(result, size, flags)

    def hipHostGetDevicePointer(self, result, host, flags: int):
        self.device_pointer(result, host, flags)

    def hipModuleLoadData(self, result, image):
        self.load_module(result, image)

    hipModuleLoadDataEx = hipModuleLoadData

    def hipModuleUnload(self, module):
        self.unload_module(module)

    def hipModuleGetFunction(self, result, module, name):
        self.get_function(result, module, name)

    def hipFuncGetAttribute(self, result, attribute: int, function):
        self.function_attribute(result, attribute, function)

    hipModuleLaunchKernel = NvidiaDriver.cuLaunchKernel
    hipDrvLaunchKernelEx = hipModuleLaunchCooperativeKernel = NvidiaDriver._unused
    hipPointerGetAttribute = NvidiaDriver._unused
