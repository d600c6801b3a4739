"""Which writes in place touch only a small part of a large input, and where an op's index is.

A region's results are fresh, so it would rewrite the whole input. Such a write is instead recorded
as a step that really changes the input, between the regions.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from idxc.frontend.strides import repeated_axes
from idxc.jit.put_rows import find_leaders, put_rows

MIN_TABLE_BYTES, MIN_TABLE_TO_UPDATE = 1 << 20, 8
_BY_ROWS = {"index_add", "index_copy", "index_fill", "index_reduce"}
_BY_ELEMENTS = {"scatter", "scatter_add", "scatter_reduce"}


def copy_into(view: Tensor, new: Tensor) -> Tensor:
    """A node's target: a write to a view of an input."""
    return view.copy_(new)


def written(table: Tensor, write: Tensor) -> Tensor:
    """A node's target: an input, once that write has been made to it."""
    return table


WRITES = (put_rows, copy_into)
STEPS = (*WRITES, find_leaders, written)


@dataclass(frozen=True)
class Indexed:
    """An op's first index, and which of the op's arguments it is."""

    axis: int
    index: Tensor
    wrap: bool
    argument: str
    position: int | None = None  # in a list of indices

    def replaced(self, arguments: Mapping[str, Any], index: Tensor) -> dict[str, Any]:
        if self.position is None:
            return {**arguments, self.argument: index}
        indices = [*arguments[self.argument]]
        indices[self.position] = index
        return {**arguments, self.argument: indices}


def first_index(name: str, arguments: Mapping[str, Any]) -> Indexed | None:
    """For the pure twin of an op that writes by an integer index."""
    rank = arguments["self"].dim()
    if name in _BY_ROWS | _BY_ELEMENTS and -rank <= arguments["dim"] < rank:
        found = Indexed(arguments["dim"] % rank, arguments["index"], name == "index_fill", "index")
    elif name == "embedding_renorm":
        found = Indexed(0, arguments["indices"], True, "indices")
    elif name in ("index_put", "_index_put_impl"):
        given = {k: index for k, index in enumerate(arguments["indices"]) if index is not None}
        if not given or any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            return None
        found = Indexed(min(given), given[min(given)], True, "indices", min(given))
    else:
        return None
    is_usual = found.index.dtype in (torch.int32, torch.int64)
    return found if is_usual and found.index.device == arguments["self"].device else None


def without_repeats(index: Tensor) -> Tensor:
    for axis in repeated_axes(index):
        index = index.narrow(axis, 0, 1)
    return index


def size_hint(count: int | torch.SymInt) -> float:
    """At the sizes that were traced, and without bound if those depend on data."""
    hint = count.node.hint if isinstance(count, torch.SymInt) else count
    return float("inf") if hint is None else hint


def is_small_part(table: Tensor, part: Tensor, indexed: Indexed | None) -> bool:
    """Only speed depends on it, so the sizes are not guarded."""
    whole, touched = size_hint(table.numel()), size_hint(part.numel())
    if indexed and touched:
        index, repeated = indexed.index, repeated_axes(indexed.index)
        entries = math.prod(
            size_hint(n) for axis, n in enumerate(index.shape) if axis not in repeated
        )
        touched *= entries / size_hint(part.shape[indexed.axis])
    return whole * table.itemsize > MIN_TABLE_BYTES and 0 < touched * MIN_TABLE_TO_UPDATE < whole
