"""Loading and launching, through HIP's module API or CUDA's driver API, which mirror each other."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from ctypes import POINTER, byref, c_char_p, c_uint, c_void_p
from functools import cache
from struct import Struct

import torch

from idxc import torch_private as private
from idxc.runtime.gpu import current_stream
from idxc.runtime.gpu.launcher import fold_grid
from idxc.runtime.gpu.vendor import VendorApi, vendor_api
from idxc.runtime.hip.compilers import Compiler, find_compiler

# ROCm counts a grid's threads in 32 bits. A longer grid gets a second dimension.
MAX_GRID_WIDTH = 1 << 21


class Platform:
    """A vendor's compiler and driver, and torch's state on its GPUs."""

    device_type = "cuda"  # as torch calls AMD's too

    def __init__(self, compiler: Compiler, api: VendorApi) -> None:
        self.compiler, self.api = compiler, api
        self.launch = api.library["hipModuleLaunchKernel" if api.is_amd else "cuLaunchKernel"]
        self.launch.argtypes = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p)
        # Never unloaded, since a CUDA graph may hold one. A lazy driver may read the image later.
        self._modules: dict[object, tuple[c_void_p, bytes]] = {}
        self._lock = threading.Lock()

    def current_device(self) -> int | None:
        return int(private.current_gpu())

    def switch_to(self, device: torch.device) -> AbstractContextManager[object]:
        return torch.cuda.device(device)

    def architecture(self, device: torch.device) -> str:
        properties = torch.cuda.get_device_properties(device)
        if self.api.is_amd:
            return str(properties.gcnArchName).partition(":")[0]
        return f"sm_{properties.major}{properties.minor}"

    def load(self, source: str, defines: Mapping[str, int], name: str, device: torch.device) -> int:
        """The handle of an entry point, in the current context of the current device."""
        key = (source, *defines.items(), device, self.api.current_context(device))
        function = c_void_p()
        with self._lock, self.api.outside_capture():
            if key not in self._modules:
                image = self.compiler.build(source, self.architecture(device), defines)
                module = c_void_p()
                self.api.call("ModuleLoadData", byref(module), image)
                self._modules[key] = (module, image)
            self.api.call(
                "ModuleGetFunction", byref(function), self._modules[key][0], name.encode()
            )
        return function.value or 0


@cache
def find_platform() -> Platform:
    return Platform(find_compiler(), vendor_api())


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
        width, height = (
            (blocks, 1) if blocks <= MAX_GRID_WIDTH else fold_grid(blocks, MAX_GRID_WIDTH)
        )
        grid = (width, height, 1, self._threads, 1, 1)
        # ctypes passes this by reference, which makes it a list of one argument's address.
        argument, stream = c_char_p(self._pack(*words)), current_stream(device)
        function = self._functions.get(index)
        # Asking for the context before each launch would cost more than a rare refusal does.
        if function is None or platform.launch(function, *grid, 0, stream, argument, None):
            function = platform.load(self._source, self._defines, self.name, device)
            self._functions[index] = function
            if status := platform.launch(function, *grid, 0, stream, argument, None):
                raise platform.api.error(f"launching {self.name}", status)
