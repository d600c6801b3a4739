"""The formulas. Each takes some rows, their gradient, their states and then its numbers, and gives
the new rows and states. Its keywords are compiled in.
"""

from __future__ import annotations

from idxc.dialects.sizes import product
from idxc.frontend.rules.terms import Term, apply


def _decayed(w: Term, g: Term, sign: Term, decay: Term, decays: bool) -> Term:
    return g * sign + decay * w if decays else g * sign


def sgd(w: Term, g: Term, rate: Term, sign: Term, decay: Term, *, decays: bool) -> list[Term]:
    return [w - rate * _decayed(w, g, sign, decay, decays)]


def momentum(
    w: Term, g: Term, old: Term, *numbers: Term, decays: bool, nesterov: bool
) -> list[Term]:
    rate, sign, decay, keep, share = numbers
    g = _decayed(w, g, sign, decay, decays)
    new = keep * old + share * g
    return [w - rate * (g + keep * new if nesterov else new), new]


def adagrad(w: Term, g: Term, old: Term, *numbers: Term, decays: bool) -> list[Term]:
    rate, sign, decay, eps = numbers
    g = _decayed(w, g, sign, decay, decays)
    new = old + g * g
    return [w - rate * (g / (apply("sqrt", new) + eps)), new]


def rowwise_adagrad(w: Term, g: Term, old: Term, *numbers: Term, decays: bool) -> list[Term]:
    rate, decay, eps = numbers
    g = g + decay * w if decays else g
    new = old + (g * g).reduce("add", range(1, g.rank)) / product(g.shape[1:])
    scale = rate / (apply("sqrt", new) + eps)
    return [w - scale.reshape([*new.shape, *[1] * (g.rank - 1)]) * g, new]


def _moments(
    g: Term, mean: Term, square: Term, mean_share: Term, square_share: Term
) -> tuple[Term, Term]:
    return mean + (g - mean) * mean_share, square + (g * g - square) * square_share


def adam(w: Term, g: Term, mean: Term, square: Term, *numbers: Term) -> list[Term]:
    rate, sign, mean_share, square_share, eps = numbers
    mean, square = _moments(g * sign, mean, square, mean_share, square_share)
    return [w - rate * (mean / (apply("sqrt", square) + eps)), mean, square]


def adamw(w: Term, g: Term, mean: Term, square: Term, *rest: Term, amsgrad: bool) -> list[Term]:
    """Under `amsgrad` there is a third state, the largest mean square so far."""
    *peaks, rate, sign, mean_share, square_share, eps, kept, correction = rest
    mean, square = _moments(g * sign, mean, square, mean_share, square_share)
    peaks = [apply("maximum", peak, square) for peak in peaks]
    spread = apply("sqrt", peaks[0] if amsgrad else square) / correction + eps
    return [w * kept - rate * (mean / spread), mean, square, *peaks]
