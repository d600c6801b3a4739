"""Loops that once ran a lane at a time are vector loops, and give eager's values."""

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from vector_report import vector_loops

import idxc
from idxc.pipeline import compile_module
from idxc.runtime.cpu.toolchain import find_toolchain, usual_flags
from idxc.targets import find_target


def kernels_of(function, *arguments):
    return compile_module(idxc.import_fx(function, arguments), find_target("cpu"), True).kernels


def masked_rows(x, is_used):
    gate = torch.where(is_used[:, None], x, 0)
    return torch.where(is_used[:, None], gate * gate.sigmoid(), 0)


def test_several_selects_on_one_condition():
    if "-fno-thread-jumps" not in find_toolchain().flags:
        pytest.skip("only gcc reports its loops in this way")
    for kernel in kernels_of(masked_rows, torch.ones(5, 64), torch.ones(5, dtype=torch.bool)):
        *_, last = vector_loops(kernel.code, usual_flags(True))
        assert last.is_vectorised


def interleaved(x, bias, i):
    y = x + bias[i]
    turned = torch.stack([-y[:, 1::2], y[:, ::2].sin() * y[:, ::2]], -1).flatten(1)
    return turned.exp() * y[:, 1::3].sum(1, keepdim=True)


def test_interleaved_slices_divide_no_position():
    arguments = [*floats((7, 48), (3, 48)), torch.randint(3, (7,))]
    check_orders(torch.compile(interleaved, backend="idxc"), interleaved, arguments, orders=1)
    assert not any("idx_floordiv" in k.source for k in kernels_of(interleaved, *arguments))
