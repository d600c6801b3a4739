"""Keeps Python's collector from walking the heap again and again during a compilation.

Graphs and IR are millions of objects, of which few become garbage before it ends.
"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager

RARELY = 500_000  # allocations


@contextmanager
def collecting_rarely() -> Iterator[None]:
    usual = gc.get_threshold()
    is_outermost = 0 < usual[0] < RARELY
    if is_outermost:
        gc.set_threshold(RARELY, *usual[1:])
    try:
        yield
    finally:
        if is_outermost:
            gc.set_threshold(*usual)
