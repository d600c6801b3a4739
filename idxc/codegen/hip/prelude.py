"""The header of every `.hip` file, which makes it build with hiprtc, hipcc, NVRTC and nvcc."""

from __future__ import annotations

from functools import cache

from idxc.codegen.c_family import scalars_header
from idxc.codegen.text import packaged_text


def header(name: str) -> str:
    return packaged_text("idxc.codegen.hip", f"{name}.h")


@cache
def prelude(*more: str) -> str:
    """What every kernel needs, and then the headers named in `more`."""
    return "\n".join([header("platform"), scalars_header(), *map(header, ("device", *more))])
