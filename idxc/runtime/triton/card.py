"""Launches a compiled variant on torch's current stream, past Triton's argument inspection."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from idxc.errors import ToolchainError, UnsupportedError
from idxc.runtime.triton.variants import Run, Variant, compile_variant

_MAX_PROGRAMS = 2**31 - 1


def build(variant: Variant, device: torch.device) -> Run:
    import triton

    try:
        with torch.cuda.device(device):
            kernel = compile_variant(variant, triton.runtime.driver.active.get_current_target())
            launch = kernel.run  # which loads it onto the current device
    except Exception as error:
        raise ToolchainError(
            f"Triton {triton.__version__} could not build {variant.function}: {error}\n"
            'It needs a C compiler (CC) and Python\'s headers; the target "hip" needs neither.'
        ) from error
    index, current_device = device.index, torch._C._cuda_getDevice
    current_stream = torch._C._cuda_getCurrentRawStream
    function, metadata = kernel.function, kernel.packed_metadata

    def run(programs: int, arguments: Sequence[int]) -> None:
        if current_device() != index:
            with torch.cuda.device(device):
                return run(programs, arguments)
        if programs > _MAX_PROGRAMS:
            raise UnsupportedError(f"{programs} programs are more than one launch can hold")
        if programs:
            stream = current_stream(index)
            launch(programs, 1, 1, stream, function, metadata, None, None, None, *arguments)
        return None

    return run
