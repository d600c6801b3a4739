"""Finds the vendor's shared libraries: torch's own copies before any others."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

from idxc.errors import ToolchainError

# Where wheels put them, below an entry of `sys.path`.
_WHEEL_FOLDERS = ("torch/lib", "nvidia/cu*/lib", "_rocm_sdk_core/lib")
_ROOT_VARIABLES = ("ROCM_PATH", "ROCM_HOME", "CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
_ROOTS = ("/opt/rocm", "/usr/local/cuda")


def open_library(name: str, remedy: str) -> ctypes.CDLL:
    """`name` may lack the last parts of the version, as in `libhiprtc.so`."""
    problem = "it was not found"
    for candidate in _candidates(name):
        try:
            return ctypes.CDLL(candidate)
        except OSError as error:
            if candidate != name:
                problem = str(error)
    raise ToolchainError(f"idxc needs {name}, but {problem}: {remedy}")


def _candidates(name: str) -> Iterator[str]:
    # A second copy of a GPU runtime would know nothing of torch's streams and memory.
    with suppress(OSError), open("/proc/self/maps") as lines:
        paths = dict.fromkeys(line.split(maxsplit=5)[-1].strip() for line in lines if name in line)
        yield from (path for path in paths if fnmatch(os.path.basename(path), name + "*"))
    for entry in sys.path:
        for folder in _WHEEL_FOLDERS:
            yield from map(str, sorted(Path(entry).glob(f"{folder}/{name}*")) if entry else ())
    yield name
    for root in (*filter(None, map(os.environ.get, _ROOT_VARIABLES)), *_ROOTS):
        yield from map(str, sorted(Path(root).glob(f"lib*/{name}*")))
