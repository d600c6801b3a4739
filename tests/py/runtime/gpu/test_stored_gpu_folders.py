"""Triton and HIP folders of each format, as they were first written. Never compile them again.

Each holds `gcn` of examples/gcn.mlir and a GEMM, with their gradients, under --no-atomics. From
format 4 they also have `cumulated`, a bf16 layer with a bias and then a running sum, and from
format 5 `smallest`, a sort whose length is from data.
"""

import pytest
import torch
from backend_triton import DEVICE
from paths import SAVED

import idxc
from idxc.program.folder import FORMAT_VERSION

FOLDERS = SAVED / "folders"


def assert_agrees(function, reference, *arguments):
    def step(f, dtype):
        given = [a.to(dtype).requires_grad_() if a.is_floating_point() else a for a in arguments]
        result = f(*given)
        gradients = torch.autograd.grad(result.sin().sum(), [a for a in given if a.requires_grad])
        return [value.double() for value in (result, *gradients)]

    wanted = step(reference, torch.float64)
    torch.testing.assert_close(step(function, torch.float32), wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("version", range(2, FORMAT_VERSION + 1))
def test_a_folder_of_each_format_runs(target, version):
    def gcn(x, src, dst, weight):
        return torch.zeros_like(x).index_add(0, dst, x[src] * weight[:, None])

    def scores(queries, keys):
        return torch.einsum("blhd,bshd->bhls", queries, keys)

    loaded = idxc.load(FOLDERS / f"{version}-{target}")
    x, weight = torch.randn(3, 64, device=DEVICE), torch.rand(500, device=DEVICE)
    src, dst = torch.randint(3, (2, 500), device=DEVICE)
    assert_agrees(loaded.gcn, gcn, x, src, dst, weight)
    assert_agrees(loaded.scores, scores, *torch.randn(2, 2, 9, 4, 16, device=DEVICE))
    if version >= 4:
        layer = [torch.randint(3, s, device=DEVICE).bfloat16() for s in ([5, 12], [3, 12], [3])]
        assert torch.equal(loaded.cumulated(*layer), torch.nn.functional.linear(*layer).cumsum(0))
    if version >= 5:
        assert_agrees(loaded.smallest, lambda w, k: w.sort().values[:k], weight, src.max())
    src[7] = 3
    with pytest.raises(idxc.IndexRangeError, match="index 3 is out of range for an axis of size 3"):
        loaded.gcn(x, src, dst, weight)
        idxc.synchronize()
