"""A GPU's fused recurrent cells, against the cells that torch spells out on the CPU."""

import torch
from any_order import floats
from gru_shapes import gru_shapes
from importing import Interpreted, with_gradients

aten = torch.ops.aten


def check(cell, fused, spelt):
    def ours(x, hidden, state):
        gates = x @ cell.weight_ih.t(), hidden @ cell.weight_hh.t()
        return fused(*gates, state, cell.bias_ih, cell.bias_hh)[:-1]

    x, hidden, state = floats((5, 2), (5, 3), (5, 3))
    given = x, hidden, state if isinstance(cell, torch.nn.LSTMCell) else hidden
    sources = [x, hidden, *cell.parameters()]
    found, wanted = (with_gradients(f(*given), sources) for f in (Interpreted(ours), spelt))
    torch.testing.assert_close(found, wanted)


def test_lstm():
    cell = torch.nn.LSTMCell(2, 3).double()
    check(cell, aten._thnn_fused_lstm_cell, lambda x, *states: cell(x, states))


def test_gru():
    cell = torch.nn.GRUCell(2, 3).double()
    with gru_shapes():
        check(cell, aten._thnn_fused_gru_cell, lambda x, hidden, _: (cell(x, hidden),))
