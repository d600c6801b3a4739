"""A compiled folder: a source file for each kernel, their headers, the module, and `manifest.json`.

Every other file is named after its contents, and the manifest is replaced last. So at every moment
the folder holds one whole program, and no file of the user's is ever overwritten. A lock keeps a
writer from removing old kernels that a reader or another writer still counts on.
"""

from __future__ import annotations

import fcntl
import hashlib
import json
import os
import re
import secrets
import shutil
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import cache, partial
from itertools import count
from pathlib import Path
from typing import Any

from idxc import __version__
from idxc.errors import ArgumentError, ArtifactError
from idxc.files import check_output, replacing
from idxc.limits import MAX_FILE_BYTES, MAX_MANIFEST_BYTES
from idxc.program.artifact import INCLUDE, Program
from idxc.program.manifest import decode_program, encode

FORMAT_VERSION = 5
MANIFEST = "manifest.json"
_KERNEL_FILE = re.compile(r"[A-Za-z_][A-Za-z0-9_]*_([0-9a-f]{12})\.(c|h|hip|mlir|py)")
_MANIFEST_START = '{"generator": "idxc '
_LOCK_SECONDS = 10


def program_files(directory: str | os.PathLike[str]) -> list[Path]:
    """The manifest, and the files named like kernels. `directory` may be the manifest's path."""
    folder = Path(directory)
    if folder.name == MANIFEST and not os.path.isdir(folder):
        folder = folder.parent
    files = [folder / MANIFEST]
    with suppress(OSError):
        files += [path for path in folder.iterdir() if _KERNEL_FILE.fullmatch(path.name)]
    return files


def check_folder(directory: str | os.PathLike[str], inputs: Iterable[str] = ()) -> None:
    """Refuses a folder that no program may be written to."""
    if os.path.lexists(directory) and not os.path.isdir(directory):
        raise ArtifactError(f"cannot write {os.fspath(directory)}: it exists, and is not a folder")

    def is_own(path: Path) -> bool:
        text = _read(path, MAX_MANIFEST_BYTES)
        if _names_idxc(text):
            return True
        # A manifest that was damaged beyond recognition still has its kernels beside it.
        return _is_garbage(text) and any(map(_is_generated, program_files(directory)))

    check_output(Path(directory, MANIFEST), inputs, is_own, ArtifactError)


def _names_idxc(manifest: str) -> bool:
    """It may have been cut short, or laid out again by a formatter."""
    try:
        return str(json.loads(manifest)["generator"]).startswith("idxc ")
    except (ValueError, RecursionError, TypeError, KeyError):
        return manifest.startswith(_MANIFEST_START)


def _is_garbage(text: str) -> bool:
    """Neither JSON, nor text that a person might have written."""
    with suppress(ValueError, RecursionError):
        json.loads(text)
        return False
    return _MANIFEST_START.startswith(text) or "\0" in text or not re.search(r"\w", text)


def write_program(
    program: Program, directory: str | os.PathLike[str], inputs: Sequence[str] = ()
) -> None:
    """`inputs` are files that must stay, even if an earlier program owned them."""
    folder = Path(directory)
    try:
        if os.path.lexists(folder) or not _create(program, folder):
            with _locked(folder, fcntl.LOCK_EX):
                _replace_contents(program, folder, inputs)
    except OSError as error:
        raise ArtifactError(f"cannot write {folder}: {error.strerror or error}") from None


def _create(program: Program, folder: Path) -> bool:
    """Makes the folder appear whole. False if another process has made it first."""
    staged = folder.with_name(f".idxc-{secrets.token_hex(8)}.tmp")
    staged.mkdir(parents=True)
    try:
        _replace_contents(program, staged)
        staged.rename(folder)
    except OSError:
        if not folder.is_dir():
            raise
        return False
    finally:
        shutil.rmtree(staged, ignore_errors=True)
    return True


@contextmanager
def _locked(folder: Path, kind: int) -> Iterator[None]:
    """Goes on with no lock where there is none to be had, as under `flock DIR idxc ...`."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(os.close, handle := os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
            deadline = time.monotonic() + _LOCK_SECONDS
            while time.monotonic() < deadline:
                with suppress(BlockingIOError):
                    fcntl.flock(handle, kind | fcntl.LOCK_NB)
                    # Closing would not release it if the process has forked meanwhile.
                    stack.callback(fcntl.flock, handle, fcntl.LOCK_UN)
                    break
                time.sleep(0.002)
        yield


def read_program(directory: str | os.PathLike[str]) -> Program:
    """`directory` may also be the manifest's own path."""
    try:
        folder = Path(directory)
    except TypeError:
        kind = type(directory).__name__
        raise ArgumentError(f"a compiled folder is given by its path, not by a {kind}") from None
    if folder.name == MANIFEST and not os.path.isdir(folder):
        folder = folder.parent
    try:
        (folder / MANIFEST).stat()
    except (OSError, ValueError) as error:
        raise ArtifactError(f"cannot load {folder}: {_why_not_a_program(folder, error)}") from None
    with _locked(folder, fcntl.LOCK_SH):
        return _read_contents(folder)


def _why_not_a_program(folder: Path, error: Exception) -> str:
    if isinstance(error, PermissionError):
        return str(error.strerror)
    if os.path.isfile(folder):
        return "it is a file, and not a compiled folder (idxc.compile takes a module's file)"
    problem = f"it has no {MANIFEST}" if os.path.isdir(folder) else "there is no such folder"
    return f"{problem} (`idxc compile -o` writes one)"


