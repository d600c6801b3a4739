"""Has the first trace take any count of rows, where Dynamo would wait for one to change.

Only a call with an index is traced so, and only where a size looks like a count of nodes, edges or
ids. A wrong choice costs a second trace, as it would have anyway. A GPU is left out: with fixed
sizes its kernels move fewer bytes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from idxc import torch_private as private
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.frames import Frame
from idxc.torch_private.dynamo.patch import replacing

MIN_ROWS = 33
MIN_INTEGERS = 5
_traces: list[None] = []  # Dynamo's lock guards it.


def is_trying_any_rows() -> bool:
    return bool(_traces)


def _row_axis(tensor: Tensor, counts: Collection[int] = ()) -> int | None:
    """A power of two is a batch size or a width, which someone chose. So is a small size, unless it
    is one of the `counts` of the call's integers.
    """
    if not tensor.dim() or tensor.layout is not torch.strided or tensor.is_nested:
        return None
    is_edges = tensor.dim() == 2 and tensor.size(0) == 2 and not tensor.is_floating_point()
    size = tensor.size(axis := int(is_edges))
    is_count = type(size) is int and (size >= MIN_ROWS or size in counts)
    return axis if is_count and size & (size - 1) else None


def _indices_in(value: Any, depth: int = 0) -> Iterator[Tensor]:
    """A library's batch keeps its tensors in attributes, or in a store that is one."""
    if isinstance(value, Tensor | torch.nn.Module | type) or depth > 4:
        if isinstance(value, Tensor) and value.dtype in (torch.int32, torch.int64) and value.is_cpu:
            yield value
        return
    parts = private.tree_leaves(value)
    if len(parts) == 1 and parts[0] is value:
        parts = [*vars(value).values()] if isinstance(getattr(value, "__dict__", 0), dict) else []
    for part in parts[:256]:
        yield from _indices_in(part, depth + 1)


def indices_of(frame: Frame) -> Iterator[Tensor]:
    return (index for value in frame.given["locals"].values() for index in _indices_in(value))


def is_worth_trying(frame: Frame) -> bool:
    is_allowed = names.follows_sizes and not frame.history.has_fixed_rows
    return is_allowed and any(_row_axis(index) is not None for index in indices_of(frame))


@contextmanager
def tracing_for_any_rows(frame: Frame) -> Iterator[None]:
    lengths = (index.size(0) for index in indices_of(frame) if index.dim() == 1)
    counts = {length for length in lengths if length >= MIN_INTEGERS}
    with replacing("note_sizes", _freeing_rows(names.note_sizes, counts)):
        _traces.append(None)
        try:
            yield
        finally:
            _traces.pop()


def _freeing_rows(original: Callable[..., Any], counts: Collection[int]) -> Callable[..., Any]:
    def note_sizes(tx: Any, name: str, tensor: Tensor) -> Any:
        seen = original(tx, name, tensor)
        if (axis := _row_axis(tensor, counts)) is None or not isinstance(seen.size, tuple):
            return seen
        # A copy, since other backends share Dynamo's record.
        sizes = (names.ANY_SIZE if k == axis else size for k, size in enumerate(seen.size))
        return dataclasses.replace(seen, size=tuple(sizes))

    return note_sizes


def probe() -> bool:
    entry = names.SizesSeen.make_tensor((3, 4), (4, 1))
    freed = dataclasses.replace(entry, size=(names.ANY_SIZE, 4))
    is_as_known = names.note_sizes.__code__.co_argcount == 3
    return bool(is_as_known and freed.is_size_dynamic(0) and not freed.is_size_dynamic(1))
