"""Grouped products, as a mixture of experts runs them. `index-gemm` makes each one GEMM.

Group g has the rows from `ends[g - 1]` to `ends[g]`. Rows past the last end belong to no group.
"""

from __future__ import annotations

import torch

from idxc.dialects.dtypes import BF16, I64, DType
from idxc.errors import UnsupportedError
from idxc.frontend.rules.indexing import check_index_type
from idxc.frontend.rules.products import matmul
from idxc.frontend.rules.registry import RULES, Call, OpClass, Rule, check, rule
from idxc.frontend.rules.segments import segment_ids
from idxc.frontend.rules.selection import Selection
from idxc.frontend.rules.terms import Term, apply, concat, where
from idxc.runtime.cpu.gemm import has_matrix_unit


def _groups(call: Call, ends: Term, rows: Term) -> tuple[Term, Term]:
    """Each row's group, and a column that says whether it has one. The last takes the others."""
    groups, count = ends.shape[0], rows.shape[0]
    if groups == 0:
        raise UnsupportedError("it has no groups")
    ends = apply("minimum", check_index_type(ends).to(I64), count)
    pieces = [call.full(0, [1], I64), ends.slice(0, 0, groups - 1), call.full(count, [1], I64)]
    is_used = call.iota([count], 0) < ends.at(0, groups - 1)
    return segment_ids(call, concat(pieces, 0), count), is_used.unsqueeze(1)


def _rows_by_group(call: Call, rows: Term, weights: Term, ends: Term) -> Term:
    check(ends.shape == weights.shape[:1], "there must be an offset for each matrix")
    ids, is_used = _groups(call, ends, rows)
    matrices = Selection.along(weights.shape, 0, ids, call.origin).gather(weights)
    return where(is_used, matmul(where(is_used, rows, 0).unsqueeze(1), matrices).at(1, 0), 0)


def _sums_by_group(call: Call, lhs: Term, rhs: Term, ends: Term) -> Term:
    ids, is_used = _groups(call, ends, rhs)
    columns, rows = (where(is_used, factor, 0) for factor in (lhs.moved(0, 1), rhs))
    products = matmul(columns.unsqueeze(2), rows.unsqueeze(1))
    return Selection.along(call.shape, 0, ids, call.origin).scatter("add", call.full(0), products)


def _is_tuned_in_torch(device: torch.device, dtype: DType) -> bool:
    """On other GPUs and types, torch copies the offsets to the host and loops over the groups."""
    if device.type != "cuda":
        return has_matrix_unit(dtype)
    is_nvidia = torch.version.hip is None
    return is_nvidia and dtype == BF16 and torch.cuda.get_device_properties(device).major in (9, 10)


@rule("_grouped_mm", OpClass.BATCHED_GEMM)
def grouped_mm(
    call: Call, lhs: Term, rhs: Term, ends: Term | None, bias: Term | None, _: object
) -> Term:
    if bias is not None or call.dtype != lhs.dtype:
        raise UnsupportedError("it has a bias, or a result of another type")
    if _is_tuned_in_torch(call.fakes[0].device, lhs.dtype):
        raise UnsupportedError("torch has a kernel that is tuned for this device's matrix unit")
    if ends is None:
        return matmul(lhs, rhs)
    if rhs.rank == 3:
        return _rows_by_group(call, lhs, rhs, ends)
    if lhs.rank == 3:
        return _rows_by_group(call, rhs.moved(0, 1), lhs.moved(1, 2), ends).moved(0, 1)
    return _sums_by_group(call, lhs, rhs, ends)


# What transformers calls under `torch.compile` for any type but bf16: a loop over the experts.
RULES.by_name["transformers::grouped_mm_fallback"] = Rule(OpClass.BATCHED_GEMM, _rows_by_group)
