"""The line of the user's program that an op came from."""

from __future__ import annotations

import re
from functools import lru_cache

from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, StringAttr, UnknownLoc
from xdsl.ir import SSAValue

NOWHERE: LocationAttr = UnknownLoc()


@lru_cache(maxsize=4096)
def location(file: str, line: int) -> LocationAttr:
    return FileLineColLoc(StringAttr(file), IntAttr(line), IntAttr(0))


def line_of(place: LocationAttr) -> str:
    """Such as "model.py:12", or nothing if it is not known."""
    return f"{place.filename.data}:{place.line.data}" if isinstance(place, FileLineColLoc) else ""


def set_name(value: SSAValue, name: str | None) -> None:
    """xDSL drops a trailing `_1` whenever a name is copied, and raises once nothing is left."""
    is_usable = name and value.is_valid_name(name) and not re.fullmatch(r"(_\d+)+", name)
    value.name_hint = name if is_usable else None
