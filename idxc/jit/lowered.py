"""Keeps what lowering gives in the kernel cache, so that a later process runs no pass.

Lowering depends only on a function's text, the target and the compiler's own code. All are in the
key. An entry is a pickle, which is as safe as the built code that lies beside it.
"""

from __future__ import annotations

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from idxc.errors import ToolchainError
from idxc.passes.instrumentation import is_instrumented
from idxc.runtime.cache import PROGRAM, cached_file, found_file

T = TypeVar("T")
PACKAGE = Path(__file__).parents[1]


def _fingerprint() -> str:
    digest = hashlib.sha256(f"{sys.version} {version('xdsl')} {version('numpy')}".encode())
    for path in sorted(path for path in PACKAGE.rglob("*") if path.suffix in (".py", ".h", ".c")):
        with suppress(OSError):  # An editor may be replacing it.
            digest.update(f"{path.relative_to(PACKAGE)}\0".encode() + path.read_bytes())
    return digest.hexdigest()


_LOADED = _fingerprint()


def is_kept() -> bool:
    """Whoever watches the passes must see them run."""
    is_watched = is_instrumented() or os.environ.get("IDXC_DEBUG", "0") not in ("", "0")
    return os.environ.get("IDXC_CACHE_PROGRAMS") != "0" and not is_watched


def recall(key: Hashable) -> Any:
    """What `keep` was given for a key that prints the same, or None."""
    if is_kept() and (entry := found_file([_LOADED, repr(key)], PROGRAM)):
        with suppress(OSError):  # Another process has just evicted it.
            return pickle.loads(entry.read_bytes())
    return None


def keep(key: Hashable, value: Any) -> None:
    def write(path: Path) -> None:
        path.write_bytes(pickle.dumps(value))

    # After an edit or an upgrade, this process runs a mixture of two compilers.
    if is_kept() and _fingerprint() == _LOADED:
        with suppress(ToolchainError):  # Building a kernel reports that.
            cached_file([_LOADED, repr(key)], PROGRAM, write)


def recalled(key: Hashable, make: Callable[[], T]) -> T:
    if (value := recall(key)) is None:
        keep(key, value := make())
    found: T = value
    return found
