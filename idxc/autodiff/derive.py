"""Whole functions' derivatives.

Each takes the function's arguments and then seeds, and gives its results and then derivatives.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xdsl.dialects.func import FuncOp
from xdsl.ir import Block, Operation, SSAValue

from idxc.autodiff.functions import copy_ops, live_ops, results_of
from idxc.autodiff.jvp import push_tangents
from idxc.autodiff.transpose import accumulate, pull_cotangents
from idxc.dialects.builder import Builder, build_function, erase_dead_ops
from idxc.dialects.rewiring import Rewiring
from idxc.dialects.typical import inherit_typical
from idxc.dialects.volatile import SnapshotOp, set_volatile, volatile_of


class _Copy(NamedTuple):
    """A function's ops, arguments and results inside its derivative, and that one's seeds."""

    ops: list[Operation]
    arguments: Sequence[SSAValue]
    results: Sequence[SSAValue]
    seeds: Sequence[SSAValue]
    of: Mapping[SSAValue, SSAValue]  # the copy of each value


def _extend(
    function: FuncOp,
    name: str,
    seeded: Sequence[SSAValue],
    derive: Callable[[Builder, _Copy], list[SSAValue]],
) -> FuncOp:
    count = len(function.args)

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        copies: dict[SSAValue, SSAValue] = dict(zip(function.args, arguments, strict=False))
        for old, new in copies.items():
            new.name_hint = old.name_hint
        copy_ops(b, live_ops(function, results_of(function)), copies)
        results = [copies[result] for result in results_of(function)]
        ops = list(b.point.block.ops)
        copy = _Copy(ops, arguments[:count], results, arguments[count:], copies)
        derivatives = derive(b, copy)
        _read_snapshots(ops)
        return [*results, *derivatives]

    derived = build_function(name, [value.type for value in (*function.args, *seeded)], body)
    erase_dead_ops(derived.body.block)
    return inherit_typical(derived, function)


def _read_snapshots(ops: list[Operation]) -> None:
    """An op's rule may read its own result, and must get the snapshot of that, as others do."""
    forward = set(ops)
    with Rewiring() as rewiring:
        for op in ops:
            for use in tuple(op.source.uses) if isinstance(op, SnapshotOp) else ():
                if use.operation not in forward:
                    rewiring.set_operand(use.operation, use.index, op.results[0])


def _or_zeros(b: Builder, derivative: SSAValue | None, like: SSAValue) -> SSAValue:
    return b.full_like(like, 0) if derivative is None else derivative


def jvp_function(
    function: FuncOp, name: str, inputs: Sequence[int], outputs: Sequence[int]
) -> FuncOp:
    """From tangents of the arguments at `inputs` to tangents of the results at `outputs`."""

    def derive(b: Builder, copy: _Copy) -> list[SSAValue]:
        ops, arguments, results, seeds, _ = copy
        tangents = {arguments[i]: seed for i, seed in zip(inputs, seeds, strict=True)}
        push_tangents(b, ops, tangents)
        return [_or_zeros(b, tangents.get(results[i]), results[i]) for i in outputs]

    return _extend(function, name, [function.args[i] for i in inputs], derive)


def vjp_function(
    function: FuncOp,
    name: str,
    inputs: Sequence[int],
    outputs: Sequence[int],
    inner: Sequence[SSAValue] = (),
) -> FuncOp:
    """From cotangents of the results at `outputs` to gradients of the arguments at `inputs`.

    The gradients of `inner` values follow those, and flow no further back.
    """

    def derive(b: Builder, copy: _Copy) -> list[SSAValue]:
        ops, arguments, results, seeds, copies = copy
        sources = [*(arguments[i] for i in inputs), *(copies[value] for value in inner)]
        # Tangents that no one supplies: the ops on them die once they have been transposed.
        unknowns = Block(arg_types=[source.type for source in sources]).args
        tangents: dict[SSAValue, SSAValue] = dict(zip(sources, unknowns, strict=True))
        push_tangents(b, ops, tangents)
        linear: set[SSAValue] = set(unknowns)
        linear_ops = []
        for op in list(b.point.block.ops)[len(ops) :]:
            if not linear.isdisjoint(op.operands):
                linear.update(op.results)
                linear_ops.append(op)
        cotangents: dict[SSAValue, SSAValue] = {}
        for i, seed in zip(outputs, seeds, strict=True):
            if results[i] in tangents:
                accumulate(b, cotangents, tangents[results[i]], seed)
        pull_cotangents(b, linear_ops, linear, cotangents)
        return [_or_zeros(b, cotangents.get(unknown), unknown) for unknown in unknowns]

    joint = _extend(function, name, [results_of(function)[i] for i in outputs], derive)
    return set_volatile(joint, *volatile_of(function))
