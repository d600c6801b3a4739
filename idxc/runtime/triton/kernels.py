"""What a variant is on any device, whether it is compiled or interpreted."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from idxc.runtime.gpu.kernels import DeviceKernel, T
from idxc.runtime.triton.variants import Variant, triton_version


class TritonKernel(DeviceKernel):
    def __init__(self, variant: Variant, device: torch.device) -> None:
        super().__init__(variant.function, device)
        self.variant = variant
        self.is_passed = [parameter.type != "constexpr" for parameter in variant.parameters]

    @property
    def identity(self) -> str:
        return repr((triton_version(), self.variant))

    def passed(self, words: Sequence[T]) -> Sequence[T]:
        """The constants at the end of the parameters need no words."""
        return list(compress(words, self.is_passed))

    def arguments(self, words: Sequence[int]) -> list[Any]:
        """One for each parameter, from those that were passed."""
        given, pairs = iter(words), zip(self.variant.parameters, self.is_passed, strict=True)
        return [next(given) if is_passed else parameter.value for parameter, is_passed in pairs]
