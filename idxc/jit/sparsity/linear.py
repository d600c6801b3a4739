"""The linear ops of a JVP, with the indices that one call gives them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray
from xdsl.dialects.func import FuncOp
from xdsl.ir import BlockArgument, Operation, SSAValue

from idxc.autodiff.derive import jvp_function
from idxc.autodiff.functions import ancestors, body_of, is_float, live_ops, results_of
from idxc.dialects.builder import Builder
from idxc.dialects.gemm import BmmOp
from idxc.dialects.indexing import IndexedOp
from idxc.dialects.kernels import inputs_of
from idxc.dialects.types import shape_of
from idxc.reference.elements import check_index
from idxc.reference.frame import Frame
from idxc.reference.interpreter import evaluate

Integers: TypeAlias = NDArray[Any]
MIN_LONG = 64


class Linear:
    """`arguments` are the interpreter's. The first is x, of which only the shape is read."""

    def __init__(self, function: FuncOp, output: int, arguments: Sequence[Any]) -> None:
        self.jvp = jvp_function(function, f"{function.sym_name.data}_sparse", [0], [output])
        self.frame = Frame(self.jvp, [*arguments, arguments[0]])
        self.seed: SSAValue = self.jvp.args[-1]
        self.read: set[int] = set()  # the arguments that decide the pattern
        self.spelled = [k for k, op in enumerate(body_of(self.jvp)) if self._is_long_product(op)]
        for op in [*map(body_of(self.jvp).__getitem__, self.spelled)]:
            if isinstance(op, BmmOp) and not self._from([self.seed]).isdisjoint(op.operands):
                _spell_out(op)
        self.result = results_of(self.jvp)[-1]
        self.tangents, self.moving = self._from([self.seed]), self._from(self.jvp.args[:1])
        self.valued = self._from([*filter(is_float, self.jvp.args)])
        live = live_ops(self.jvp, [self.result])
        self.ops = [op for op in live if not self.tangents.isdisjoint(op.results)]

    def _from(self, sources: Sequence[SSAValue]) -> set[SSAValue]:
        found = set(sources)
        for op in body_of(self.jvp):
            if not found.isdisjoint(inputs_of(op)):
                found.update(op.results)
        return found

    def shape(self, value: SSAValue) -> tuple[int, ...]:
        return self.frame.shape(shape_of(value))

    def is_long(self, extent: int) -> bool:
        """Whether a sum or a broadcast of this length spans the problem, and not one element."""
        return extent > MIN_LONG and 4 * extent**2 >= math.prod(self.shape(self.seed))

    def _is_long_product(self, op: Operation) -> bool:
        if not isinstance(op, BmmOp) or op.plan is not None or op.bias is not None:
            return False
        extents = dict(zip(op.letters[0], self.shape(op.lhs), strict=True))
        return self.is_long(math.prod(n for x, n in extents.items() if x not in op.letters[2]))

    def _computed(self, value: SSAValue) -> Integers:
        needed, sources = ancestors([value])
        self.read.update(source.index for source in sources if isinstance(source, BlockArgument))
        with np.errstate(all="ignore"):
            for op in body_of(self.jvp) if value not in self.frame.values else ():
                if op in needed and op.results[0] not in self.frame.values:
                    self.frame.values[op.results[0]] = evaluate(op, self.frame)
        return np.asarray(self.frame.values[value])

    def mask(self, value: SSAValue) -> Integers | None:
        """Where it is not zero, if only indices and constants decide that."""
        return None if value in self.valued else self._computed(value) != 0

    def indices(self, op: IndexedOp) -> list[Integers | None]:
        """Checked and wrapped. One that depends on x is None, since it could be anything."""
        bounds = self.shape(op.operands[0])[op.axis :]
        return [
            None
            if index in self.moving
            else check_index(self._computed(index), n, op.wrap, op.label)
            for index, n in zip(op.indices, bounds, strict=False)
        ]

    def flat_index(self, op: IndexedOp) -> Integers | None:
        """For each entry, its place among the indexed axes taken together."""
        flat, bounds = np.zeros(self.shape(op.indices[0]), np.int64), self.shape(op.operands[0])
        for index, bound in zip(self.indices(op), bounds[op.axis :], strict=False):
            if index is None:
                return None
            flat = flat * bound + index
        return flat

    def moved(self, op: Operation, labels: Mapping[SSAValue, Integers]) -> Integers:
        """What a view, a concatenation or a gather by known indices makes of these labels."""
        if isinstance(op, IndexedOp):
            self.indices(op)
        values = self.frame.values
        given = {v: np.broadcast_to(own, self.shape(v)) for v, own in labels.items()}
        self.frame.values = values | given
        try:
            return np.asarray(evaluate(op, self.frame))
        finally:
            self.frame.values = values


def _spell_out(op: BmmOp) -> None:
    """As products and their sum, which can then be left to the last part."""
    b, (lhs, rhs, result) = Builder.before(op), op.letters
    letters = [*dict.fromkeys(result + lhs + rhs)]
    sizes = dict(zip(lhs + rhs, shape_of(op.lhs) + shape_of(op.rhs), strict=True))

    def spread(value: SSAValue, own: str) -> SSAValue:
        ordered = b.permute(value, [own.index(x) for x in letters if x in own])
        lacking = [axis for axis, x in enumerate(letters) if x not in own]
        return b.broadcast(
            b.cast(ordered, op.dtype.computed), [*map(sizes.__getitem__, letters)], lacking
        )

    terms = b.apply("mul", spread(op.lhs, lhs), spread(op.rhs, rhs))
    total = b.reduce("add", terms, range(len(result), len(letters)))
    op.result.replace_all_uses_with(b.cast(total, op.dtype))
