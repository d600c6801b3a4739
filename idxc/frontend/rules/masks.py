"""The positions of a mask's true elements: a running sum, and the ids that those offsets give."""

from __future__ import annotations

from idxc.dialects.dtypes import BOOL, I64
from idxc.dialects.sizes import Dim
from idxc.frontend.rules.registry import Call
from idxc.frontend.rules.terms import Term, apply, concat


def repeated_positions(
    call: Call, repeats: Term, count: Dim | None, is_known: bool = False
) -> Term:
    """Each position of a vector, as often as it says. Unless it `is_known`, `count` is bound."""
    offsets = concat([call.full(0, [1], I64), repeats.to(I64)], 0).cumsum(0)
    if count is None or not is_known:
        count = call.symbols.bind(offsets.at(0, repeats.shape[0]), count, call.origin)
    return Term.of(call.builder, call.builder.segment_ids(offsets.dense(), count, call.origin))


def flat_positions(call: Call, mask: Term, count: Dim | None) -> Term:
    call.symbols.require_binding()
    return repeated_positions(call, mask.to(BOOL).flatten(), count)


def positions(call: Call, mask: Term, count: Dim | None) -> list[Term]:
    """Along each axis. `count` is the size that torch has given them, if any."""
    rest, found = flat_positions(call, mask, count), list[Term]()
    for size in reversed(mask.shape[1:]):
        found.insert(0, apply("rem", rest, size))
        rest = apply("floordiv", rest, size)
    return [rest, *found][: mask.rank]
