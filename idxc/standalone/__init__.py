"""`idxc compile --library`: a module as a shared library and a C header, with no Python in them."""

from __future__ import annotations

import hashlib
import mmap
import os
from collections.abc import Sequence
from pathlib import Path

from idxc.errors import ArgumentError
from idxc.files import check_output, writing_atomically
from idxc.standalone.build import MARK, build_library
from idxc.standalone.header import header_for
from idxc.standalone.interface import Interface

_SEAL = "/* Written by `idxc compile --library`: {} */\n"


def paths_in(folder: str | os.PathLike[str], name: str) -> tuple[Path, Path]:
    return Path(folder, f"lib{name}.so"), Path(folder, f"{name}.h")


def check_outputs(paths: tuple[Path, Path], inputs: Sequence[str | None]) -> None:
    for path, is_own in zip(paths, (_is_own_library, _is_own_header), strict=True):
        try:
            check_output(path, inputs, is_own)
        except OSError as error:
            raise ArgumentError(f"cannot read {path}: {error.strerror}") from None


def make_files(interface: Interface, is_native: bool) -> tuple[bytes, bytes]:
    """The contents of the library and of its header."""
    header = header_for(interface).encode()
    return build_library(interface, header.decode(), is_native), _seal(header) + header


def write_files(paths: Sequence[Path], contents: Sequence[bytes]) -> None:
    """By rename, so a running program keeps the library that it has loaded."""
    for path, data in zip(paths, contents, strict=True):
        with writing_atomically(path) as file:
            file.write(data)


def _seal(header: bytes) -> bytes:
    return _SEAL.format(hashlib.sha256(header).hexdigest()[:16]).encode()


def _is_own_header(path: Path) -> bool:
    """An edited one is the user's."""
    first, newline, rest = path.read_bytes().replace(b"\r\n", b"\n").partition(b"\n")
    return first + newline == _seal(rest)


def _is_own_library(path: Path) -> bool:
    if not path.stat().st_size:
        return False
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        return data.find(MARK.encode()) >= 0
