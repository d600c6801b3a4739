"""Values that eager gives exactly or nearly so, and that idxc once did not."""

import math

import pytest
import torch
import torch.nn.functional as F
from backend_checks import compiled, fresh_dynamo  # noqa: F401
from backend_triton import HAS_GPU
from torch.testing import assert_close

import idxc

pytestmark = pytest.mark.ci
T, F64 = torch.tensor, torch.float64


def same(found, wanted):
    assert_close(found, wanted, rtol=0, atol=0, equal_nan=True)


def gpu():
    """The device of the `target` fixture's tensors."""
    return "cuda" if HAS_GPU else "cpu"


def exact_points(twos, tens, whole):
    zero, quarter = whole * 0, whole * 0 + math.pi / 2
    logarithms = [twos.log2().floor(), twos.log2(), tens.log10()]
    return [*logarithms, whole.exp2(), zero.cos(), quarter.sin(), (2 * quarter).cos()]


def check_exact_points(compile, dtype, device="cpu"):
    whole = torch.arange(-120, 120, dtype=F64)
    powers = torch.arange(11, dtype=F64)
    twos, tens = (T([b**n for n in ns.tolist()], dtype=F64) for b, ns in ((2, whole), (10, powers)))
    found = compile(exact_points)(*(t.to(device, dtype) for t in (twos, tens, whole)))
    one = torch.ones_like(whole)
    same([t.cpu().double() for t in found], [whole, whole, powers, twos, one, one, -one])


@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
def test_logarithms_of_powers_and_the_peaks_of_a_cosine_are_exact(dtype):
    check_exact_points(lambda fn: idxc.compile(fn, pure=True), dtype)


def test_those_points_are_exact_on_a_gpu(target):
    check_exact_points(lambda fn: idxc.compile(fn, pure=True, target=target), torch.float32, gpu())


def test_a_gathered_power_of_two_has_its_own_logarithm():
    fn = compiled(lambda x, i: (x[i].log2().floor(), (x[i] - 32768).cos()))
    same(fn(T([32768.0]), T([0, 0])), (T([15.0, 15.0]), T([1.0, 1.0])))


def test_the_mean_of_twenty_million_gathered_values():
    index = torch.zeros(20_000_000, dtype=torch.int32)
    found = compiled(lambda x, i: x[i].mean())(torch.full((3,), 0.1), index)
    assert_close(found, T(0.1), rtol=3e-7, atol=0)


@pytest.mark.long
def test_a_long_mean_on_a_gpu(target):
    x, index = torch.full((3,), 0.1), torch.zeros(2_000_000, dtype=torch.int32)
    mean = idxc.compile(lambda x, i: x[i].mean(), pure=True, target=target)
    assert_close(mean(x.to(gpu()), index.to(gpu())).cpu(), T(0.1), rtol=3e-7, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, F64], ids=str)
@pytest.mark.parametrize(
    "shape, dim", [((1,), 0), ((1, 16), 0), ((4, 1), 1)], ids=["narrow", "wide", "bundled"]
)
def test_a_long_segment_is_as_accurate_as_a_short_one(shape, dim, dtype):
    add = idxc.compile(lambda base, i, v: base.index_add(dim, i, v), pure=True)

    def mean_of(count):
        terms = torch.full(shape, 0.1, dtype=dtype).repeat_interleave(count, dim)
        base = torch.zeros(shape, dtype=dtype).repeat_interleave(2, dim)
        return add(base, torch.zeros(count, dtype=torch.int64), terms) / count

    assert_close(mean_of(1 << 20), mean_of(256), rtol=torch.finfo(dtype).eps, atol=0)


def test_a_long_sum_may_be_infinite():
    x = torch.ones(4, 10_000)
    x[0, 5], x[1, 9000], x[2, ::5000], x[3] = math.inf, -math.inf, T([math.inf, -math.inf]), 1e35
    same(idxc.compile(lambda x: x.sum(1), pure=True)(x), x.sum(1))


