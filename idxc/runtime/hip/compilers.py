"""hiprtc and NVRTC, which share one interface under two prefixes. Neither needs a GPU."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Mapping
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import torch

from idxc.errors import IdxcError, ToolchainError
from idxc.runtime.cache import cached_file
from idxc.runtime.gpu.libraries import open_library

NO_GPU_BUILD = (
    "the hip target runs on ROCm or CUDA, but this build of torch has neither: "
    "install torch for ROCm or for CUDA, or use the cpu target"
)


@dataclass(frozen=True)
class Vendor:
    prefix: str
    binary: str  # what the interface calls the machine code
    architecture_flag: str
    # Contraction is off so that a value's bits do not depend on what it was fused with.
    flags: tuple[str, ...]


AMD = Vendor(
    "hiprtc", "Code", "--offload-arch", ("-std=c++17", "-O3", "-ffp-contract=off", "-fwrapv")
)
NVIDIA = Vendor("nvrtc", "CUBIN", "--gpu-architecture", ("-std=c++17", "--fmad=false"))


class Compiler:
    def __init__(self, vendor: Vendor, library: ctypes.CDLL) -> None:
        self.vendor, self._library = vendor, library
        self.path = library._name
        if vendor is NVIDIA:
            # NVRTC opens this by its bare name, and a wheel's folder is on no search path.
            builtins = "libnvrtc-builtins.so.{}.{}".format(*self.version)
            with suppress(OSError):
                ctypes.CDLL(os.path.join(os.path.dirname(self.path), builtins))

    def __str__(self) -> str:
        return "{} {}.{} ({})".format(self.vendor.prefix, *self.version, self.path)

    @cached_property
    def version(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        return major.value, minor.value

    def build(self, source: str, architecture: str, defines: Mapping[str, int]) -> bytes:
        """What the driver loads for `source`, through the disk cache."""
        binary = self.vendor.binary
        if self.vendor is NVIDIA and (virtual := self._virtual_architecture(architecture)):
            architecture, binary = virtual, "PTX"
        flags = [f"{self.vendor.architecture_flag}={architecture}", *self.vendor.flags]
        flags += [f"-D{name}={value}" for name, value in defines.items()]

        def build(destination: Path) -> None:
            destination.write_bytes(self._compile(source, flags, binary))

        # hiprtc's own version number stays the same from one ROCm to the next.
        identity = (str(self), os.path.realpath(self.path), torch.__version__)
        return cached_file([*identity, *flags, source], ".bin", build).read_bytes()

    def _virtual_architecture(self, architecture: str) -> str | None:
        """For a GPU that NVRTC does not know, the newest PTX that its driver can compile."""
        count, wanted = c_int(), int(architecture.removeprefix("sm_"))
        self._call("GetNumSupportedArchs", byref(count))
        known = (c_int * count.value)()
        self._call("GetSupportedArchs", known)
        if wanted < min(known):
            raise ToolchainError(
                f"{self} builds for sm_{min(known)} and later, but this GPU is {architecture}: "
                "install a build of torch for an older CUDA"
            )
        return None if wanted in known else f"compute_{max(n for n in known if n < wanted)}"

    def _compile(self, source: str, flags: list[str], binary: str) -> bytes:
        program = c_void_p()
        self._call("CreateProgram", byref(program), source.encode(), b"kernel.hip", 0, None, None)
        try:
            options = (c_char_p * len(flags))(*map(str.encode, flags))
            if self._function("CompileProgram")(program, len(flags), options):
                log = self._fetch("ProgramLog", program).rstrip(b"\0").decode(errors="replace")
                raise ToolchainError(f"{self} failed with {' '.join(flags)}:\n{log[:4000]}")
            return self._fetch(binary, program)
        finally:
            self._call("DestroyProgram", byref(program))

    def _fetch(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        contents = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, contents)
        return contents.raw[: size.value]

    def _function(self, name: str) -> Any:
        return getattr(self._library, self.vendor.prefix + name)

    def _call(self, name: str, *arguments: Any) -> None:
        if status := self._function(name)(*arguments):
            raise ToolchainError(f"{self.vendor.prefix}{name} failed with status {status}")


@cache
def find_compiler() -> Compiler:
    """The one that goes with this build of torch."""
    if torch.version.hip:
        remedy = "install ROCm, and set ROCM_PATH unless it is in /opt/rocm"
        return Compiler(AMD, open_library("libhiprtc.so", remedy))
    if torch.version.cuda:
        major = torch.version.cuda.split(".")[0]
        remedy = f"install NVRTC for CUDA {major}, which torch's wheels bring, or set CUDA_HOME"
        return Compiler(NVIDIA, open_library(f"libnvrtc.so.{major}", remedy))
    raise ToolchainError(NO_GPU_BUILD)


def describe() -> str:
    """Which compiler was found, or why none."""
    try:
        return str(find_compiler())
    except IdxcError as error:
        return str(error)
