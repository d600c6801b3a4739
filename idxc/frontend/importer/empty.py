"""Keeps an op on no elements joined to its operands, as autograd does.

Rules make a constant of what is empty. Its gradient, though zeros, must still require a gradient,
or a model that is trained on forces would fail on a graph with no edges.
"""

from __future__ import annotations

from collections.abc import Sequence

from idxc.autodiff.functions import ancestors
from idxc.frontend.rules.terms import Term


def joined(result: Term, operands: Sequence[Term]) -> Term:
    """`result`, less a sum of no elements of each operand that it lost. `simplify` drops those."""
    if not result.dtype.is_float or not any(0 in term.shape for term in (result, *operands)):
        return result
    floats = {term.core: term for term in operands if term.dtype.is_float and term.constant is None}
    # Later ops then have no element to work on either, so no slope of theirs is 0 times infinity.
    if floats and 0 in result.shape:
        result = Term.of(result.builder, result.dense())
    _, reached = ancestors([result.core], floats.__contains__)
    for term in (term for core, term in floats.items() if core not in reached):
        nothing = term.to(result.dtype).expand((0, *term.shape))
        result = result - nothing.reduce("add", range(nothing.rank))
    return result
