"""A fixture that runs a test on each GPU target: interpreted and emulated, or on a GPU."""

import shutil
from contextlib import nullcontext
from importlib.util import find_spec

import backend_triton
import emulator
import pytest

needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")


@pytest.fixture(params=[pytest.param("triton", marks=needs_triton), "hip"])
def target(request):
    if backend_triton.HAS_CARD:
        session = nullcontext()
    elif request.param == "triton":
        session = backend_triton.session()
    elif shutil.which(emulator.COMPILER):
        session = emulator.emulate(64, is_reversed=True)
    else:
        pytest.skip("the wave emulator needs g++")
    with session:
        yield request.param
