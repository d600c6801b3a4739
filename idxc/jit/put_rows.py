"""Writes to some rows of a table, at a cost that follows those rows and not the table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import increment_version
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp
from xdsl.ir import SSAValue

from idxc.autodiff.links import positions_of, set_positions
from idxc.dialects.builder import Builder, build_function
from idxc.dialects.dtypes import I64
from idxc.dialects.sizes import Size
from idxc.dialects.types import tensor_type
from idxc.jit.compiled import digest_of, load_kept, load_kernels, target_for
from idxc.pipeline import FUSED, PREPARED, lower
from idxc.runtime.autograd import Run
from idxc.runtime.dtypes import dtype_for
from idxc.runtime.occupied import leaders
from idxc.targets import Target


def load_row_writer(function: FuncOp, places: Sequence[tuple[int, int]], target: Target) -> Run:
    """Each result is new rows, for the table and the ids that its place gives among the arguments.

    No axis of a table may have size 1. The caller raises the tables' versions.
    """

    def lower_writer() -> tuple[list[Run], list[int]]:
        marked, names = function.clone(), ("row_tables", "row_ids")
        for name, positions in zip(names, zip(*places, strict=True), strict=True):
            set_positions(marked, name, positions)
        module = lower(ModuleOp([marked]), target, start_after=PREPARED, stop_after=FUSED)
        left = sorted(set(range(len(places))).difference(positions_of(marked, "rows_written")))
        return [load_kernels(module, target)], left

    [compute], left = load_kept((digest_of(function), *places, target.key), lower_writer)
    if not left:
        return compute
    given, made = function.function_type.inputs.data, function.function_type.outputs.data
    kinds = [(*(given[position] for position in places[k]), made[k]) for k in left]
    copying = build_function("store", [t for own in kinds for t in own], lambda b, *a: a[2::3])
    store = load_row_writer(copying, [(3 * n, 3 * n + 1) for n in range(len(left))], target)

    def run(*arguments: Any) -> tuple[Any, ...]:
        rows = compute(*arguments)
        triples = ((arguments[places[k][0]], arguments[places[k][1]], rows[k]) for k in left)
        return store(*(value for triple in triples for value in triple))

    return run


def squeezed(table: Tensor) -> Tensor:
    """Without the axes of size 1 in its rows."""
    if 1 not in table.shape[1:]:
        return table
    return table.squeeze([axis for axis in range(1, table.dim()) if table.shape[axis] == 1])


def find_leaders(
    index: Tensor, bound: int, wrap: bool, origin: str, target: str | None
) -> tuple[Tensor, Tensor]:
    """A node's target: see `leaders`."""
    return leaders(index, bound, wrap, origin, target_for(index.device, target).name)


def put_rows(
    table: Tensor, axis: int, ids: Tensor, firsts: Tensor, rows: Tensor, target: str | None
) -> Tensor:
    """A node's target: along `axis`, `table[ids[e]] = rows[firsts[e]]`."""
    if torch.is_grad_enabled() and (table.requires_grad or rows.requires_grad):
        # Autograd would refuse a write to a leaf only after the kernel had made it.
        table.index_add_(axis, ids[:0], rows.narrow(axis, 0, 0).detach())
        written: Tensor = _PutRows.apply(table, axis, ids, firsts, rows, target)
        return written
    _put_rows(table, axis, ids, firsts, rows, target)
    increment_version(table)
    return table


def _put_rows(
    table: Tensor, axis: int, ids: Tensor, firsts: Tensor, rows: Tensor, target: str | None
) -> None:
    if rows.numel():
        table, rows = (squeezed(t.movedim(axis, 0) if axis else t) for t in (table, rows))
        put = _putting(table.dtype, table.shape[1:], target_for(table.device, target))
        put(table, ids, firsts, rows)


@cache
def _putting(dtype: torch.dtype, row: Sequence[int], target: Target) -> Run:
    def body(b: Builder, table: SSAValue, ids: SSAValue, firsts: SSAValue, rows: SSAValue) -> Any:
        return [b.gather(rows, [firsts], 0)]

    entries, element = Size.named("entries"), dtype_for(dtype)
    types = [tensor_type([Size.named("height"), *row], element), *[tensor_type([entries], I64)] * 2]
    function = build_function("put_rows", [*types, tensor_type([entries, *row], element)], body)
    return load_row_writer(function, [(0, 1)], target)


class _PutRows(Function):
    @staticmethod
    def forward(ctx: Any, table: Tensor, axis: int, ids: Tensor, firsts: Tensor, *rest: Any) -> Any:
        _put_rows(table, axis, ids, firsts, *rest)
        ctx.axis = axis
        ctx.mark_dirty(table)
        ctx.save_for_backward(ids, firsts)
        return table

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> Any:
        (ids, firsts), axis = ctx.saved_tensors, ctx.axis
        is_first = firsts == torch.arange(len(ids), device=ids.device)
        is_first = is_first.view(-1, *[1] * (g.dim() - axis - 1))
        others = g.index_fill(axis, ids, 0) if ctx.needs_input_grad[0] else None
        return others, None, None, None, g.index_select(axis, ids).where(is_first, 0), None
