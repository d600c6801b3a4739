"""Sizes that are read from tensors stay in one graph, and a wrong guess about one does no harm."""

import copy
import logging

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from torch import nn

import idxc
from idxc.frontend.split.mask_positions import positions_by_kind

pytestmark = pytest.mark.usefixtures("interpreted")


def compiled(function, **options):
    return torch.compile(function, backend="idxc", options=options or None)


def pooled(x, batch):
    return x.new_zeros(int(batch.max()) + 1, x.size(1)).index_add(0, batch, x)


def padded(x, batch):
    counts = batch.bincount()
    longest, starts = int(counts.max()), counts.cumsum(0) - counts
    places = torch.arange(len(batch)) - starts[batch] + batch * longest
    dense = x.new_zeros(len(counts) * longest, x.size(1)).index_copy(0, places, x)
    return dense.view(-1, longest, x.size(1)).softmax(1).flatten(0, 1)[places]


def distinct(x, batch):
    values, inverse = batch.unique(return_inverse=True)
    return x.new_zeros(len(values), x.size(1)).index_add(0, inverse, x)[inverse] * x


def branching(x, batch):
    return x[batch].sin() if (batch[1:] >= batch[:-1]).all() else x[batch].cos()


READS = {
    "maximum": pooled,
    "padded": padded,
    "unique": distinct,
    "nonzero": lambda x, batch: x[batch.nonzero()[:, 0]].tanh(),
    "repeated": lambda x, batch: x[torch.arange(len(x)).repeat_interleave(batch)].tanh(),
    "window": lambda x, batch: x[batch][batch[1] : batch[-1] + 2].exp(),
    "branch": branching,
}
USUAL = [0, 0, 1, 1, 1, 2, 3]
OTHERS = [0, 1, 1, 2, 2, 2, 2], [0] * 7, [0, 0, 0, 0, 0, 0, 1], [1, 6, 0, 2, 5, 4, 3], USUAL


@pytest.mark.parametrize("name", READS)
def test_one_graph_gives_eagers_answer_for_any_data(name):
    function, [x] = READS[name], floats((7, 3))
    assert not idxc.explain(function, x, torch.tensor(USUAL)).breaks
    ours = compiled(function)
    for batch in (USUAL, *OTHERS):
        values = sorted(batch) if name == "padded" else batch
        check_orders(ours, function, [x, torch.tensor(values)], orders=1)


class Stateful(nn.Module):
    """Its size is known only once it has drawn numbers and updated its statistics."""

    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(3, dtype=torch.float64)

    def forward(self, x, i, least):
        y = self.norm(x[i]) + torch.rand(3, dtype=torch.float64)
        return y[y[:, 0] > least].squeeze().cumsum(0), torch.rand(2)


def test_a_wrong_guess_leaves_no_trace(caplog):
    plain = Stateful()
    model, [x], i = copy.deepcopy(plain), floats((7, 3)), torch.tensor(USUAL)
    ours = compiled(model, fallback_random=True)
    with caplog.at_level(logging.INFO, "idxc"):
        for least in (-9.0, 9.0, -9.0):
            found = []
            for run, owner in ((ours, model), (plain, plain)):
                torch.manual_seed(1)
                found.append([run(x, i, torch.tensor(least)), owner.state_dict(), torch.rand(2)])
            torch.testing.assert_close(*found)
    assert caplog.text.count("starts again") == 1


def test_a_frame_of_any_signature_starts_again(caplog):
    scale, calls = torch.tensor(3.0, dtype=torch.float64), []

    def function(x, /, *indices, shift=1.0, **named):
        calls.append(len(calls))
        inner = lambda rows: rows * scale + shift + named["more"] * x.sum()  # noqa: E731
        return inner(x[indices[0][indices[0] > 1]].squeeze()).cumsum(0)

    ours, [x] = compiled(function), floats((7, 3))
    with caplog.at_level(logging.INFO, "idxc"):
        for values in (USUAL, [0, 0, 0, 0, 0, 0, 3], USUAL):
            found = []
            for run in (ours, function):
                calls.clear()
                found.append([run(x, torch.tensor(values), shift=2.0, more=0.5), len(calls)])
            torch.testing.assert_close(*found)
    assert "starts again" in caplog.text


def test_an_error_that_depends_on_the_data_is_eagers():
    ours, [x] = compiled(pooled), floats((7, 3))
    ours(x, torch.tensor(USUAL))
    with pytest.raises(RuntimeError, match="negative dimension"):
        ours(x, torch.full([7], -4))


def test_a_loop_that_the_data_ends():
    def function(x, i):
        while i.max() > 0:
            x, i = x[i].sin(), i // 2
        return x

    ours, [x] = compiled(function), floats((7, 3))
    for values in (USUAL, *OTHERS):
        torch.testing.assert_close(ours(x, torch.tensor(values)), function(x, torch.tensor(values)))


def test_a_scrap_never_starts_inductor(monkeypatch):
    def function(x, i):
        y = (x[i] * 2).tanh()
        torch._dynamo.graph_break()
        return (y.sin() + y.cos() * y).exp().sum(1)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx_inner", None)
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", None)
    check_orders(compiled(function), function, [*floats((7, 3)), torch.tensor(USUAL)], orders=1)


def test_one_sort_gives_the_positions_of_each_kind():
    kinds, values = torch.randint(-3, 9, (200,)), (5, 0, -1, 2, 40)
    kinds[:2] = torch.tensor([1 << 40, -(1 << 40)])
    wanted = tuple((kinds == value).nonzero() for value in values)
    torch.testing.assert_close(positions_by_kind(kinds, values), wanted)
