"""Programs with ops of many operands: they stay right, and cheap to compile."""

import cProfile

import torch
from harness import call_interpreter
from torch.testing import assert_close
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import OpOperands

from idxc.autodiff.derive import vjp_function
from idxc.dialects import rewiring
from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F64
from idxc.dialects.types import tensor_type
from idxc.pipeline import LOWERING, run_passes
from idxc.targets import find_target


def shuffled_columns(count):
    """The columns in reverse, each as a result and then all of them joined."""

    def body(b, x):
        columns = [b.apply("mul", b.slice(x, 1, k, 1), 1) for k in reversed(range(count))]
        return [*columns, b.apply("sin", b.concat(columns, 1))]

    function = build_function("f", [tensor_type([2, count], F64)], body)
    return vjp_function(function, "f", [0], [count])


def test_wide_ops_are_rewired_at_once(monkeypatch):
    count, set_one, widths = 12, OpOperands.__setitem__, []
    monkeypatch.setattr(rewiring, "WIDE", 8)
    monkeypatch.setattr(
        OpOperands, "__setitem__", lambda all, *rest: (widths.append(len(all)), set_one(all, *rest))
    )
    function = shuffled_columns(count)
    run_passes(ModuleOp([function]), LOWERING, find_target("cpu"))
    assert max(widths) <= 8

    x, g = torch.randn(2, 2, count, dtype=torch.float64)
    expected = [*x.flip(1).split(1, 1), x.flip(1).sin(), x.cos() * g.flip(1)]
    assert_close(list(call_interpreter(function, x, g)), expected)


def test_transposing_many_slices_takes_linear_work():
    def calls(count):
        with cProfile.Profile() as profile:
            shuffled_columns(count)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls(200) < 4.2 * calls(50)
