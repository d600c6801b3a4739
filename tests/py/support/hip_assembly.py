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

import pytest
from paths import ROOT

from idxc.runtime.hip.compilers import AMD, NVIDIA, Compiler

LIBRARIES = ROOT / ".toolchains/rtc/lib"


def installed(name):
    """The path of a library of the toolchain. Without it the test is skipped, except in CI."""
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


def _joined(sources):
    """One file with each source in a namespace, since every compiler is slow to start."""
    renamed = (
        re.sub(r"(IDX_KERNEL\(\w+\) idx_\w+)", rf"\1_{n}", text) for n, text in enumerate(sources)
    )
    return "".join(f"namespace file{n} {{\n{text}}}\n" for n, text in enumerate(renamed))


def assemble_together(sources, architecture, defines=None):
    """An `Assembly` for each of these fused kernels, from one build."""
    whole, texts = assemble(_joined(sources), architecture, defines).text, [""] * len(sources)
    _, *pieces = re.split(r"^idx_\w+_(\d+):$", whole, flags=re.M)
    for number, text in zip(pieces[::2], pieces[1::2], strict=True):
        texts[int(number)] += text
    assert all(texts)
    return list(map(Assembly, texts))


def _functions_in(elf):
    """The name and the code of each."""
    table, *_, entry_size, count = struct.unpack_from("<QIHHHHH", elf, 0x28)
    sections = [struct.unpack_from("<IIQQQQI", elf, table + n * entry_size) for n in range(count)]
    symbol_table = function = 2
    [(*_, start, length, strings)] = [section for section in sections if section[1] == symbol_table]
    for name, kind, _, section, address, size in struct.iter_unpack(
        "<IBBHQQ", elf[start : start + length]
    ):
        if kind & 15 == function:
            name += sections[strings][4]
            at = address - sections[section][3] + sections[section][4]
            yield elf[name : elf.index(0, name)].decode(), elf[at : at + size]


def _read_amd(binary, architecture):
    """With the LLVM that hiprtc itself uses."""
    llvm = ctypes.CDLL(installed("libLLVM.so"))
    for part in ("TargetInfo", "TargetMC", "Disassembler"):
        llvm[f"LLVMInitializeAMDGPU{part}"]()
    llvm.LLVMCreateDisasmCPU.restype = ctypes.c_void_p
    names = (b"amdgcn-amd-amdhsa", architecture.encode())
    context = ctypes.c_void_p(llvm.LLVMCreateDisasmCPU(*names, None, 0, None, None))
    line, lines, size = ctypes.create_string_buffer(256), [], ctypes.c_size_t
    for name, code in _functions_in(binary):
        lines.append(f"{name}:")
        at = 0
        while piece := code[at : at + 32]:
            read = llvm.LLVMDisasmInstruction(
                context, piece, size(len(piece)), size(0), line, size(256)
            )
            assert read, f"{name} does not disassemble"
            lines.append(line.value.decode())
            at += read
    llvm.LLVMDisasmDispose(context)
    return "\n".join(lines)


def build_with_nvcc(sources, directory):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    path = directory / "kernels.hip"
    path.write_text(_joined(sources) if len(sources) > 1 else sources[0])
    command = ["nvcc", "-x", "cu", "-std=c++17", "-arch=sm_90", "-cubin", path.name]
    done = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[:4000]
