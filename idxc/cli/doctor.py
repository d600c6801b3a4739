"""`idxc doctor`. Its status is 1 only if the cpu target cannot work: the rest is optional."""

from __future__ import annotations

import os
import platform
import re
import shlex
import shutil
import subprocess
import tempfile
from argparse import Namespace
from collections.abc import Callable
from importlib import metadata
from typing import NamedTuple

from idxc import __version__
from idxc.errors import IdxcError
from idxc.runtime import cache
from idxc.runtime.cpu import toolchain

_VECTOR_EXTENSIONS = ("sse4_2", "avx2", "fma", "f16c", "avx512f", "avx512_bf16", "asimd", "sve")


class Finding(NamedTuple):
    fact: str
    remedy: str = ""


def main(options: Namespace) -> int:
    checks: list[tuple[str, Callable[[], Finding], bool]] = [
        ("idxc", _versions, True),
        ("torch", _torch, True),
        ("compiler", _compiler, True),
        ("C++ compiler", _cpp_compiler, False),
        ("instruction set", _instruction_set, False),
        ("threads", _threads, False),
        ("BLAS", _blas, False),
        ("GPU", _gpu, False),
        ("Triton", _triton, False),
        ("ROCm", _rocm, False),
        ("cache", _cache, False),
    ]
    status = 0
    for title, check, is_needed in checks:
        try:
            fact, remedy = check()
        except Exception as error:  # a broken install can raise anything, and the rest still counts
            fact, remedy = _failure(error)
            status |= is_needed
        print(f"{title + ':':17}{fact}" + f"\n{'':17}remedy: {remedy}" * bool(remedy), flush=True)
    return status


def _failure(error: Exception) -> Finding:
    if isinstance(error, ModuleNotFoundError) and error.name and "." not in error.name:
        return Finding(f"needs {error.name}", f"pip install {error.name}")
    if isinstance(error, IdxcError):
        return Finding("not usable", str(error))
    cause = str(error).partition("\n")[0]
    return Finding(f"not usable ({type(error).__name__}: {cause})", "install it again")


def _versions() -> Finding:
    libraries = ", ".join(f"{name} {metadata.version(name)}" for name in ("xdsl", "numpy"))
    return Finding(f"{__version__} (Python {platform.python_version()}, {libraries})")


def _torch() -> Finding:
    import torch

    if not metadata.entry_points(group="torch_dynamo_backends", name="idxc"):
        return Finding(f'{torch.__version__}, without backend="idxc"', "install idxc with pip")
    return Finding(f'{torch.__version__}, with backend="idxc"')


def _compiler() -> Finding:
    found = toolchain.find_toolchain()
    if toolchain.load_library("int answer(void) { return 42; }").answer() != 42:
        raise IdxcError(f"its code gives wrong answers: {toolchain.INSTALL_COMPILER}")
    said = subprocess.run([*found.command, "--version"], capture_output=True, errors="replace")
    version = said.stdout.partition("\n")[0]
    return Finding(f"{shlex.join(found.command)}: {version}\n{'':17}{shlex.join(found.flags)}")


def _cpp_compiler() -> Finding:
    """idxc needs none, but by default its backend hands the rest of a model to Inductor."""
    name = os.environ.get("CXX", "g++")
    if found := shutil.which(name):
        return Finding(f"{found}, for Inductor")
    remedy = 'install g++ or name one in CXX, or give torch.compile options={"rest": "eager"}'
    return Finding(f"{name!r} was not found, and Inductor needs it", remedy)


def _instruction_set() -> Finding:
    words = " ".join(toolchain.cpu_info().values()).split()
    fact = " ".join([platform.machine(), *(name for name in _VECTOR_EXTENSIONS if name in words)])
    if not any(flag.endswith("=native") for flag in toolchain.find_toolchain().flags):
        return Finding(f"{fact}, not used", "the compiler refuses -march=native: use a newer one")
    return Finding(fact)


def _threads() -> Finding:
    import torch

    if not toolchain.find_toolchain().has_openmp:
        return Finding("1, as the compiler has no OpenMP", toolchain.INSTALL_OPENMP)
    source = "OpenMP; torch.set_num_threads sets it"
    return Finding(f"{torch.get_num_threads()} of {os.cpu_count()} processors ({source})")


def _blas() -> Finding:
    import torch

    if match := re.search(r"BLAS_INFO=(\w+)", torch.__config__.show()):
        return Finding(f"{match[1]}, through torch")
    return Finding("none in this torch", "install one of torch's own wheels, which bring one")


def _gpu() -> Finding:
    import torch

    if not torch.cuda.is_available():
        remedy = "for the triton and hip targets, install torch for CUDA or ROCm, and a driver"
        return Finding("none that torch can use", remedy)
    return Finding(", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))))


def _triton() -> Finding:
    try:
        import triton
    except ModuleNotFoundError as error:
        if error.name != "triton":
            raise
        return Finding("not installed", "for the triton target, pip install triton")
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    return Finding(triton.__version__ + ", interpreted on the CPU" * is_interpreted)


def _rocm() -> Finding:
    import torch

    from idxc.runtime.hip.compilers import find_compiler

    version = torch.version.hip or "not in this torch"
    try:
        return Finding(f"{version}; the hip target builds with {find_compiler()}")
    except IdxcError as error:
        return Finding(version, str(error))


def _cache() -> Finding:
    directory, limit = cache.cache_directory(), cache.cache_limit()
    try:
        cache.make_private(directory)
        with tempfile.TemporaryFile(dir=directory, buffering=0) as file:
            file.write(b"idxc")
    except OSError as error:
        fact = f"{directory} cannot be written ({error.strerror or error})"
        return Finding(fact, "set IDXC_CACHE_DIR to a writable directory")
    entries = cache.list_entries(directory)
    programs = sum(any(path.endswith(cache.PROGRAM) for path in paths) for *_, paths in entries)
    counts = f"{len(entries) - programs} built files and {programs} lowered programs"
    used = sum(size for _, size, _ in entries)
    return Finding(f"{directory}: {counts}, {used >> 20} of {limit >> 20} MiB")
