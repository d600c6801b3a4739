"""Writing a file so that a reader sees the old contents or the new, and never a part."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from idxc.errors import IdxcError


def _is_stream(path: str | os.PathLike[str]) -> bool:
    """A pipe or a device cannot be replaced, nor can a file that the shell has opened."""
    is_inherited = os.fspath(path).startswith(("/dev/stdout", "/dev/stderr", "/dev/fd/"))
    return is_inherited or (os.path.exists(path) and not os.path.isfile(path))


@contextmanager
def writing_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` if the block ends without an error."""
    final = Path(os.path.realpath(path))  # write through a link, and leave it a link
    staged = final.parent / f".idxc-{secrets.token_hex(8)}.tmp"
    try:
        if _is_stream(path):
            with open(path, "wb") as file:
                yield file
            return
        with open(staged, "xb") as file:
            if final.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(final.stat().st_mode))
            yield file
        os.replace(staged, final)
    except OSError as error:
        raise IdxcError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            staged.unlink()


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    with writing_atomically(path) as file:
        file.write(text.encode())
