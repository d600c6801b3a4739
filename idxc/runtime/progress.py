"""A line on the terminal that says what a long compilation is doing.

One first call compiles in many stages, with the program's own work between them. So the clock runs
across stages, and the line is shown only within one: it never mixes with the program's output.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from time import monotonic, sleep

from tqdm import tqdm

QUIET_SECONDS = 3.0
_LONGEST_GAP = 2.0  # between two stages of one compilation
_TICK = 0.25


class _Line:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.stages: list[str] = []
        self.started = self.ended = -_LONGEST_GAP
        self.count = 0
        self.bar: tqdm | None = None
        self.is_ticking = False

    def enter(self, what: str) -> None:
        with self.lock:
            if not self.stages and monotonic() - self.ended > _LONGEST_GAP:
                self.started, self.count = monotonic(), 0
            self.stages.append(what)
            self.count += 1
            self._draw()
            if not self.is_ticking:
                self.is_ticking = True
                threading.Thread(target=self._tick, name="idxc-progress", daemon=True).start()

    def leave(self, what: str) -> None:
        with self.lock:
            self.stages.remove(what)
            self.ended = monotonic()
            if self.bar is not None and not self.stages:
                self.bar.close()
                self.bar = None

    def _tick(self) -> None:
        while True:
            sleep(_TICK)
            with self.lock:
                self.is_ticking = bool(self.stages)
                self._draw()
                if not self.is_ticking:
                    return

    def _draw(self) -> None:
        if self.stages and (seconds := monotonic() - self.started) >= QUIET_SECONDS:
            text = f"idxc is compiling ({seconds:.0f} s, stage {self.count}): {self.stages[-1]}"
            if self.bar is None:  # tqdm finds it a line among the program's own bars
                self.bar = tqdm(desc=text, bar_format="{desc}", leave=False)
            self.bar.set_description_str(text)


_line = _Line()
os.register_at_fork(after_in_child=lambda: globals().update(_line=_Line()))


class Clock:
    """The seconds that each stage takes, less those of the stages inside it."""

    def __init__(self, rest: str) -> None:
        self.seconds, self.current, self.since = defaultdict[str, float](float), rest, monotonic()

    def switch(self, what: str) -> str:
        """Gives the stage that was running."""
        former, now = self.current, monotonic()
        self.seconds[former] += now - self.since
        self.current, self.since = what, now
        return former


_clock: ContextVar[Clock | None] = ContextVar("clock", default=None)


@contextmanager
def timed(rest: str) -> Iterator[Mapping[str, float]]:
    """`rest` names the time that is in no stage."""
    token = _clock.set(clock := Clock(rest))
    try:
        yield clock.seconds
    finally:
        clock.switch(rest)
        _clock.reset(token)


@contextmanager
def stage(what: str) -> Iterator[None]:
    with ExitStack() as leaving:
        if clock := _clock.get():
            leaving.callback(clock.switch, clock.switch(what))
        if getattr(sys.stderr, "isatty", bool)():
            _line.enter(what)
            leaving.callback(_line.leave, what)
        yield
