"""Keeps an infinite slope out of the columns of a Jacobian that do not pass through it.

A column's tangent is zero wherever its seed does not reach, and 0 * inf would make that NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from xdsl.dialects.func import FuncOp
from xdsl.ir import Operation, SSAValue

from idxc.autodiff.elementwise import constant_value
from idxc.autodiff.functions import body_of, copy_ops, results_of
from idxc.dialects.builder import Builder, build_function, erase_dead_ops
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.elementwise import ElementwiseOp
from idxc.dialects.gemm import BmmOp
from idxc.dialects.shapes import ViewOp


def with_strong_zeros(jvp: FuncOp, seeds: int = 1) -> FuncOp:
    """`jvp`, whose last arguments are its seeds."""

    def body(b: Builder, *arguments: SSAValue) -> list[SSAValue]:
        copier = _Copier(b, dict(zip(jvp.args, arguments, strict=True)), jvp.args[-seeds:])
        for op in body_of(jvp):
            copier.copy(op)
        return [copier.copies[result] for result in results_of(jvp)]

    made = build_function(jvp.sym_name.data, [argument.type for argument in jvp.args], body)
    erase_dead_ops(made.body.block)
    return made


def _function_of(op: Operation) -> str:
    return op.function if isinstance(op, ElementwiseOp) else ""


def _is_harmless(factor: SSAValue) -> bool:
    value = constant_value(factor)
    return value is not None and 0 < abs(value) < math.inf


class _Copier:
    def __init__(
        self, b: Builder, copies: dict[SSAValue, SSAValue], seeds: Sequence[SSAValue]
    ) -> None:
        self.b, self.copies = b, copies
        # For each tangent, a tensor that is zero exactly where the seed has no path to it.
        self.reach: dict[SSAValue, SSAValue] = {seed: copies[seed] for seed in seeds}
        self.poles: set[SSAValue] = set()  # values that a quotient or a power can make infinite

    def copy(self, op: Operation) -> None:
        function, self.b.location = _function_of(op), op.location
        tangents = [value for value in op.operands if value in self.reach]
        if tangents and function in ("mul", "div"):
            self.copies[op.results[0]] = self._scaled(op, tangents[0])
        else:
            copy_ops(self.b, [op], self.copies)
        if tangents:
            self.reach[op.results[0]] = self._reach(op, tangents)
        elif function or isinstance(op, ViewOp):
            is_pole = function == "pow" or (function == "div" and not _is_harmless(op.operands[1]))
            if is_pole or not self.poles.isdisjoint(op.operands):
                self.poles.add(op.results[0])

    def _scaled(self, op: Operation, tangent: SSAValue) -> SSAValue:
        f, function = self.b.apply, _function_of(op)
        [factor] = (value for value in op.operands if value is not tangent)
        t, c = self.copies[tangent], self.copies[factor]
        if _is_harmless(factor):
            return f(function, t, c)
        if function == "div" or factor in self.poles:
            # At a pole a tangent that merely comes to zero decides nothing, and stays NaN.
            return f("select", f("eq", self.reach[tangent], 0), 0, f(function, t, c))
        # Any other factor is infinite only by overflow, so every zero wins. It keeps its slope.
        product = f("mul", t, c)
        return f(
            "with_slope", f("stop_gradient", f("select", f("eq", t, 0), 0, product)), product, 1
        )

    def _reach(self, op: Operation, tangents: list[SSAValue]) -> SSAValue:
        """The same op on reaches, with every coefficient 1."""
        b, function, reaches = self.b, _function_of(op), [self.reach[t] for t in tangents]
        if function in ("mul", "div", "neg"):
            return reaches[0]
        if function == "sub":
            return b.apply("add", *reaches)
        if isinstance(op, CofactorsOp):
            return b.full_like(op.result, 1)
        operands = {value: self.copies[value] for value in op.operands}
        if isinstance(op, BmmOp):
            operands.update({factor: b.full_like(factor, 1) for factor in (op.lhs, op.rhs)})
        operands.update(zip(tangents, reaches, strict=True))
        copy_ops(b, [op], operands)
        return operands[op.results[0]]
