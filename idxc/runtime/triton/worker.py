"""Compiles a kernel with Triton. As a script, it does so for `workers.py` until it is left idle.

It imports nothing of idxc's, which would bring torch and seconds of waiting.
"""

from __future__ import annotations

import os
import pickle
import select
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

IDLE_SECONDS = 30


def load_module(path: Path) -> ModuleType:
    module = ModuleType("idxc_kernels")
    exec(compile(path.read_text(encoding="utf-8"), path, "exec"), vars(module))
    return module


def compile_function(function: Any, target: Any, job: dict[str, Any]) -> Any:
    """The job numbers its parameters."""
    import triton

    names = function.arg_names
    source = triton.compiler.ASTSource(
        function,
        dict(zip(names, job["types"], strict=True)),
        {names[position]: value for position, value in job["constants"].items()},
        {(position,): promised for position, promised in job["promises"].items()},
    )
    return triton.compile(source, target=target, options=job["options"])


def serve() -> None:
    import triton

    answers = os.dup(1)
    os.dup2(2, 1)  # Triton may print
    while select.select([sys.stdin], [], [], IDLE_SECONDS)[0]:
        environment, path, name, target, job = pickle.load(sys.stdin.buffer)
        os.environ.clear()
        os.environ.update(environment)
        # Kernels ask the driver for the target, and the real one would start the GPU.
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda t=target: t))
        compile_function(getattr(load_module(path), name), target, job)
        os.write(answers, b".")


if __name__ == "__main__":
    serve()
