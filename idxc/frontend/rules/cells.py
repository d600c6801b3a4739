"""The fused gates of `LSTMCell` and `GRUCell`. On the CPU torch spells them out itself.

The last result of each is the workspace that torch's own backward op reads.
"""

from __future__ import annotations

from idxc.frontend.rules.pointwise import sigmoid, tanh
from idxc.frontend.rules.registry import Call, OpClass, check, rule
from idxc.frontend.rules.terms import Term, concat


def _gates(joined: Term, bias: Term | None, state: Term, count: int) -> list[Term]:
    rows, width = state.shape
    check(joined.shape == (rows, count * width), f"it needs {count} gates of the state's shape")
    joined = joined.widened() if bias is None else joined.widened() + bias.widened()
    return [joined.slice(1, number * width, width) for number in range(count)]


@rule("_thnn_fused_lstm_cell", OpClass.OTHER)
def lstm_cell(
    call: Call, inputs: Term, hidden: Term, cell: Term, bias: Term | None, other_bias: Term | None
) -> list[Term]:
    pairs = zip(_gates(inputs, bias, cell, 4), _gates(hidden, other_bias, cell, 4), strict=True)
    i, f, g, o = (a + b for a, b in pairs)
    i, f, g, o = sigmoid(i), sigmoid(f), tanh(g), sigmoid(o)
    new = f * cell.widened() + i * g
    return [o * tanh(new), new, concat([i, f, g, o], 1)]


@rule("_thnn_fused_gru_cell", OpClass.OTHER)
def gru_cell(
    call: Call, inputs: Term, hidden: Term, state: Term, bias: Term | None, other_bias: Term | None
) -> list[Term]:
    x_reset, x_update, x_new = _gates(inputs, bias, state, 3)
    h_reset, h_update, h_new = _gates(hidden, other_bias, state, 3)
    reset, update, old = sigmoid(x_reset + h_reset), sigmoid(x_update + h_update), state.widened()
    new = tanh(x_new + reset * h_new)
    return [new + update * (old - new), concat([reset, update, new, old, h_new], 1)]
