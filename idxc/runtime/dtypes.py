"""Between torch's dtypes and the dialect's."""

from __future__ import annotations

import torch

from idxc.dialects.dtypes import DTYPES, DType
from idxc.errors import UnsupportedError


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.torch_name)
    return found


FROM_TORCH = {torch_dtype(dtype): dtype for dtype in DTYPES.values()}


def dtype_for(dtype: torch.dtype) -> DType:
    if dtype not in FROM_TORCH:
        raise UnsupportedError(f"tensors of {dtype} are not supported")
    return FROM_TORCH[dtype]
