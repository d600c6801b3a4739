"""Builds C with the system's compiler, and loads it. With a warm cache no compiler runs."""

from __future__ import annotations

import ctypes
import errno
import json
import os
import platform
import shlex
import shutil
import signal
import subprocess
import tempfile
import threading
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from idxc.errors import ToolchainError
from idxc.runtime.cache import cached_file, found_file

# These fix the meaning of the source: its bits must not depend on the compiler's whim.
_EXACT = ("-ffp-contract=off", "-fwrapv", "-fno-strict-aliasing")
_REQUIRED = ("-O3", "-std=gnu11", "-shared", "-fPIC", *_EXACT)
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
# These overlap the long chains of `exp` and its kin, and change no bit. A GEMM is slower for them.
_INTERLEAVING = ("-fsched-pressure", "-fschedule-insns")
# Of each group, the first that works is used.
_OPTIONAL = (
    ("-fopenmp", "-fopenmp-simd"),
    ("-march=native", "-mcpu=native") if IS_X86 else ("-mcpu=native", "-march=native"),
    ("-mprefer-vector-width=512",) if IS_X86 else (),
    ("-fno-math-errno",),
    ("-fno-trapping-math",),
    ("-fno-tree-loop-distribute-patterns",),  # or a row in registers becomes a call to memset
    ("-fno-thread-jumps",),  # or selects on one condition become branches, and the loop scalar
    ("-fno-tree-pre",),  # or a test of a select's result becomes a branch, with the same effect
    ("--param=max-unswitch-insns=300",),  # or a long loop keeps a row's guard, and stays scalar
    *((flag,) for flag in _INTERLEAVING),
)
_PROBE = """
#include <math.h>
#ifdef _OPENMP
#include <omp.h>
int threads(void) {
  int count = 0;
#pragma omp parallel reduction(+ : count)
  count += omp_get_thread_num() >= 0;
  return count;
}
#endif
double probe(double x) { return exp(x); }
"""
_CPU_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU part", "isa", "cpu")
# What a compiler says when the fault is the disk's.
_NO_ROOM = {
    "No space left on device": errno.ENOSPC,
    "Disk quota exceeded": errno.EDQUOT,
    "File too large": errno.EFBIG,
    "File size limit exceeded": errno.EFBIG,
}
INSTALL_COMPILER = "install gcc or clang (on Debian: apt install gcc), or name one in CC"
INSTALL_OPENMP = "use gcc, or install clang's OpenMP (on Debian: apt install libomp-dev)"

_libraries: dict[tuple[str, ...], ctypes.CDLL] = {}
_locks: dict[object, threading.Lock] = {}
# A lock that another thread holds during a fork would never be released in the child.
os.register_at_fork(after_in_child=_locks.clear)


@dataclass(frozen=True)
class Toolchain:
    command: tuple[str, ...]
    flags: tuple[str, ...]
    identity: str  # changes whenever the compiler or the instruction set does

    @property
    def has_openmp(self) -> bool:
        return "-fopenmp" in self.flags


def load_library(
    source: str, defines: Sequence[str] = (), interleaves: bool = False
) -> ctypes.CDLL:
    """Build `source` with each "NAME=value" of `defines`, or find it built."""
    key = _key(source, flags := library_flags(defines, interleaves))
    with _locks.setdefault(key, threading.Lock()):
        if key not in _libraries:
            _libraries[key] = _open(built_file(source, flags, ".so"))
        return _libraries[key]


def library_flags(defines: Sequence[str], interleaves: bool) -> tuple[str, ...]:
    return *usual_flags(interleaves), *(f"-D{define}" for define in defines)


def _key(source: str, flags: Sequence[str]) -> tuple[str, ...]:
    return find_toolchain().identity, *flags, source


def is_built(source: str, flags: Sequence[str]) -> bool:
    return (key := _key(source, flags)) in _libraries or found_file(key, ".so") is not None


def build_for_all(
    source: str, flags: Sequence[str], parts: Sequence[tuple[str, Sequence[str]]]
) -> None:
    """Keeps one library as that of each part, which is a source and its flags."""
    built: list[bytes] = []

    def build(destination: Path) -> None:
        built[:] = built or [compile_c(source, flags, destination.parent)]
        destination.write_bytes(built[0])

    for part in parts:
        cached_file(_key(*part), ".so", build)


def built_file(source: str, flags: Sequence[str], suffix: str) -> Path:
    """In the kernel cache."""

    def build(destination: Path) -> None:
        destination.write_bytes(compile_c(source, flags, destination.parent))

    return cached_file(_key(source, flags), suffix, build)


def compile_c(source: str, flags: Sequence[str], spare: Path) -> bytes:
    return _compile((*find_toolchain().command, *flags), source, spare)


def usual_flags(interleaves: bool = False, is_native: bool = True) -> list[str]:
    toolchain = find_toolchain()
    if not toolchain.has_openmp:
        warnings.warn(
            f"the C compiler {toolchain.command[0]} has no OpenMP, so idxc's kernels run on one "
            f"thread: {INSTALL_OPENMP}",
            stacklevel=1,
        )
    usual = [flag for flag in toolchain.flags if interleaves or flag not in _INTERLEAVING]
    usual = [flag for flag in usual if is_native or not flag.endswith("=native")]
    return [*usual, *_words("IDXC_CFLAGS")]


def find_toolchain() -> Toolchain:
    """The compiler that `CC` names, or else the system's."""
    with _locks.setdefault("probe", threading.Lock()):
        return _find_toolchain(_words("CC"), os.environ.get("PATH"))


