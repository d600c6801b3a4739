"""Loading and launching, through HIP's module API or CUDA's driver API, which mirror each other."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from ctypes import POINTER, byref, c_char_p, c_int, c_uint, c_void_p
from functools import cache
from struct import Struct

import torch

from idxc.errors import ToolchainError
from idxc.runtime.gpu import current_stream
from idxc.runtime.hip.compilers import AMD, Compiler, find_compiler
from idxc.runtime.hip.libraries import open_library

# ROCm counts a grid's threads in 32 bits. A longer grid gets a second dimension.
MAX_GRID_WIDTH = 1 << 21


class Platform:
    """A vendor's compiler and driver, and torch's state on its cards."""

    device_type = "cuda"  # as torch calls AMD's too

    def __init__(self, compiler: Compiler, library: ctypes.CDLL) -> None:
        self.compiler, self._library, self._is_amd = compiler, library, compiler.vendor is AMD
        self._prefix = "hip" if self._is_amd else "cu"
        self.launch = library["hipModuleLaunchKernel" if self._is_amd else "cuLaunchKernel"]
        self.launch.argtypes = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p)
        # Never unloaded, since a CUDA graph may hold one. A lazy driver may read the image later.
        self._modules: dict[object, tuple[c_void_p, bytes]] = {}
        self._lock = threading.Lock()

    def current_device(self) -> int | None:
        return torch._C._cuda_getDevice()

    def switch_to(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device)

    def architecture(self, device: torch.device) -> str:
        properties = torch.cuda.get_device_properties(device)
        if self._is_amd:
            return str(properties.gcnArchName).partition(":")[0]
        return f"sm_{properties.major}{properties.minor}"

    def load(self, source: str, defines: Mapping[str, int], name: str, device: torch.device) -> int:
        """The handle of an entry point on the current device."""
        key, function = (source, *defines.items(), device), c_void_p()
        self.bind_context(device)
        with self._lock:
            if key not in self._modules:
                image = self.compiler.build(source, self.architecture(device), defines)
                module = c_void_p()
                self._call("ModuleLoadData", byref(module), image)
                self._modules[key] = (module, image)
        self._call("ModuleGetFunction", byref(function), self._modules[key][0], name.encode())
        return function.value or 0

    def bind_context(self, device: torch.device) -> None:
        """CUDA's runtime binds a thread to a device lazily, so a new one, such as autograd's, may
        have no context yet. This gives it the one that torch uses.
        """
        if not self._is_amd:
            ordinal, context = c_int(), c_void_p()
            self._call("Init", 0)
            self._call("DeviceGet", byref(ordinal), device.index or 0)
            self._call("DevicePrimaryCtxRetain", byref(context), ordinal)
            self._call("CtxSetCurrent", context)

    def _call(self, name: str, *arguments: object) -> None:
        if status := self._library[self._prefix + name](*arguments):
            raise self.error(self._prefix + name, status)

    def error(self, action: str, status: int) -> ToolchainError:
        text = c_char_p()
        self._library["hipDrvGetErrorString" if self._is_amd else "cuGetErrorString"](
            status, byref(text)
        )
        reason = (text.value or b"unknown").decode(errors="replace")
        return ToolchainError(f"{action} failed with the driver's error {status}: {reason}")


@cache
def find_platform() -> Platform:
    compiler = find_compiler()
    if compiler.vendor is AMD:
        return Platform(compiler, open_library("libamdhip64.so", "install ROCm, or set ROCM_PATH"))
    return Platform(compiler, open_library("libcuda.so.1", "install NVIDIA's driver"))


class Entry:
    """An entry point, built and loaded for each device when it first runs there.

    Its one argument has room for `capacity` words, of which the host fills `words`.
    """

    def __init__(
        self,
        source: str,
        name: str,
        threads: int,
        words: int,
        defines: Mapping[str, int] | None = None,
        capacity: int = 0,
    ) -> None:
        self._source, self.name, self._threads = source, name, threads
        self._defines = dict(defines or {})
        self._pack: Callable[..., bytes] = Struct(f"={words}q{8 * max(0, capacity - words)}x").pack
        self._functions: dict[int | None, int] = {}

    def __call__(self, device: torch.device, blocks: int, words: Sequence[int]) -> None:
        if not blocks:
            return
        platform, index = find_platform(), device.index
        if platform.current_device() != index:
            with platform.switch_to(device):
                return self(device, blocks, words)
        function = self._functions.get(index)
        if function is None:
            function = platform.load(self._source, self._defines, self.name, device)
            self._functions[index] = function
        height = -(-blocks // MAX_GRID_WIDTH)
        grid = (-(-blocks // height), height, 1, self._threads, 1, 1)
        # ctypes passes this by reference, which makes it a list of one argument's address.
        argument, stream = c_char_p(self._pack(*words)), current_stream(device)
        if platform.launch(function, *grid, 0, stream, argument, None):
            platform.bind_context(device)
            if status := platform.launch(function, *grid, 0, stream, argument, None):
                raise platform.error(f"launching {self.name}", status)
