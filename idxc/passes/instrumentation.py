"""Lets a caller watch the passes: what each decided, how long it took, and the IR that it left."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from time import perf_counter

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from idxc.dialects.locations import line_of


@dataclass(frozen=True)
class Remark:
    """Why a rewrite fired, or why one that might have did not."""

    line: str  # of the user's source, if it is known
    pass_name: str
    has_fired: bool
    text: str

    def __str__(self) -> str:
        verdict = "applied" if self.has_fired else "missed"
        return f"{self.line or '<unknown>'}: remark: {self.pass_name} {verdict}: {self.text}"


@dataclass
class Instrumentation:
    after_pass: Callable[[str, ModuleOp], None] | None = None
    remarks: dict[Remark, None] = field(default_factory=dict)  # each once, in order
    seconds: dict[str, float] = field(default_factory=dict)  # by the pass's name
    running: str = ""


_ACTIVE: ContextVar[Instrumentation | None] = ContextVar("instrumentation", default=None)


@contextmanager
def instrumented(
    after_pass: Callable[[str, ModuleOp], None] | None = None,
) -> Iterator[Instrumentation]:
    token = _ACTIVE.set(watching := Instrumentation(after_pass))
    try:
        yield watching
    finally:
        _ACTIVE.reset(token)


def is_instrumented() -> bool:
    return _ACTIVE.get() is not None


@contextmanager
def running(name: str, module: ModuleOp) -> Iterator[None]:
    if (watching := _ACTIVE.get()) is None:
        yield
        return
    watching.running, start = name, perf_counter()
    yield
    watching.seconds[name] = watching.seconds.get(name, 0.0) + perf_counter() - start
    if watching.after_pass:
        watching.after_pass(name, module)


def applied(op: Operation, text: str) -> None:
    _remark(op, True, text)


def missed(op: Operation, text: str) -> None:
    _remark(op, False, text)


def _remark(op: Operation, has_fired: bool, text: str) -> None:
    if (watching := _ACTIVE.get()) is not None:
        watching.remarks[Remark(line_of(op.location), watching.running, has_fired, text)] = None
