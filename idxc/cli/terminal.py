"""The command's standard streams, which may be closed, full, or unable to show a character."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

from idxc.errors import IdxcError
from idxc.files import Stream


class _StandardOutput(Stream):
    def write(self, data: Any) -> int:
        try:
            return os.write(self.fileno(), data)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise IdxcError(f"cannot write to standard output: {error.strerror}") from None


@contextmanager
def checked_output() -> Iterator[None]:
    """Within this, output that does not arrive whole is an error.

    Python's own stream drops the rest of a short write if it is unbuffered, and otherwise fails a
    second time as the process exits.
    """
    if sys.stdout is not sys.__stdout__:  # the caller is capturing it
        yield
        return
    if sys.stdout is None:  # it was closed, so every write must fail
        raw, encoding = _StandardOutput(os.open(os.devnull, os.O_RDONLY), "w"), None
    else:
        sys.stdout.flush()
        raw, encoding = _StandardOutput(os.dup(sys.stdout.fileno()), "w"), sys.stdout.encoding
    buffer = io.BufferedWriter(raw)
    stream = io.TextIOWrapper(buffer, encoding, "backslashreplace", line_buffering=True)
    with stream, redirect_stdout(stream):
        yield


def printable(text: str) -> str:
    """A module's own strings may be in it, and must not reach a terminal as control codes."""
    return "".join(c if c.isprintable() or c == "\n" else "?" for c in text)


def report(message: str) -> None:
    if sys.stderr is not None:  # or `print` would mix it into the output
        with suppress(OSError):
            print(printable(message), file=sys.stderr)
