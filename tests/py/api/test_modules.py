"""A compiled model is a module like any other."""

import copy
import io

import pytest
import torch
from backend_checks import fresh_dynamo, profiled  # noqa: F401
from torch import nn

import idxc

IDS = torch.tensor([1, 4, 1, 0])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(5, 4)
        self.register_buffer("scale", torch.rand(4))

    def forward(self, ids):
        return self.table(ids) * (self.scale if self.training else -self.scale)


def in_place(model):
    model.compile(backend="idxc")
    return model


WAYS = {
    "compile": idxc.compile,
    "pure": lambda model: idxc.compile(model, pure=True),
    "backend": lambda model: torch.compile(model, backend="idxc", options={"strict": True}),
    "in place": in_place,
}


def by_hand(state, sign=1):
    weight, scale = (next(v for k, v in state.items() if n in k) for n in ("weight", "scale"))
    return weight[IDS] * scale * sign


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("way", WAYS)
def test_state_mode_and_dtype_are_followed(way):
    model = WAYS[way](Model())
    model(IDS)
    state = {name: torch.randn_like(value) for name, value in model.state_dict().items()}
    model.load_state_dict(state)
    torch.testing.assert_close(model(IDS), by_hand(state))
    assert model.eval() is model and not model.training
    torch.testing.assert_close(model(IDS), by_hand(state, -1))
    assert model.train().to(torch.float64) is model
    torch.testing.assert_close(model(IDS), by_hand(state).double(), atol=1e-6, rtol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_has_its_own_weights(way, duplicate):
    model = WAYS[way](Model())
    before = model(IDS).detach()
    twin = duplicate(model).eval()
    twin.table.weight.data.normal_()
    torch.testing.assert_close(twin(IDS), by_hand(twin.state_dict(), -1))
    twin(IDS).sum().backward()
    assert model.table.weight.grad is None and torch.equal(model(IDS), before)
    # Torch drops what `Module.compile` made from every copy.
    is_compiled = any(event.name.startswith("idxc::") for event in profiled(lambda: twin(IDS)))
    assert is_compiled or way == "in place"


def test_hooks_and_checkpoints_pass_between_a_model_and_its_stand_in():
    model = Model()
    model.register_state_dict_post_hook(lambda _, state, *rest: state.update(extra=IDS))
    model.register_load_state_dict_pre_hook(lambda _, state, *rest: state.pop("extra"))
    ours = idxc.compile(model)
    assert ours.state_dict().keys() == {"scale", "table.weight", "extra"}
    ours.load_state_dict(model.state_dict())
    model.load_state_dict(ours.state_dict())
