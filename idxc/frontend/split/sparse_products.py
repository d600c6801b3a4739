"""Products of a `torch.sparse` matrix and a dense one, spelled as a gather and a scatter.

Dynamo breaks its graph at any sparse tensor. For idxc it traces these functions instead, which read
only the matrix's index and value arrays. A matrix that the model makes is never built, unless it
has some other use.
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


def _entries(matrix: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The row, the column and the value of each. Duplicates are allowed, since they add up."""
    if matrix.made_from is not None:
        layout, _, arrays, _ = matrix.made_from
    elif _is_learned(matrix):
        layout, arrays = matrix.layout, matrix.learned_arrays
    elif (layout := matrix.layout) == torch.sparse_csr:
        arrays = matrix.crow_indices(), matrix.col_indices(), matrix.values()
    elif layout == torch.sparse_csc:
        arrays = matrix.ccol_indices(), matrix.row_indices(), matrix.values()
    else:
        arrays = private.coo_arrays(matrix)
    if layout == torch.sparse_coo:
        return arrays[0][0], arrays[0][1], arrays[1]
    runs = _runs(arrays[0], len(arrays[2]))
    return (
        (runs, arrays[1], arrays[2]) if layout == torch.sparse_csr else (arrays[1], runs, arrays[2])
    )


def _is_learned(matrix: Any) -> bool:
    return bool(matrix.requires_grad and torch.is_grad_enabled())


def _product(matrix: Any, dense: Any, ranks: tuple[int, ...], reduce: str | None = None) -> Any:
    """None wherever torch might do anything else, such as raise, cast or give a sparse result.

    Only `sparse.mm`, which has a `reduce`, gives the matrix a gradient that is sparse too.
    """
    if not (isinstance(matrix, Tensor) and isinstance(dense, Tensor)):
        return None
    if matrix.layout not in LAYOUTS or dense.layout != torch.strided:
        return None
    is_given = matrix.made_from is None  # type: ignore[attr-defined]
    if is_given and _is_learned(matrix) and (not reduce or matrix.layout == torch.sparse_csc):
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
    if reduce == "mean":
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
    is_csr = matrix.layout == torch.sparse_csr and matrix.is_cpu
    if reduce is None or (reduce in ("sum", "mean") and is_csr):
        return _product(matrix, dense, (2,), reduce or "sum")
    return None


def _made(layout: torch.layout, arrays: Any, size: Any, options: dict[str, Any]) -> Any:
    """A description of the matrix, unless torch would convert, check or refuse its arrays."""
    if not all(type(array) in (Tensor, torch.nn.Parameter) for array in arrays):
        return None
    *indices, values = arrays
    usual = {"dtype": values.dtype, "device": values.device, "requires_grad": False}
    usual |= {"check_invariants": False}
    if any(given is not None and given != usual.get(name) for name, given in options.items()):
        return None
    if not isinstance(size, tuple | list) or len(size) != 2 or values.ndim != 1:
        return None
    count = len(values)
    shapes = [(2, count)] if layout == torch.sparse_coo else [(size[0] + 1,), (count,)]
    for index, shape in zip(indices, shapes, strict=True):
        if index.shape != shape or index.dtype != torch.int64 or index.device != values.device:
            return None
    return layout, (size[0], size[1]), arrays, ()


def _coo(indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
    return _made(torch.sparse_coo, (indices, values), size, options)


def _csr(crow_indices: Any, col_indices: Any, values: Any, size: Any = None, **options: Any) -> Any:
    return _made(torch.sparse_csr, (crow_indices, col_indices, values), size, options)


def _converted(method: str, matrix: Any) -> Any:
    """It stands for the same matrix, and no longer shares its arrays."""
    if matrix.made_from is None or matrix.layout != torch.sparse_coo:
        return None
    layout, size, arrays, methods = matrix.made_from
    return layout, size, (arrays[0].clone(), arrays[1].clone()), (*methods, method)


def _coalesced(matrix: Any) -> Any:
    return _converted("coalesce", matrix)


def _as_csr(matrix: Any) -> Any:
    return _converted("to_sparse_csr", matrix)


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
# These give a description of a matrix: its layout, size and arrays, and the methods since called.
MAKERS: dict[Any, Any] = {
    torch.sparse_coo_tensor: _coo,
    torch.sparse_csr_tensor: _csr,
    "coalesce": _coalesced,
    "to_sparse_csr": _as_csr,
}
