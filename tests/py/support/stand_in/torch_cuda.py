"""The part of torch that talks to a GPU, on top of a stand-in driver.

Tensors stay on the CPU. Only idxc's runtime is told that they are on a GPU, and there anything that
would wait for the device is an error.
"""

import ctypes
import time
from contextlib import contextmanager
from functools import partial, wraps
from types import SimpleNamespace

import hip_assembly
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from idxc import targets
from idxc.runtime import gpu, host
from idxc.runtime.hip import modules
from stand_in.drivers import DEVICES, MAPPED, AmdDriver, Capture, Stream
from stand_in.library import Refused

Tensor = torch.Tensor
_WAITING = {Tensor.item, Tensor.tolist, Tensor.cpu, Tensor.numpy, Tensor.nonzero, torch.nonzero}
_WAITING |= {Tensor.__bool__, Tensor.__int__, Tensor.__index__, Tensor.__float__}


class Machine:
    def __init__(self, driver):
        self.driver, self.is_amd = driver, isinstance(driver, AmdDriver)
        self.device = torch.device("cuda", 1)  # where tensors are; a new thread is on device 0
        self.total_memory = 80 << 30
        self.streams = [0] * DEVICES
        self._in_flight = []  # tensors that queued kernels may use
        self._has_own_compiler = bool(torch.version.hip if self.is_amd else torch.version.cuda)
        self._replace_torch()
        self._tell_idxc()

    def current_device(self):
        return self.driver.current.device if self.driver.current else 0

    @contextmanager
    def switch_to(self, device):
        before, wanted = self.current_device(), getattr(device, "index", device)
        if wanted != before:
            self.driver.make_current(self.driver.primaries[wanted])
        try:
            yield
        finally:
            if wanted != before:
                self.driver.make_current(self.driver.primaries[before])

    @contextmanager
    def side_stream(self):
        index = self.device.index
        with self.switch_to(index):
            stream = Stream(self.driver.current or self.driver.primaries[index])
            before, self.streams[index] = self.streams[index], self.driver.handle(stream)
            try:
                yield self.streams[index]
            finally:
                self.streams[index] = before

    def synchronize(self, device=None):
        try:
            self.driver.wait()
        except Refused as refusal:
            raise torch.AcceleratorError(f"CUDA error {refusal.status}: {refusal}") from None
        self._in_flight.clear()

    def _sleep(self, cycles):
        """The device stays busy until the host next waits for it."""
        self.driver.queue = self.driver.queue or []

    def _is_capturing(self):
        capture = self.driver.capture
        return bool(capture) and capture.stream == self.streams[self.current_device()]

    @contextmanager
    def _capture(self, graph):
        self.synchronize()
        with self.side_stream() as stream:
            capture = self.driver.capture = Capture(stream)
            try:
                with _Recorder(capture.work):
                    yield
            finally:
                self.driver.capture = None
        assert capture.is_valid, f"the capture failed: {self.driver.refusals}"
        graph.replay = lambda: [self.driver.submit(work) for work in capture.work]

    def _properties(self, device):
        major, minor = (9, 4) if self.is_amd else divmod(self.driver.capability, 10)
        name = f"{self.driver.architecture}:sramecc+:xnack-"
        return SimpleNamespace(
            name=name, major=major, minor=minor, gcnArchName=name, total_memory=self.total_memory
        )

    def _replace_torch(self):
        import triton

        if not self._has_own_compiler:
            versions = ("7.0", None) if self.is_amd else (None, "13.0")
            torch.version.hip, torch.version.cuda = versions
        cuda, is_available = torch.cuda, torch.cuda.is_available
        cuda.current_device = torch._C._cuda_getDevice = self.current_device
        cuda.device, cuda.synchronize, cuda._sleep = self.switch_to, self.synchronize, self._sleep
        cuda.graph, cuda.CUDAGraph = self._capture, SimpleNamespace
        cuda.Event = type("Event", (_Event,), {"machine": self})
        cuda.get_device_properties = self._properties
        cuda.get_device_capability = lambda device: divmod(self.driver.capability, 10)
        torch._C._cuda_getCurrentRawStream = self.streams.__getitem__
        torch._C._cuda_isCurrentStreamCapturing = self._is_capturing
        for name in ("cpu", "item"):
            setattr(Tensor, name, self._after_waiting(getattr(Tensor, name)))
        # Triton chooses its driver once. Dynamo and Inductor must go on seeing no GPU.
        cuda.is_available = lambda: True
        assert triton.runtime.driver.active
        cuda.is_available = is_available

    def _after_waiting(self, method):
        @wraps(method)
        def wait_and_call(tensor):
            self.synchronize()
            return method(tensor)

        return wait_and_call

    def _tell_idxc(self):
        if not self._has_own_compiler:
            vendor = "amd" if self.is_amd else "nvidia"
            modules.find_compiler = partial(hip_assembly.compiler_for, vendor)
        record = gpu.nearest_architecture(self.device)
        targets.DEFAULT_ARCHITECTURES.update(triton=record, hip=record)
        build = host._HostCode.build
        host._HostCode.build = lambda code: self.on_gpu(build(code))
        gpu.track_version = self.on_gpu(gpu.track_version)

    def on_gpu(self, function):
        def call(*arguments, **options):
            with _OnGpu(self):
                return function(*arguments, **options)

        return call

    def pinned(self, count, dtype):
        address, size = ctypes.c_void_p(), count * dtype.itemsize
        with self.switch_to(self.device):
            self.driver.allocate_host(ctypes.addressof(address), size, MAPPED)
        return torch.frombuffer((ctypes.c_char * size).from_address(address.value), dtype=dtype)


