"""TorchScript modules stay in the graph, and idxc compiles what is in them."""

import pytest
import torch
from any_order import check_orders, floats
from backend_checks import compiled, fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401

pytestmark = [pytest.mark.filterwarnings("ignore:.*jit"), pytest.mark.usefixtures("interpreted")]
INDEX = torch.tensor([2, 0, 2, 1])


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = torch.nn.Linear(3, 3).double(), 2

    def forward(self, x, index, shift: float = 0.5):
        rows = self.linear(x)[index].reshape(index.size(0), -1)
        return rows.sin() * self.scale + (shift if self.training else 0.0)


class InPlace(torch.nn.Module):
    def forward(self, x, index):
        return x.mul_(2)[index]


class Filling(torch.nn.Module):
    def forward(self, x, index):
        result = x.new_zeros((index.size(0), 3))
        result.narrow(1, 0, 2).add_(x[index].narrow(1, 1, 2)).mul_(2)
        return result


class Model(torch.nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.jit.script(kind()) for _ in range(2))

    def forward(self, x):
        for layer in self.layers:
            x = layer(x := x + 1, INDEX) + x[:4]
        return x


def test_a_module_is_compiled_and_its_attributes_are_followed():
    ours, given = compiled(model := Model(Layer)), floats((5, 3))
    check_orders(ours, model, given)
    found, wanted = (
        torch.autograd.grad(f(*given).sum(), [*model.parameters()]) for f in (ours, model)
    )
    torch.testing.assert_close(found, wanted)
    model.eval().layers[0].scale = 3
    model.layers[1].linear.weight = torch.nn.Parameter(*floats((3, 3)))
    torch.testing.assert_close(ours(*given), model(*given))
    model.layers[0] = torch.jit.script(Layer())
    torch.testing.assert_close(ours(*given), model(*given))


def test_one_that_writes_is_left_to_torch():
    model = Model(InPlace)
    check_orders(compiled(model, fullgraph=False, strict=False), model, floats((5, 3)))


def test_one_that_writes_only_to_what_it_made_is_compiled():
    model = Model(Filling)
    check_orders(compiled(model), model, floats((5, 3)))
