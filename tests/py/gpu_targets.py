"""A fixture that runs a test on each GPU target: on CPU tensors, a GPU or its stand-in."""

import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import backend_triton
import emulator
import hip_assembly
import pytest
import stand_in

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(params=[pytest.param("triton", marks=needs_triton), "hip"])
def target(request):
    if backend_triton.HAS_CARD:
        session = nullcontext()
    elif stand_in.ARCHITECTURE:
        stand_in.machine()
        if request.param == "hip":
            hip_assembly.installed("libhiprtc.so")
        session = nullcontext()
    elif request.param == "triton":
        session = backend_triton.session()
    elif shutil.which(emulator.COMPILER):
        session = emulator.emulate(64, is_reversed=True)
    else:
        pytest.skip("the wave emulator needs g++")
    with session:
        yield request.param
