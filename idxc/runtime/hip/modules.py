"""Loading and launching, through HIP's module API or CUDA's driver API, which mirror each other."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping
from ctypes import byref, c_void_p
from functools import cache, partial
from typing import TypeAlias

import torch

from idxc.runtime.gpu.kernels import DeviceKernel, Loaded, fold_grid
from idxc.runtime.gpu.vendor import VendorApi, vendor_api
from idxc.runtime.hip.compilers import Compiler, find_compiler

# ROCm counts a grid's threads in 32 bits. A longer grid gets a second dimension.
MAX_GRID_WIDTH = 1 << 21


class Platform:
    """A vendor's compiler and driver, and torch's state on its GPUs."""

    device_type = "cuda"  # as torch calls AMD's too

    def __init__(self, compiler: Compiler, api: VendorApi) -> None:
        self.compiler, self.api, self.launch = compiler, api, api.launch
        # Never unloaded, since a CUDA graph may hold one. A lazy driver may read the image later.
        self._modules: dict[object, tuple[c_void_p, bytes]] = {}
        self._lock = threading.Lock()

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


Defines: TypeAlias = tuple[tuple[str, int], ...]


class Entry(DeviceKernel):
    """An entry point, whose one argument has room for `capacity` words."""

    def __init__(
        self,
        source: str,
        name: str,
        device: torch.device,
        threads: int,
        capacity: int,
        defines: Defines = (),
    ) -> None:
        super().__init__(name, device, capacity)
        self._source, self._threads, self._defines = source, threads, defines

    @property
    def image(self) -> Hashable:
        return self._source, self._defines

    @property
    def identity(self) -> str:
        return repr((torch.__version__, self.name, self._defines, self._source))

    def builder(self) -> Callable[[], object]:
        """It fills the disk cache. The compilers run outside the GIL."""
        platform = find_platform()
        architecture = platform.architecture(self.device)
        return partial(platform.compiler.build, self._source, architecture, dict(self._defines))

    def load(self) -> Loaded:
        platform = find_platform()
        function = platform.load(self._source, dict(self._defines), self.name, self.device)
        return Loaded(platform.launch, function, self._threads, 0, platform.api)

    def grid(self, blocks: int) -> tuple[int, int]:
        return fold_grid(blocks, MAX_GRID_WIDTH)


entry = cache(Entry)