def _read_contents(folder: Path) -> Program:
    path = folder / MANIFEST
    text = _read(path, MAX_MANIFEST_BYTES)
    try:
        manifest = json.loads(text)
        version = manifest.get("format_version") if isinstance(manifest, dict) else None
        if type(version) is not int or version < 1:
            raise ArtifactError("it has no format version")
        program = _decode(manifest) if version <= FORMAT_VERSION else None
    except (ValueError, RecursionError, ArtifactError) as error:
        raise ArtifactError(f"{path} is damaged ({error}): compile the module again") from None
    if program is None:
        raise ArtifactError(
            f"{path} has format version {version}, which is newer than the version that idxc "
            f"{__version__} reads ({FORMAT_VERSION}): upgrade idxc, or compile the module again"
        )
    read = cache(partial(_read_generated, folder))
    kernels = []
    for kernel in program.kernels:
        source = read(kernel.source).replace(_include(kernel.header), INCLUDE, 1)
        kernels.append(replace(kernel, source=source, header=kernel.header and read(kernel.header)))
    return replace(program, kernels=tuple(kernels), module=program.module and read(program.module))


def _include(header: str) -> str:
    return f'#include "{header}"'


def _as_files(program: Program) -> tuple[Program, dict[str, str]]:
    """The program with a file's name in place of each text, and those files."""
    files: dict[str, str] = {}

    def add(stem: str, suffix: str, text: str) -> str:
        if not text:
            return ""
        files[name := f"{stem}_{_digest(text)[:12]}{suffix}"] = text
        return name

    kernels = []
    for kernel in program.kernels:
        header = add("idxc", ".h", kernel.header)
        source = add(
            kernel.name, kernel.suffix, kernel.source.replace(INCLUDE, _include(header), 1)
        )
        kernels.append(replace(kernel, source=source, header=header))
    return replace(
        program, kernels=tuple(kernels), module=add("module", ".mlir", program.module)
    ), files


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def checksum(encoded_program: Any) -> str:
    return _digest(json.dumps(encoded_program, sort_keys=True))


def _decode(manifest: dict[str, Any]) -> Program:
    """In the manifest, each text is the name of its file. Formats 1 and 2 have only kernels."""
    program = decode_program(manifest.get("program"))
    optional = filter(None, [program.module, *(kernel.header for kernel in program.kernels)])
    for name in (*(kernel.source for kernel in program.kernels), *optional):
        if not _KERNEL_FILE.fullmatch(name):
            raise ArtifactError(f"{name[:80]!r} cannot be a kernel's file")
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


def _read_generated(folder: Path, name: str) -> str:
    text = _read(
        path := folder / name, MAX_MANIFEST_BYTES if name.endswith(".mlir") else MAX_FILE_BYTES
    )
    if not path.stem.endswith(_digest(text)[:12]):
        raise ArtifactError(f"{path} is damaged or was edited: compile the module again")
    return text


def _is_generated(path: Path) -> bool:
    """Whether this is a kernel as idxc wrote it. An edited one is the user's."""
    match = _KERNEL_FILE.fullmatch(path.name)
    with suppress(ArtifactError):
        return match is not None and _digest(_read(path, MAX_FILE_BYTES)).startswith(match[1])
    return False


def _readable(manifest: dict[str, Any]) -> str:
    """Each record starts a line. (`indent` is far slower, and gives every number a line.)"""
    return json.dumps(manifest).replace('{"is": ', '\n{"is": ') + "\n"


def _set_aside(path: Path) -> None:
    """Damage cannot be told from an edit, so a file that is being mended is kept."""
    names = (path.with_name(f"{path.name}.saved{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    warnings.warn(f"{path} was edited or damaged, and is kept as {kept.name}", stacklevel=1)


def _replace_contents(program: Program, folder: Path, inputs: Sequence[str] = ()) -> None:
    check_folder(folder)
    path = folder / MANIFEST
    previous = _read(path, MAX_MANIFEST_BYTES) if path.exists() else ""
    old_kernels = {match[0] for match in _KERNEL_FILE.finditer(previous)}
    listed, files = _as_files(program)
    encoded = encode(listed)
    manifest = {
        "generator": f"idxc {__version__}",
        "format_version": FORMAT_VERSION,
        "sha256": checksum(json.loads(json.dumps(encoded))),
        "program": encoded,
    }
    text = _readable(manifest)
    if len(text) > MAX_MANIFEST_BYTES:  # it could never be loaded
        limit = f"{MAX_MANIFEST_BYTES >> 20} MiB"
        raise ArtifactError(f"the manifest would be larger than the limit of {limit}")
    changed = [n for n in files if (folder / n).is_file() and not _is_generated(folder / n)]
    for name in changed:
        check_output(folder / name, (), lambda file: file.name in old_kernels, ArtifactError)
    for name in changed:
        _set_aside(folder / name)
    if previous and not _names_idxc(previous):
        _set_aside(path)
    added = [folder / name for name in files if not (folder / name).exists()]
    try:
        for name, contents in (*files.items(), (MANIFEST, text)):
            with replacing(folder / name) as output:
                output.write(contents.encode())
    except BaseException:
        for file in added:
            file.unlink(missing_ok=True)
        raise
    for name in old_kernels - files.keys():
        is_input = os.path.realpath(folder / name) in map(os.path.realpath, inputs)
        if _is_generated(folder / name) and not is_input:
            (folder / name).unlink(missing_ok=True)
