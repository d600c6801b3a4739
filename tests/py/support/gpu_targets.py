"""A fixture that runs a test on each GPU target: on CPU tensors, a GPU or its stand-in."""

import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import backend_triton
import emulator
import pytest
import stand_in

from idxc.runtime.gpu import small_sorts
from idxc.runtime.hip import modules

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(params=[pytest.param("triton", marks=needs_triton), "hip"])
def target(request):
    if backend_triton.HAS_GPU:
        session = nullcontext()
    elif stand_in.ARCHITECTURE:
        stand_in.machine()
        if request.param == "hip":
            modules.find_compiler()  # which skips the test if `make hiprtc` has not run
        session = nullcontext()
    elif request.param == "triton":
        session = backend_triton.session()
    elif shutil.which(emulator.COMPILER):
        session = emulator.emulate(64, is_reversed=True)
    else:
        pytest.skip("the wave emulator needs g++")
    with session:
        yield request.param


@pytest.fixture
def kept_plans(monkeypatch):
    """Tiny indices get what larger ones do: a sort in runs, and a place in the cache."""
    monkeypatch.setattr(small_sorts, "AT_ONCE", -1)


@pytest.fixture
def torch_sorts(kept_plans, monkeypatch):
    """Tiny indices get what the largest do."""
    monkeypatch.setattr(small_sorts, "SMALL", -1)
