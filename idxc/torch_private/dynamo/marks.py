"""Lets idxc compile a frame that another backend has given up on.

Dynamo marks the code object, which all backends share. A call of idxc's lifts those marks, and the
other backend's next call puts them back without tracing again.
"""

from __future__ import annotations

from contextlib import suppress
from types import CodeType
from typing import Any

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.frames import Frame, unmarked

marked: dict[int, CodeType] = {}  # by `id`, since code objects are equal by their contents


def note_earlier_marks() -> None:
    """Marks cannot be read, so any code that Dynamo saw before idxc was loaded may have one."""
    marked.update({id(code): code for seen in names.codes_seen.seen if (code := seen())})


def lift() -> None:
    while marked:
        with suppress(KeyError):  # Another thread took the last.
            names.set_strategy(marked.popitem()[1], unmarked())


def trace_for_other(frame: Frame) -> Any:
    """Gives what Dynamo gives, and notes whether that marks the code."""
    if "idxc_mark" in frame.notes:
        return _note(frame, frame.notes["idxc_mark"])
    try:
        outcome = frame.trace()
    except Exception as error:
        is_swallowed = isinstance(error, names.Unsupported) or names.suppresses_errors
        if is_swallowed and not frame.must_be_whole:
            strategy = getattr(error, "frame_exec_strategy", None)
            _note(frame, names.Outcome(strategy) if strategy else names.Outcome())
        else:
            marked[id(frame.code)] = frame.code  # Some versions swallow more.
        raise
    is_marked = outcome.apply_to_code and outcome.guarded_code is None
    return _note(frame, outcome) if is_marked else outcome


def _note(frame: Frame, outcome: Any) -> Any:
    frame.notes["idxc_mark"], marked[id(frame.code)] = outcome, frame.code
    return outcome