class _Event:
    def __init__(self, enable_timing=False):
        self.enable_timing, self.time = enable_timing, None

    def record(self):
        assert not self.machine._is_capturing(), "a captured event holds no time"
        self.machine.driver.submit(lambda: setattr(self, "time", time.perf_counter()))

    def synchronize(self):
        self.machine.synchronize()

    def elapsed_time(self, end):
        if not (self.enable_timing and end.enable_timing and self.time and end.time):
            raise RuntimeError("both events must be timed, recorded and completed")
        return 1e3 * (end.time - self.time)


class _OnGpu(TorchFunctionMode):
    def __init__(self, machine):
        super().__init__()
        self.machine = machine

    def __torch_function__(self, function, types, args=(), kwargs=None):
        machine, kwargs = self.machine, dict(kwargs or {})
        if function == Tensor.device.__get__:
            return machine.device
        assert function not in _WAITING, f"{function.__name__} waits for the device"
        if kwargs.get("pin_memory"):
            return machine.pinned(args[0], kwargs["dtype"]).zero_()
        if "device" in kwargs:
            assert kwargs["device"] == machine.device
            kwargs["device"] = "cpu"
        if function is torch.sort and machine.driver.queue is not None:
            machine.synchronize()  # torch's ops run at once here, and this one reads keys
        result = function(*args, **kwargs)
        if machine.driver.queue is not None:
            machine._in_flight.append(result)
        return result


class _Recorder(TorchDispatchMode):
    """Adds torch's own ops to a capture. A replay writes their results to the same addresses."""

    def __init__(self, work):
        super().__init__()
        self.work = work

    @classmethod
    def ignore_compile_internals(cls):
        return True  # or Dynamo would skip every frame, which a real capture does not make it do

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        call = partial(function, *args, **(kwargs or {}))
        results = call()

        def replay():
            with torch.no_grad():
                for old, new in zip(tree_leaves(results), tree_leaves(call()), strict=True):
                    if old is not new:
                        old.data.copy_(new)  # a replay raises no version

        if not function.is_view:
            self.work.append(replay)
        return results
