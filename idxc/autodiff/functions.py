"""Copying functions, cutting parts out of them, and asking what their results depend on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from operator import or_

from xdsl.dialects.func import FuncOp
from xdsl.ir import Attribute, Operation, OpResult, SSAValue
from xdsl.rewriter import Rewriter

from idxc.dialects.builder import Builder, build_function, returned
from idxc.dialects.data_sizes import BindSizeOp, binds_in
from idxc.dialects.kernels import inputs_of
from idxc.dialects.shapes import RequireOp
from idxc.dialects.sizes import Dim, Size, names_in
from idxc.dialects.types import DimsAttr, PlanType, SizeType, dtype_of, is_tensor, shape_of
from idxc.dialects.typical import inherit_typical


def is_float(value: SSAValue) -> bool:
    return is_tensor(value) and dtype_of(value).is_float


def float_positions(values: Iterable[SSAValue]) -> tuple[int, ...]:
    return tuple(position for position, value in enumerate(values) if is_float(value))


def results_of(function: FuncOp) -> tuple[SSAValue, ...]:
    return tuple(returned(function).operands)


def body_of(function: FuncOp) -> list[Operation]:
    return list(function.body.block.ops)[:-1]


def copy_ops(b: Builder, ops: Iterable[Operation], copies: dict[SSAValue, SSAValue]) -> None:
    """Insert a copy of each op, and add its results to `copies`."""
    for op in ops:
        Rewriter.insert_op(op.clone(copies), b.point)


def ancestors(
    outputs: Iterable[SSAValue], is_given: Callable[[SSAValue], bool] = lambda value: False
) -> tuple[set[Operation], set[SSAValue]]:
    """The ops that compute `outputs`, and the arguments and given values that they start from."""
    ops: set[Operation] = set()
    sources: set[SSAValue] = set()
    pending = list(outputs)
    while pending:
        value = pending.pop()
        if not isinstance(value, OpResult) or is_given(value):
            sources.add(value)
        elif value.op not in ops:
            ops.add(value.op)
            pending += inputs_of(value.op)
    return ops, sources


def counts_in(function: FuncOp) -> list[SSAValue]:
    """The values that sizes are bound from. Any op may need them, without using them."""
    return [op.count for op in binds_in(function.body.block)]


def needed_ops(
    function: FuncOp,
    outputs: Iterable[SSAValue],
    is_given: Callable[[SSAValue], bool] = lambda value: False,
    keeps_tests: bool = False,
) -> list[Operation]:
    """In order, the ops that compute `outputs`, and those that bind sizes from data."""
    needed, _ = ancestors([*outputs, *counts_in(function)], is_given)
    kept = BindSizeOp | RequireOp if keeps_tests else BindSizeOp
    return [op for op in body_of(function) if op in needed or isinstance(op, kept)]


def live_ops(function: FuncOp, outputs: Iterable[SSAValue]) -> list[Operation]:
    """The same, with the function's run-time tests of sizes."""
    return needed_ops(function, outputs, keeps_tests=True)


def dims_of(kind: Attribute) -> tuple[Dim, ...]:
    return kind.data if isinstance(kind, SizeType | PlanType) else shape_of(kind)


def unbound_names(
    arguments: Iterable[SSAValue], ops: Iterable[Operation], others: Iterable[SSAValue] = ()
) -> list[str]:
    """The size names that all these use, less those that an argument or one of the ops binds."""
    dims = [dim for argument in arguments for dim in dims_of(argument.type)]
    bound = {dim.name for dim in dims if isinstance(dim, Size)}
    dims += [dim for value in others for dim in dims_of(value.type)]
    for op in (inner for outer in ops for inner in outer.walk()):
        if isinstance(op, BindSizeOp):
            bound.add(str(op.size))
        dims += [dim for kind in op.result_types for dim in dims_of(kind)]
        dims += [dim for a in op.properties.values() if isinstance(a, DimsAttr) for dim in a.data]
    return [name for name in names_in(*dict.fromkeys(dims)) if name not in bound]


def size_type(name: str) -> SizeType:
    return SizeType((Size.named(name),))


def extract(
    name: str,
    arguments: Sequence[SSAValue | Attribute],
    ops: Iterable[Operation],
    results: Sequence[SSAValue | SizeType],
) -> FuncOp:
    """A function of copies of `ops`. A bare type is an unused argument, or a size to return."""

    def body(b: Builder, *new: SSAValue) -> list[SSAValue]:
        copies = {
            old: v for old, v in zip(arguments, new, strict=True) if isinstance(old, SSAValue)
        }
        for old, value in copies.items():
            value.name_hint = old.name_hint
        copy_ops(b, ops, copies)
        return [copies[r] if isinstance(r, SSAValue) else b.size(r.dim) for r in results]

    made = build_function(name, [a.type if isinstance(a, SSAValue) else a for a in arguments], body)
    source = next((value for value in (*arguments, *results) if isinstance(value, SSAValue)), None)
    return made if source is None else inherit_typical(made, source)


def restrict(
    function: FuncOp, arguments: Sequence[SSAValue | Attribute], results: Sequence[SSAValue]
) -> FuncOp:
    """The part of `function` that computes `results`, with no run-time test of sizes."""
    return extract(function.sym_name.data, arguments, needed_ops(function, results), results)


def influences(function: FuncOp, through_masks: bool = False) -> tuple[frozenset[int], ...]:
    """For each result, the arguments from which a gradient's path leads to it.

    As in torch, such a path may carry only zeros (through `floor`), and ends at `stop_gradient`.
    It ends at an integer or a boolean too, unless `through_masks`.
    """
    # As bits, since a set for each of many values that many arguments reach would be quadratic.
    found: dict[SSAValue, int] = {a: 1 << a.index for a in function.args if is_float(a)}
    for op in body_of(function):
        if op.name not in ("idx.stop_gradient", "idx.no_tie"):
            sources = reduce(or_, (found.get(value, 0) for value in inputs_of(op)), 0)
            found.update((r, sources) for r in op.results if through_masks or is_float(r))

    @cache
    def positions(bits: int) -> frozenset[int]:
        return frozenset(one.start() for one in re.finditer("1", f"{bits:b}"[::-1]))

    return tuple(positions(found.get(r, 0) if is_float(r) else 0) for r in results_of(function))
