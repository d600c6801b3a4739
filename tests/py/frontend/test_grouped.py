"""Grouped products, against a loop over the groups."""

import pytest
import torch
from any_order import check_orders, derivatives, floats
from backend_checks import fresh_dynamo  # noqa: F401
from transformers.integrations import moe  # noqa: F401  (defines its op)

import idxc

ENDS = [[3, 3, 16], [0, 8, 11], [0, 0, 0], [5, 99, 99]]


def windows(ends):
    return [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]


def by_loop(x, w, ends):
    made = torch.cat(
        [x[rows] @ matrix for rows, matrix in zip(windows(ends.tolist()), w, strict=True)]
    )
    return torch.cat([made, made.new_zeros(len(x) - len(made), w.shape[2])])


def test_the_op_of_transformers_and_its_unused_rows():
    def experts(x, w, ends):
        return torch.ops.transformers.grouped_mm_fallback(x, w.mT, ends)

    compiled = torch.compile(experts, backend="idxc", options={"strict": True})
    for ends in ENDS:
        x, w = floats((16, 4), (3, 5, 4))
        x.data[ends[-1] :] = torch.nan
        given = [x, w, torch.tensor(ends, dtype=torch.int32)]
        check_orders(compiled, lambda x, w, ends: by_loop(x, w.mT, ends), given, orders=1)


@pytest.mark.parametrize(
    ("shapes", "loop"),
    [
        ([(16, 8), (3, 8, 24)], by_loop),
        ([(3, 24, 8), (8, 16)], lambda a, b, ends: by_loop(b.t(), a.mT, ends).t()),
        (
            [(8, 16), (16, 24)],
            lambda a, b, ends: torch.stack([a[:, k] @ b[k] for k in windows(ends.tolist())]),
        ),
    ],
    ids=["rows", "columns", "sums"],
)
def test_torchs_op(shapes, loop, monkeypatch):
    monkeypatch.setattr("idxc.frontend.rules.grouped.has_matrix_unit", lambda dtype: False)
    compiled = torch.compile(
        lambda a, b, ends: torch._grouped_mm(a, b, ends), backend="idxc", options={"strict": True}
    )
    narrow = [t.detach().bfloat16().requires_grad_() for t in floats(*shapes)]
    wide = [t.detach().double().requires_grad_() for t in narrow]
    ends = torch.tensor(ENDS[1], dtype=torch.int32)
    found, wanted = derivatives(compiled, [*narrow, ends], 1), derivatives(loop, [*wide, ends], 1)
    torch.testing.assert_close([t.double() for t in found], wanted, atol=2e-2, rtol=2e-2)


def test_a_matrix_unit_keeps_torchs_op(monkeypatch):
    monkeypatch.setattr("idxc.frontend.rules.grouped.has_matrix_unit", lambda dtype: True)
    a, b = torch.ones(16, 8).bfloat16(), torch.ones(3, 8, 8).bfloat16()
    [left] = idxc.explain(lambda *x: torch._grouped_mm(*x), a, b, torch.tensor(ENDS[0]).int()).left
    assert "matrix unit" in left.reason
