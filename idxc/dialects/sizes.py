"""Sizes that are known only at run time: polynomials in named extents, such as `B*L + 1`.

A `Dim` is an `int` or a `Size`. Arithmetic keeps one normal form and returns an `int` whenever the
result is constant, so `==` proves two extents equal.
"""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"
_Monomial: TypeAlias = "tuple[str | _Quotient, ...]"

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
MAX_TEXT = 2000
MAX_TERMS = 512
_QUOTIENT = "(({})//({}))"


@dataclass(frozen=True)
class _Quotient:
    """A floored division that does not come out even."""

    dividend: Dim
    divisor: Dim

    def __str__(self) -> str:
        return _render_factor(self, str, _QUOTIENT)


@dataclass(frozen=True, repr=False)
class Size:
    terms: tuple[tuple[_Monomial, int], ...]

    @staticmethod
    def named(name: str) -> Size:
        if not NAME.fullmatch(name):
            raise ValueError(f"{name!r} is not a valid name for a size")
        return Size((((name,), 1),))

    @property
    def name(self) -> str | None:
        """The name, if this size is nothing more."""
        match self.terms:
            case (((str(name),), 1),):
                return name
        return None

    def __add__(self, other: Dim) -> Dim:
        return _normalise([*self.terms, *_terms(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _normalise((a + b, j * k) for a, j in self.terms for b, k in _terms(other))

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floor_divide(other, self)

    def __repr__(self) -> str:
        return render(self, str)


def _terms(dim: Dim) -> tuple[tuple[_Monomial, int], ...]:
    if isinstance(dim, Size):
        return dim.terms
    return (((), dim),) if dim else ()


def _normalise(terms: Iterable[tuple[_Monomial, int]]) -> Dim:
    total: dict[_Monomial, int] = {}
    for factors, coefficient in terms:
        monomial = tuple(sorted(factors, key=str))
        total[monomial] = total.get(monomial, 0) + coefficient
    kept = [(monomial, k) for monomial, k in total.items() if k]
    if len(kept) > MAX_TERMS:
        raise ValueError(f"a size has more than {MAX_TERMS} terms")
    if not any(monomial for monomial, _ in kept):
        return total.get((), 0)
    return Size(tuple(sorted(kept, key=lambda term: (-len(term[0]), [str(f) for f in term[0]]))))


def exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    """`dividend / divisor`, if that is whole for every value of the names."""
    if divisor == 0:
        return None
    leading, scale = _terms(divisor)[0]
    quotient: Dim = 0
    while dividend != 0:
        monomial, coefficient = _terms(dividend)[0]
        rest = list(monomial)
        for factor in leading:
            if factor not in rest:
                return None
            rest.remove(factor)
        if coefficient % scale:
            return None
        term = _normalise([(tuple(rest), coefficient // scale)])
        quotient, dividend = quotient + term, dividend - term * divisor
    return quotient


def _floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    if divisor == 0:
        raise ValueError("a size is divided by zero")
    exact = exact_quotient(dividend, divisor)
    return Size((((_Quotient(dividend, divisor),), 1),)) if exact is None else exact


def product(dims: Iterable[Dim]) -> Dim:
    result: Dim = 1
    for dim in dims:
        result = result * dim
    return result


def total(dims: Iterable[Dim]) -> Dim:
    return _normalise(term for dim in dims for term in _terms(dim))


def dense_strides(shape: Shape) -> Shape:
    """The strides of a contiguous, row-major tensor."""
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def is_never_negative(dim: Dim) -> bool:
    """Whether this is provably at least zero, given that every name is."""
    return all(
        k >= 0
        and all(
            isinstance(f, str) or (is_never_negative(f.dividend) and is_never_negative(f.divisor))
            for f in monomial
        )
        for monomial, k in _terms(dim)
    )


def names_in(*dims: Dim) -> list[str]:
    """The names that these sizes mention, each once, in order of appearance."""
    found: list[str] = []
    for dim in dims:
        for monomial, _ in _terms(dim):
            for f in monomial:
                found += [f] if isinstance(f, str) else names_in(f.dividend, f.divisor)
    return list(dict.fromkeys(found))


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """Replace the names that `values` holds. With all of them given, the result is an int."""
    if isinstance(dim, int):
        return dim

    def value_of(factor: str | _Quotient) -> Dim:
        if isinstance(factor, str):
            return values[factor] if factor in values else Size.named(factor)
        divisor = substitute(factor.divisor, values)
        return 0 if divisor == 0 else substitute(factor.dividend, values) // divisor

    return total(k * product(map(value_of, monomial)) for monomial, k in dim.terms)


def _render_factor(factor: str | _Quotient, spell: Callable[[str], str], quotient: str) -> str:
    if isinstance(factor, str):
        return spell(factor)
    return quotient.format(*(render(d, spell, quotient) for d in (factor.dividend, factor.divisor)))


def render(dim: Dim, spell: Callable[[str], str], quotient: str = _QUOTIENT) -> str:
    """A Python expression for `dim`, with each name written as `spell` says."""
    text = ""
    for monomial, k in _terms(dim):
        factors = [_render_factor(factor, spell, quotient) for factor in monomial]
        if abs(k) != 1 or not factors:
            factors.insert(0, str(abs(k)))
        text += ("-" if k < 0 else "+" if text else "") + "*".join(factors)
    return text or "0"


_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def parse_size(text: str) -> Dim:
    """Read what `str(size)` writes. Raises ValueError on anything else."""
    if NAME.fullmatch(text):
        return Size.named(text)
    complaint = f"{text[:60]!r} is not a size: write names and integers with + - * and //"

    def read(node: ast.expr) -> Dim:
        match node:
            case ast.Constant(value=int(value)) if not isinstance(value, bool):
                return value
            case ast.Name(id=name):
                return Size.named(name)
            case ast.UnaryOp(ast.USub(), operand) if not isinstance(operand, ast.UnaryOp):
                return -read(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                result: Dim = _OPERATORS[type(op)](read(left), read(right))
                return result
        raise ValueError(complaint)

    if len(text) > MAX_TEXT:
        raise ValueError(f"a size is longer than {MAX_TEXT} characters")
    try:
        return read(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, ZeroDivisionError):
        raise ValueError(complaint) from None


def format_shape(shape: Iterable[Dim]) -> str:
    return "[" + ", ".join(map(str, shape)) + "]"
