"""Which files a command may replace, and how: a reader sees the old contents or the new, whole."""

from __future__ import annotations

import io
import os
import re
import secrets
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from idxc.errors import ArgumentError, IdxcError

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


def check_output(
    path: str | os.PathLike[str],
    inputs: Iterable[str | os.PathLike[str] | None] = (),
    is_own: Callable[[Path], bool] | None = None,
    error: type[IdxcError] = ArgumentError,
) -> None:
    """Refuses to replace one of `inputs`, in which the string `-` is standard input.

    For a file that the user did not name, `is_own` says whether idxc wrote what is there now.
    """
    final = Path(os.path.realpath(path))  # as `replacing` finds it
    if not os.path.exists(final):
        return
    if is_replaceable(path):
        for source in filter(None, inputs):
            if _is_same_file(source, final):
                what = "standard input" if source == "-" else f"the input {os.fspath(source)}"
                raise error(f"cannot write {os.fspath(path)}: that would replace {what}")
    if is_own is not None and not (final.is_file() and is_own(final)):
        raise error(
            f"{os.fspath(path)} is not idxc's, and would be replaced: "
            "move it, or choose another output with -o"
        )


def _is_same_file(source: str | os.PathLike[str], final: Path) -> bool:
    if source == "-" and sys.stdin is None:
        return False
    try:
        status = os.fstat(sys.stdin.fileno()) if source == "-" else os.stat(source)
        return os.path.samestat(status, final.stat())
    except (OSError, ValueError):  # the command reports an input that it cannot read
        return False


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
