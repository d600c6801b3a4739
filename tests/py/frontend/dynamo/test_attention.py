"""Torch's fused attention, between regions that take the rest of a graph."""

import pytest
import torch
import torch.nn.functional as F
from any_order import check_orders, derivatives, floats
from backend_checks import fresh_dynamo, profiled  # noqa: F401

from idxc.frontend.execute import attention, steps  # noqa: F401 (which must see the real op)

LENGTH = 6
CAUSAL = torch.ones(2, 1, LENGTH, LENGTH, dtype=torch.bool).tril()
PADDED = CAUSAL & (torch.arange(LENGTH) < torch.tensor([LENGTH, 4]).view(2, 1, 1, 1))


def block(table, weights, ids, mask):
    query, key, value = (table[ids] @ weights).view(2, LENGTH, 3, 2, 4).permute(2, 0, 3, 1, 4)
    return F.scaled_dot_product_attention(query, key, value, mask, scale=0.3).tanh()


@pytest.mark.parametrize(
    ("mask", "last_row", "is_causal"),
    [(CAUSAL, 1, True), (PADDED, 1, False), (CAUSAL.mT, 1, False), (CAUSAL, torch.nan, False)],
)
def test_only_a_causal_mask_is_dropped(monkeypatch, mask, last_row, is_causal):
    calls, fused = [], attention.FUSED_ATTENTION
    monkeypatch.setattr(
        attention, "FUSED_ATTENTION", lambda *a, **k: calls.append(k) or fused(*a, **k)
    )
    table, weights = floats((2 * LENGTH, 5), (5, 24))
    table.data[-1] = last_row
    arguments = table, weights, torch.arange(2 * LENGTH).view(2, -1), mask.contiguous()
    found = derivatives(torch.compile(block, backend="idxc"), arguments, 1)
    torch.testing.assert_close(found, derivatives(block, arguments, 1), equal_nan=True)
    assert [call.get("is_causal", False) for call in calls] == [is_causal]


def residual(table, weights, ids):
    x = table[ids]
    query = (x @ weights).view(2, 1, LENGTH, -1)
    return x + F.scaled_dot_product_attention(query, query, query)[:, 0] @ weights


def test_the_layers_are_idxcs_and_a_large_table_gets_one_gradient():
    arguments = *floats((50, 4), (4, 4)), torch.randint(50, (2, LENGTH))
    run = torch.compile(residual, backend="idxc")
    check_orders(run, residual, arguments, orders=1)
    names = [event.name for event in profiled(lambda: run(*arguments).sum().backward())]
    assert not {"CompiledFunction", "aten::mm"} & {*names}
    assert sum("scatter_add" in name for name in names) == 1
