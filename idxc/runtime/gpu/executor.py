"""Builds and loads `executor.c`, once for each kernel cache."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from enum import IntEnum, auto
from functools import cache
from importlib.resources import files
from typing import NamedTuple

from torch import Tensor

from idxc import torch_private as private
from idxc.errors import ToolchainError
from idxc.runtime.cpu.toolchain import built_file
from idxc.runtime.gpu.tape import Op, Register

_FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-fwrapv")
_TRAILING_WORDS = 2  # null pointers to scratch memory, which Triton adds to a kernel's parameters


class Record(IntEnum):
    """The words by which the executor knows a kernel."""

    LAUNCH = 0  # the address of the driver's function
    FUNCTION = auto()  # the kernel's handle, or 0 until it is loaded
    THREADS = auto()
    SHARED = auto()  # bytes
    CAPACITY = auto()  # the words of its only parameter, or 0 if each word is a parameter


class Executor(NamedTuple):
    run: Callable[..., None]
    launch: Callable[..., None]


@cache
def executor() -> Executor:
    constants = {member.name: member.value for member in (*Op, *Register)}
    constants |= {f"RECORD_{member.name}": member.value for member in Record}
    constants["TRAILING_WORDS"] = _TRAILING_WORDS
    enum = ", ".join(f"{name} = {value}" for name, value in constants.items())
    text = files("idxc.runtime.gpu").joinpath("executor.c").read_text(encoding="utf-8")
    path = built_file(f"enum {{ {enum} }};\n{text}", _FLAGS, ".so")
    try:
        functions = ctypes.PyDLL(str(path)).idx_functions
    except OSError as error:
        raise ToolchainError(
            f"cannot load idxc's launcher ({error}): if the cache is on a noexec mount, move it "
            "with IDXC_CACHE_DIR"
        ) from None
    functions.argtypes, functions.restype = [ctypes.py_object], ctypes.py_object
    return Executor(*functions((None, Tensor.data_ptr, private.reinterpret, ("out",))))
