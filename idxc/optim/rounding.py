"""Stochastic rounding, with which a half table keeps its small updates on average."""

from __future__ import annotations

import hashlib

from idxc.dialects.dtypes import BF16, F16, F32, I32, I64, DType
from idxc.frontend.rules.terms import Term, apply, where

# The gap above 1, and the smallest gap of all.
_GAPS = {F16: (2.0**-10, 2.0**-24), BF16: (2.0**-7, 2.0**-133)}
_RANDOM_BITS = 24


def key_of(seed: int, step: int) -> int:
    """It has 52 bits, so that an f64 holds it."""
    digest = hashlib.blake2b(f"{seed} {step}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 12


def _shifted(x: Term, bits: int) -> Term:
    return apply("floordiv", x, 1 << bits) & (1 << 32 - bits) - 1


def _mixed(x: Term) -> Term:
    """The finaliser of MurmurHash3, on i32."""
    x = apply("xor", x, _shifted(x, 16)) * 0x85EBCA6B
    x = apply("xor", x, _shifted(x, 13)) * 0xC2B2AE35
    return apply("xor", x, _shifted(x, 16))


def uniform(key: Term, rows: Term, columns: Term) -> Term:
    """In [0, 1). It depends only on the key and the position, and so on no target or schedule."""
    key, state = key.to(I64), rows.filled(0, I32)
    for word in (key, apply("floordiv", key, 1 << 32), rows, apply("floordiv", rows, 1 << 32)):
        state = _mixed(state + word.to(I32))
    bits = _mixed(state + columns.to(I32) * 0x9E3779B1)
    return _shifted(bits, 32 - _RANDOM_BITS).to(F32) * 2.0**-_RANDOM_BITS


def rounded(x: Term, dtype: DType, chance: Term) -> Term:
    """One of the two neighbours of an f32, each the more likely the nearer it is."""
    near, (gap, least) = x.to(dtype).to(F32), _GAPS[dtype]
    error = x - near
    # Between a half and one and a half of the true gap, so that it rounds to the other neighbour.
    stride = apply("maximum", apply("abs", near) * (0.625 * gap), least)
    far = (near + where(error < 0, -stride, stride)).to(dtype).to(F32)
    return where(apply("abs", error) > chance * apply("abs", far - near), far, near).to(dtype)
