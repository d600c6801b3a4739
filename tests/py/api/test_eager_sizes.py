"""The sizes of a call choose how it is compiled, and never make Dynamo compile it again."""

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from torch import nn


class Layers(nn.Module):
    """The widths differ, so each product pays to move at another count of edges a node."""

    def __init__(self):
        super().__init__()
        widths = (8, 16, 12, 24, 8)
        self.layers = nn.ModuleList(map(nn.Linear, widths, widths[1:]))

    def forward(self, x, features, source, target):
        for layer in self.layers:
            messages = layer(x[source] * features)
            x = messages.new_zeros(len(x), layer.out_features).index_add(0, target, messages)
        return x


@pytest.mark.ci
def test_minibatches_of_one_to_four_edges_a_node_share_their_compilations():
    torch.manual_seed(0)
    model = Layers().double()
    compiled = torch.compile(model, backend="idxc")

    def check(nodes, edges):
        x, features = torch.randn(nodes, 8).double(), torch.randn(edges, 1).double()
        given = x, features, *(torch.randint(nodes, (edges,)) for _ in range(2))
        found, wanted = (
            torch.autograd.grad(run(*given).square().sum(), model.parameters())
            for run in (compiled, model)
        )
        torch.testing.assert_close(found, wanted)
        with torch.no_grad():
            torch.testing.assert_close(compiled(*given), model(*given))

    check(50, 199)
    check(45, 177)  # which makes the sizes dynamic
    with torch.compiler.set_stance("fail_on_recompile"):
        for edges in range(41, 170, 10):
            check(40, edges)
