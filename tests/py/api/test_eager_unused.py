"""A bad index raises, as in eager, even where its rows are never used."""

import pytest
import torch
from backend_checks import fresh_dynamo  # noqa: F401
from derivative_cases import interpreted  # noqa: F401
from test_promises import IDS, WAYS
from torch import nn

UNUSED = {
    "gather": lambda x, i: (x[i], x[IDS])[1],
    "its shape": lambda x, i: torch.ones_like(x.index_select(0, i)) * x[0],
    "a larger table": lambda x, i: (x[i], x.repeat(2, 1)[i])[1],
    "scatter": lambda x, i: (x.index_add(0, i, x[IDS]), x * 2)[1],
    "loss": lambda x, i: (nn.functional.nll_loss(x[IDS], i), x[IDS])[1],
    "division": lambda x, i: (i // (i - 3), x[IDS])[1],
    "no columns": lambda x, i: x[i][:, :0] * 2,
}
PARTLY_USED = {
    "one row": lambda x, i: x[i][1] * 2,
    "rows of rows": lambda x, i: x[i].sin()[IDS[1::2]],
}


def check(way, function):
    compiled, x = WAYS[way](function), torch.randn(3, 3, requires_grad=True)
    torch.testing.assert_close(compiled(x, IDS.clone()), function(x, IDS))
    with pytest.raises((IndexError, RuntimeError), match=r"(?i)index|bounds|zero"):
        compiled(x, torch.tensor([2, 0, 3, 1]))


@pytest.mark.usefixtures("interpreted")
@pytest.mark.parametrize("way", ["backend", "pure"])
@pytest.mark.parametrize("name", UNUSED)
def test_an_unused_result_still_has_its_error(name, way):
    check(way, UNUSED[name])


@pytest.mark.parametrize("name", PARTLY_USED)
def test_an_entry_that_a_fused_kernel_skips_is_still_checked(name):
    check("pure", PARTLY_USED[name])
