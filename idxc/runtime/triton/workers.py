"""Processes that fill Triton's cache. Triton holds the GIL for about half of a build, so threads
alone could not keep more than two cores busy.
"""

from __future__ import annotations

import atexit
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from subprocess import DEVNULL, PIPE
from typing import Any

from idxc.runtime.cache import cached_file, found_file
from idxc.runtime.triton import worker
from idxc.runtime.triton.variants import Variant, job_for, source_path, triton_version

_idle: list[subprocess.Popen[bytes]] = []
_here = threading.Lock()  # held by the one build that runs in this process
os.register_at_fork(after_in_child=lambda: globals().update(_idle=[], _here=threading.Lock()))


def build(variant: Variant, target: Any, compile_here: Callable[[], None]) -> None:
    """For any number of threads at once. `compile_here` is always called, but may find the work
    done. If a worker fails, that call tells why.
    """
    from triton import knobs

    # An empty file says that Triton's cache has it, so that no process need be started.
    key = ["built", knobs.cache.dir, repr((triton_version(), target, variant))]
    if found_file(key, ".txt"):
        return compile_here()
    if _here.acquire(blocking=False):
        try:
            compile_here()
        finally:
            _here.release()
    else:
        environment = {**os.environ, "TRITON_CACHE_DIR": knobs.cache.dir}
        where = source_path(variant.source), variant.function
        _ask(pickle.dumps((environment, *where, target, job_for(variant, target))))
        compile_here()
    cached_file(key, ".txt", lambda path: path.touch())
    return None


def _ask(request: bytes) -> None:
    with suppress(OSError):
        process = _take()
        assert process.stdin and process.stdout
        with suppress(OSError):
            process.stdin.write(request)
            process.stdin.flush()
            if process.stdout.read(1):
                return _idle.append(process)
        _end(process)


def _take() -> subprocess.Popen[bytes]:
    with suppress(IndexError):
        while (process := _idle.pop()).poll() is not None:
            _end(process)
        return process
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    command = [sys.executable, "-P", worker.__file__]
    return subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=DEVNULL, env=environment)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


@atexit.register
def _end_all() -> None:
    while _idle:
        _end(_idle.pop())
