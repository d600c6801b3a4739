"""Random tensors as pure functions of a key. `partition/keys.py` puts these ops in a graph.

An element's number depends on its row-major position, and so on no layout, target or schedule. Each
op also has a body in torch's ops, with the same numbers, for a region that is left to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from idxc.dialects.dtypes import I32, I64
from idxc.dialects.random_bits import BITS, random_bits
from idxc.frontend.rules.registry import RULES, Call, OpClass, Rule
from idxc.frontend.rules.terms import Term, apply, where

_LIBRARY = torch.library.Library("idxc", "FRAGMENT")


def _digits(dtype: torch.dtype) -> int:
    """A uniform number has as many random bits as its type holds, so that none rounds to 1."""
    return 1 - round(math.log2(torch.finfo(dtype).eps))


def _last_success(p: float) -> int:
    return round(p * (1 << BITS)) - 1


def _positions(call: Call) -> Term:
    position = call.full(0, (), I64)
    for axis, size in enumerate(call.shape):
        own = call.iota(call.shape, axis)
        position = position * size + own if axis else own
    return position


def _bernoulli_rule(call: Call, key: Term, size: Any, p: float, divisor: float, _: Any) -> Term:
    succeeds = apply("random", key, _positions(call)).to(I32) <= _last_success(p)
    if divisor == 1:
        return succeeds
    return where(succeeds, (call.full(1, (), call.dtype.computed) / divisor).to(call.dtype), 0)


def _uniform_rule(call: Call, key: Term, size: Any, dtype: torch.dtype) -> Term:
    digits, position = _digits(dtype), _positions(call)
    whole: Term
    if digits <= BITS:
        whole = apply("random", key, position).to(I32) & (1 << digits) - 1
    else:
        high, low = (apply("random", key, position * 2 + word) for word in (0, 1))
        whole = (high * (1 << BITS) + low) & (1 << digits) - 1
    return whole.to(call.dtype.computed) * math.ldexp(1, -digits)


def _torch_positions(key: Tensor, size: Sequence[int]) -> Tensor:
    return torch.arange(math.prod(size), device=key.device).view(size)


def _bernoulli(
    key: Tensor, size: Sequence[int], p: float, divisor: float, dtype: torch.dtype
) -> Tensor:
    succeeds: Tensor = random_bits(key, _torch_positions(key, size)) <= _last_success(p)
    return succeeds.to(dtype) if divisor == 1 else succeeds.to(dtype) / divisor


def _uniform(key: Tensor, size: Sequence[int], dtype: torch.dtype) -> Tensor:
    digits, position = _digits(dtype), _torch_positions(key, size)
    whole: Tensor
    if digits <= BITS:
        whole = random_bits(key, position)
    else:
        whole = random_bits(key, position * 2) * (1 << BITS) + random_bits(key, position * 2 + 1)
    bits: Tensor = whole & (1 << digits) - 1
    return bits.to(dtype) * math.ldexp(1, -digits)


def _define(name: str, numbers: str, body: Callable[..., Tensor], emit: Callable[..., Term]) -> Any:
    _LIBRARY.define(f"{name}(Tensor key, SymInt[] size, {numbers}ScalarType dtype) -> Tensor")
    _LIBRARY.impl(name, body, "CompositeImplicitAutograd")
    RULES.by_name[f"idxc::{name}"] = Rule(OpClass.ELEMENTWISE, emit)
    return getattr(torch.ops.idxc, name).default


# `1 / divisor` with probability `p`, and else 0.
BERNOULLI = _define("bernoulli", "float p, float divisor, ", _bernoulli, _bernoulli_rule)
UNIFORM = _define("uniform", "", _uniform, _uniform_rule)  # in [0, 1)
KEYED = BERNOULLI, UNIFORM
