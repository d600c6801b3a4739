"""What a BLAS may be given, and how it is called: through torch, on views that torch won't copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from idxc.runtime.gemm_layout import BIAS, A, Axis, B, C, Layout, Role, extent
from idxc.torch_private import reinterpret

_LARGEST = 2**31 - 1  # a BLAS counts in 32 bits


class Matrix(NamedTuple):
    rows: int
    columns: int
    is_transposed: bool  # whether its columns are contiguous, and not its rows
    leading: int

    @property
    def strides(self) -> tuple[int, int]:
        return (1, self.leading) if self.is_transposed else (self.leading, 1)


@dataclass(frozen=True)
class BlasCall:
    """One strided batched GEMM for each point of `loops`."""

    matrices: tuple[Matrix, ...]
    batch: Axis
    loops: Role
    bias: tuple[int, int] | None  # its strides along the rows and the columns

    @property
    def adds_vector(self) -> bool:
        """Whether the bias is one that a BLAS adds as it stores. Torch copies any other first."""
        return self.batch.size == 1 and self.bias == (0, 1)

    @property
    def work(self) -> int:
        """The multiply-adds for one matrix."""
        return self.matrices[A].rows * self.matrices[A].columns * self.matrices[B].columns

    @property
    def count(self) -> int:
        return extent(self.loops)


def blas_call(layout: Layout) -> BlasCall | None:
    """The one place that decides whether a BLAS computes `layout` correctly, and with which flags.

    Each matrix needs one axis of stride 1, and a leading dimension that covers that axis. A legal
    leading dimension alone is not enough: the BLAS would assume the unit stride, and be silently
    wrong. `Signature.layout` has already refused results that overlap.
    """
    if layout.paired or any(len(role) > 1 for role in (layout.m, layout.n, layout.k)):
        return None
    m, n, k = layout.m[0], layout.n[0], layout.k[0]
    *loops, batch = sorted(layout.batch, key=lambda axis: axis.size)
    matrices = []
    for tensor, rows, columns in ((A, m, k), (B, k, n), (C, m, n)):
        for is_transposed, outer, inner in ((False, rows, columns), (True, columns, rows)):
            leading = outer.strides[tensor] if outer.size > 1 else inner.size
            is_contiguous = inner.size == 1 or inner.strides[tensor] == 1
            if is_contiguous and 0 < inner.size <= leading <= _LARGEST:
                matrices.append(Matrix(rows.size, columns.size, is_transposed, leading))
                break
        else:
            return None
    if not all(0 < axis.size <= _LARGEST for axis in (batch, m, n, k)):
        return None
    bias = (m.strides[BIAS], n.strides[BIAS]) if layout.has_bias else None
    return BlasCall(tuple(matrices), batch, tuple(loops), bias)


class BlasView(NamedTuple):
    tensor: int  # its place among the launch's
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def blas_products(
    layout: Layout, call: BlasCall
) -> tuple[Callable[..., Tensor], list[list[BlasView]]]:
    """Torch's function, and for each of its calls the views of any bias, A, B and `out`."""
    is_batched = call.batch.size > 1

    def view(role: int, at: tuple[int, ...]) -> BlasView:
        matrix, pairs = call.matrices[min(role, C)], zip(at, call.loops, strict=True)
        strides = call.bias if call.bias and role == BIAS else matrix.strides
        first = 2 if role == BIAS and call.adds_vector else 0 if is_batched else 1
        return BlasView(
            layout.places[role],
            layout.offsets[role] + sum(i * axis.strides[role] for i, axis in pairs),
            (call.batch.size, matrix.rows, matrix.columns)[first:],
            (call.batch.strides[role], *strides)[first:],
        )

    points = itertools.product(*(range(axis.size) for axis in call.loops))
    roles = (BIAS, A, B, C) if layout.has_bias else (A, B, C)
    views = [[view(role, at) for role in roles] for at in points]
    if layout.has_bias:
        return torch.baddbmm if is_batched else torch.addmm, views
    return torch.bmm if is_batched else torch.mm, views


def blas_runner(layout: Layout, call: BlasCall) -> Callable[..., None]:
    """A function of the launch's tensors."""
    multiply, products = blas_products(layout, call)

    def run(*tensors: Tensor) -> None:
        for views in products:
            *operands, result = [
                reinterpret(tensors[tensor], shape, strides, offset)
                for tensor, offset, shape, strides in views
            ]
            multiply(*operands, out=result)

    return run
