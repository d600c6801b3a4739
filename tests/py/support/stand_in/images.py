"""Reads what a driver reads in a cubin, in PTX or in an AMD code object."""

import ctypes
import io
import re
import struct
from dataclasses import dataclass

import msgpack
from elftools.elf.elffile import ELFFile


@dataclass(frozen=True)
class Entry:
    parameters: tuple[int, ...]  # the bytes of each
    max_threads: int = 1024
    required_threads: int | None = None
    static_shared: int = 0


@dataclass(frozen=True)
class Image:
    contents: bytes
    architecture: str
    entries: dict[str, Entry]


def read_image(address):
    """None unless there is one. A driver is told no length."""
    header = ctypes.string_at(address, 4)
    if header != b"\x7fELF":
        return _read_ptx(ctypes.string_at(address))
    programs, sections, _, _, *counts = struct.unpack("<QQI5H", ctypes.string_at(address + 32, 30))
    end = max(programs + counts[0] * counts[1], sections + counts[2] * counts[3])
    contents = ctypes.string_at(address, end)
    elf = ELFFile(io.BytesIO(contents))
    reader = {"EM_CUDA": _read_cubin, "EM_AMDGPU": _read_code_object}.get(elf["e_machine"])
    return reader and Image(contents, *reader(elf))


def _read_ptx(contents):
    text = contents.decode(errors="replace")
    if not (target := re.search(r"^\.target sm_(\d+)", text, re.M)):
        return None
    entries = {
        name: Entry(tuple(map(int, re.findall(r"\[(\d+)\]", parameters))))
        for name, parameters in re.findall(r"\.entry (\w+)\(([^)]*)\)", text)
    }
    return Image(contents, f"compute_{target[1]}", entries)


_MAX_THREADS, _REQUIRED_THREADS, _PARAMETER, _LARGE_PARAMETER = 0x05, 0x10, 0x17, 0x45


def _read_cubin(elf):
    entries = {}
    for section in elf.iter_sections():
        if not section.name.startswith(".nv.info."):
            continue
        name, data, at = section.name.removeprefix(".nv.info."), section.data(), 0
        parameters, limits = {}, {}
        while at < len(data):
            form, attribute, length = struct.unpack_from("<BBH", data, at)
            value = data[at + 4 : at + 4 + length] if form == 4 else b""
            at += 4 + len(value)
            if attribute in (_PARAMETER, _LARGE_PARAMETER):
                _, ordinal, _, flags = struct.unpack("<IHHI", value)
                parameters[ordinal] = flags >> 18 if attribute == _PARAMETER else flags & 0xFFFF
            elif attribute in (_MAX_THREADS, _REQUIRED_THREADS):
                limits[attribute] = int.from_bytes(value[:4], "little")
        shared = elf.get_section_by_name(f".nv.shared.{name}")
        entries[name] = Entry(
            tuple(size for _, size in sorted(parameters.items())),
            min(limits.values(), default=1024),
            limits.get(_REQUIRED_THREADS),
            shared["sh_size"] if shared else 0,
        )
    shift = 8 if elf["e_ident"]["EI_ABIVERSION"] >= 8 else 0
    return f"sm_{elf['e_flags'] >> shift & 0xFF}", entries


def _read_code_object(elf):
    [note] = [n for n in elf.get_section_by_name(".note").iter_notes() if n["n_name"] == "AMDGPU"]
    metadata = msgpack.unpackb(note["n_descdata"])
    entries = {
        kernel[".name"]: Entry(
            tuple(a[".size"] for a in kernel[".args"] if not a[".value_kind"].startswith("hidden")),
            kernel[".max_flat_workgroup_size"],
            static_shared=kernel[".group_segment_fixed_size"],
        )
        for kernel in metadata["amdhsa.kernels"]
    }
    return re.search(r"gfx\w+", metadata["amdhsa.target"])[0], entries
