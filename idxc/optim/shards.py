"""Where a rank's part of a DTensor lies. Nothing here imports `torch.distributed`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from idxc.torch_private import coo_arrays

_FOREIGN = "_idxc_has_foreign_rows"


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def rows_per_rank(table: Any) -> int:
    """As `Shard(0)` cuts a table, so the last ranks may have fewer, or none."""
    return max(-(-len(table) // int(table.device_mesh.size())), 1)


def first_row(table: Any) -> int:
    """It is 0 for a tensor that is not cut by rows alone."""
    if not is_sharded(table) or [place.is_shard(0) for place in table.placements] != [True]:
        return 0
    return int(table.device_mesh.get_local_rank()) * rows_per_rank(table)


def allow_foreign_rows(table: Tensor) -> None:
    """Its gradient may hold another rank's row, to show that it has overflowed."""
    vars(table)[_FOREIGN] = True


def local_gradient(parameter: Tensor, gradient: Tensor) -> Tensor:
    """A sharded table's sparse gradient counts its rows from the start of the whole table."""
    if not (gradient.is_sparse and is_sharded(parameter)):
        return local(gradient)
    indices, values = coo_arrays(gradient)
    ids, shape = indices - first_row(parameter), local(parameter).shape
    if vars(parameter).get(_FOREIGN):  # Only then, since this waits for a GPU.
        is_kept = ((ids[0] >= 0) & (ids[0] < shape[0])) | ~values.isnan().all(1)
        ids, values = ids[:, is_kept], values[is_kept]
        vars(parameter)[_FOREIGN] = len(values) < len(is_kept)
    return torch.sparse_coo_tensor(ids, values, shape, device=ids.device, check_invariants=False)
