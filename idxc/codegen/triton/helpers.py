"""The rest of a kernel's file: its imports, and what it calls in `library.py`."""

from __future__ import annotations

import ast
import re
from functools import cache
from typing import Any

from idxc.codegen.text import Source, packaged_text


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


def _names_in(text: str) -> set[str]:
    code = re.sub(r'""".*?"""|#[^\n]*', "", text, flags=re.DOTALL)
    return set(re.findall(r"\b[A-Za-z_]\w*", code))


def with_helpers(title: str, kernels: str, details: dict[str, Any]) -> Source:
    """A whole file: the imports, the kernels, and then all that they need of the library."""
    definitions, wanted = _definitions(), _names_in(kernels)
    for name, text in reversed(definitions.items()):  # each uses only those above it
        if name in wanted:
            wanted |= _names_in(text)
    imports = "import triton\nimport triton.language as tl"
    if "libdevice" in wanted:
        imports += "\nfrom triton.language.extra import libdevice"
    helpers = "".join(f"\n\n{text}\n" for name, text in definitions.items() if name in wanted)
    return Source(f'"""{title}"""\n\n{imports}\n\n\n{kernels.strip()}\n', details, footer=helpers)
