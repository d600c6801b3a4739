"""States as a release saved them, for an f32 table and a bf16 one, with the step that it took next.

Never save them again: users cannot be made to.
"""

import pytest
import torch
from paths import SAVED

import idxc


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "SparseAdam", "RowwiseAdagrad"])
def test_training_goes_on_from_a_stored_state(name):
    saved = torch.load(SAVED / "optimisers.pt")[name]
    tables = [*map(torch.nn.Parameter, saved["before"])]
    optimiser = getattr(idxc.optim, name)(tables)
    optimiser.load_state_dict(saved["state"])
    for table, gradient in zip(tables, saved["gradients"], strict=True):
        table.grad = gradient
    optimiser.step()
    torch.testing.assert_close(tables[0], saved["after"][0])
    assert torch.equal(tables[1], saved["after"][1])  # by the same stochastic rounding
