"""The head of a kernel's file: its imports, and what it calls in `library.py`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cache

from idxc.codegen.text import packaged_text


@cache
def _definitions() -> dict[str, str]:
    text = packaged_text("idxc.codegen.triton", "library.py")
    lines, found = text.splitlines(), {}
    for statement in ast.parse(text).body:
        match statement:
            case ast.FunctionDef(name=name, decorator_list=[first, *_]):
                start = first.lineno - 1
            case ast.Assign(targets=[ast.Name(id=name)]):
                start = statement.lineno - 1
            case _:
                continue
        while lines[start - 1].startswith("#"):
            start -= 1
        found[name] = "\n".join(lines[start : statement.end_lineno])
    return found


def names_in(text: str) -> set[str]:
    code = re.sub(r'""".*?"""|#[^\n]*', "", text, flags=re.DOTALL)
    return set(re.findall(r"\b[A-Za-z_]\w*", code))


def helper_source(names: Iterable[str]) -> str:
    """Source that defines those of `names` that the library has, and all that they need."""
    definitions, wanted = _definitions(), set(names)
    for name, text in reversed(definitions.items()):  # each uses only those above it
        if name in wanted:
            wanted |= names_in(text)
    imports = "import triton\nimport triton.language as tl"
    if "libdevice" in wanted:
        imports += "\nfrom triton.language.extra import libdevice"
    return "\n\n\n".join([imports, *(t for n, t in definitions.items() if n in wanted)]) + "\n"
