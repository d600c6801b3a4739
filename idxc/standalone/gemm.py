"""A GEMM's layout before its sizes are known, by the rules that torch's runtime follows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

from idxc.dialects.sizes import Dim, names_in, substitute
from idxc.program.artifact import Kernel
from idxc.runtime.cpu.gemm import numbers_of, oriented
from idxc.runtime.gemm_layout import Signature

_TYPICAL = 4096  # a size that is given at run time is taken to count rows


class _Estimate(int):
    """Sorts as a typical value does, but equals only what it equals for all sizes."""

    dim: Dim

    def __new__(cls, dim: Dim) -> Self:
        made = super().__new__(cls, str(substitute(dim, dict.fromkeys(names_in(dim), _TYPICAL))))
        made.dim = dim
        return made

    def __eq__(self, other: object) -> bool:
        return self.dim == _dim_of(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __mul__(self, other: Any) -> Any:
        return _Estimate(self.dim * _dim_of(other)) if isinstance(other, int) else NotImplemented

    def __add__(self, other: Any) -> Any:
        return _Estimate(self.dim + _dim_of(other)) if isinstance(other, int) else NotImplemented

    __rmul__, __radd__ = __mul__, __add__


def _dim_of(number: Any) -> Dim:
    dim: Dim = number.dim if isinstance(number, _Estimate) else number
    return dim


def symbolic_layout(kernel: Kernel, numbers: Sequence[Dim]) -> tuple[list[Dim], tuple[int, ...]]:
    """What `idxc_gemm` takes for a launch's numbers, and the order of its tensors."""
    layout = oriented(Signature(kernel).layout([*map(_Estimate, numbers)]))
    return [*map(_dim_of, numbers_of(layout))], layout.places
