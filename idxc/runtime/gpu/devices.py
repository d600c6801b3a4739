"""Which target a device gets, and what torch's state on it is."""

from __future__ import annotations

import warnings
from functools import cache

import torch
from torch import Tensor

from idxc import torch_private as private
from idxc.errors import ArgumentError, UnsupportedError
from idxc.targets import GPUS, Architecture, Target, find_target
from idxc.torch_private import empty_on_gpu, has_function_mode, is_deterministic


def target_for(
    device: torch.device, name: str | None = None, atomics: bool | None = None
) -> Target:
    """The target for tensors on `device`. torch's deterministic mode overrides `atomics`."""
    allowed = (atomics is None or bool(atomics)) and not is_deterministic()
    return _target_for(device, name, allowed)


@cache
def _target_for(device: torch.device, name: str | None, atomics: bool) -> Target:
    if device.type not in ("cpu", "cuda"):
        raise UnsupportedError(
            f"idxc runs on cpu and cuda (NVIDIA or ROCm) tensors, not on {device.type}"
        )
    target = find_target(name or ("cpu" if device.type == "cpu" else "triton"))
    if not target.architecture.is_gpu:
        if device.type != "cpu":
            raise ArgumentError(
                f"the cpu target cannot run on tensors on {device}: move them to the CPU, "
                'or choose the target "triton" or "hip"'
            )
        return target  # it has no atomics, so one compiled program serves both modes
    architecture = target.architecture if device.type == "cpu" else nearest_architecture(device)
    return Target(target.name, architecture, atomics)


def nearest_architecture(device: torch.device) -> Architecture:
    """The record that guides the passes. Kernels are always built for the GPU itself."""
    properties = torch.cuda.get_device_properties(device)
    if torch.version.hip is None:
        return GPUS["sm_90" if properties.major >= 9 else "sm_80"]
    name = properties.gcnArchName.partition(":")[0]
    if name.startswith(("gfx94", "gfx95")):
        return GPUS["gfx942"]
    return GPUS["gfx90a" if name.startswith("gfx9") else "gfx1100"]


def current_stream(device: torch.device) -> int:
    """The driver's handle of torch's current stream on a tensor's device."""
    index = device.index  # a CPU tensor's is None
    return 0 if index is None else int(private.raw_stream(index))


def is_capturing(device: torch.device) -> bool:
    """Whether work is being recorded into a CUDA graph instead of run."""
    return device.index is not None and bool(private.is_capturing())


def is_in_graph_pool(device: torch.device) -> bool:
    """Whether Inductor is making the warm-up run of a CUDA graph on the current stream.

    That run allocates in the graph's pool, whose replays write over all but its results.
    """
    trees = private.cuda_graph_trees()
    if trees is None or device.index is None:
        return False
    manager = trees.get_manager(device.index, create_if_none_exists=False)
    if manager is None or not manager.in_warmup:
        return False
    return bool(manager.stream.cuda_stream == current_stream(device))


def allocate(count: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A vector that deterministic mode does not fill, from Inductor's quicker allocator."""
    index = device.index
    if index is None or index != private.current_gpu() or has_function_mode():
        return torch.empty(count, dtype=dtype, device=device)
    vector: Tensor = empty_on_gpu((count,), (1,), dtype)
    return vector


def require_reproducible(kernel: str) -> None:
    """Treat a kernel that adds floats atomically as torch treats its own."""
    if not is_deterministic():
        return
    message = (
        f"the kernel {kernel} adds atomically, but torch.use_deterministic_algorithms is on: "
        "compile with --no-atomics, or turn the mode on before the forward pass"
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise UnsupportedError(message)
    warnings.warn(message, stacklevel=2)
