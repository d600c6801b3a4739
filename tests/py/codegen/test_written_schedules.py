"""Schedules written by hand: each `sched.if` prints as its test, and a target refuses by name."""

from contextlib import nullcontext

import pytest
import torch
from backend_triton import interpreting
from emulator import emulate
from hip_forms import FORMS, compile_form

from idxc.errors import UnsupportedError
from idxc.pipeline import compile_module
from idxc.runtime.host import load_functions
from idxc.source import parse_module
from idxc.targets import find_target

# Beside a sum by segments, it marks the empty segments twice, and then the others.
MODULE = """
!marks = tensor<?xf32, #idx.dims<"N">>
builtin.module attributes {{idx.scheduled_for = "{scheduled_for}"}} {{
  func.func @main(%i: tensor<?xi64, #idx.dims<"E">>, %x: tensor<?xf32, #idx.dims<"E">>, %n: !marks)
      -> (!marks, !marks, !marks, !marks) {{
    %plan = idx.plan %i : !idx.plan<"E", "N">
    %a, %b, %c, %d = sched.launch @k[%x] by %plan sizes ["N", "E"] : !marks, !marks, !marks, !marks
    func.return %a, %b, %c, %d : !marks, !marks, !marks, !marks
  }}
  sched.kernel @k(%x: memref<?xf32>, %sums: memref<?xf32>, %once: memref<?xf32>,
      %twice: memref<?xf32>, %others: memref<?xf32>)
      roles ["segment", "entry"] widths [0, 0] sizes 2 writes 4 {{
    sched.stage main {{
      sched.parallel axes [] {parallel} {{
        sched.segments (%s) axes [0] chunk 4 {merged} {{
          %one = idx.constant 1.0 : f32
          sched.if empty {{ sched.store %one to %once[%s] }}
          sched.if empty {{ sched.store %one to %twice[%s] }}
          sched.chunks {{
            sched.if first {{ sched.if filled {{ sched.store %one to %others[%s] }} }}
            %sum = sched.accumulator add axes [0] : !sched.array<f32>
            sched.for (%e) axes [1] {{
              %v = sched.load %x[%e] : f32
              sched.accumulate %sum, %v
            }}
            sched.fold %sum
            sched.if whole {{
              %total = sched.read %sum : f32
              sched.store %total to %sums[%s]
            }} else {{
              sched.save %sum
            }}
          }}
        }}
      }}
    }}
    sched.stage fix_up {{
      sched.parallel axes [] {parallel} {{
        sched.segments (%s) axes [0] chunk 4 {merged} long {{
          %sum = sched.accumulator add axes [0] : !sched.array<f32>
          sched.merge %sum
          %total = sched.read %sum : f32
          sched.store %total to %sums[%s]
        }}
      }}
    }}
  }}
}}
"""
BLOCKS = "with <rows = [2], widths = [1], least = [0], lanes = 2>"


def module_for(name, merged):
    scheduled_for = name if name == "cpu" else f"{name} sm_90 with atomics"
    parallel = BLOCKS if name == "triton" else ""
    text = MODULE.format(scheduled_for=scheduled_for, parallel=parallel, merged="merged" * merged)
    return parse_module(text), find_target(name, None if name == "cpu" else "sm_90")


@pytest.mark.parametrize(
    ("name", "session"), [("cpu", nullcontext), ("triton", interpreting), ("hip", emulate)]
)
def test_tests_in_a_row(name, session):
    lengths = torch.tensor([0, 3, 0, 0, 14, 1])
    index, x = torch.repeat_interleave(lengths), torch.arange(18.0)
    program = compile_module(*module_for(name, merged=name == "hip"))
    with session():
        main = load_functions(program)["main"]
        found = main(index, x, torch.zeros(6), out=[torch.zeros(6) for _ in range(4)])
    marks = [lengths == 0, lengths == 0, lengths > 0]
    wanted = [torch.zeros(6).index_add(0, index, x), *(mark.float() for mark in marks)]
    torch.testing.assert_close(list(found), wanted)


@pytest.mark.parametrize("name", ["cpu", "triton", "hip"])
def test_a_target_refuses_by_name_what_it_cannot_print(name):
    complaint = f"<string>:15: the {name} target cannot print sched.segments .*`merged`"
    with pytest.raises(UnsupportedError, match=complaint):
        compile_module(*module_for(name, merged=name != "hip"))


def test_c_refuses_to_keep_the_last_of_several_lanes():
    """Its lanes have no order. Only a kernel that is written by hand asks for this."""
    [form] = (form for form in FORMS if form.name == "last_of_a_dense_row")
    with pytest.raises(UnsupportedError, match=r"cannot print sched\.accumulator of `last`"):
        compile_form(form, find_target("cpu"))
