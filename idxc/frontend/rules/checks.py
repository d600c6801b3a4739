"""Tests of a tensor's values, which a kernel makes as it does those of an index."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from idxc.dialects.dtypes import I64
from idxc.errors import failed_check
from idxc.frontend.rules.registry import Call, OpClass, rule
from idxc.frontend.rules.terms import Term

_LIBRARY = torch.library.Library("idxc", "FRAGMENT")
_LIBRARY.define("zero_unless(Tensor is_bad, str kind, str complaint) -> Tensor")
ZERO_UNLESS = torch.ops.idxc.zero_unless.default


def zero_unless(is_bad: Term, message: str) -> Term:
    """Zeros, or an error where they are read. `message` starts with a prefix from `errors.py`."""
    return replace(is_bad, core=is_bad.builder.check_index(is_bad.to(I64).core, 1, False, message))


@rule("idxc::zero_unless", OpClass.ELEMENTWISE)
def _in_kernel(call: Call, is_bad: Term, kind: str, complaint: str) -> Term:
    _, at, line = call.origin.partition(" at ")
    return zero_unless(is_bad, f"{kind}{complaint}{at}{line}")


def _zeros(is_bad: Tensor, kind: str, complaint: str) -> Tensor:
    return torch.zeros_like(is_bad, dtype=torch.int64)


def _in_torch(is_bad: Tensor, kind: str, complaint: str) -> Tensor:
    if is_bad.any():
        raise failed_check(kind + complaint, 1, 1)
    return _zeros(is_bad, kind, complaint)


_LIBRARY.impl("zero_unless", _in_torch, "CompositeExplicitAutograd")
torch.library.register_fake("idxc::zero_unless", _zeros, lib=_LIBRARY)
