"""Takes back what tracing leaves in Dynamo, for a backend that serves only one call."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import CodeType
from typing import Any

from idxc import torch_private as private
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.backends import function_of
from idxc.torch_private.dynamo.frames import Frame, unmarked
from idxc.torch_private.dynamo.patch import in_force, replacing

# For each such backend, the code that it has traced, with Dynamo's notes on that.
_traced: dict[Any, list[tuple[CodeType, dict[str, Any]]]] = {}


@contextmanager
def forgetting(backend: Any) -> Iterator[None]:
    """Afterwards, no compilation, count, mark or size remains of what was traced for `backend`."""
    if "leftovers" not in in_force:
        yield
        return
    _traced[backend] = []
    try:
        yield
    finally:
        with private.compile_lock:
            for code, notes in _traced.pop(backend):
                _forget(backend, code, notes)
            for key in [k for k, seen in names.backends_seen.items() if _is(seen, backend)]:
                del names.backends_seen[key]


def around_trace(frame: Frame) -> AbstractContextManager[None]:
    if (traced := _traced.get(function_of(frame.backend))) is None:
        return nullcontext()
    traced.append((frame.code, frame.notes))
    names.trace_counts[frame.given["compile_id"].frame_id] -= 1
    return replacing("sizes_seen", defaultdict(names.SizesOfCode))


def _is(wrapper: Any, backend: Any) -> bool:
    return function_of(wrapper) is backend


def _forget(backend: Any, code: CodeType, notes: dict[str, Any]) -> None:
    names.set_strategy(code, unmarked())
    notes["idxc"] = [h for h in notes.get("idxc", ()) if not _is(h.backend, backend)]
    for entry in [entry for entry in names.entries_of(code) if _is(entry.backend, backend)]:
        # An entry can only be emptied. Dynamo counts none that belongs to another object.
        emptied = names.DeletedGuards("it served one call of idxc's")
        emptied.id_matched_objs = {"<idxc>": weakref.ref(forgetting)}
        entry.guard_manager.extra_state.invalidate(entry, emptied)
