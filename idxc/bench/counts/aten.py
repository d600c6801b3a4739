"""What CUDA launches for each ATen op. Most are one kernel, which moves each tensor once."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from idxc.report.cost import Cost, distinct_elements, indirect, radix_sort, row_sort, streamed
from idxc.torch_private import OpOverload, tree_leaves

aten = torch.ops.aten
_FREE = {
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "new_empty_strided",
    "resize_",
    "set_",
}
_FREE |= {
    "_unsafe_view",
    "_reshape_alias",
    "detach",
    "alias",
    "lift_fresh",
    "squeeze_",
    "unsqueeze_",
}
_FREE |= {"_sparse_coo_tensor_with_dims_and_tensors", "_coalesced_", "_indices", "_values"}
_FILLS = {"zeros", "zeros_like", "new_zeros", "ones", "ones_like", "new_ones", "arange"}
_FILLS |= {"full", "full_like", "new_full", "fill_", "zero_", "scalar_tensor"}
_GATHERS = {"index", "index_select", "gather", "embedding", "_unsafe_index"}
_SCATTERS = {"index_add", "index_copy", "index_reduce", "scatter", "scatter_add", "scatter_reduce"}
_SCATTERS |= {"index_put", "_index_put_impl", "_unsafe_index_put"}
_LAUNCHES = {"native_layer_norm_backward": 2, "cumsum": 2, "nonzero": 3, "bincount": 4}
_LAUNCHES |= {"_unique2": 4, "unique_consecutive": 7, "_coalesce": 16}
_MASK = 3  # launches that turn a mask into indices
_SORTED_GRADIENT = 16  # launches of a table's dense gradient, by sorting its ids
_FEW_IDS = 3072  # for which an embedding's gradient does not sort


def nbytes(tensor: Tensor) -> int:
    if tensor.layout != torch.strided:
        parts = (aten._indices, aten._values) if tensor.is_sparse else ()
        return sum(nbytes(part(tensor)) for part in parts)
    return distinct_elements(tensor.shape, tensor.stride()) * tensor.itemsize


def _tensors(values: Any) -> list[Tensor]:
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def cost_of(op: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> Cost:
    """Without its waits."""
    name, outputs = op.overloadpacket.__name__, _tensors(result)
    inputs = _tensors((args, {key: value for key, value in kwargs.items() if key != "out"}))
    if op.is_view or name in _FREE or op.namespace in ("prim", "profiler"):
        return Cost()
    read, written = sum(map(nbytes, inputs)), sum(map(nbytes, outputs))
    if "_foreach" in name:  # which reads two lists, and writes one
        return streamed(read * 3 // 2, 1)
    if not any(output.numel() for output in outputs) and name not in ("nonzero", "index"):
        return Cost()

    if name in _FILLS:
        return streamed(written, 1)
    if name == "copy_":
        return streamed(written + nbytes(inputs[1]), 1)
    if name in _GATHERS:
        has_mask, table = any(t.dtype == torch.bool for t in inputs[1:]), nbytes(inputs[0])
        return streamed(written + read - table, 1 + _MASK * has_mask) + indirect(table, written)
    if name.rstrip("_") in _SCATTERS:
        return _scatter(name, args, kwargs, inputs, written)
    if name in ("_embedding_bag", "_embedding_bag_forward_only"):
        table, touched = nbytes(inputs[0]), inputs[1].numel() * inputs[0].shape[1] * 4
        return streamed(written + read - table, 2) + indirect(table, touched)
    if name == "sort":
        length = inputs[0].shape[-1] if inputs[0].dim() else 1
        return row_sort(inputs[0].numel() // length, length, inputs[0].itemsize)
    if name == "sparse_mask":
        return streamed(3 * written, 4)
    if name in ("add", "add_") and [t.is_sparse for t in inputs[:2]] == [False, True]:
        return streamed(3 * nbytes(inputs[1]), 1)
    return streamed(read + written, *_launches_and_flops(name, inputs, outputs[0]))


def _scatter(
    name: str, args: Sequence[Any], kwargs: Mapping[str, Any], inputs: list[Tensor], written: int
) -> Cost:
    cost = streamed(sum(map(nbytes, inputs[1:])), 1)
    cost += indirect(written, inputs[-1].numel() * inputs[0].itemsize, writes=True)
    if not name.endswith("_"):
        cost += streamed(2 * written, 1)
    if name.startswith("scatter_reduce") and not kwargs.get("include_self", True):
        cost += Cost(launches=1)
    if "index_put" in name and any(index.dtype == torch.bool for index in inputs[1:-1]):
        cost += Cost(launches=_MASK)
    if "index_put" in name and len(args) > 3 and args[3]:  # it accumulates, by sorting
        cost += radix_sort(inputs[1].numel(), 4) + Cost(launches=4)
    return cost


def _launches_and_flops(name: str, inputs: list[Tensor], output: Tensor) -> tuple[int, int]:
    is_backward = "backward" in name
    if name == "_embedding_bag_backward":
        return 3 if output.is_sparse else _SORTED_GRADIENT, 0
    if name == "embedding_dense_backward":
        return 2 if inputs[1].numel() <= _FEW_IDS else _SORTED_GRADIENT, 0
    if name in ("mm", "addmm", "bmm", "baddbmm"):
        return 1, 2 * output.numel() * inputs[-1].shape[-2]
    if "grouped_mm" in name:
        left, right, products = inputs[0], inputs[1], 1 + is_backward
        flops = products * 2 * left.shape[-2] * left.shape[-1] * right.shape[-1]
        if left.dtype == torch.bfloat16:
            return 1, flops
        return products * (len(inputs[2]) + ("fallback" in name)), flops
    if "scaled_dot_product" in name:
        query = inputs[is_backward]
        launches, factor = (3, 10) if is_backward else (1, 4)
        return launches, factor * query.numel() * query.shape[-2]
    return _LAUNCHES.get(name, 1), 0
