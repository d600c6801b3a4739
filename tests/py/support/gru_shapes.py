"""The fused GRU cell's shapes, which torch learns only by running its kernel on a GPU."""

from contextlib import contextmanager

import torch


def _shapes(inputs, hidden, state, *biases):
    torch._check(inputs.shape[0] == state.shape[0])
    return torch.empty_like(state), state.new_empty(state.shape[0], 5 * state.shape[1])


@contextmanager
def gru_shapes():
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not torch._C._dispatch_has_kernel_for_dispatch_key("aten::_thnn_fused_gru_cell", "Meta"):
            library.impl("_thnn_fused_gru_cell", _shapes, "Meta")
        yield
