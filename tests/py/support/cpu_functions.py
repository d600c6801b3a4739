"""Small helpers for the tests of the C kernels."""

from contextlib import contextmanager

import torch
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.types import tensor_type
from idxc.pipeline import compile_module
from idxc.runtime.host import load_functions
from idxc.targets import find_target


def compiled(body, *arguments):
    """`body(builder, *values)` as a host function. Each argument is a shape and a dtype."""
    module = ModuleOp([build_function("main", [tensor_type(*a) for a in arguments], body)])
    return load_functions(compile_module(module, find_target("cpu")))["main"]


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)
