"""Turns torch's symbolic numbers into the dialect's."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce
from operator import and_, or_
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false

from idxc.dialects.builder import Builder
from idxc.dialects.dtypes import BOOL, F64, I64
from idxc.dialects.sizes import Dim, Shape, Size, product, total
from idxc.dialects.types import tensor_type
from idxc.errors import UnsupportedError
from idxc.frontend.rules.terms import Operand, Term, apply
from idxc.torch_private import PythonPrinter, first_symbol, tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

_FOLDS = {
    "Add": "add",
    "Mul": "mul",
    "Max": "maximum",
    "Min": "minimum",
    "FloorDiv": "floordiv",
    "Mod": "rem",
    "PythonMod": "rem",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "FloatPow": "pow",
    "Pow": "pow",
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


def python_source(expr: sympy.Basic, spell: Callable[[sympy.Symbol], str]) -> str:
    """A Python expression, which may use `math` and `torch`."""
    printer = PythonPrinter()
    printer._print_Symbol = spell
    return str(printer.doprint(expr))


def symbols_held(value: Any) -> dict[sympy.Symbol, str]:
    """The symbols that a number is, or that a tensor's layout has, and how to read each from it."""
    numbers = [(value, "")]
    if isinstance(value, torch.Tensor):
        numbers = [(size, f".shape[{axis}]") for axis, size in enumerate(value.shape)]
        if value.layout is torch.strided and not value.is_nested:
            numbers += [(step, f".stride({axis})") for axis, step in enumerate(value.stride())]
    return {
        symbol: access
        for number, access in reversed(numbers)
        if isinstance(number, SYMBOLIC)
        for symbol in (number.node.expr, first_symbol(number))
        if symbol.is_Symbol
    }


