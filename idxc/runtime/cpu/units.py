"""Builds several C kernels as one translation unit.

Starting the compiler, and the header that kernels share, take a third of a small kernel's build.
The library is then kept under each kernel's own key, so any other program finds it too.
"""

from __future__ import annotations

import ctypes
import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from idxc.errors import ToolchainError
from idxc.program.artifact import Kernel
from idxc.runtime.cpu import toolchain

MAX_KERNELS = 6  # in a unit: more save little, and leave cores idle at the end
_OWN_NAME = re.compile(r"\b(?=kernel\d|KERNEL\d)")


@dataclass(frozen=True, eq=False)
class Variant:
    """A kernel, with the macros that fit it to some strides."""

    kernel: Kernel
    defines: tuple[str, ...]

    @cached_property
    def symbol(self) -> str:
        """Of its `idx_launch`, which differs from that of any other in its library."""
        digest = hashlib.sha256(" ".join((self.kernel.code, *self.defines)).encode())
        return f"idx_launch_{digest.hexdigest()[:16]}"

    @property
    def interleaves(self) -> bool:
        return bool(self.kernel.details.get("has_chains"))

    @property
    def flags(self) -> tuple[str, ...]:
        return toolchain.library_flags(self._all_defines, self.interleaves)

    @property
    def _all_defines(self) -> tuple[str, ...]:
        return *self.defines, f"idx_launch={self.symbol}"

    def load(self) -> ctypes.CDLL:
        return toolchain.load_library(self.kernel.code, self._all_defines, self.interleaves)

    def text(self, prefix: str) -> str:
        """What follows the header, with names of its own."""
        macros = [f"#define {define.replace('=', ' ')}" for define in self._all_defines]
        body = self.kernel.code.replace(self.kernel.header, "", 1)
        return _OWN_NAME.sub(prefix, "\n".join([*macros, body, "#undef idx_launch"]))


def units_of(variants: Iterable[Variant], workers: int) -> list[list[Variant]]:
    """The longest first. What is built already, or cannot share, is a unit by itself."""
    alike = defaultdict[object, list[Variant]](list)
    for variant in sorted(variants, key=lambda variant: -_length([variant])):
        kernel = variant.kernel
        shares = kernel.kind == "fused" and kernel.header
        is_alone = not shares or toolchain.is_built(kernel.code, variant.flags)
        alike[variant if is_alone else (kernel.header, variant.interleaves)].append(variant)
    share = _length(v for own in alike.values() for v in own) / (2 * workers)
    units: list[list[Variant]] = []
    for own in alike.values():
        units.append([own[0]])
        for variant in own[1:]:
            if len(units[-1]) == MAX_KERNELS or _length([*units[-1], variant]) > share:
                units.append([])
            units[-1].append(variant)
    return sorted(units, key=_length, reverse=True)


def _length(unit: Iterable[Variant]) -> int:
    return sum(len(variant.kernel.source) for variant in unit)


def load_unit(unit: Sequence[Variant]) -> None:
    if len(unit) > 1:
        texts = (variant.text(f"of{number}_") for number, variant in enumerate(unit))
        source = "\n".join([unit[0].kernel.header, *texts])
        keys = [(variant.kernel.code, variant.flags) for variant in unit]
        with suppress(ToolchainError):  # The kernel at fault then reports it.
            toolchain.build_for_all(source, toolchain.usual_flags(unit[0].interleaves), keys)
    for variant in unit:
        variant.load()
