"""What happens around each trace of a frame."""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from functools import wraps
from typing import Any

from idxc import torch_private as private
from idxc.garbage import collecting_rarely
from idxc.torch_private.dynamo import (
    any_size,
    calls,
    failures,
    guesses,
    leftovers,
    limits,
    marks,
    names,
    restart,
    rows,
)
from idxc.torch_private.dynamo.backends import function_of, is_ours, is_strict
from idxc.torch_private.dynamo.frames import Frame
from idxc.torch_private.dynamo.patch import in_force, patched


class BreakAtMasks(Exception):
    """A backend raises it to have the frame traced again, with fewer sizes from data in it."""


_log = logging.getLogger("idxc")
_trying_masks = ContextVar("trying_masks", default=False)
is_second_try = ContextVar("is_second_try", default=False)
is_trying_masks = _trying_masks.get
# Each is given the backend, before the trace of a call that has an index on the CPU.
index_watchers: list[Callable[[Any], None]] = []


def tracing(original: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo's `_compile`, which runs under its lock."""
    signature = inspect.signature(original)

    @wraps(original)
    def trace(*args: Any, **kwargs: Any) -> Any:
        frame = Frame(original, signature.bind(*args, **kwargs).arguments)
        is_for_us = is_ours(frame.backend)
        with patched(is_for_us):
            if is_for_us:
                return _trace(frame)
            is_noted = "marks" in in_force and frame.given.get("frame_state")
            return marks.trace_for_other(frame) if is_noted else frame.trace()

    return trace


@collecting_rarely()
def _trace(frame: Frame) -> Any:
    for watcher in index_watchers if next(rows.indices_of(frame), None) is not None else ():
        watcher(function_of(frame.backend))
    must_raise = is_strict(frame.backend) or frame.given["one_graph"]
    is_lenient = "failures" in in_force and not must_raise
    quiet = failures.without_tracebacks if is_lenient else nullcontext
    counting = limits.counting if "limits" in in_force else _not_counting
    try:
        with leftovers.around_trace(frame), counting(frame) as backend, quiet():
            outcome = _try_in_turn(frame, backend)
            is_restarted = restart.is_restarted(frame)
            return restart.only_when_restarted(frame, outcome) if is_restarted else outcome
    except Exception as error:
        if not is_lenient or frame.must_be_whole or not failures.is_dynamos_own(error):
            raise
        _log.debug("torch runs %s", frame.code.co_name, exc_info=True)
        outcome, failure = failures.leave_to_torch(frame, error)
    calls.report(frame.backend, failure)
    return outcome


def _not_counting(frame: Frame) -> Any:
    return nullcontext(frame.given["compiler_fn"])


def _try_in_turn(frame: Frame, backend: Callable[..., Any]) -> Any:
    """From the trace that would serve best, to the one that Dynamo would make by itself."""
    if private.is_transformed() or not is_ours(backend):  # DDP would cut the graph into pieces.
        return frame.trace(compiler_fn=backend)
    if "rows" in in_force and rows.is_worth_trying(frame):
        with suppress(Exception), rows.tracing_for_any_rows(frame):
            return _try_small_sizes(frame, backend)
        frame.history.has_fixed_rows = True
    return _try_small_sizes(frame, backend)


def _try_small_sizes(frame: Frame, backend: Callable[..., Any]) -> Any:
    if "any size" in in_force and any_size.is_worth_trying(frame.history):
        with suppress(Exception), any_size.tracing_for_any_size(frame.history):
            return _try_masks(frame, backend)
    return _try_masks(frame, backend)


def _try_masks(frame: Frame, backend: Callable[..., Any]) -> Any:
    """With all sizes from data in the graph, then with only masks, and then as Dynamo is set.

    Its settings are no sign of what the user wants, since some libraries change them for everyone.
    """
    if frame.given["one_graph"] or "masks" not in in_force:
        return frame.trace(compiler_fn=backend)
    tries_masks = True
    with (
        _setting(_trying_masks, True),
        private.dynamo_config.patch(capture_dynamic_output_shape_ops=True),
    ):
        if "guesses" in in_force and not restart.is_restarted(frame):
            state = guesses.Guessing()
            with _attempt(frame, state), guesses.guessing(state):
                outcome = frame.trace(compiler_fn=_unless_stuck(backend, state))
                if not (state.is_stuck and state.reads_numbers):
                    return restart.restartable(frame, outcome) if state.can_be_wrong else outcome
            tries_masks = state.reads_numbers or state.can_be_wrong
        if tries_masks:
            with _attempt(frame):
                return frame.trace(compiler_fn=backend)
    with _setting(is_second_try, True):
        return frame.trace(compiler_fn=backend)


def _unless_stuck(backend: Callable[..., Any], state: guesses.Guessing) -> Callable[..., Any]:
    """A break where a number is read comes before a break where it is used, maybe before a loop."""

    @wraps(backend)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if state.is_stuck and state.reads_numbers:
            raise BreakAtMasks
        state.is_in_backend = True
        return backend(*args, **kwargs)

    vars(checked)["_torchdynamo_orig_backend"] = backend
    return checked


@contextmanager
def _attempt(frame: Frame, state: guesses.Guessing | None = None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # One that idxc did not cause is raised again by the last trace.
        is_apart = isinstance(getattr(error, "inner_exception", None), any_size.CompileApart)
        is_skip = isinstance(error, names.Unsupported) and not frame.must_be_whole
        if is_apart or (is_skip and not (state and state.is_stuck and state.reads_numbers)):
            raise
        _log.debug("tracing again, with more breaks: %s", error)


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
