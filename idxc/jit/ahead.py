"""Starts on the C routines that nearly every model needs, while Dynamo still reads the first."""

from __future__ import annotations

import os
import threading
from contextlib import suppress
from functools import cache

from idxc.codegen.cpu.gemm import gemm_source
from idxc.errors import ToolchainError
from idxc.runtime.cpu import plans
from idxc.runtime.cpu.toolchain import load_library


def _build() -> None:
    with suppress(ToolchainError):  # Whoever needs the routine reports that.
        for biased in (False, True):
            load_library(gemm_source("f32", biased))
        plans.library()


@cache
def build_ahead() -> None:
    (thread := threading.Thread(target=_build, name="idxc-build")).start()
    # A data loader's worker could inherit the compiler's pipe, and the build would never end.
    os.register_at_fork(before=thread.join)
