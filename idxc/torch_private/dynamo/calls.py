"""What happens around each call of a function that was compiled for one of idxc's backends."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any
from weakref import WeakValueDictionary

from idxc.torch_private.dynamo import failures, marks
from idxc.torch_private.dynamo.backends import backend_in, is_ours, is_strict

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class _Hook:
    """Dynamo calls `enter` before each call, and what that gives after it, while it traces none."""

    def __init__(self) -> None:
        self.pending: list[failures.Failure] = []
        self.said: set[str] = set()

    def enter(self) -> Callable[[], None]:
        if marks.marked:
            marks.lift()
        return self.leave

    def leave(self) -> None:
        if self.pending:
            own = [failure for failure in self.pending if failure.thread == threading.get_ident()]
            for failure in own:
                self.pending.remove(failure)
            failures.settle(own, sys.exception(), self.said)


def _enter_full_graph() -> Callable[[], None]:
    return partial(failures.wants_full_graph.reset, failures.wants_full_graph.set(True))


_hooks: WeakValueDictionary[int, _Hook] = WeakValueDictionary()  # by the `id` of the backend


def decorating(watch: Decorator, original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Dynamo's decorator, which for idxc adds a hook, and under `strict` also `watch`."""

    def decorate(context: Any, function: Any) -> Any:
        if not is_ours(context.callback):
            return original(context, function)
        hook = _hooks.setdefault(id(backend_in(context.callback)), _Hook())
        if hook.enter not in context.enter_exit_hooks:
            context.enter_exit_hooks += [*[_enter_full_graph] * context.fullgraph, hook.enter]
        compiled = original(context, function)
        is_watched = is_strict(context.callback) and isinstance(compiled, FunctionType)
        return watch(compiled) if is_watched else compiled

    return decorate


def report(backend: Any, failure: failures.Failure) -> None:
    """The failure is settled when the call ends, or at once if idxc will not see that."""
    if hook := _hooks.get(id(backend)):
        hook.pending.append(failure)
    else:
        failures.settle([failure], None, set())