class Symbols:
    """Names sizes in order of appearance, so that equal graphs give equal text.

    What is no polynomial, such as `max(1, n)`, gets a name of its own, which the caller computes.
    A float, or an integer that may be negative, is an argument of rank 0.
    """

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.names: dict[sympy.Expr, str] = {}
        # Numbers that `item()` read from a tensor. One is bound only if it is used as a size.
        self.items: dict[sympy.Symbol, Term] = {}
        self.origins: dict[sympy.Symbol, str] = {}
        self.can_bind = False  # or else torch reads the sizes from data, and passes them
        self.bound: dict[Dim, str] = {}  # each with the op that gave it
        self.numbers: dict[sympy.Expr, Term] = {}
        self.shape_env: Any = None

    def dim(self, value: int | torch.SymInt) -> Dim:
        if isinstance(value, int):
            return value
        self.shape_env = value.node.shape_env
        # Broadcasting may have relied on a compound size, such as n // 2, being 1.
        if value.node.hint == 1 and guard_or_false(value == 1):
            return 1
        if self._is_of_sizes(value):
            return self.polynomial(value.node.expr)
        if guard_or_false(value >= 0):
            return self.name(value.node.expr)
        if value.node.hint is None:
            raise UnsupportedError("the sign of a position depends on data")
        return int(value)

    def _is_of_sizes(self, value: Any) -> bool:
        ranges, symbols = value.node.shape_env.var_to_range, value.node.expr.free_symbols
        return all(s in self.items or (s.is_integer and ranges[s].lower >= 0) for s in symbols)

    def name(self, expr: sympy.Expr) -> Size:
        """From now on the expression is a name, whatever it is made of."""
        return Size.named(self.names.setdefault(expr, f"N{len(self.names)}"))

    def is_from_data(self, values: Any) -> bool:
        """Whether any of these numbers is one that the function itself has to read."""
        numbers = [leaf for leaf in tree_leaves(values) if isinstance(leaf, SYMBOLIC)]
        return self.can_bind and bool(free_unbacked_symbols(numbers))

    def is_bound(self, symbol: sympy.Expr) -> bool:
        return symbol in self.names and Size.named(self.names[symbol]) in self.bound

    def require_binding(self) -> None:
        if not self.can_bind:
            raise UnsupportedError("the size of its result depends on data")

    def bind(self, count: Term, size: Dim | None, origin: str) -> Dim:
        """Gives a size, or a new one, the value of `count`. One that has a value is tested."""
        is_name = isinstance(size, Size) and size.name
        name = size if isinstance(size, Size) and is_name else self.name(sympy.Dummy())
        self.builder.bind_size(count.to(I64).dense(), name, origin)
        self.bound.setdefault(name, origin)
        for margin in () if size is None or is_name else (name - size, size - name):
            self.builder.require(margin, f"{origin}: the data must give the size {size}")
        return name if size is None else size

    def shape(self, tensor: torch.Tensor) -> Shape:
        return tuple(map(self.dim, tensor.shape))

    def polynomial(self, expr: sympy.Expr) -> Dim:
        if expr.is_Integer:
            return int(expr)
        if expr in self.names:
            return Size.named(self.names[expr])
        if expr in self.items:
            return self.bind(self.items[expr], self.name(expr), self.origins[expr])
        kind = type(expr).__name__
        if all(part.is_integer for part in expr.args):
            if kind in ("Add", "Mul"):
                return (total if kind == "Add" else product)(map(self.polynomial, expr.args))
            if kind in ("Pow", "PowByNatural") and expr.args[1].is_Integer and expr.args[1] > 0:
                return product([self.polynomial(expr.args[0])] * int(expr.args[1]))
            if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
                a, b = map(self.polynomial, expr.args)
                return a // b if kind.endswith("Div") else a - b * (a // b)
        if self.can_bind and not expr.is_Symbol and free_unbacked_symbols(expr):
            return self.bind(self._evaluate(expr), self.name(expr), f"the size {expr}")
        return self.name(expr)

    def operand(self, value: Any, is_position: bool) -> Operand:
        """A symbolic number: a size where it is one, and otherwise a term of rank 0."""
        expr = value.node.expr
        if expr in self.items:
            return self.items[expr]
        is_size = isinstance(value, torch.SymInt) and (is_position or self._is_of_sizes(value))
        if is_size and not expr.free_symbols & self.items.keys():
            return self.dim(value)
        if expr.is_number:
            return float(expr)
        if isinstance(value, torch.SymBool):
            return Term.full(self.builder, bool(value), (), BOOL)
        is_known = expr.free_symbols & self.items.keys() or self._is_of_sizes(value)
        return self._evaluate(expr) if is_known else self._argument(expr)

    def integer(self, value: int | torch.SymInt) -> Term:
        return self._evaluate(sympy.Integer(value) if isinstance(value, int) else value.node.expr)

    def truth(self, fact: Any) -> Term:
        """Of a statement about sizes, and numbers that were read from tensors."""
        if isinstance(fact, sympy.Rel):
            sides = [self._evaluate(side) for side in fact.args]
            dtype = I64 if all(side.dtype == I64 for side in sides) else F64
            return apply(_RELATIONS[fact.rel_op], *(side.to(dtype) for side in sides))
        if isinstance(fact, sympy.Not):
            return ~self.truth(fact.args[0])
        if not isinstance(fact, sympy.And | sympy.Or):
            raise UnsupportedError(f"a module cannot test that {fact}")
        combine = and_ if isinstance(fact, sympy.And) else or_
        return reduce(combine, map(self.truth, fact.args))

    def _argument(self, expr: sympy.Expr) -> Term:
        if expr not in self.numbers:
            block, kind = self.builder.point.block, tensor_type([], I64 if expr.is_integer else F64)
            self.numbers[expr] = Term.of(self.builder, block.insert_arg(kind, len(block.args)))
        return self.numbers[expr]

    def _evaluate(self, expr: sympy.Expr) -> Term:
        dtype, kind = I64 if expr.is_integer else F64, type(expr).__name__
        if expr in self.items:
            return self.items[expr].to(dtype)
        is_read = not expr.free_symbols.isdisjoint(self.items)
        are_sizes = all(s.is_positive or self.is_bound(s) for s in expr.free_symbols)
        is_polynomial = not (self.can_bind and kind in ("Max", "Min"))
        if expr.is_integer and not is_read and are_sizes and is_polynomial:
            return Term.full(self.builder, self.polynomial(expr), (), I64)
        if expr.is_Symbol:
            return self._argument(expr)
        if expr.is_number:
            return Term.full(self.builder, float(expr), (), F64)
        parts = [self._evaluate(part).to(dtype) for part in expr.args]
        if kind in _FOLDS:
            return reduce(lambda a, b: apply(_FOLDS[kind], a, b), parts)
        if kind in ("ToFloat", "TruncToInt"):
            return parts[0]
        function = kind.removeprefix("OpaqueUnaryFn_")
        if function in ("sqrt", "exp", "log", "sin", "cos", "tanh"):
            return apply(function, parts[0])
        raise UnsupportedError(f"the number {expr} cannot be computed in a kernel")
