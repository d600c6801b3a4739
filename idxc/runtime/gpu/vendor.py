"""CUDA's driver API and HIP's runtime API, which mirror each other, through ctypes."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache

import torch

from idxc.errors import ToolchainError
from idxc.runtime.gpu.libraries import open_library

_RELAXED = 2  # a capture mode
_PORTABLE, _MAPPED, _HIP_COHERENT = 1, 2, 0x4000_0000  # flags of host memory


class VendorApi:
    def __init__(self, library: ctypes.CDLL, is_amd: bool) -> None:
        self.library, self.is_amd = library, is_amd
        self.launch = library["hipModuleLaunchKernel" if is_amd else "cuLaunchKernel"]
        self.launch.argtypes = (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_char_p), c_void_p)

    def call(self, name: str, *arguments: object) -> None:
        """`name` lacks the vendor's prefix."""
        name = ("hip" if self.is_amd else "cu") + name
        if status := self.library[name](*arguments):
            raise self.error(name, status)

    def error(self, action: str, status: int) -> ToolchainError:
        text = c_char_p()
        describe = self.library["hipDrvGetErrorString" if self.is_amd else "cuGetErrorString"]
        describe(status, byref(text))
        reason = (text.value or b"unknown").decode(errors="replace")
        return ToolchainError(f"{action} failed with the driver's error {status}: {reason}")

    def current_context(self, device: torch.device) -> int | None:
        """The context in which torch's own kernels would run. HIP has none.

        CUDA binds a thread lazily, so a new one, such as autograd's, may have no context yet. It
        then gets the device's primary one. Any other, such as a green context, stays current.
        """
        if self.is_amd:
            return None
        context = c_void_p()
        self.call("CtxGetCurrent", byref(context))
        if not context:
            context = self._primary_context(device)
            self.call("CtxSetCurrent", context)
        return context.value

    @contextmanager
    def outside_capture(self) -> Iterator[None]:
        """Allows calls that would break a CUDA graph which this thread or another is capturing.

        That is safe only for work that no replay needs repeated, such as loading a kernel.
        """
        mode = c_int(_RELAXED)
        self.call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self.call("ThreadExchangeStreamCaptureMode", byref(mode))

    def map_host_memory(self, device: torch.device, nbytes: int) -> tuple[int, int]:
        """The host's address of new pinned memory, and the device's, which may differ."""
        host, mapped, size = c_void_p(), c_void_p(), c_size_t(nbytes)
        with self.outside_capture(), torch.cuda.device(device):
            if self.is_amd:
                flags = _PORTABLE | _MAPPED | _HIP_COHERENT
                self.call("HostMalloc", byref(host), size, c_uint(flags))
                self.call("HostGetDevicePointer", byref(mapped), host, 0)
            else:
                # The memory would go with its context, and only the primary one is sure to last.
                self.call("CtxPushCurrent_v2", self._primary_context(device))
                try:
                    self.call("MemHostAlloc", byref(host), size, _PORTABLE | _MAPPED)
                    self.call("MemHostGetDevicePointer_v2", byref(mapped), host, 0)
                finally:
                    self.call("CtxPopCurrent_v2", byref(c_void_p()))
        assert host.value and mapped.value
        return host.value, mapped.value

    def synchronize(self, device: torch.device) -> None:
        """For a thread of our own, which keeps the device's primary context afterwards."""
        if self.is_amd:
            with torch.cuda.device(device):
                self.call("DeviceSynchronize")
        else:
            self.call("CtxSetCurrent", self._primary_context(device))
            self.call("CtxSynchronize")

    def _primary_context(self, device: torch.device) -> c_void_p:
        ordinal, context = c_int(), c_void_p()
        self.call("DeviceGet", byref(ordinal), device.index or 0)
        self.call("DevicePrimaryCtxRetain", byref(context), ordinal)
        return context


@cache
def vendor_api() -> VendorApi:
    """The one that this build of torch has already initialised."""
    if torch.version.hip:
        return VendorApi(open_library("libamdhip64.so", "install ROCm, or set ROCM_PATH"), True)
    return VendorApi(open_library("libcuda.so.1", "install NVIDIA's driver"), False)


class HostWords:
    """Zeroed 64-bit words that kernels write, and that the host reads for the price of a load.

    A GPU's are never freed: a kernel in flight, or a CUDA graph, may hold their address.
    """

    def __init__(self, device: torch.device, count: int) -> None:
        array = ctypes.c_int64 * count
        if device.type == "cuda":
            host, self.address = vendor_api().map_host_memory(device, ctypes.sizeof(array))
            self.words = array.from_address(host)
            self.clear()
        else:
            self.words = array()
            self.address = ctypes.addressof(self.words)

    def clear(self) -> None:
        ctypes.memset(self.words, 0, ctypes.sizeof(self.words))
