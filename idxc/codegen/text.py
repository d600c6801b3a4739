"""Writing indented source text."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any


@dataclass(frozen=True)
class Source:
    """What a printer returns. `details` is JSON for its driver."""

    text: str
    details: dict[str, Any]
    header: str = ""  # what `INCLUDE` in the text stands for
    footer: str = ""  # helpers that follow the text, in which no name is changed


class Writer:
    def __init__(self, indent: str = "    ") -> None:
        self.lines: list[str] = []
        self._step = indent
        self._depth = 0

    def line(self, *texts: str) -> None:
        """Add lines at the current depth. A text may hold several."""
        for text in texts:
            for line in text.split("\n"):
                self.lines.append(self._step * self._depth + line if line else "")

    @contextmanager
    def indented(self, header: str, footer: str = "") -> Iterator[None]:
        self.line(header)
        self._depth += 1
        yield
        self._depth -= 1
        if footer:
            self.line(footer)

    @contextmanager
    def braces(self, header: str = "") -> Iterator[None]:
        with self.indented(f"{header} {{".lstrip(" "), "}"):
            yield

    def text(self) -> str:
        return "\n".join(self.lines) + "\n"


@cache
def packaged_text(package: str, name: str) -> str:
    """A header or other source file that ships beside a package's modules."""
    return files(package).joinpath(name).read_text(encoding="utf-8")
