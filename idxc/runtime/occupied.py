"""Plans with a segment for each distinct id. Their cost follows the ids, and not the table."""

from __future__ import annotations

from collections.abc import Sequence
from importlib import import_module
from typing import Any, NamedTuple

from torch import Tensor

from idxc.runtime.driver import Plan


class Occupied(NamedTuple):
    rows: Tensor  # the distinct ids, increasing, as int64
    plan: Plan  # whose segment `s` has the entries of `rows[s]`


def _sorter(target: str) -> Any:
    return import_module(f"idxc.runtime.{'cpu' if target == 'cpu' else 'gpu'}.occupied")


def occupied(
    target: str, indices: Sequence[Tensor], bounds: Sequence[int], origin: str
) -> list[Occupied]:
    """Each index is a vector of int64. On a GPU it waits for the counts of distinct ids."""
    return [Occupied(*pair) for pair in _sorter(target).occupied(indices, bounds, origin, target)]


def last_row(target: str, found: Occupied) -> int:
    """The largest id, or a negative number if there is none. It never waits."""
    row: int = _sorter(target).last_row(*found)
    return row


def segments_of(target: str, plan: Plan) -> Tensor:
    """Each entry's segment, which is the place of its id among the distinct ones."""
    segments: Tensor = _sorter(target).segments_of(plan)
    return segments


def leaders(
    index: Tensor, bound: int, wrap: bool, origin: str, target: str
) -> tuple[Tensor, Tensor]:
    """A vector's ids, wrapped, and for each entry the first that has its id. It never waits.

    A GPU leaves an id that is out of range as it is, for the next kernel to report.
    """
    pair: tuple[Tensor, Tensor] = _sorter(target).leaders(index, bound, wrap, origin)
    return pair
