"""The generator behind `idx.random`: a hash of a key and a position, with no state.

It is two rounds of a 32-bit mixer (Wellons's lowbias32), each keyed. Philox would take several
times as long on a CPU, whose vectors cannot multiply to 64 bits at full width. `codegen/scalars.h`
and Triton's `library.py` compute the same bits.
"""

from __future__ import annotations

from typing import Any

BITS = 31  # of a result, which an i32 therefore holds
_WORD = (1 << 32) - 1


def _times(word: Any, factor: int) -> Any:
    """Modulo 2^32. With the factor taken as signed, no product overflows an i64."""
    return word * (factor - (factor >> 31 << 32)) & _WORD


def _mixed(word: Any) -> Any:
    word = _times(word ^ word >> 16, 0x7FEB352D)
    word = _times(word ^ word >> 15, 0x846CA68B)
    return word ^ word >> 16


def random_bits(key: Any, position: Any) -> Any:
    """On integers, or on NumPy's or torch's arrays of int64."""
    low = key & _WORD
    # The low word enters twice, or keys that differ by one would give one stream, shifted.
    second = (key >> 32) + _times(low, 0x9E3779B1)
    word = _mixed((position & _WORD) + low & _WORD)
    return _mixed((word ^ position >> 32) + second & _WORD) >> 32 - BITS
