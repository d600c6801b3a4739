"""Index-set splitting: cuts a feature axis where the pieces of a concatenation or a padding meet.

As fused, each element tests every piece and loads under a guard. Within one piece those tests are
constants, so the other pieces drop out, and an index is checked once instead of for each element.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from idxc.dialects.dtypes import BOOL, I64
from idxc.passes.schedule.shared.kernel import Node

MAX_CUTS_OF_A_TEST = 2  # a window has two ends; a test that changes more often is a stride
_ON_POSITIONS: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "ge", "eq")},
    "and": operator.and_,
    "floordiv": operator.floordiv,
    "rem": operator.mod,
}
Tests = Mapping[int, Sequence[int]]  # for a node, whether it holds at each position


def tests_along(nodes: Sequence[Node], wanted: Sequence[int], axis: int, width: int) -> Tests:
    """Those of `wanted`, which must hold their inputs too, that only ask where on `axis` it is."""
    if not any(nodes[n].guard is not None or nodes[n].op == "select" for n in wanted):
        return {}
    known: dict[int, Sequence[int]] = {axis: range(width)}
    for n in wanted:
        node = nodes[n]
        if node.op == "constant" and node.dtype == I64:
            known[n] = [int(node.value)] * width
        elif node.op in _ON_POSITIONS and known.keys() >= set(node.arguments):
            left, right = (known[m] for m in node.arguments)
            # Negative and very large operands are the dialect's to define.
            is_plain = node.op not in ("floordiv", "rem") or (min(left) >= 0 and min(right) > 0)
            if is_plain and max(map(abs, (*left, *right))) < 1 << 31:
                known[n] = [*map(_ON_POSITIONS[node.op], left, right)]
    return {n: values for n, values in known.items() if nodes[n].dtype == BOOL}


def cut_by(tests: Tests, width: int) -> list[range]:
    cuts = {0, width}
    for values in tests.values():
        changes = [k for k in range(1, width) if values[k] != values[k - 1]]
        cuts.update(changes if len(changes) <= MAX_CUTS_OF_A_TEST else ())
    return [range(start, stop) for start, stop in pairwise(sorted(cuts))]


def specialise(
    nodes: Sequence[Node], wanted: Collection[int], tests: Tests, piece: range
) -> tuple[Node, ...]:
    """The nodes under the same numbers, with `wanted` simplified for one piece."""
    found, holds = [*nodes], dict[int, bool]()

    def constant(node: Node, value: int) -> Node:
        return Node("constant", node.dtype, frozenset(), text=str(value))

    def same_as(n: int) -> Node:
        return Node("same", nodes[n].dtype, found[n].axes, (n,), name=found[n].name)

    for n in wanted:
        node, facts = nodes[n], [holds.get(m) for m in nodes[n].arguments]
        guard = None if node.guard is None else holds.get(node.guard)
        if n in tests and len({tests[n][k] for k in piece}) == 1:
            holds[n] = bool(tests[n][piece.start])
        elif node.op in ("and", "same") and (False in facts or None not in facts):
            holds[n] = False not in facts
        elif node.op == "and" and True in facts:
            found[n] = same_as(node.arguments[facts.index(None)])
        elif node.op == "select" and facts[0] is not None:
            found[n] = same_as(node.arguments[1 if facts[0] else 2])
        elif guard is not None:
            found[n] = replace(node, guard=None) if guard else constant(node, 0)
        if n in holds:
            found[n] = constant(node, int(holds[n]))
    return tuple(found)
