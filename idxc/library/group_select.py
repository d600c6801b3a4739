"""Selects rows from many tables at once, after FBGEMM's `group_index_select_dim0`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.dialects.builder import Builder, build_function
from idxc.dialects.sizes import Size
from idxc.dialects.types import tensor_type
from idxc.errors import ArgumentError
from idxc.library.specialise import Specialisations, element_type, require_tensor
from idxc.runtime.autograd import IN_GRAPH, in_graph, is_traced, is_transformed, outside_dynamo

# For each table, its dtype and rank, and then its index's.
_Signature: TypeAlias = tuple[tuple[torch.dtype, int, torch.dtype, int], ...]
_Widths: TypeAlias = tuple[tuple[int, ...], ...]


def group_index_select(inputs: Sequence[Tensor], indices: Sequence[Tensor]) -> list[Tensor]:
    """`inputs[k][indices[k]]` for each k, in one launch; the gradient is one launch too.

    The tables may differ in height, width and dtype, and the indices in shape and integer type.
    As in `index_select`, a negative index is an error.
    """
    if is_dynamo_compiling():
        if is_transformed() or not inputs:
            return list(outside_dynamo(group_index_select, inputs, indices))
        return list(in_graph(_KEY, inputs, indices))
    if len(inputs) != len(indices):
        counts = f"{len(inputs)} inputs and {len(indices)} indices"
        raise ArgumentError(f"group_index_select needs an index for each input, but got {counts}")
    if len(inputs) == 0:
        return []
    try:
        pairs = zip(inputs, indices, strict=True)
        signature = tuple([(x.dtype, x.dim(), i.dtype, i.dim()) for x, i in pairs])
    except AttributeError:
        for name, values in (("inputs", inputs), ("indices", indices)):
            for number, value in enumerate(values):
                require_tensor(f"group_index_select: {name}[{number}]", value)
        raise
    widths = None if is_traced() else tuple([tuple(x.shape)[1:] for x in inputs])
    return list(_MODULES.get(signature, widths).call(*inputs, *indices))


def _build(signature: _Signature, widths: _Widths | None) -> FuncOp:
    tables, indices = [], []
    for k, (dtype, rank, index_dtype, index_rank) in enumerate(signature):
        if rank == 0:
            raise ArgumentError(f"group_index_select: inputs[{k}] is a scalar, and has no rows")
        row = widths[k] if widths else [Size.named(f"width{k}_{a}") for a in range(1, rank)]
        entries = [Size.named(f"entries{k}_{axis}") for axis in range(index_rank)]
        values = element_type(f"group_index_select: inputs[{k}]", dtype)
        numbers = element_type(f"group_index_select: indices[{k}]", index_dtype, is_index=True)
        tables.append(tensor_type([Size.named(f"rows{k}"), *row], values))
        indices.append(tensor_type(entries, numbers))

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        return [
            b.gather(table, [arguments[len(tables) + k]], 0, origin=f"group_index_select[{k}]")
            for k, table in enumerate(arguments[: len(tables)])
        ]

    return build_function("group_index_select", [*tables, *indices], body)


_MODULES = Specialisations(_build)
_KEY = id(group_index_select)
IN_GRAPH[_KEY] = group_index_select
