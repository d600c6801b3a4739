"""The line of the user's program that an op came from."""

from __future__ import annotations

from functools import lru_cache

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, StringAttr, UnknownLoc

NOWHERE: LocationAttr = UnknownLoc()


@lru_cache(maxsize=4096)
def location(file: str, line: int) -> LocationAttr:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(0))


def line_of(place: LocationAttr) -> str:
    """Such as "model.py:12", or nothing if it is not known."""
    return f"{place.filename.data}:{place.line.data}" if isinstance(place, FileLineColLoc) else ""
