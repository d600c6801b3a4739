"""What a BLAS may be given, and how it is called: through torch, on views that torch won't copy."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from idxc.runtime.gemm_layout import A, Axis, B, C, Layout, Role, extent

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
    return BlasCall(tuple(matrices), batch, tuple(loops))


def blas_runner(layout: Layout, call: BlasCall) -> Callable[[Tensor, Tensor, Tensor], None]:
    """A function of the op's left operand, right operand and result."""
    is_batched = call.batch.size > 1
    multiply = torch.bmm if is_batched else torch.mm
    views = [
        (
            (call.batch.size,) * is_batched + (matrix.rows, matrix.columns),
            (stride,) * is_batched + matrix.strides,
        )
        for matrix, stride in zip(call.matrices, call.batch.strides, strict=True)
    ]
    starts = [
        [
            offset + sum(i * axis.strides[tensor] for i, axis in zip(at, call.loops, strict=True))
            for tensor, offset in enumerate(layout.offsets)
        ]
        for at in itertools.product(*(range(axis.size) for axis in call.loops))
    ]

    def run(*tensors: Tensor) -> None:
        if layout.is_swapped:
            tensors = tensors[B], tensors[A], tensors[C]
        for offsets in starts:
            a, b, c = (
                tensor.detach().as_strided(*view, tensor.storage_offset() + offset)
                for tensor, view, offset in zip(tensors, views, offsets, strict=True)
            )
            multiply(a, b, out=c)

    return run
