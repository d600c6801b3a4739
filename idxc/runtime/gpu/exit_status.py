"""Changes how a process ends: with status 1 rather than 0, or without waiting for a driver."""

from __future__ import annotations

import ctypes
import multiprocessing
import os
import sys
from collections.abc import Callable
from multiprocessing.util import Finalize

_LAST = -1000  # among multiprocessing's finalisers
_is_failing = False


def fail_at_exit_if(has_failed: Callable[[], bool]) -> None:
    """`has_failed` is called as this process ends, and not in its children."""

    def check() -> None:
        if has_failed():
            _fail()

    # Unlike `atexit`, this also runs in a worker that multiprocessing has forked.
    Finalize(None, check, exitpriority=_LAST)


def skip_c_handlers() -> None:
    """The process ends as soon as Python has shut down, with the status that it has by then."""
    if not _is_failing:  # C runs its latest handler first
        libc = ctypes.CDLL(None)
        libc["on_exit"](libc["_exit"], None)


def _fail() -> None:
    global _is_failing
    _is_failing = True
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        # A forked worker is about to leave in the same way.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)
    # Leaving now would skip other exit handlers, and lose what open files have buffered. C's
    # handlers run after Python has shut down, and this one is `_exit(1)`.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
