"""`idxc.scatter` under TorchScript, torch.export and torch.compile."""

import subprocess
import sys

import pytest
import torch
from backend_checks import check, fresh_dynamo, parameter, profiled, step  # noqa: F401
from torch import Tensor

import idxc
import idxc.scatter as ts

INDEX = torch.tensor([3, 0, 3, 1, 3, 0, 3])


def layer(x: Tensor, index: Tensor, indptr: Tensor):
    """No call is told its result's size."""
    top, where = ts.scatter_max(x.sin(), index, 0)
    return ts.gather_csr(ts.segment_csr(top * 2, indptr), indptr) + 1, where


def in_torch(x, index, indptr):
    rows = [x.sin().masked_fill((index != k)[:, None], -2).max(0) for k in range(index.max() + 1)]
    top = torch.stack([row.values * (row.values > -2) for row in rows])
    where = torch.stack([row.indices.masked_fill(row.values == -2, len(x)) for row in rows])
    parts = (top * 2).split(indptr.diff().tolist())
    return torch.cat([part.sum(0).expand_as(part) for part in parts]) + 1, where


def check_layer(ours):
    for index, indptr in ((INDEX, [0, 1, 4]), (INDEX * 2, [0, 5, 7])):
        check(ours, in_torch, parameter(7, 3), index, torch.tensor(indptr))


class Layer(torch.nn.Module):
    def forward(self, x: Tensor, index: Tensor, indptr: Tensor):
        return layer(x, index, indptr)


def example():
    return parameter(7, 3), INDEX, torch.tensor([0, 1, 4])


def test_every_function_can_be_scripted():
    for name in {*ts.__all__} - {"install", "utils"}:
        torch.jit.script(getattr(ts, name))
    assert torch.jit.script(ts.utils.broadcast)(INDEX, torch.ones(2, 7, 3), 1).shape == (2, 7, 3)
    out = torch.ones(4)
    assert torch.jit.script(ts.scatter)(torch.ones(7), INDEX, 0, out) is out
    assert out.tolist() == [3, 2, 1, 5]
    with pytest.raises(torch.jit.Error, match="reduce is 'most'"):
        torch.jit.script(ts.scatter)(torch.ones(7), INDEX, reduce="most")


@pytest.mark.parametrize(
    "capture",
    [
        lambda: torch.jit.script(Layer()),
        lambda: torch.jit.trace(Layer(), example()),
        lambda: torch.export.export(Layer(), example()).module(),
        lambda: torch.export.export(Layer(), example(), strict=True).module(),
    ],
    ids=["script", "trace", "export", "strict export"],
)
def test_a_captured_model_has_the_same_gradients(capture):
    check_layer(capture())


@pytest.mark.parametrize(
    "backend", ["aot_eager", "idxc", pytest.param("inductor", marks=pytest.mark.ci)]
)
def test_no_backend_has_its_graph_broken(backend):
    torch._dynamo.utils.counters.clear()
    check_layer(torch.compile(layer, backend=backend, fullgraph=backend != "idxc"))
    assert not torch._dynamo.utils.counters["graph_break"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize("backend", ["eager", "idxc"])
def test_a_result_of_one_row_is_still_squeezed(backend):
    ours = torch.compile(lambda x, i: ts.scatter_sum(x, i, 0).squeeze(), backend=backend)
    assert ours(torch.ones(7, 3), INDEX).shape == (4, 3)
    assert ours(torch.ones(7, 3), INDEX * 0).shape == (3,)


@pytest.mark.parametrize("backend", ["aot_eager", "idxc"])
def test_a_size_may_be_a_tensor_and_out_is_written(backend):
    def pool(x, index, out):
        ts.scatter_add(x, index, 0, out=out)
        return ts.scatter_sum(x, index, 0, dim_size=index.max() + 2)

    pooled = torch.compile(pool, backend=backend)(torch.ones(7), INDEX, out := torch.ones(4))
    assert pooled.tolist() == [2, 1, 0, 4, 0] and out.tolist() == [3, 2, 1, 5]


def test_a_call_that_must_find_its_size_fuses_too():
    def spread(x, source, target):
        return ts.scatter_add(x[source].sin(), target, 0)

    ours, arguments = idxc.compile(spread), (torch.randn(4, 64), INDEX, INDEX.flip(0))
    torch.testing.assert_close(ours(*arguments), spread(*arguments))
    assert "idxc::gather_sin_scatter_add" in {e.name for e in profiled(lambda: ours(*arguments))}


@pytest.mark.ci
def test_saved_graphs_run_in_another_process(tmp_path):
    arguments = example()
    exported = torch.export.export(Layer(), arguments)
    torch.export.save(exported, tmp_path / "whole.pt2")
    torch.export.save(exported.run_decompositions(), tmp_path / "decomposed.pt2")
    torch.jit.script(Layer()).save(tmp_path / "scripted.pt")
    torch.save((arguments, in_torch(*arguments)), tmp_path / "values.pt")
    code = """
import torch, idxc.scatter
arguments, wanted = torch.load("values.pt")
models = [torch.export.load(f"{name}.pt2").module() for name in ("decomposed", "whole")]
for model in (*models, torch.jit.load("scripted.pt")):
    torch.testing.assert_close(model(*arguments), wanted)
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
