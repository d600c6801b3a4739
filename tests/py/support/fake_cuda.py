"""Fake CUDA tensors, which show what torch sends the front end on a GPU. They need no GPU.

Torch chooses other ops for them than for the CPU's, but no kernel can run on them.
"""

import copy
import ctypes
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._pytree import tree_map_only

from idxc.runtime.cache import cached_file
from idxc.runtime.gpu import devices

# Indexing and autograd ask a device's guard for its stream, and a torch with no GPU has no guard
# that answers.
_GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
using namespace c10::impl;
extern "C" void swap_guard() {
  static const DeviceGuardImplInterface* other = new NoOpDeviceGuardImpl<c10::DeviceType::CUDA>;
  other = device_guard_impl_registry[int(c10::DeviceType::CUDA)].exchange(other);
}
"""


@cache
def _guard_library():
    home = Path(torch.__file__).parent
    flags = ["-std=c++20", "-shared", "-fPIC", "-w", f"-I{home}/include", f"-L{home}/lib"]

    def build(destination):
        command = ["g++", *flags, "-x", "c++", "-", "-lc10", "-o", destination]
        done = subprocess.run(command, input=_GUARD, text=True, capture_output=True)
        assert done.returncode == 0, done.stderr[:4000]

    return ctypes.CDLL(str(cached_file([torch.__version__, *flags, _GUARD], ".so", build)))


@contextmanager
def card(major=9, hip=None):
    """A GPU of this generation. With `hip`, which is a version, it is AMD's."""
    if not shutil.which("g++"):
        pytest.skip("fake CUDA tensors need g++")
    if torch.cuda.is_available():
        pytest.skip("a made-up GPU would hide the real one from torch")
    properties = SimpleNamespace(major=major, minor=0, gcnArchName="gfx942:sramecc+:xnack-")
    with ExitStack() as stack:
        _guard_library().swap_guard()
        stack.callback(_guard_library().swap_guard)
        stack.callback(devices._target_for.cache_clear)
        stack.enter_context(mock.patch.object(torch.version, "hip", hip))
        stack.enter_context(mock.patch("torch.cuda.get_device_properties", lambda _: properties))
        yield


@contextmanager
def faked(*arguments):
    """Copies of tensors and models, as fakes on the GPU. A tensor of no dimensions stays put."""

    def fake(tensor, device):
        made = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)
        return made.requires_grad_(tensor.requires_grad)

    def moved(item):
        if isinstance(item, torch.Tensor):
            return fake(item, "cuda" if item.dim() else "cpu")
        known = {id(p): torch.nn.Parameter(fake(p, "cuda")) for p in item.parameters()}
        return copy.deepcopy(item, known | {id(b): fake(b, "cuda") for b in item.buffers()})

    with FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True):
        yield tree_map_only((torch.Tensor, torch.nn.Module), moved, arguments)


@contextmanager
def autocast(dtype):
    """`torch.autocast` turns itself off where it finds no GPU."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", before)
        torch.clear_autocast_cache()
