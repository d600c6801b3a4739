"""The kernel cache on disk: private to its user, bounded, and safe without locks.

An entry is a file named by the hash of its key, beside a checksum of its contents. Both arrive by
rename, so racing processes and a kill in mid-write leave at worst an entry that fails its checksum,
which is built again. Where the cache cannot be written, a temporary directory stands in.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import re
import shutil
import stat
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path

from idxc.errors import ToolchainError
from idxc.runtime import progress

DEFAULT_LIMIT_MB = 512
PROGRAM = ".lowered"  # the suffix of an entry that is no kernel, but what the passes gave
# An entry that was used this recently stays: a process may be about to load it.
_GRACE_SECONDS = 10
_ABANDONED_SECONDS = 3600
_KEY_LENGTH = 40
_ENTRY = re.compile(rf"[0-9a-f]{{{_KEY_LENGTH}}}")
_STAGING = "building-"

# Bytes that this process may still add to each directory before it looks at the total again.
_allowances: dict[Path, int] = {}


def cache_directory() -> Path:
    """Where the entries are. The user's number is in it, so `IDXC_CACHE_DIR` can be shared."""
    caches = os.path.expanduser(os.environ.get("XDG_CACHE_HOME", ""))
    default = os.path.join(caches if os.path.isabs(caches) else "~/.cache", "idxc")
    root = os.path.expanduser(os.environ.get("IDXC_CACHE_DIR") or default)
    directory = Path(root, f"user-{os.geteuid()}")
    return directory if root.startswith("~") else directory.absolute()


def cache_limit() -> int:
    """In bytes."""
    text = os.environ.get("IDXC_CACHE_MB") or str(DEFAULT_LIMIT_MB)
    if not (text.isascii() and text.isdigit()):
        raise ToolchainError(f"IDXC_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def cached_file(key_parts: Sequence[str], suffix: str, build: Callable[[Path], None]) -> Path:
    """The file for this key. If there is none, `build` writes it at the path that it is given."""
    name, directory = _name_for(key_parts, suffix), cache_directory()
    try:
        make_private(directory)
        return _find_or_build(directory / name, build)
    except OSError as error:
        problem = f"cannot write to the kernel cache {directory} ({error.strerror or error})"
    remedy = "set IDXC_CACHE_DIR to a writable directory with room to spare"
    try:
        path = _find_or_build(_temporary_directory(os.getpid()) / name, build)
    except OSError as error:
        cause = error.strerror or error
        raise ToolchainError(f"{problem}, nor to a temporary one ({cause}): {remedy}") from None
    warnings.warn(f"idxc {problem}, so kernels will not be kept: {remedy}", stacklevel=1)
    return path


def found_file(key_parts: Sequence[str], suffix: str) -> Path | None:
    """The file that `cached_file` would give, if it has been built."""
    entry = cache_directory() / _name_for(key_parts, suffix)
    try:
        make_private(entry.parent)
    except OSError:
        return None
    with suppress(OSError):
        os.utime(entry)
    return entry if _is_intact(entry) else None


def _name_for(key_parts: Sequence[str], suffix: str) -> str:
    return _digest(json.dumps([*key_parts, suffix]).encode())[:_KEY_LENGTH] + suffix


def make_private(directory: Path) -> None:
    """Create it if need be. Raises OSError if someone else could put code into it."""
    if not directory.is_absolute():  # or a folder named ~ would appear wherever idxc is run
        raise FileNotFoundError("there is no such home directory")
    directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    directory.mkdir(mode=0o700, exist_ok=True)
    own, parent = directory.lstat(), directory.parent.stat()
    if not stat.S_ISDIR(own.st_mode) or own.st_uid != os.geteuid():
        raise PermissionError("it is not a directory of this user's")
    if parent.st_mode & stat.S_IWOTH and not parent.st_mode & stat.S_ISVTX:
        raise PermissionError("every user can replace it")
    if own.st_mode & 0o077:
        try:
            directory.chmod(own.st_mode & 0o700)
        except OSError:  # on a read-only disk it is enough that no one else may write
            if own.st_mode & 0o022:
                raise


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _checksum_path(entry: Path) -> Path:
    return entry.with_name(entry.name + ".sha256")


def _is_intact(entry: Path) -> bool:
    try:
        return _checksum_path(entry).read_bytes() == _digest(entry.read_bytes()).encode()
    except OSError:
        return False


def _find_or_build(entry: Path, build: Callable[[Path], None]) -> Path:
    with suppress(OSError):  # a read-only cache still serves what it has
        os.utime(entry)
    if _is_intact(entry):
        return entry
    with tempfile.TemporaryDirectory(prefix=_STAGING, dir=entry.parent) as staging:
        built = Path(staging, entry.name)
        with progress.stage("building a kernel"):
            build(built)
        contents = built.read_bytes()
        _checksum_path(built).write_text(_digest(contents))
        os.replace(built, entry)
        os.replace(_checksum_path(built), _checksum_path(entry))
    allowance = _allowances.get(entry.parent, 0) - len(contents)
    if allowance < 0:
        allowance = cache_limit() // 16
        _evict(entry.parent, cache_limit() - allowance)
    _allowances[entry.parent] = allowance
    return entry


def list_entries(directory: Path) -> list[tuple[float, int, list[str]]]:
    """Each entry's last use, size in bytes and paths, the longest unused first."""
    found: dict[str, tuple[float, int, list[str]]] = {}
    for file in os.scandir(directory):
        if key := _ENTRY.match(file.name):
            with suppress(OSError):  # another process has just removed it
                status = file.stat()
                used, size, paths = found.get(key[0], (0.0, 0, []))
                size += max(status.st_size, status.st_blocks * 512)
                found[key[0]] = (max(used, status.st_mtime), size, [*paths, file.path])
    return sorted(found.values())


def _evict(directory: Path, limit: int) -> None:
    now, entries = time.time(), list_entries(directory)
    excess = sum(size for _, size, _ in entries) - limit
    for used, size, paths in entries:
        if excess <= 0 or now - used < _GRACE_SECONDS:
            break
        excess -= size
        for path in paths:
            with suppress(OSError):
                os.unlink(path)
    for staging in directory.glob(_STAGING + "*"):
        with suppress(OSError):
            if now - staging.stat().st_mtime > _ABANDONED_SECONDS:
                shutil.rmtree(staging)


@cache
def _temporary_directory(process: int) -> Path:
    directory = Path(tempfile.mkdtemp(prefix="idxc-"))

    def remove() -> None:
        if os.getpid() == process:  # a forked child inherits this handler
            shutil.rmtree(directory, ignore_errors=True)

    atexit.register(remove)
    return directory