@pytest.mark.parametrize("has_statistics", [False, True])
def test_a_batch_norm_does_not_pay_for_a_variance_in_f64(has_statistics):
    model = torch.nn.BatchNorm1d(4, track_running_stats=has_statistics)
    assert "xf64" not in str(idxc.import_fx(model, (torch.ones(5, 4),)))


def normalised(x):
    flat = x.flatten(1)
    return [
        F.layer_norm(flat, flat.shape[1:], eps=1e-12),
        F.group_norm(x, 2, eps=1e-12),
        F.batch_norm(x, None, None, training=True, eps=1e-12),
        F.instance_norm(x, eps=1e-12),
    ]


def test_norms_of_equal_values_are_zero():
    fn = idxc.compile(normalised, pure=True)
    for value in (30.1, 0.1, 12345.678):
        assert not any(result.any() for result in fn(torch.full((5, 4, 191), value)))


def test_the_hessian_of_a_norm_at_zero_is_not_zero():
    def energy(p):
        return p[T([0, 1])].norm(dim=1).square().sum()

    p = T([[0.0, 0, 0], [1, 2, 4]])

    def derivatives(fn):
        leaf = p.clone().requires_grad_()
        [slope] = torch.autograd.grad(fn(leaf), leaf, create_graph=True)
        return slope, *torch.autograd.grad(slope, leaf, T([1.0, 0, 0]).expand(2, 3))

    wanted = derivatives(energy)
    assert wanted[1][0].isnan().all()
    assert_close(derivatives(compiled(energy)), wanted, equal_nan=True)


def test_an_infinite_slope_stays_in_its_own_column():
    same(idxc.jacobian(lambda x: x[0].sqrt() + 3 * x[1], T([0.0, 2])), T([math.inf, 3]))


def test_so_does_any_other_pole_or_overflow():
    def fn(x):
        a, b, c = x
        summed = torch.zeros_like(x).index_add(0, T([0, 0, 1]), x * T([1.0, 0, 1]))
        poles = [a**0.3, a.log(), (1 - a).asin(), (100 * b).exp(), (a * a).sqrt()]
        return torch.stack([*(pole + 3 * c for pole in poles), summed.sqrt()[2] + 3 * c])

    inf, nan = math.inf, math.nan  # the fifth is a kink, at which no slope is right
    wanted = [[inf, 0, 3], [inf, 0, 3], [-inf, 0, 3], [0, inf, 3], [nan, 0, 3], [0, 0, 3]]
    same(idxc.jacobian(fn, T([0.0, 2, 4])), T(wanted))


def test_a_tangent_that_comes_to_zero_is_still_differentiated():
    x = T([0.0, 2], requires_grad=True)
    found = idxc.jacobian(lambda x: x[0].square() * x[1], x)
    same(torch.autograd.grad(found[0], x), (T([4.0, 0]),))


@pytest.fixture
def default_dtype():
    before = torch.get_default_dtype()
    yield torch.set_default_dtype
    torch.set_default_dtype(before)


def promotions(t, i, bound):
    rows = t[i]
    tests = [rows > 1700000000.5, rows == 1700000000.0, rows > bound, rows > bound * 1.0]
    return [*tests, rows + 0.5, rows / 2, rows.clamp(max=bound), torch.where(rows > 0, rows, 0.5)]


def test_a_number_is_promoted_by_the_default_dtype(default_dtype):
    fn, t, i = compiled(lambda t, i: t[i] > 1700000000.5), T([1700000001]), T([0, 0])
    for dtype in (F64, torch.float32):
        default_dtype(dtype)
        same(fn(t, i), T([dtype == F64] * 2))


@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
@pytest.mark.parametrize("way", [compiled, lambda fn: idxc.compile(fn, pure=True)])
def test_so_is_a_number_that_varies(way, dtype, default_dtype):
    default_dtype(dtype)
    fn, t, i = way(promotions), T([1700000001, 3]), T([0, 1, 0])
    for bound in (0.5, 1700000000.5, 1700000000.25):
        same(fn(t, i, bound), promotions(t, i, bound))
