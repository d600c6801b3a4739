"""Has a module test all that its trace took for granted about sizes and data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import sympy
from torch.fx import Graph
from torch.fx.experimental.symbolic_shapes import ShapeEnv, free_unbacked_symbols

from idxc.dialects.builder import Builder
from idxc.dialects.sizes import Dim, Size, is_never_negative, names_in, total
from idxc.errors import AssumptionError, UnsupportedError
from idxc.frontend.importer.graph import Importer
from idxc.frontend.importer.hints import example_sizes
from idxc.frontend.record.failures import assumed_of_data
from idxc.frontend.record.small_sizes import Sizes
from idxc.frontend.rules.checks import zero_unless
from idxc.frontend.rules.terms import Term, where


def require_guards(importer: Importer, shape_env: ShapeEnv) -> None:
    for guard in dict.fromkeys(guard.expr for guard in shape_env.guards):
        if not free_unbacked_symbols(guard := guard.xreplace(shape_env.replacements)):
            _require(importer, guard)
    # An argument keeps its name for a size that a later op's import found to equal another.
    for symbol, equal in shape_env.replacements.items():
        if symbol in importer.symbols.names and not free_unbacked_symbols(symbol):
            _require(importer, sympy.Eq(symbol, equal, evaluate=False))


def require_of_data(importer: Importer, graph: Graph) -> None:
    """What torch took for granted about the sizes that the function binds."""
    symbols = importer.symbols
    for fact in assumed_of_data(graph, symbols.shape_env) if symbols.bound else ():
        if all(map(symbols.is_bound, free_unbacked_symbols(fact))):
            _require(importer, fact)


def exclude_sizes(importer: Importer, excluded: Iterable[Sizes]) -> None:
    """The module refuses a call that has every size of one of these sets."""
    first = importer.block.first_op  # so that the interpreter, too, gives this reason
    builder = importer.builder if first is None else Builder.before(first)
    for sizes in excluded:
        dims = {importer.symbols.polynomial(symbol): value for symbol, value in sizes.items()}
        distance = total(dim * dim - 2 * dim + 1 if value else dim for dim, value in dims.items())
        needs = " or ".join(f"{dim} != {value}" for dim, value in dims.items())
        builder.require(distance - 1, f"the model was traced for {needs}")


def once_tested(importer: Importer, facts: Mapping[Any, str], results: list[Term]) -> list[Term]:
    """The results, which cannot be read unless the facts about data hold."""
    for fact, line in facts.items():
        message = f"{AssumptionError.PREFIX}a branch or a size{line} differs from the example's"
        is_tested = zero_unless(~importer.symbols.truth(fact), message) < 1
        results = [where(is_tested, result, 0) for result in results]
    return results


def _require(importer: Importer, guard: Any) -> None:
    if guard is sympy.true:
        return
    if isinstance(guard, sympy.And):
        for part in guard.args:
            _require(importer, part)
        return
    if isinstance(guard, sympy.Or):  # It is enough to ask for the part that the example meets.
        example = example_sizes(importer.symbols.shape_env)
        _require(importer, max(guard.args, key=lambda part: part.xreplace(example) == sympy.true))
        return
    if not isinstance(guard, sympy.Rel):
        raise UnsupportedError(f"a module cannot test that {guard}")
    left, right = (importer.symbols.polynomial(side) for side in guard.args)
    gap = left - right
    margins: dict[str, list[Dim]] = {
        "==": [gap, -gap],
        "!=": [gap * gap - 1],
        ">=": [gap],
        ">": [gap - 1],
        "<=": [-gap],
        "<": [-gap - 1],
    }
    bound = [(n, importer.symbols.bound.get(Size.named(n))) for n in names_in(left, right)]
    sources = "".join(f", where {name} is from {origin}" for name, origin in bound if origin)
    message = f"the model needs {left} {guard.rel_op} {right}{sources}"
    for margin in margins[guard.rel_op]:
        if isinstance(margin, Size) and not is_never_negative(margin):
            importer.builder.require(margin, message)
