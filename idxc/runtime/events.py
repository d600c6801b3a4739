"""What `torch.profiler` sees of idxc."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from idxc.torch_private import ProfilerEvent, is_profiling

_NO_EVENT = nullcontext()


def event(label: str, tensors: Sequence[Tensor] = ()) -> AbstractContextManager[Any]:
    """The profiler shows the tensors' shapes under `record_shapes=True`."""
    return ProfilerEvent(f"idxc::{label}", tuple(tensors)) if is_profiling() else _NO_EVENT


def with_event(label: str, step: Callable[..., Any]) -> Callable[..., Any]:
    """For a launcher or a planner, whose first argument is its tensors."""

    def run(tensors: Sequence[Tensor], *others: Any) -> Any:
        with event(label, tensors):
            return step(tensors, *others)

    return run
