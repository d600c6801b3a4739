"""Triton in the shared suite: under its interpreter, or on a GPU for `make gpu-check`."""

import os
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec

import pytest
import torch
from harness import Backend, load_functions

from idxc.runtime.gpu import synchronize, target_for

HAS_GPU = os.environ.get("IDXC_GPU_CHECK") == "1"
DEVICE = "cuda" if HAS_GPU else "cpu"


@contextmanager
def interpreting():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_INTERPRET", "1")
        yield


session = nullcontext if HAS_GPU else interpreting


def _call_and_wait(function, *arguments):
    results = function(*arguments)
    synchronize()
    return results


def load_waiting(program):
    """Each call raises its own errors, on a GPU too."""
    return {name: partial(_call_and_wait, f) for name, f in load_functions(program).items()}


def backends():
    return [
        Backend(
            f"triton-{schedule}",
            target_for(torch.device(DEVICE), "triton", atomics=schedule == "atomic"),
            DEVICE,
            load_waiting,
            session,
            is_quick=lambda case: case.hot,  # the interpreter is slow, so only the main cases
            max_entries=10**9 if HAS_GPU or schedule == "sorted" else 1000,
            skip="" if find_spec("triton") else "Triton is not installed",
        )
        for schedule in ("sorted", "atomic")
    ]
