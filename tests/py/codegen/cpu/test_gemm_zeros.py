"""The C GEMM skips zeros, but loses no NaN, and its bits do not depend on the threads."""

import pytest
import torch
from gemm_cases import Case, launch, load, strided

from idxc.runtime.cpu import gemm


def zero_rows(x):
    x[torch.rand(len(x)) < 0.8] = 0


def scattered(x):
    x[torch.rand(x.shape) < 0.995] = 0


# The operand that is thinned has the rows. The sizes leave a remainder in every block.
LAYOUTS = {
    "layer": (Case("mk,kn->mn", {"m": 301, "k": 1203, "n": 67}), 0),
    "transposed weights": (Case("mk,nk->mn", {"m": 301, "k": 1203, "n": 7}), 0),
    "left of a sum": (Case("km,kn->mn", {"k": 1101, "m": 530, "n": 67}), 0),
    "right of a sum": (Case("km,kn->mn", {"k": 1101, "m": 13, "n": 530}), 1),
}


@pytest.fixture(autouse=True)
def own_kernels(monkeypatch):
    monkeypatch.setattr(gemm, "_blas_is_faster", lambda call, dtype: False)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("spoilt", [None, torch.nan, torch.inf])
@pytest.mark.parametrize("thin", [zero_rows, scattered, torch.Tensor.zero_])
@pytest.mark.parametrize("name", LAYOUTS)
def test_an_operand_that_is_mostly_zeros(name, thin, spoilt):
    torch.manual_seed(0)
    case, sparse = LAYOUTS[name]
    buffers, views = zip(*(strided(case, n, "cpu") for n in range(3)), strict=True)
    thin(views[sparse])
    if spoilt is not None:
        views[1 - sparse][-1, -1] = spoilt
    loaded, results = load(case, buffers, "cpu"), []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        views[2].fill_(torch.nan)
        launch(case, buffers, views, loaded=loaded)
        results.append(views[2].clone())
    wanted = torch.einsum(case.layout, views[0].double(), views[1].double())
    torch.testing.assert_close(results[0].double(), wanted, equal_nan=True, atol=2e-4, rtol=1e-5)
    torch.testing.assert_close(results, [results[0]] * 3, equal_nan=True, atol=0, rtol=0)
    assert buffers[2].isnan().sum() - results[0].isnan().sum() == len(buffers[2]) - wanted.numel()
