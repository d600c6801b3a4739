"""Products of a `torch.sparse` matrix and a dense one, spelled as a gather and a scatter.

Dynamo breaks its graph at any sparse tensor. For idxc it traces these functions instead, which read
only the matrix's index and value arrays.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor

from idxc import torch_private as private

LAYOUTS = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc)


def _runs(starts: Tensor, count: int) -> Tensor:
    return torch.repeat_interleave(starts[1:] - starts[:-1], output_size=count)


def _entries(matrix: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the column and the value of each. Duplicates are allowed, since they add up."""
    if matrix.layout == torch.sparse_coo:
        indices, values = private.coo_arrays(matrix)
        return indices[0], indices[1], values
    values = matrix.values()
    if matrix.layout == torch.sparse_csr:
        return _runs(matrix.crow_indices(), len(values)), matrix.col_indices(), values
    return matrix.row_indices(), _runs(matrix.ccol_indices(), len(values)), values


def _product(matrix: Any, dense: Any, ranks: tuple[int, ...], is_mean: bool = False) -> Any:
    """None wherever torch might do anything else, such as raise, cast or give a sparse result."""
    if not (isinstance(matrix, Tensor) and isinstance(dense, Tensor)):
        return None
    if matrix.layout not in LAYOUTS or dense.layout != torch.strided or matrix.requires_grad:
        return None
    if matrix.ndim != 2 or matrix.dense_dim() or dense.ndim not in ranks:
        return None
    if dense.dtype != matrix.dtype or dense.dtype not in (torch.float32, torch.float64):
        return None
    if dense.device != matrix.device or torch.is_autocast_enabled(dense.device.type):
        return None
    if type(dense) not in (Tensor, torch.nn.Parameter) or len(dense) != matrix.size(1):
        return None
    rows, columns, values = _entries(matrix)
    terms = dense.index_select(0, columns) * (values[:, None] if dense.ndim == 2 else values)
    total = dense.new_zeros(matrix.size(0), *dense.shape[1:]).index_add(0, rows, terms)
    if is_mean:
        starts = matrix.crow_indices()
        return total / (starts[1:] - starts[:-1]).clamp(min=1)[:, None]
    return total


def _mm(*operands: Any, **others: Any) -> Any:
    return None if others or len(operands) != 2 else _product(operands[0], operands[1], (2,))


def _mv(*operands: Any, **others: Any) -> Any:
    return None if others or len(operands) != 2 else _product(operands[0], operands[1], (1,))


def _matmul(*operands: Any, **others: Any) -> Any:
    return None if others or len(operands) != 2 else _product(operands[0], operands[1], (1, 2))


def _sparse_mm(matrix: Any, dense: Any, reduce: str | None = None) -> Any:
    """Torch takes `reduce` only for CSR on a CPU."""
    if reduce is None:
        return _mm(matrix, dense)
    if reduce in ("sum", "mean") and matrix.layout == torch.sparse_csr and matrix.is_cpu:
        return _product(matrix, dense, (2,), reduce == "mean")
    return None


def _size(matrix: Tensor, dim: int | None = None) -> Any:
    return matrix.shape if dim is None else matrix.shape[dim]


def _is_tensor(matrix: Tensor) -> bool:
    return True


SPELLINGS: dict[Any, Any] = {
    **dict.fromkeys((torch.mm, "mm"), _mm),  # `torch.spmm` is equal to `torch.mm`
    **dict.fromkeys((torch.mv, "mv"), _mv),
    **dict.fromkeys((torch.matmul, operator.matmul, "matmul"), _matmul),
    torch.sparse.mm: _sparse_mm,
    torch.is_tensor: _is_tensor,
    "size": _size,
}
