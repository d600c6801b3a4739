"""Sparse tensors with one row for each distinct id."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, build_function
from idxc.dialects.sizes import Size
from idxc.dialects.types import SizeType, dtype_of, tensor_type
from idxc.jit.compiled import CompiledModule
from idxc.runtime.dtypes import dtype_for
from idxc.runtime.occupied import occupied, segments_of
from idxc.targets import Target


def sparse_rows(rows: Tensor, values: Tensor, height: int, is_padded: bool = False) -> Tensor:
    """`rows` increase. If they are padded, a last one that equals `height` is left out."""
    if is_padded and len(rows) and int(rows[-1]) == height:
        rows, values = rows[:-1], values[:-1]
    shape = (height, *values.shape[1:])
    return torch.sparse_coo_tensor(
        rows[None], values, shape, device=values.device, is_coalesced=True, check_invariants=False
    )


def merge_duplicates(
    ids: Tensor, values: Tensor, bound: int, origin: str, target: Target
) -> tuple[Tensor, Tensor]:
    """The distinct ids, and the sum of the values of each, reproducibly and differentiably."""
    [(rows, plan)] = occupied(target.name, [ids], [bound], origin)
    return rows, sum_by_segment(values, segments_of(target.name, plan), len(rows), target)


def sum_by_segment(values: Tensor, segments: Tensor, count: int, target: Target) -> Tensor:
    module = _summing(values.dtype, tuple(values.shape[1:]), segments.dtype, target.name)
    sums: Tensor = module(values, segments, count)
    return sums


@cache
def _summing(
    dtype: torch.dtype, row: tuple[int, ...], index: torch.dtype, target: str
) -> CompiledModule:
    entries, count = Size.named("entries"), Size.named("rows")

    def body(b: Builder, values: SSAValue, segments: SSAValue, _: SSAValue) -> list[SSAValue]:
        zeros = b.constant(0, [count, *row], dtype_of(values))
        return [b.scatter("add", zeros, [segments], values, 0)]

    types = [
        tensor_type([entries, *row], dtype_for(dtype)),
        tensor_type([entries], dtype_for(index)),
    ]
    function = build_function("merge_duplicates", [*types, SizeType((count,))], body)
    return CompiledModule(function, target=target, atomics=False)
