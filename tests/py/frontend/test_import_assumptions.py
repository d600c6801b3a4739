"""What `import_fx` takes from its example, and tests at each call."""

import importlib

import pytest
import torch

import idxc
from idxc.errors import AssumptionError


def imported(function, *example):
    return idxc.compile(idxc.import_fx(function, example))


BRANCHES = {
    "a tensor": lambda x: x * 2 if x.sum() > 0 else x,
    "a float": lambda x: x * 2 if 0.5 * x.max().item() > 0.1 else x,
    "a mask": lambda x: x * 2 if len(x[x > 0]) > 1 else x,
    "all": lambda x: x if not (x > 0).all() else x * 2,
    "an integer": lambda x: x * int(x[0] > 0) * 2,
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_goes_as_in_the_example(name):
    run, x = imported(BRANCHES[name], torch.ones(4)), torch.rand(7) + 1
    torch.testing.assert_close(run(x), x * 2)
    with pytest.raises(AssumptionError, match=r"other data.*test_import_assumptions.py:\d+"):
        run(-x)


def test_a_loop_over_a_count_from_data_is_the_examples():
    def function(x, count):
        return sum(x**k for k in range(int(count)))

    run = imported(function, torch.ones(5), torch.tensor(3))
    assert run(torch.tensor([1.0, 2]), torch.tensor(3)).tolist() == [3, 7]
    with pytest.raises(AssumptionError):
        run(torch.ones(3), torch.tensor(2))


def test_int_stays_pythons_where_a_module_uses_it_as_a_type(tmp_path, monkeypatch):
    (tmp_path / "typed.py").write_text(
        "import torch\ndef model(n):\n    return torch.ones(int(n)) * (type(len([])) is int)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    run = imported(importlib.import_module("typed").model, torch.tensor(2))
    assert run(torch.tensor(2)).tolist() == [1, 1]
    with pytest.raises(AssumptionError):
        run(torch.tensor(3))


def test_recording_counts_as_compiling():
    def function(x):
        return x + torch.compiler.is_compiling()

    for run in (imported(function, torch.ones(2)), idxc.compile(function, pure=True)):
        assert run(torch.ones(2)).tolist() == [2, 2]
    assert not torch.compiler.is_compiling()


def test_a_model_that_cannot_take_its_gradient_while_compiling():
    def forces(x):
        x = x if torch.compiler.is_compiling() else x.detach().requires_grad_()
        return torch.autograd.grad(x.square().sum(), x)[0]

    assert imported(forces, torch.ones(2))(torch.ones(3)).tolist() == [2] * 3


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.round()

    @staticmethod
    def backward(ctx, g):
        return g * ctx.saved_tensors[0]


def test_a_custom_function_gives_its_own_forces_and_no_other_derivative():
    def function(x):
        energy = Steep.apply(x := x.detach().requires_grad_()).square().sum()
        return energy, torch.autograd.grad(energy, x)[0]

    x = 3 * torch.randn(9)
    torch.testing.assert_close(imported(function, torch.ones(4))(x), function(x))
    with pytest.raises(idxc.UnsupportedError, match="whose backward it does not hold"):
        imported(Steep.apply, x)(x.requires_grad_()).sum().backward()


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.turns = torch.nn.Linear(4, 4), 2

    def forward(self, x, scale: float = 2.0):
        shape, pieces = x.shape[:-1] + [2, 2], [torch.zeros(x.size(0), 4, dtype=x.dtype)]  # noqa: RUF005
        for turn in range(self.turns):
            pieces.append(self.layer(x) * scale if turn > 0 else x)
        first, second = torch.stack(pieces).sum(0).reshape(shape).unbind(-1)
        return first - second, second / len(x)


def test_torchscript_keeps_sizes_symbolic():
    model, x = torch.jit.script(Scripted()), torch.randn(9, 4)
    run = imported(model, torch.ones(5, 4))
    torch.testing.assert_close(run(x, *model.parameters()), model(x))


def test_a_library_keeps_its_lengths_and_is_named_in_a_refusal(tmp_path, monkeypatch):
    (home := tmp_path / "site-packages" / "fields").mkdir(parents=True)
    (home / "helpers.py").write_text("def mean(x):\n    return x.sum() / len(x)\n")
    (home / "__init__.py").write_text(
        "import torch\nfrom fields.helpers import mean\n"
        "class Model(torch.nn.Module):\n"
        "    def forward(self, x, bad=False):\n"
        "        return x.numpy() if bad else mean(x)\n"
    )
    monkeypatch.syspath_prepend(home.parent)
    model = importlib.import_module("fields").Model()
    assert imported(model, torch.ones(3))(torch.arange(5.0)) == 2
    with pytest.raises(idxc.UnsupportedError, match=r"at __init__.py:5, called at test_import_a"):
        idxc.import_fx(lambda x: model(x, True), torch.ones(3))
