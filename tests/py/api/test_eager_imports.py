"""An imported module gives the model's answer at sizes 0 and 1, or refuses them."""

import numpy as np
import pytest
import torch
from c_library import Library
from derivative_cases import interpreted  # noqa: F401
from torch import nn
from torch.testing import assert_close

import idxc
from idxc.cli import main

MODEL = """
import torch

def mean_length(d, i):
    return d.new_zeros(()) if len(i) == 0 else d[i].mean()

def make():
    return mean_length, (torch.rand(7), torch.tensor([1, 5, 2]))
"""


@pytest.mark.ci
def test_a_branch_on_no_edges_is_required_by_every_way_out(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    assert main(["import", "model.py:make", "-o", "model.mlir"]) == 0
    assert main(["compile", "model.mlir", "-o", "folder"]) == 0
    assert main(["compile", "model.mlir", "--library", "-o", "c"]) == 0
    d, none, library = torch.rand(4), torch.zeros(0, dtype=torch.int64), Library("c", "model")
    for call in (idxc.load("folder"), lambda *arrays: library.call("main", *arrays)[0]):
        assert_close(call(d, torch.tensor([3])), d[3])
        with pytest.raises(idxc.ArgumentError, match="!= 0"):
            call(d, none)
    np.savez("none.npz", arg0=d.numpy(), arg1=none.numpy())
    assert main(["run", "model.mlir", "--inputs", "none.npz"]) != 0
    assert "!= 0" in capsys.readouterr().err


def normalised(d, i):
    mean, variance = d.new_zeros(3), d.new_ones(3)
    nn.functional.batch_norm(d[i], mean, variance, training=True)
    return mean


NO_EDGES, ONE_EDGE = {(4, 0), (1, 0), (0, 0)}, {(4, 1), (1, 1)}
# Each model, and the counts of nodes and edges that its module may refuse.
MODELS = {
    "mean": (lambda d, i: d[i].mean(), set()),
    "sums": (lambda d, i: torch.zeros_like(d).index_add(0, i, d[i]).softmax(0), set()),
    "variance": (lambda d, i: d[i].var(0), set()),
    "truth": (lambda d, i: d[i].sum() if i.numel() else d.sum(), NO_EDGES),
    "one": (lambda d, i: d[i] * (2 if len(i) == 1 else 3), ONE_EDGE),
    "ratio": (lambda d, i: d[i] * (2 if len(i) / 2 > 0.6 else 3), NO_EDGES | ONE_EDGE),
    "both": (lambda d, i: d.sum() + (1 if len(d) + len(i) == 0 else 0), {(0, 0)}),
    "max": (lambda d, i: d[i].sum() / max(len(i), 1), NO_EDGES),
    "sym_max": (lambda d, i: d[i].sum() / torch.sym_max(len(i), 1), NO_EDGES),
    "squeeze": (lambda d, i: d[i].squeeze(), ONE_EDGE),
    "first two": (lambda d, i: d[i][:2], NO_EDGES | ONE_EDGE),
    "extreme": (lambda d, i: d[i].amax(0), NO_EDGES),
    "extreme of a mask": (lambda d, i: d[i][i > 0].max(), set()),
    "batch norm": (normalised, NO_EDGES | ONE_EDGE),
}


@pytest.mark.usefixtures("interpreted")
@pytest.mark.filterwarnings("ignore:var")
@pytest.mark.parametrize("name", MODELS)
def test_small_sizes_give_the_models_answer_or_a_refusal(name):
    model, refused = MODELS[name]
    module = idxc.compile(idxc.import_fx(model, (torch.randn(7, 3), torch.arange(5))))
    for nodes, edges in sorted(NO_EDGES | ONE_EDGE | {(1, 3), (4, 3)}):
        d, i = torch.randn(nodes, 3), torch.arange(edges) % max(nodes, 1)
        if (nodes, edges) in refused:
            with pytest.raises(idxc.ArgumentError, match="the model was traced for"):
                module(d, i)
        elif name == "extreme of a mask" and not i.any():
            with pytest.raises(idxc.ArgumentError, match=r"!= 0, where N\d is from aten.index at"):
                module(d, i)
        else:
            assert_close(module(d, i), model(d, i), equal_nan=True)


@pytest.mark.ci
@pytest.mark.usefixtures("interpreted")
def test_an_exported_programs_limits_are_required():
    class Model(nn.Module):
        def forward(self, d):
            return d.sum(0) if d.shape[0] > 3 else -d.sum(0)

    shapes = {"d": {0: torch.export.Dim("rows", min=4, max=9)}}
    program = torch.export.export(Model(), (torch.randn(5, 2),), dynamic_shapes=shapes)
    module = idxc.compile(idxc.import_fx(program))
    assert_close(module(d := torch.randn(6, 2)), d.sum(0))
    for count in (1, 3, 10):
        with pytest.raises(idxc.ArgumentError, match="the model"):
            module(torch.randn(count, 2))


@pytest.mark.usefixtures("interpreted")
def test_a_squeezed_mask_of_one_row_is_refused():
    def model(d, i):
        return d[(i > 0).nonzero().squeeze()].sum(0)

    d = torch.randn(4, 3)
    module = idxc.compile(idxc.import_fx(model, (d, torch.arange(4))))
    for i in (torch.arange(4), torch.zeros(4, dtype=torch.int64)):
        assert_close(module(d, i), model(d, i))
    with pytest.raises(idxc.ArgumentError, match=r"!= 1, where N\d is from aten.nonzero at"):
        module(d, torch.tensor([0, 0, 1, 0]))
