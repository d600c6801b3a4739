"""Builds HIP source with the real compilers, which `make hiprtc` installs, and reads the result."""

import ctypes
import os
import re
import shutil
import struct
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

from idxc.runtime.hip.compilers import AMD, NVIDIA, Compiler

LIBRARIES = Path(__file__).parents[2] / ".toolchains/rtc/lib"


def installed(name):
    """The path of one of the toolchain's libraries. Without it the test is skipped, except in CI."""
    if found := sorted(LIBRARIES.glob(name + "*")):
        return str(found[0])
    reason = f"no {name}: `make hiprtc` installs it, given micromamba"
    assert os.environ.get("CI") != "true", reason
    pytest.skip(reason)


@cache
def compiler_for(vendor):
    if vendor == "amd":
        return Compiler(AMD, ctypes.CDLL(installed("libhiprtc.so")))
    return Compiler(NVIDIA, ctypes.CDLL(installed("libnvrtc.so")))


@dataclass(frozen=True)
class Assembly:
    """The instructions of all of a file's entry points, in order."""

    text: str

    def _all(self, nvidia, amd):
        return re.findall(rf"\b(?:{nvidia}|{amd})[\w.]*", self.text)

    @property
    def vector_loads(self):
        return self._all(r"LDG\.E\.128", "global_load_(?:dwordx4|b128)")

    @property
    def vector_stores(self):
        return self._all(r"STG\.E\.128", "global_store_(?:dwordx4|b128)")

    @property
    def atomics(self):
        return self._all(r"(?:ATOM[GS]?|REDG?)\.", r"\w+_atomic_|ds_(?:add|cmpst)")

    @property
    def stack_accesses(self):
        """Spills, and arrays that did not stay in registers."""
        return self._all(r"(?:STL|LDL)\b", "scratch_|buffer_(?:load|store)")

    @property
    def fused_multiply_adds(self):
        return self._all(r"[FD]FMA\b", "v_(?:pk_|dual_)?fmac?_f(?:32|64)")


def assemble(source, architecture, defines=None):
    binary = compiler_for(architecture.vendor).build(source, architecture.name, defines or {})
    if architecture.vendor == "amd":
        return Assembly(_read_amd(binary, architecture.name))
    triton = pytest.importorskip("triton", reason="NVIDIA's disassembler comes with Triton")
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name]
        return Assembly(subprocess.check_output(command, text=True))


def _code_section(elf):
    table, _, _, _, _, entry_size, count = struct.unpack_from("<QIHHHHH", elf, 0x28)
    headers = (struct.unpack_from("<IIQQQQ", elf, table + n * entry_size) for n in range(count))
    is_executable = 4
    [(start, size)] = [(at, size) for _, _, flags, _, at, size in headers if flags & is_executable]
    return elf[start : start + size]


def _read_amd(binary, architecture):
    """With the LLVM that hiprtc itself uses."""
    llvm = ctypes.CDLL(installed("libLLVM.so"))
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    llvm.LLVMCreateDisasmCPU.restype = ctypes.c_void_p
    names = (b"amdgcn-amd-amdhsa", architecture.encode())
    context = ctypes.c_void_p(llvm.LLVMCreateDisasmCPU(*names, None, 0, None, None))
    code, line, lines, at = _code_section(binary), ctypes.create_string_buffer(256), [], 0
    size = ctypes.c_size_t
    while piece := code[at : at + 32]:
        length = llvm.LLVMDisasmInstruction(
            context, piece, size(len(piece)), size(0), line, size(256)
        )
        lines.append(line.value.decode() if length else "padding")
        at += length or 4
    llvm.LLVMDisasmDispose(context)
    return "\n".join(lines)


def build_with_nvcc(sources, directory):
    """All in one run, each in a namespace of its own, since nvcc is slow to start."""
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    pieces = [
        f"namespace file{n} {{\n"
        + re.sub(r"(IDX_KERNEL\(\w+\) idx_\w+)", rf"\1_{n}", source)
        + "}\n"
        for n, source in enumerate(sources)
    ]
    path = directory / "kernels.hip"
    path.write_text("".join(pieces) if len(sources) > 1 else sources[0])
    command = ["nvcc", "-x", "cu", "-std=c++17", "-arch=sm_90", "-cubin", path.name]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
    return done.stderr
