"""Gradients of tables as rows and their ids, which no tensor of the table's size holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, SSAValue

from idxc.autodiff.derive import vjp_function
from idxc.autodiff.functions import body_of, copy_ops, live_ops, results_of
from idxc.dialects.builder import Builder, build_function, returned
from idxc.dialects.dtypes import I64
from idxc.dialects.indexing import OCCUPIED
from idxc.dialects.lookup import SparseLookupOp, lookups_in
from idxc.dialects.sizes import Size, product, total
from idxc.dialects.types import PlanType, dtype_of, shape_of
from idxc.dialects.typical import inherit_typical


@dataclass(frozen=True)
class SparseJoint:
    """Its gradients are followed by the rows of each lookup's gradient, by each lookup's ids, and
    by each one's height. The gradient of a table is then only that of its other uses.

    A padding entry's id is the height, so that it sorts last.
    """

    function: FuncOp
    tables: tuple[int, ...]  # for each lookup, the argument that it reads


def table_of(op: SparseLookupOp) -> int:
    table = op.given
    assert isinstance(table, BlockArgument)
    return table.index


def sparse_vjp(
    function: FuncOp, name: str, inputs: Sequence[int], outputs: Sequence[int]
) -> SparseJoint:
    live = set(live_ops(function, results_of(function)))
    lookups = [op for op in lookups_in(function) if op in live and table_of(op) in inputs]
    joint = vjp_function(function, name, inputs, outputs, [op.result for op in lookups])
    end = returned(joint)
    b, copies = Builder.before(end), [op for op in lookups_in(joint) if table_of(op) in inputs]
    heights = [b.size(shape_of(op.table)[0]) for op in copies]
    end.operands = [*end.operands, *(_ids_of(b, op) for op in copies), *heights]
    joint.update_function_type()
    return SparseJoint(joint, tuple(map(table_of, lookups)))


def _ids_of(b: Builder, op: SparseLookupOp) -> SSAValue:
    ids = b.cast(op.ids, I64)
    if op.padding >= 0:
        ids = b.apply("select", b.apply("eq", ids, op.padding), shape_of(op.table)[0], ids)
    return b.reshape(ids, [product(shape_of(ids))])


def summed_by_id(
    function: FuncOp, kept: Sequence[SSAValue], tables: Sequence[Sequence[SSAValue]]
) -> FuncOp:
    """It also takes an occupied plan for each table, whose lookups' rows are given. After `kept`,
    it gives each table's sum for each distinct id.
    """
    counts = [total(product(shape_of(rows)[:-1]) for rows in lookups) for lookups in tables]
    plans = [PlanType((n, Size.named(f"{OCCUPIED}{k}"))) for k, n in enumerate(counts)]

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        copies: dict[SSAValue, SSAValue] = dict(zip(function.args, arguments, strict=False))
        for old, new in copies.items():
            new.name_hint = old.name_hint
        copy_ops(b, body_of(function), copies)
        results = [copies[value] for value in kept]
        for lookups, plan, kind in zip(tables, arguments[len(function.args) :], plans, strict=True):
            width = shape_of(lookups[0])[-1]
            pieces = [b.reshape(copies[v], [product(shape_of(v)[:-1]), width]) for v in lookups]
            zeros = b.constant(0, [kind.segments, width], dtype_of(lookups[0]))
            results.append(b.segment_reduce("add", zeros, plan, b.concat(pieces, 0), 0))
        return results

    types = [*function.function_type.inputs, *plans]
    return inherit_typical(build_function(function.sym_name.data, types, body), function)