def _words(variable: str) -> tuple[str, ...]:
    value = os.environ.get(variable, "")
    try:
        return (value,) if " " in value and os.path.isfile(value) else tuple(shlex.split(value))
    except ValueError as error:
        raise ToolchainError(f"cannot read {variable}={value!r}: {error}") from None


@cache
def _find_toolchain(named: tuple[str, ...], search_path: str | None) -> Toolchain:
    candidates = named[:1] or ("cc", "gcc", "clang")
    found = next(filter(None, (shutil.which(name, path=search_path) for name in candidates)), None)
    if found is None:
        what = f"{named[0]!r}, which CC names," if named else "'cc'"
        raise ToolchainError(f"the C compiler {what} was not found: {INSTALL_COMPILER}")
    command = (os.path.abspath(found), *named[1:])
    # In `ccache gcc` the compiler is not the first word.
    programs = [os.path.realpath(p) for p in map(shutil.which, command) if p is not None]
    stamps = [(path, os.path.getsize(path), os.path.getmtime(path)) for path in programs]
    identity = json.dumps([command, stamps, cpu_info()])

    def probe(destination: Path) -> None:
        destination.write_text(json.dumps(_accepted_flags(command, destination.parent)))

    key = [identity, _PROBE, json.dumps([_REQUIRED, _OPTIONAL, _openmp_runtimes(programs)])]
    flags = json.loads(cached_file(key, ".json", probe).read_text())
    return Toolchain(command, tuple(flags), identity)


def _openmp_runtimes(programs: Sequence[str]) -> list[str]:
    """Installing clang's OpenMP leaves the compiler untouched, but must lead to a new probe."""
    prefixes = (Path(program).parent.parent for program in programs)
    return sorted(str(path) for prefix in prefixes for path in prefix.glob("lib/libomp.*"))


@cache
def cpu_info() -> dict[str, str]:
    """What `-march=native` depends on."""
    info = {"machine": platform.machine()}
    try:
        with open("/proc/cpuinfo") as lines:
            for line in iter(lines.readline, ""):
                if not line.strip():
                    break  # the end of the first core
                name, _, value = map(str.strip, line.partition(":"))
                if name in _CPU_FIELDS:
                    info[name] = value
    except OSError:
        info["host"] = platform.node()  # with nothing to compare, share no kernels
    return info


def _accepted_flags(command: tuple[str, ...], spare: Path) -> list[str]:
    def works(flags: Sequence[str]) -> bool:
        with suppress(ToolchainError):
            _compile((*command, *flags), _PROBE, spare)
            return True
        return False

    preferred = [*_REQUIRED, *(group[0] for group in _OPTIONAL if group)]
    if works(preferred):
        return preferred
    flags = list(_REQUIRED)
    try:
        _compile((*command, *flags), _PROBE, spare)
    except ToolchainError as error:
        raise ToolchainError(f"{error}\nIt cannot build a library: {INSTALL_COMPILER}") from None
    for group in _OPTIONAL:
        flags += next(([flag] for flag in group if works([*flags, flag])), [])
    return flags


def _compile(command: Sequence[str], source: str, spare: Path) -> bytes:
    """The library. It is built in `spare` if the temporary directory is full or read-only.

    A lack of room is an OSError, so that it is never remembered as a flag that does not work.
    """
    # A sanitizer that is preloaded into this process is not meant for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    environment["LC_ALL"] = "C"  # for the messages of _NO_ROOM
    with suppress(OSError), tempfile.TemporaryDirectory(prefix="idxc-") as scratch:
        return _run_compiler(command, source, scratch, environment)
    with tempfile.TemporaryDirectory(dir=spare) as scratch:
        return _run_compiler(command, source, scratch, environment | {"TMPDIR": scratch})


def _run_compiler(
    command: Sequence[str], source: str, scratch: str, environment: dict[str, str]
) -> bytes:
    code, library = Path(scratch, "kernel.c"), Path(scratch, "kernel.so")
    code.write_text(source, encoding="utf-8")
    try:
        result = subprocess.run(
            [*command, str(code), "-o", str(library), "-lm"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=environment,
        )
    except OSError as error:
        complaint = f"cannot run the C compiler {command[0]} ({error.strerror})"
        raise ToolchainError(f"{complaint}: {INSTALL_COMPILER}") from None
    if result.returncode or not library.exists():
        numbers = [number for words, number in _NO_ROOM.items() if words in result.stderr]
        for number in numbers + [errno.EFBIG] * (result.returncode == -signal.SIGXFSZ):
            raise OSError(number, os.strerror(number))
        said = result.stderr.strip()[:4000] or f"it exited with status {result.returncode}"
        raise ToolchainError(f"the C compiler failed: {shlex.join(command)}\n{said}")
    return library.read_bytes()


def _open(path: Path) -> ctypes.CDLL:
    try:
        library = ctypes.CDLL(str(path))
    except OSError as error:
        raise ToolchainError(
            f"cannot load a kernel ({error}): if the cache is on a noexec mount, move it with "
            "IDXC_CACHE_DIR; if the OpenMP library is missing, add it to LD_LIBRARY_PATH"
        ) from None
    # clang's OpenMP is a second pool beside torch's, and its idle threads would spin for 200 ms.
    if "KMP_BLOCKTIME" not in os.environ and hasattr(library, "kmp_set_defaults"):
        library.kmp_set_defaults(b"KMP_BLOCKTIME=0")
    return library
