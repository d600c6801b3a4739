"""Writing a file so that a reader sees the old contents or the new, and never a part."""

from __future__ import annotations

import io
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from idxc.errors import IdxcError

_STANDARD = {"/dev/stdout": 1, "/dev/stderr": 2}


class Stream(io.FileIO):
    """Written from start to end. `/dev/null` and a file opened by `>>` only pretend to seek."""

    def seekable(self) -> bool:
        return False

    def tell(self) -> int:
        raise io.UnsupportedOperation("a stream has no position")


def descriptor_of(path: str | os.PathLike[str]) -> int | None:
    """The number of the open file that `path` stands for, if it does."""
    match = re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]{1,9})", os.fspath(path))
    return int(match[1]) if match else _STANDARD.get(os.fspath(path))


def is_replaceable(path: str | os.PathLike[str]) -> bool:
    """A folder, a pipe or a device is not, nor is a file that the shell has opened."""
    if descriptor_of(path) is not None or not os.path.basename(path):
        return False
    return os.path.isfile(path) or not os.path.exists(path)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    final = Path(os.path.realpath(path))  # write through a link, and leave it a link
    staged = final.parent / f".idxc-{secrets.token_hex(8)}.tmp"
    try:
        with open(staged, "xb") as file:
            if final.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(final.stat().st_mode))
            yield file
        os.replace(staged, final)
    finally:
        with suppress(OSError):
            staged.unlink()


def _streaming(path: str | os.PathLike[str]) -> BinaryIO:
    number = descriptor_of(path)  # to open it again would empty a file that `>>` has opened
    return io.BufferedWriter(Stream(path if number is None else os.dup(number), "w"))


@contextmanager
def writing_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """An output that the user has named, which may be a stream."""
    try:
        with replacing(path) if is_replaceable(path) else _streaming(path) as file:
            yield file
    except OSError as error:
        raise IdxcError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    with writing_atomically(path) as file:
        file.write(text.encode())
