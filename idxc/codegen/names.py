"""The names in generated source.

A file is printed with plain names such as `in0` and `v7`. That text is what the kernel cache sees,
so that equal kernels of different programs are built once. People get it with their program's own
names, and with the line that each part came from.
"""

from __future__ import annotations

import keyword
import re
from functools import cache

from xdsl.ir import SSAValue

from idxc.dialects.schedule import LoadOp

_LINE = re.compile(r"(?m)^ *(?://|#) from \S+\n")
_WORD = re.compile(r"(?:(?://|#) from \S+\n)|([A-Za-z_]\w*)")
_PLAIN = re.compile(r"(?<![A-Za-z0-9])(?:in|out|v)\d+(?![A-Za-z0-9])")
_LONGEST = 40
# The keywords of C and C++, the macros that compilers and system headers spell in lower case, and
# the variables that our own macros declare.
_RESERVED = """
    alignas alignof and_eq asm auto bitand bitor bool case catch char char8_t char16_t char32_t
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit
    decltype default delete do double dynamic_cast enum explicit export extern false float friend
    goto inline int long mutable namespace new noexcept not_eq nullptr operator or_eq private
    protected public register reinterpret_cast requires restrict short signed sizeof static
    static_assert static_cast struct switch template this thread_local throw true typedef typeid
    typename typeof union unsigned using virtual void volatile wchar_t xor xor_eq
    complex errno i386 linux math_errhandling stderr stdin stdout unix
    line vector
"""


@cache
def _macros_of(header: str) -> list[str]:
    return re.findall(r"#\s*define\s+(\w+)", header)


class Names(dict[SSAValue, str]):
    """Each value's plain name, for one file."""

    def __init__(self) -> None:
        self._wishes: dict[str, str] = {}

    def __missing__(self, value: SSAValue) -> str:
        return self.add(value, "v")

    def add(self, value: SSAValue, prefix: str) -> str:
        name = self[value] = f"{prefix}{len(self)}"
        wish = value.name_hint
        if not wish and isinstance(load := value.owner, LoadOp) and load.source.name_hint:
            wish = f"{load.source.name_hint}_value"
        # In lower case, and with single underscores inside, it is nobody's macro.
        if words := re.findall(r"[a-z][a-z0-9]*|(?<=_)\d+", (wish or "").lower()[:_LONGEST]):
            self._wishes[name] = "_".join(words if words[0][0].isalpha() else [prefix, *words])
        return name

    def plain(self, text: str) -> str:
        return _LINE.sub("", text)

    def readable(self, text: str, header: str = "") -> str:
        """A name that is taken, in any of the words that are made from it, gets a number."""
        words = dict.fromkeys(filter(None, _WORD.findall(text)))
        taken, renamed = (
            {*words, *keyword.kwlist, *_RESERVED.split(), *_macros_of(header)},
            dict[str, str](),
        )
        families: dict[str, list[str]] = {}
        for word in words:
            if (match := _PLAIN.search(word)) and match[0] in self._wishes:
                families.setdefault(match[0], []).append(word)
        for plain, family in families.items():
            wish, number = self._wishes[plain], 1
            while True:
                name = wish if number == 1 else f"{wish}_{number}"
                made = [_PLAIN.sub(name, word, count=1) for word in family]
                if taken.isdisjoint(made):
                    break
                number += 1
            taken.update(made)
            renamed.update(zip(family, made, strict=True))
        return _WORD.sub(lambda match: renamed.get(match[1], match[0]), text)
