"""A compiled folder: a source file for each kernel, and `manifest.json`.

A kernel's file is named after its contents, and the manifest is replaced last. So at every moment
the folder holds one whole program, and no file of the user's is ever overwritten.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import secrets
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from idxc import __version__
from idxc.artifact import Kernel, Program
from idxc.errors import ArtifactError
from idxc.files import write_atomically
from idxc.limits import MAX_FILE_BYTES, MAX_MANIFEST_BYTES
from idxc.manifest import decode_program, encode

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_KERNEL_FILE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*_([0-9a-f]{12})\.(c|hip|py)")


def write_program(program: Program, directory: str | os.PathLike[str]) -> None:
    folder = Path(directory)
    try:
        if folder.is_dir():
            _replace_contents(program, folder)
            return
        if os.path.lexists(folder):
            raise ArtifactError(f"cannot write {folder}: it exists, and is not a folder")
        staged = folder.with_name(f".idxc-{secrets.token_hex(8)}.tmp")
        staged.mkdir(parents=True)
        try:
            _replace_contents(program, staged)
            try:
                staged.rename(folder)
            except OSError:  # another process has just made it
                _replace_contents(program, folder)
        finally:
            shutil.rmtree(staged, ignore_errors=True)
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror or error}") from None


def read_program(directory: str | os.PathLike[str]) -> Program:
    folder = Path(directory)
    path = folder / MANIFEST
    if not os.path.isfile(path):
        problem = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
        raise ArtifactError(f"cannot load {folder}: {problem} (`idxc compile -o` writes one)")
    text = _read(path, MAX_MANIFEST_BYTES)
    try:
        manifest = json.loads(text)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise ArtifactError("it has no format version")
        program = _decode(manifest) if version == FORMAT_VERSION else None
    except (ValueError, RecursionError, ArtifactError) as error:
        raise ArtifactError(f"{path} is damaged ({error}): compile the module again") from None
    if program is None:
        raise ArtifactError(
            f"{path} has format version {version}, which is newer than the version that idxc "
            f"{__version__} reads ({FORMAT_VERSION}): upgrade idxc, or compile the module again"
        )
    return replace(program, kernels=tuple(_with_source(k, folder) for k in program.kernels))


def kernel_file(kernel: Kernel) -> str:
    return f"{kernel.name}_{_digest(kernel.source)[:12]}{kernel.suffix}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def checksum(encoded_program: Any) -> str:
    return _digest(json.dumps(encoded_program, sort_keys=True))


def _decode(manifest: dict[str, Any]) -> Program:
    """In the manifest, each kernel's `source` is the name of its file."""
    program = decode_program(manifest.get("program"))
    for kernel in program.kernels:
        if not _KERNEL_FILE.fullmatch(kernel.source):
            raise ArtifactError(f"{kernel.source[:80]!r} cannot be a kernel's file")
    # A wrong number could send a kernel outside its buffers.
    if manifest.get("sha256") != checksum(manifest["program"]):
        raise ArtifactError("its checksum is wrong")
    return program


def _read(path: Path, limit: int) -> str:
    try:
        if not path.is_file():
            raise ArtifactError(f"{path} is missing: compile the module again")
        if path.stat().st_size > limit:
            raise ArtifactError(f"{path} is larger than the limit of {limit >> 20} MiB")
        # Newlines and byte order marks may have been changed by a checkout on another system.
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise ArtifactError(f"cannot read {path}: {error.strerror}") from None


def _with_source(kernel: Kernel, folder: Path) -> Kernel:
    path = folder / kernel.source
    loaded = replace(kernel, source=_read(path, MAX_FILE_BYTES))
    if kernel_file(loaded) != path.name:
        raise ArtifactError(f"{path} is damaged or was edited: compile the module again")
    return loaded


def _is_generated(path: Path) -> bool:
    """Whether this is a kernel as idxc wrote it. An edited one is the user's."""
    match = _KERNEL_FILE.fullmatch(path.name)
    with suppress(ArtifactError):
        return match is not None and _digest(_read(path, MAX_FILE_BYTES)).startswith(match[1])
    return False


def _readable(manifest: dict[str, Any]) -> str:
    """Each record starts a line. (`indent` is far slower, and gives every number a line.)"""
    return json.dumps(manifest).replace('{"is": ', '\n{"is": ') + "\n"


def _replace_contents(program: Program, folder: Path) -> None:
    path = folder / MANIFEST
    previous = _read(path, MAX_MANIFEST_BYTES) if path.exists() else ""
    # A manifest that was damaged beyond recognition still has its kernels beside it.
    is_foreign = previous.strip() and '"generator": "idxc' not in previous
    if is_foreign and not any(map(_is_generated, folder.iterdir())):
        raise ArtifactError(f"{path} is not idxc's: move it, or write to another folder")
    files = {kernel_file(kernel): kernel.source for kernel in program.kernels}
    listed = tuple(replace(kernel, source=kernel_file(kernel)) for kernel in program.kernels)
    encoded = encode(replace(program, kernels=listed))
    manifest = {
        "generator": f"idxc {__version__}",
        "format_version": FORMAT_VERSION,
        "sha256": checksum(json.loads(json.dumps(encoded))),
        "program": encoded,
    }
    added = [folder / name for name in files if not (folder / name).exists()]
    try:
        for name, source in files.items():
            write_atomically(folder / name, source)
        write_atomically(path, _readable(manifest))
    except BaseException:
        for file in added:
            file.unlink(missing_ok=True)
        raise
    for name in {match[0] for match in _KERNEL_FILE.finditer(previous)} - files.keys():
        if _is_generated(folder / name):
            (folder / name).unlink(missing_ok=True)
