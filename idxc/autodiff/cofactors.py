"""Derivatives of `idx.cofactors`: each is the same op, along one more direction or another."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache, partial, reduce
from itertools import combinations
from math import factorial

from xdsl.ir import SSAValue

from idxc.autodiff.elementwise import Tangent, add
from idxc.dialects.builder import Builder
from idxc.dialects.cofactors import CofactorsOp
from idxc.dialects.dtypes import I64
from idxc.dialects.types import dtype_of

Subset = tuple[int, ...]  # of the directions


def cofactors_jvp(b: Builder, op: CofactorsOp, tangents: Sequence[Tangent]) -> Tangent:
    _, of_factors, _, *of_directions = tangents
    tangent = None if of_factors is None else _along(b, op, [*op.directions, of_factors])
    for number, direction in enumerate(of_directions):
        if direction is not None:
            tangent = add(b, tangent, redirected(b, op, number, direction))
    return tangent


def redirected(b: Builder, op: CofactorsOp, number: int, direction: SSAValue) -> SSAValue:
    """With one direction replaced. Derivatives commute, so this is also the transpose."""
    return _along(b, op, [direction if k == number else d for k, d in enumerate(op.directions)])


def _splits(whole: Subset) -> Iterator[tuple[Subset, Subset]]:
    for size in range(len(whole) + 1):
        for part in combinations(whole, size):
            yield part, tuple(k for k in whole if k not in part)


def _along(b: Builder, op: CofactorsOp, directions: Sequence[SSAValue]) -> SSAValue:
    """A term of the derivative puts each direction in place of a different factor. It vanishes
    unless they take the place of all the zeros.
    """
    f, factors = b.apply, b.apply("stop_gradient", op.factors)
    is_zero = f("eq", factors, 0)
    safe = f("select", is_zero, 1, factors)

    def of_others(kind: str, values: SSAValue) -> SSAValue:
        dtype = dtype_of(values)
        start = b.constant(dtype.identity(kind), [op.count], dtype)
        whole = b.gather(b.scatter(kind, start, [op.groups], values, 0), [op.groups], 0)
        return f("sub" if kind == "add" else "div", whole, values)

    @cache
    def together(block: Subset, at_zeros: bool) -> SSAValue:
        """The sum over the ways to put all of these directions at one factor."""
        term = reduce(partial(f, "mul"), [f("div", directions[k], safe) for k in block])
        return of_others("add", f("select", is_zero, *((term, 0) if at_zeros else (0, term))))

    @cache
    def apart(chosen: Subset, at_zeros: bool) -> SSAValue:
        """The same for a different factor each, by inclusion and exclusion."""
        total = b.full_like(factors, int(not chosen))
        for company, rest in _splits(chosen[1:]) if chosen else ():
            term = f("mul", together((chosen[0], *company), at_zeros), apart(rest, at_zeros))
            total = f("add", total, f("mul", term, (-1) ** len(company) * factorial(len(company))))
        return total

    zeros, total = of_others("add", b.cast(is_zero, I64)), b.full_like(factors, 0)
    for at_zeros, elsewhere in _splits(tuple(range(len(directions)))):
        term = f("mul", apart(at_zeros, True), apart(elsewhere, False))
        total = f("add", total, f("select", f("eq", zeros, len(at_zeros)), term, 0))
    value = f("mul", total, of_others("mul", safe))
    fields = {"factors": op.factors, "groups": op.groups, "count": op.count}
    return b.insert(CofactorsOp.make(value.type, value=value, directions=directions, **fields))
