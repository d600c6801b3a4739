"""Has torch run a frame on which Dynamo itself fails, for calls of that kind and for idxc alone."""

from __future__ import annotations

import logging
import os
import threading
import traceback
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

import idxc
from idxc.torch_private import is_transformed
from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.frames import Frame, History, unmarked

# A call's kind takes in this many items of a container, to this depth.
_ITEMS, _DEPTH = 16, 2
_TORCH, _IDXC = (os.path.dirname(str(package.__file__)) + os.sep for package in (torch, idxc))
# Dynamo shares compilations between calls with `fullgraph` and without, but the first must raise.
wants_full_graph = ContextVar("wants_full_graph", default=False)


@dataclass(eq=False)
class Failure:
    """Until torch has run the frame, it may yet turn out to be the user's own error."""

    code: CodeType
    history: History
    kind: Hashable
    reason: str
    thread: int = field(default_factory=threading.get_ident)


def is_dynamos_own(error: Exception) -> bool:
    """Not a graph break, a bug of the backend's, or an error that the user has asked Dynamo for."""
    asked_for = names.LimitHit, names.RecompileError, ConstraintViolationError
    return not isinstance(error, (names.Unsupported, names.BackendFailed, *asked_for))


def kind_of(variables: Mapping[str, Any]) -> Hashable:
    """The types of a frame's arguments, with their ranks, and the very modules and functions."""
    return is_transformed(), *(_kind(value, _DEPTH) for value in variables.values())


def _kind(value: Any, depth: int) -> Any:
    kind: Any = type(value)
    if issubclass(kind, torch.Tensor):
        return kind, value.dtype, value.dim(), value.layout
    if issubclass(kind, torch.nn.Module):
        return weakref.ref(value) if kind.__hash__ else kind
    if kind is FunctionType:
        return value.__code__
    if kind is MethodType:
        return _kind(value.__func__, 0), _kind(value.__self__, 0)
    if kind in (tuple, list, dict) and depth:
        items = islice(value.values() if kind is dict else value, _ITEMS)
        return frozenset(_kind(item, depth - 1) for item in items)
    return kind


def leave_to_torch(frame: Frame, error: Exception) -> tuple[Any, Failure]:
    """What to tell Dynamo: a compilation that is the frame's own code, guarded on the call's kind.

    Dynamo's way to skip a frame marks the code, for all calls and all backends. And one code object
    may serve many models, as it does all of torch's own modules.
    """
    history, kind, entry = frame.history, kind_of(frame.given["locals"]), None
    history.failures.add(kind)
    if not history.has_eager_entry:
        history.has_eager_entry, copy = True, frame.code.replace()
        names.original_codes[copy] = frame.code
        entry = names.GuardedCode(copy, guards_for(history.failures), frame.given["compile_id"])
    reason = str(error).strip().partition("\n")[0] or type(error).__name__
    outcome = names.Outcome(unmarked(), apply_to_code=False, guarded_code=entry)
    return outcome, Failure(frame.code, history, kind, reason)


def guards_for(kinds: set[Hashable]) -> Any:
    def has_failed(variables: Mapping[str, Any]) -> bool:
        return not wants_full_graph.get() and kind_of(variables) in kinds

    guards = names.Guards()
    guards.global_scope, guards.closure_vars = {"G": {}}, {}
    words = ["the call is not of a kind on which Dynamo has failed"]
    guards.root.add_lambda_guard(has_failed, words, None)
    return guards


def settle(failures: list[Failure], raised: BaseException | None, said: set[str]) -> None:
    """Once a call has ended, forgets the frames in which torch raised too, and warns of others."""
    raising = {f.f_code for f, _ in traceback.walk_tb(raised.__traceback__)} if raised else set()
    news = []
    for failure in failures:
        if failure.code in raising:
            failure.history.failures.discard(failure.kind)
        elif failure.reason not in said and not failure.code.co_filename.startswith(_IDXC):
            news.append(failure)
    if news:  # A frame fails for what it calls, which then fails too. Name the user's outermost.
        said.update(failure.reason for failure in news)
        first = min(news, key=lambda failure: failure.code.co_filename.startswith(_TORCH))
        warn_of(first.code, f"Dynamo fails on {{}}, so torch runs it: {first.reason}")


def warn_of(code: CodeType, message: str) -> None:
    text = message.replace("{}", code.co_qualname, 1)
    warnings.warn_explicit(text, UserWarning, code.co_filename, code.co_firstlineno)


def printing_safely(original: Callable[..., str]) -> Callable[..., str]:
    """Frees, as soon as printing a tensor fails, the guard that a variable of torch's holds."""

    def show(*args: Any, **kwargs: Any) -> str:
        with names.keeping_dispatch_keys():
            try:
                return original(*args, **kwargs)
            except Exception as error:
                traceback.clear_frames(error.__traceback__)
                raise

    return show


@contextmanager
def without_tracebacks() -> Iterator[None]:
    """Torch logs pages about an error, before it raises it to whoever may deal with it."""

    def is_kept(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR

    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("torch._guards", "torch._subclasses.fake_tensor")):
            logger.addFilter(is_kept)
            undo.callback(logger.removeFilter, is_kept)
        yield
