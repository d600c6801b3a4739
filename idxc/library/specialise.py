"""What the library functions share: each is IR with dynamic sizes, compiled once per signature."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from xdsl.dialects.func import FuncOp

from idxc.dialects.dtypes import DTYPES, DType
from idxc.errors import ArgumentError
from idxc.jit.compiled import CompiledModule
from idxc.runtime.dtypes import FROM_TORCH

Signature = TypeVar("Signature", bound=Hashable)
Widths = TypeVar("Widths", bound=Hashable)

# After this many different widths, a signature gets one kernel that reads its width at run time.
MAX_SPECIALISATIONS = 8


class Specialisations(Generic[Signature, Widths]):
    """The modules of `build(signature, widths)`. Widths of None are read at run time."""

    def __init__(self, build: Callable[[Signature, Widths | None], FuncOp]) -> None:
        self._build = build
        self._modules: dict[tuple[Signature, Widths | None], CompiledModule] = {}
        self._counts = Counter[Signature]()

    def get(self, signature: Signature, widths: Widths | None) -> CompiledModule:
        module = self._modules.get((signature, widths))
        if module is not None:
            return module
        if widths is not None and self._counts[signature] >= MAX_SPECIALISATIONS:
            return self.get(signature, None)
        module = CompiledModule(self._build(signature, widths))
        self._counts[signature] += widths is not None
        return self._modules.setdefault((signature, widths), module)


def element_type(label: str, dtype: torch.dtype, is_index: bool = False) -> DType:
    found = FROM_TORCH.get(dtype)
    if found is None or (is_index and not found.is_integer):
        known = [d.torch_name for d in DTYPES.values() if d.is_integer or not is_index]
        raise ArgumentError(f"{label} has dtype {dtype}, but must be one of {', '.join(known)}")
    return found


def require_tensor(label: str, value: Any) -> None:
    if not isinstance(value, torch.Tensor):
        raise ArgumentError(f"{label} must be a tensor, but is {type(value).__name__}")
