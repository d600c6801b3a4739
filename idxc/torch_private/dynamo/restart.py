"""Starts a frame again when a guess of its trace turns out wrong.

Dynamo's code for a frame calls the graph before it does anything else. So if the graph has undone
its own effects, the frame can be called a second time, and is then traced with no guesses.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FunctionType
from typing import Any

from idxc.torch_private.dynamo import names
from idxc.torch_private.dynamo.frames import Frame

# A trace that is wrong on this many calls, and was never right, is not tried again. Any other is
# always tried first, so that a checkpoint's second run goes the way of its first.
MAX_FIRST_MISSES = 3
_log = logging.getLogger("idxc")
_restarted: ContextVar[CodeType | None] = ContextVar("restarted", default=None)


class WrongGuessError(RuntimeError):
    """A graph raises it, having changed nothing."""


def is_restarted(frame: Frame) -> bool:
    return _restarted.get() is frame.code


def only_when_restarted(frame: Frame, outcome: Any) -> Any:
    """Or Dynamo would go on to prefer this compilation, as the one that it used last."""
    code = frame.code
    _guard(outcome, lambda _: _restarted.get() is code, "a guess about sizes was wrong")
    return outcome


def restartable(frame: Frame, outcome: Any) -> Any:
    if (guarded := outcome.guarded_code) is None:
        return outcome
    code = frame.code
    guarded.code = _delegating(code, _runner(code, guarded.code, frame.given["globals"]))
    names.original_codes[guarded.code] = code
    _guard(outcome, lambda _: _restarted.get() is not code, "no guess about sizes was wrong")
    return outcome


def _guard(outcome: Any, holds: Callable[[Mapping[str, Any]], bool], words: str) -> None:
    if outcome.guarded_code is not None:
        outcome.guarded_code.guard_manager.root.add_lambda_guard(holds, [words], None)


def _runner(original: CodeType, compiled: CodeType, scope: dict[str, Any]) -> Callable[..., Any]:
    count, flags = original.co_argcount, original.co_flags
    keywords = original.co_varnames[count : count + original.co_kwonlyargcount]
    misses, was_right = 0, False

    def run(values: tuple[Any, ...], closure: Any) -> Any:
        nonlocal misses, was_right
        args, rest = values[:count], values[count + len(keywords) :]
        kwargs = dict(zip(keywords, values[count:], strict=False))
        args += rest[0] if flags & CO_VARARGS else ()
        kwargs |= rest[-1] if flags & CO_VARKEYWORDS else {}
        if was_right or misses < MAX_FIRST_MISSES:
            try:
                result = FunctionType(compiled, scope, closure=closure)(*args, **kwargs)
                was_right = True
                return result
            except WrongGuessError as error:
                misses, reason = misses + 1, str(error)
            _report(original, reason)
        token = _restarted.set(original)
        try:
            return FunctionType(original, scope, closure=closure)(*args, **kwargs)
        finally:
            _restarted.reset(token)

    actions = names.Action
    for code in (run.__code__, compiled):  # but what they call is still traced
        names.set_strategy(code, names.Strategy(actions.SKIP, actions.DEFAULT))
    names.set_strategy(_report.__code__, names.Strategy(actions.SKIP, actions.SKIP))
    return run


def _report(code: CodeType, reason: str) -> None:
    _log.info("%s starts again, with graph breaks: %s", code.co_qualname, reason)


def _delegating(code: CodeType, run: Callable[..., Any]) -> CodeType:
    """Code that Dynamo can run in the frame's place: it hands the arguments and the closure on."""
    count = code.co_argcount + code.co_kwonlyargcount
    count += bool(code.co_flags & CO_VARARGS) + bool(code.co_flags & CO_VARKEYWORDS)
    arguments = "".join(f"a{k}, " for k in range(count))
    free = "".join(f"f{k:05}, " for k in range(len(code.co_freevars)))  # a closure is in name order
    spare = "".join(f"c{k} = " for k in range(len(code.co_cellvars)))  # Dynamo copies those slots
    source = f"""def outer({free}):
        def frame({arguments}):
            {spare}run = "run"
            return run(({arguments}), (lambda: ({free})).__closure__)
        return frame"""
    scope: dict[str, Any] = {}
    exec(compile(source, "<idxc restart>", "exec"), scope)
    made: CodeType = scope["outer"](*code.co_freevars).__code__
    constants = tuple(run if each == "run" else each for each in made.co_consts)
    return made.replace(co_consts=constants, co_name=code.co_name)
