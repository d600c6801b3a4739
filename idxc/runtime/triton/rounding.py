"""The order in which a compiled kernel combines floats, read from Triton's GPU dialect.

Triton lays a block out over threads as it likes, and a sum's order follows that layout.
"""

from __future__ import annotations

import json
import re

_ALIAS = re.compile(r"^(#\w+) = (#ttg\..*)$", re.MULTILINE)
_COMBINING = re.compile(r'\b(?:tt\.reduce|tt\.scan|tt\.dot\w*|ttng\.\w*(?:dot|mma)\w*)[" ]')
_REDUCE = re.compile(r'"tt\.reduce"\([^\n]*?axis = (\d+).*?\}\) : \((.*?)\) -> ', re.DOTALL)
_DOT = re.compile(r"= (?:tt\.dot|ttng\.warp_group_dot) .*")
_TENSOR = re.compile(r"tensor<((?:\d+x)+)(\w+), (.*)>")
# What says only which thread has which element of a product. An instruction's depth stays.
_PLACING = r"(?:warpsPerCTA|tilesPerWarp) = \[.*?\]|instrShape = \[\d+, \d+"


def order_of(ttgir: str) -> list[object] | None:
    """Equal for kernels that combine alike. None if it holds something that is not understood."""
    aliases = dict(_ALIAS.findall(ttgir))
    found = [_reduction(int(axis), types, aliases) for axis, types in _REDUCE.findall(ttgir)]
    found += [_product(line, aliases) for line in _DOT.findall(ttgir)]
    others = _COMBINING.findall(ttgir.replace("warp_group_dot_wait", ""))
    if None in found or len(found) != len(others):
        return None
    return [each for each in found if each]


def _reduction(axis: int, types: str, aliases: dict[str, str]) -> object:
    """How the axis is shared among a thread's registers, a warp's threads, and the warps."""
    tensors = [_TENSOR.fullmatch(text) for text in re.split(r", (?=tensor<)", types)]
    if not all(tensors) or tensors[0] is None:
        return None
    if all(tensor and tensor[2].startswith("i") for tensor in tensors):
        return ()  # integers give the same in any order
    length, encoding = int(tensors[0][1].split("x")[axis]), tensors[0][3]
    while sliced := re.fullmatch(r"#ttg\.slice<\{dim = (\d+), parent = (.*)\}>", encoding):
        axis, encoding = axis + (axis >= int(sliced[1])), sliced[2]
    encoding = aliases.get(encoding, encoding)
    if not encoding.startswith("#ttg.blocked<"):
        return None
    fields, shares = dict(re.findall(r"(\w+) = (\[[\d, ]*\])", encoding)), []
    for name in ("sizePerThread", "threadsPerWarp", "warpsPerCTA"):
        if name not in fields:
            return None
        shares.append(min(json.loads(fields[name])[axis], length))  # the rest hold copies
        length //= shares[-1]
    return (*shares, length)


def _product(line: str, aliases: dict[str, str]) -> object:
    """The instruction that multiplies, and how many of its terms a thread holds."""
    result = re.search(r"-> tensor<\w+, (#\w+)>", line)
    if result is None or result[1] not in aliases:
        return None
    encoding = aliases[result[1]]
    if encoding.startswith("#ttg.blocked<"):
        return "one multiply-add after another"
    return re.sub(_PLACING, "", encoding), re.findall(r"kWidth = \d+|inputPrecision = \w+", line)
