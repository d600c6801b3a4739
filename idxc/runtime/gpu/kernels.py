"""A kernel as the executor launches it, and building many at once."""

from __future__ import annotations

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_int, c_int64, c_uint, c_void_p
from typing import Any, NamedTuple, TypeVar

import torch

from idxc import torch_private as private
from idxc.errors import ArtifactError
from idxc.runtime.gpu.devices import current_stream, nearest_architecture
from idxc.runtime.gpu.executor import Record, executor
from idxc.runtime.gpu.vendor import VendorApi

T = TypeVar("T")
_LAUNCH = ctypes.CFUNCTYPE(c_int, c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
_MOST_BUILDS = 32  # at once, since each may be a process
_RAISED = -1  # a status that no driver gives
_raised = threading.local()


class Loaded(NamedTuple):
    launch: Any  # a ctypes function that is called as the driver's is
    function: int
    threads: int
    shared: int = 0
    api: VendorApi | None = None  # which explains a status


def cover(count: int, block: int) -> int:
    return -(-count // block)


def fold_grid(blocks: int, widest: int) -> tuple[int, int]:
    """A grid's width and height. It has fewer spare blocks than rows, and kernels skip them."""
    if blocks <= widest:
        return blocks, 1
    height = cover(blocks, widest)
    return cover(blocks, height), height


def check_parameters(words: int, device: torch.device) -> None:
    architecture = nearest_architecture(device)
    if 8 * words > architecture.parameter_bytes:
        raise ArtifactError(
            f"this program's launches are too large for {device}: "
            f"compile it with --arch {architecture.name}"
        )


def through_python(run: Callable[[tuple[int, int], int, list[int]], None], count: int) -> Loaded:
    """Stands where the driver would. `run` takes the grid, the stream and `count` words."""

    def launch(_: int, width: int, height: int, *rest: Any) -> int:
        stream, parameters = rest[-3:-1]
        try:
            words = [c_int64.from_address(parameters[n]).value for n in range(count)]
            run((width, height), stream or 0, words)
        except BaseException as error:  # ctypes would print it, and go on
            _raised.error = error
            return _RAISED
        return 0

    return Loaded(_LAUNCH(launch), function=1, threads=1)


class DeviceKernel(ABC):
    """One variant of a kernel on one device. It is built and loaded by its first launch."""

    def __init__(self, name: str, device: torch.device, capacity: int = 0) -> None:
        self.name, self.device = name, device
        self.is_built = False
        self._record = (c_int64 * len(Record))()
        self._record[Record.CAPACITY] = capacity
        self.record = ctypes.addressof(self._record)
        self._loads: list[Loaded] = []  # kept, since another thread may be launching one

    @property
    def image(self) -> Hashable:
        """Equal for kernels that one build makes."""
        return self

    @property
    @abstractmethod
    def identity(self) -> str:
        """All that its machine code depends on but the GPU, for a key in the kernel cache."""

    def rounds_as(self, other: Any) -> bool:
        """Whether it combines floats in the order of another variant. Both are loaded."""
        return True

    @abstractmethod
    def builder(self) -> Callable[[], object]:
        """What makes its machine code. That may run on any thread, and never calls the driver."""

    @abstractmethod
    def load(self) -> Loaded:
        """Into the thread's context, which this supplies if there is none."""

    @abstractmethod
    def grid(self, blocks: int) -> tuple[int, int]: ...

    def passed(self, words: Sequence[T]) -> Sequence[T]:
        """Those that are not compiled in."""
        return words

    def recover(self, status: int, is_last: bool) -> int:
        """Called for a handle before the first launch, and after one that the driver refused."""
        if status == _RAISED:
            raise vars(_raised).pop("error")
        if is_last:
            api = self._loads[-1].api
            assert api is not None
            raise api.error(f"launching {self.name}", status)
        return self.load_now()

    def load_now(self) -> int:
        loaded, record = self.load(), self._record
        if loaded not in self._loads:
            self._loads.append(loaded)
        record[Record.LAUNCH] = ctypes.cast(loaded.launch, c_void_p).value or 0
        record[Record.THREADS], record[Record.SHARED] = loaded.threads, loaded.shared
        record[Record.FUNCTION], self.is_built = loaded.function, True
        return loaded.function

    def __call__(self, blocks: int, words: Sequence[int]) -> None:
        """Launches it now, on torch's current stream."""
        device = self.device
        if device.index is not None and device.index != private.current_gpu():
            with torch.cuda.device(device):
                return self(blocks, words)
        if blocks:
            head = (self.record, current_stream(device), *self.grid(blocks))
            executor().launch(self, head, self.passed(words))
        return None


def build_together(kernels: Iterable[DeviceKernel]) -> None:
    """On all cores. One that fails is left to say so when it is launched, as it may never be."""
    missing = [kernel for kernel in kernels if not kernel.is_built]
    distinct = {kernel.image: kernel for kernel in missing}
    if len(distinct) < 2:
        return
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pool = ThreadPoolExecutor(min(cores or 1, _MOST_BUILDS), "idxc-build")
    try:
        builds = {image: pool.submit(kernel.builder()) for image, kernel in distinct.items()}
        for kernel in missing:
            kernel.is_built = builds[kernel.image].exception() is None
    finally:
        pool.shutdown(cancel_futures=True)
