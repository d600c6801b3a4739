"""idxc.group_index_select against a loop of `index_select`."""

import pytest
import torch
from xdsl.dialects.builtin import ModuleOp

import idxc
from idxc.library import group_select
from idxc.pipeline import compile_module
from idxc.program.artifact import Launch, MakePlans
from idxc.targets import find_target

SHAPES = [(9, 16), (200, 3), (5,), (4, 2, 5), (6, 16)]
INDEX_TYPES = [torch.int64, torch.uint8, torch.int8, torch.int16, torch.int32]


def group(counts):
    torch.manual_seed(0)
    tables = [torch.randn(shape, requires_grad=True) for shape in SHAPES]
    draws = zip(SHAPES, counts, INDEX_TYPES, strict=True)
    return tables, [torch.randint(shape[0], [n], dtype=dtype) for shape, n, dtype in draws]


@pytest.mark.parametrize("counts", [(30, 7, 12, 1, 40), (0, 3000, 0, 2, 1)], ids=str)
def test_results_and_gradients(counts):
    tables, indices = group(counts)
    results = idxc.group_index_select(tables, indices)
    expected = [x.double().index_select(0, i.long()) for x, i in zip(tables, indices, strict=True)]
    torch.testing.assert_close(results, [e.float() for e in expected], rtol=0, atol=0)
    seeds = [torch.randn_like(result) for result in results]
    wanted = torch.autograd.grad(expected, tables, [seed.double() for seed in seeds])
    torch.testing.assert_close(torch.autograd.grad(results, tables, seeds), wanted)


@pytest.mark.parametrize("target", ["cpu", "triton", "hip"])
def test_one_launch_each_way_and_plans_are_kept(target):
    tables, indices = group([3] * 5)
    pairs = zip(tables, indices, strict=True)
    signature = tuple((x.dtype, x.dim(), i.dtype, i.dim()) for x, i in pairs)
    function = group_select._build(signature, tuple(shape[1:] for shape in SHAPES))
    program = compile_module(ModuleOp([function]), find_target(target, atomics=False), grad=True)
    for compiled in program.functions:
        assert sum(isinstance(step, Launch) for step in compiled.steps) == 1
    steps = [step for compiled in program.functions for step in compiled.steps]
    requests = [r for step in steps if isinstance(step, MakePlans) for r in step.requests]
    assert [request.cached for request in requests] == [True] * 5


def test_bad_calls():
    tables, indices = group([3] * 5)
    assert idxc.group_index_select([], []) == []
    with pytest.raises(idxc.ArgumentError, match="5 inputs and 4 indices"):
        idxc.group_index_select(tables, indices[:4])
    with pytest.raises(idxc.ArgumentError, match=r"indices\[0\] has dtype torch.float32"):
        idxc.group_index_select(tables[:1], [indices[0].float()])
    with pytest.raises(idxc.ArgumentError, match=r"indices\[0\] must be a tensor"):
        idxc.group_index_select(tables[:1], [[0]])
    indices[3][1] = 4
    with pytest.raises(IndexError, match=r"group_index_select\[3\]: index 4 .* size 4"):
        idxc.group_index_select(tables, indices)
