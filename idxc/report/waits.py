"""Which of torch's ops make the host wait for a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from idxc.torch_private import OpOverload, tree_leaves

# The host needs their result, or its size.
_READ = {"_local_scalar_dense", "nonzero", "bincount", "_coalesce", "_unique2"}
_READ |= {"unique_consecutive", "masked_select"}


def is_wait(op: OpOverload, arguments: Sequence[Any]) -> bool:
    name = op.overloadpacket.__name__
    if name in _READ:
        return True
    if name in ("index", "_unsafe_index") or "index_put" in name:
        indices = [index for index in tree_leaves(arguments[1]) if isinstance(index, Tensor)]
        return any(index.dtype == torch.bool for index in indices)
    # Torch has a grouped GEMM only for bf16. For other types the host loops over the offsets.
    return "grouped_mm" in name and arguments[0].dtype != torch.bfloat16
