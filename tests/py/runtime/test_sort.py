"""The CPU's sort, against torch's stable one."""

import pytest
import torch

import idxc
from idxc.runtime.cpu.sort import argsort
from idxc.runtime.dtypes import FROM_TORCH

# Lines, their length and the positions kept: each method, and the lengths at which it changes.
SHAPES = [(3, 1, 1), (5, 9, 2), (4, 96, 96), (4, 97, 97), (3, 24, 4), (40, 1030, 3), (2, 2500, 300)]
SHAPES += [(1, 40_000, 40_000), (1, 40_000, 9), (0, 5, 2), (3, 5, 0)]


def drawn(dtype, shape, spread):
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return torch.randint(max(info.min, -spread), min(info.max, spread), shape, dtype=dtype)
    special = torch.tensor([0.0, -0.0, torch.nan, -torch.nan, torch.inf, -torch.inf, 1e-42])
    values = (torch.randn(shape, dtype=torch.float64) * spread).round() / spread
    return torch.where(torch.rand(shape) < 0.05, special[torch.randint(7, shape)], values).to(dtype)


@pytest.mark.parametrize("dtype", [dtype for dtype in FROM_TORCH if dtype != torch.bool], ids=str)
def test_it_is_stable(dtype):
    for *shape, kept in SHAPES:
        for spread, descending in [(2, False), (2, True), (1 << 62, False), (1 << 62, True)]:
            x = drawn(dtype, shape, spread)
            wanted = x.argsort(stable=True, descending=descending)[:, :kept]
            assert torch.equal(argsort(x, kept, descending), wanted), (shape, kept, spread)


@pytest.mark.parametrize("k", [1, 3, 40])
def test_topk_orders_equal_values_as_eager_does(k):
    def top(x):
        return x.topk(k), x.topk(k, dim=0, largest=False)

    x = torch.cat([torch.randint(9, (30, 200)).float(), torch.randn(30, 200)])
    torch.testing.assert_close(idxc.compile(top)(x), top(x), atol=0, rtol=0)


def test_vmap_sorts_each_member():
    x, compiled = torch.randn(4, 5, 6), idxc.compile(lambda x: x.sort(0).values, pure=True)
    for axis in (0, 2):
        wanted = torch.vmap(lambda x: x.sort(0).values, axis)(x)
        assert torch.equal(torch.vmap(compiled, axis)(x), wanted)
