"""`cumsum` is as accurate as eager's, and never falls where its terms are not negative."""

import pytest
import torch
from backend_triton import DEVICE

import idxc

pytestmark = pytest.mark.ci
ci, long = pytest.mark.ci, pytest.mark.long


def weights(*shape, dtype=torch.float32):
    """Many are too small to move the sum, which is where another order of additions would fall."""
    values = torch.rand(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    return (values**20 * (values > 0.2)).to(dtype)


def along_middle(x):
    return x.cumsum(1)


def test_a_distribution_function_is_sorted():
    def distribution(x, i):
        return x[i].cumsum(0)

    x, i = weights(100_000), torch.arange(100_000)
    found = torch.compile(distribution, backend="idxc", fullgraph=True)(x, i)
    assert bool((found.diff() >= 0).all())
    assert torch.equal(found, x.cumsum(0))


def layouts(dtype):
    """Lines that are apart or adjacent, with remainders, with gaps, repeated and absent."""
    shapes = [(7, 3001, 1), (2, 700, 3), (3, 9, 1100), (1, 1500, 37), (9000, 2, 2), (2, 0, 3)]
    scale = 1 if dtype.is_floating_point else 100
    made = [(weights(*shape, dtype=torch.float64) * scale).to(dtype) for shape in shapes]
    return [*made, made[2].transpose(1, 2), made[3][:, ::2, 5:], made[1][:, :1].expand(2, 50, 3)]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(dtype, marks=ci) for dtype in (torch.float16, torch.bool)),
        *(pytest.param(d, marks=long) for d in (torch.bfloat16, torch.float64, torch.int8)),
    ],
    ids=str,
)
def test_a_cpu_gives_eagers_bits_on_any_threads(dtype, request):
    before, compiled = torch.get_num_threads(), idxc.compile(along_middle, pure=True)
    request.addfinalizer(lambda: torch.set_num_threads(before))
    for x in layouts(dtype):
        wanted = x.cumsum(1)
        for threads in (1, 3):
            torch.set_num_threads(threads)
            torch.testing.assert_close(compiled(x), wanted, atol=0, rtol=0)


@pytest.mark.parametrize(
    "dtype",
    [
        pytest.param(torch.float64, marks=ci),
        *(pytest.param(d, marks=long) for d in (torch.float32, torch.bfloat16, torch.int32)),
    ],
    ids=str,
)
def test_a_gpus_sums_never_fall(target, dtype):
    """In f64 no wider type hides the order of the additions. The long lines are cut into chunks."""
    compiled = idxc.compile(along_middle, pure=True, target=target)
    scale = 1 if dtype.is_floating_point else 100
    for shape in [(1, 13_001, 1), (2, 300, 35), (70, 5, 3), (2, 0, 3)]:
        x = (weights(*shape, dtype=torch.float64) * scale).to(DEVICE, dtype)
        found = compiled(x.requires_grad_(dtype.is_floating_point))
        assert bool((found.diff(dim=1) >= 0).all())
        rounding = max(torch.finfo(dtype).eps, 1e-13) if dtype.is_floating_point else 0
        torch.testing.assert_close(found.double(), x.double().cumsum(1), atol=0, rtol=rounding)
        if x.requires_grad:
            [gradient] = torch.autograd.grad(found, x, x.detach())
            wanted = x.double().flip(1).cumsum(1).flip(1)
            torch.testing.assert_close(gradient.double(), wanted, atol=0, rtol=rounding)


@ci
def test_what_is_not_finite_reaches_only_later_sums(target):
    x = torch.ones(2, 40, 2, dtype=torch.float64, device=DEVICE)
    x[0, 17, 0], x[0, 30, 0], x[1, 9, 1] = torch.inf, -torch.inf, torch.nan
    found = idxc.compile(along_middle, pure=True, target=target)(x)
    torch.testing.assert_close(found, x.cumsum(1), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("target_name", "launches"), [("cpu", 1), ("triton", 2)])
def test_a_long_row_costs_a_few_passes(target_name, launches, tmp_path):
    (path := tmp_path / "sums.mlir").write_text("""
        func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
          %y = idx.cumsum %x axis 0 : tensor<?xf32>
          func.return %y : tensor<?xf32>
        }""")
    x = torch.empty(1_000_000)
    cost = idxc.explain(path, x, options={"target": target_name}).cost
    assert (cost.launches, cost.bytes) == (launches, (launches + 1) * x.nbytes)
