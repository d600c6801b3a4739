"""What the C kernels promise beyond the shared cases: their bits, their maths and their safety."""

import os
import subprocess
import sys

import pytest
import torch
from cpu_functions import compiled, threads
from paths import ROOT

from idxc.dialects.dtypes import BF16, F16, F32, F64, I64
from idxc.dialects.sizes import Size
from idxc.errors import ArgumentError

N, E, W = map(Size.named, "NEW")


def skewed(rows, count):
    """Segments of every length: empty, a chunk exactly, a chunk and one, and many chunks."""
    torch.manual_seed(0)
    exact = torch.tensor([1] * 256 + [2] * 257 + [3] * 512)
    index = torch.cat([exact, 5 + (torch.rand(count - len(exact)) ** 6 * (rows - 5)).long()])
    return index[torch.randperm(count)]


@pytest.mark.parametrize(
    "outer, features", [((), ()), ((), (3,)), ((), (64,)), ((), (W,)), ((7,), ())], ids=str
)
def test_bits_do_not_depend_on_threads_or_on_the_sort(outer, features):
    """Narrow rows are not sorted on few threads, and are on many."""

    def body(b, x, i, v):
        return [b.scatter("add", x, [i], b.apply("mul", v, v), len(outer))]

    shapes = [(*outer, rows, *features) for rows in (N, E)]
    run = compiled(body, (shapes[0], F32), ((E,), I64), (shapes[1], F32))
    widths = [1030 if width is W else width for width in features]
    count = 4000 if W in features else 40_000
    x, v = (torch.randn(*outer, rows, *widths) for rows in (900, count))
    index, results = skewed(900, count), []
    for thread_count in (1, 2, 3, 64):
        with threads(thread_count):
            results += run(x, index, v)
    wanted = x.double().index_add(len(outer), index, v.double() ** 2)
    torch.testing.assert_close(results[0], wanted.float(), rtol=1e-5, atol=1e-5)
    assert all(torch.equal(result, results[0]) for result in results)
    index[-1] = 900
    with pytest.raises(IndexError, match=r"idx.scatter_add: index 900 is out of range .* 900"):
        run(x, index, v)


@pytest.mark.parametrize("kind, dtype", [("add", F32), ("max", F32), ("add", BF16), ("add", F64)])
def test_bundled_rows_keep_the_bits_of_the_sort(kind, dtype):
    """Few threads take four rows at a time. More threads than bundles walk the plan."""

    def body(b, x, i, v):
        return [b.scatter(kind, x, [i], v, 2, wrap=True)]

    run = compiled(body, ((2, W, N), dtype), ((E,), I64), ((2, W, E), dtype))
    for rows in (3, 4, 9):
        x, v = (torch.randn(2, rows, n).to(getattr(torch, dtype.torch_name)) for n in (901, 4003))
        index, results = skewed(901, 4003), []
        for thread_count in (1, 2, 64):
            with threads(thread_count):
                results += [*run(x, index, v), *run(x, index - 901 * (index % 2), v)]
        reduction = {"add": "sum", "max": "amax"}[kind]
        wanted = x.double().scatter_reduce(2, index.expand(v.shape), v.double(), reduction)
        tolerance = 1e-2 if dtype is BF16 else 1e-4
        torch.testing.assert_close(results[0].double(), wanted, rtol=tolerance, atol=tolerance)
        assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("rows", [W, 7], ids=str)
def test_bundled_rows_are_gathered_whatever_is_left_over(rows):
    def body(b, x, y, i):
        return [b.apply("sub", *(b.gather(t, [i], 1, wrap=True) for t in (x, y)))]

    run = compiled(body, ((rows, N), F32), ((rows, N), F32), ((E,), I64))
    for count in (7,) if rows == 7 else (1, 3, 4, 7, 16):
        for size, entries in [(1, 32), (61, 35), (700, 1031), (700, 40)]:
            x, y = torch.randn(2, count, size)
            index = torch.randint(-size, size, (entries,))
            for given in (x, x.t().contiguous().t()):
                assert torch.equal(run(given, y, index)[0], x[:, index] - y[:, index])
    index = torch.arange(701)
    with pytest.raises(IndexError, match=r"idx.gather: index 700 is out of range .* 700"):
        run(x, y, index)


@pytest.mark.parametrize("count", [200, 4000], ids=["short", "chunked"])
@pytest.mark.parametrize("features", [(), (3,)], ids=str)
def test_rows_with_their_own_indices_keep_the_bits_of_the_sort(count, features):
    def body(b, x, rows, i, v):
        own = b.iota([W, E], 0)
        return [b.scatter("add", x, [first, i], v, 0) for first in (own, rows)]

    shapes = [(W, n, *features) for n in (N, E)]
    run = compiled(body, (shapes[0], F32), ((W, E), I64), ((W, E), I64), (shapes[1], F32))
    x, v = (torch.randn(40, n, *features) for n in (900, count))
    index = torch.stack([skewed(900, 4000).roll(row)[:count] for row in range(40)])
    rows = torch.arange(40)[:, None].expand(index.shape)
    wanted = x.double().index_put([rows, index], v.double(), accumulate=True)
    for thread_count in (1, 3, 64):
        with threads(thread_count):
            keyed, by_plan = run(x, rows, index, v)
        torch.testing.assert_close(keyed, wanted.float(), rtol=1e-4, atol=1e-4)
        assert torch.equal(keyed, by_plan)


@pytest.mark.parametrize(
    "product",
    [lambda b, x, w: b.bmm(x, w, "mk,kn->mn"), lambda b, x, w: b.apply("mul", x, 4.0)],
    ids=["gemm", "map"],
)
def test_every_thread_treats_subnormals_as_the_caller_does(product):
    run = compiled(lambda *given: [product(*given)], ((N, 32), F32), ((32, 32), F32))
    x, w = torch.full((50_000, 32), 2.0**-140), 4 * torch.eye(32)
    with threads(2):
        [kept] = run(x, w)
        assert torch.set_flush_denormal(True)
        try:
            [flushed] = run(x, w)
        finally:
            torch.set_flush_denormal(False)
        assert not flushed.any()
        assert (kept == 2.0**-138).all() and torch.equal(run(x, w)[0], kept)
        assert torch.equal(4 * x, kept), "torch's threads have their own mode back"


def test_dense_sums_do_not_depend_on_threads():
    run = compiled(lambda b, x: [b.reduce("add", x, a) for a in ([0], [1], [0, 1])], ((N, W), F32))
    x, results = torch.randn(600, 4500), []
    for count in (1, 3, 64):
        with threads(count):
            results.append(torch.cat([sums.flatten() for sums in run(x)]))
    wanted = torch.cat([x.double().sum(axes).flatten() for axes in (0, 1, (0, 1))])
    torch.testing.assert_close(results[0], wanted.float(), rtol=1e-4, atol=1e-3)
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.mark.parametrize("width", [64, 1001])
def test_outputs_that_bypass_the_cache(width):
    def body(b, x, i):
        rows = b.gather(x, [i], 0)
        return [rows, b.scatter("add", b.full_like(rows, 0), [i], rows, 0)]

    run = compiled(body, ((N, width), F32), ((E,), I64))
    x, index = torch.randint(9, (50, width)).float(), torch.randint(50, (4_000_000 // width,))
    rows, sums = run(x, index)
    assert torch.equal(rows, x[index])
    assert torch.equal(sums, torch.zeros_like(rows).index_add(0, index, x[index]))


def test_a_result_may_replace_a_temporary():
    def body(b, x, i, j, v):
        return [b.scatter("add", b.scatter("add", x, [i], v, 1), [j], v, 1)]

    run = compiled(body, ((5, N), F32), ((E,), I64), ((E,), I64), ((5, E), F32))
    x, v = torch.ones(5, 40), torch.randint(9, (5, 2000)).float()
    i, j = torch.randint(4, (2, 2000))
    assert torch.equal(run(x, i, j, v)[0], x.index_add(1, i, v).index_add(1, j, v))


def test_a_repeated_index_is_not_the_segment_outside_its_entries():
    def body(b, x, i):
        repeated = b.broadcast(i, [N], [0])
        return [b.scatter("add", b.gather(x, [repeated], 0), [repeated], x, 0)]

    run = compiled(body, ((N,), F32), ((), I64))
    assert run(torch.tensor([1.0, 2.0, 4.0]), torch.tensor(1))[0].tolist() == [2, 9, 2]


def test_f64_functions_are_within_a_few_roundings():
    names = ["exp", "expm1", "log", "log2", "log10", "log1p", "tanh", "sigmoid"]
    run = compiled(lambda b, x: [b.apply(name, x) for name in names], ((N,), F64))
    every_size = (torch.arange(-(2**18), 2**18) * (2**45 - 1)).view(torch.float64)
    corners = [0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 709.78, 709.79, -745.1, 5e-324]
    spans = [torch.linspace(-n, n, 100_001, dtype=torch.float64) for n in (2, 750)]
    x = torch.cat([every_size, torch.tensor(corners, dtype=torch.float64), *spans])
    for name, got in zip(names, run(x), strict=True):
        wanted, tiny = getattr(x, name)(), 3e-308 if name == "sigmoid" else 1e-323
        torch.testing.assert_close(got, wanted, rtol=1e-15, atol=tiny, equal_nan=True, msg=name)


def test_f32_power_is_within_a_rounding_and_has_the_usual_corners():
    run = compiled(lambda b, x, y: [b.apply("pow", x, y)], ((N,), F32), ((N,), F32))
    sizes = [0, 1e-44, 1e-20, 0.3, 0.5, 1, 1.0000001, 2, 2.5, 3, 127, 2**23 + 1, 3e38, torch.inf]
    values = torch.cat([torch.tensor([*sizes, torch.nan]), torch.randn(200).mul(2).exp()])
    x, y = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).unbind(1)
    [got], wanted = run(x.contiguous(), y.contiguous()), x.double().pow(y.double()).float()
    torch.testing.assert_close(got, wanted, rtol=1.2e-7, atol=2e-45, equal_nan=True)
    assert torch.equal(got.signbit()[~wanted.isnan()], wanted.signbit()[~wanted.isnan()])


def test_constant_whole_powers_are_within_a_rounding():
    powers = [-64, -63, -12, -7, -1, 0, 3, 6, 13, 63]
    run = compiled(lambda b, x: [b.apply("pow", x, float(n)) for n in powers], ((N,), F32))
    corners = torch.tensor([0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan])
    x = torch.cat([torch.arange(-(2**31), 2**31, 40_009).int().view(torch.float32), corners])
    for power, got in zip(powers, run(x), strict=True):
        wanted = x.double().pow(power).float()
        torch.testing.assert_close(got, wanted, rtol=1.2e-7, atol=2e-45, equal_nan=True)
        assert torch.equal(got.signbit()[~wanted.isnan()], wanted.signbit()[~wanted.isnan()])


def test_f32_functions_are_within_a_few_roundings():
    names = ["exp", "expm1", "log", "log1p", "tanh", "sigmoid", "sin", "cos", "erf"]
    names += ["exp2", "log2", "log10", "tan", "sinh", "cosh", "erfc"]
    run = compiled(lambda b, x: [b.apply(name, x) for name in names], ((N,), F32))
    every_size = torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)
    corners = torch.tensor(
        [0.0, -0.0, 1, -1, torch.inf, -torch.inf, torch.nan, 88.72, 88.73, -103.9]
    )
    x = torch.cat([every_size, corners, torch.linspace(-110, 110, 100_001)])
    for name, got in zip(names, run(x), strict=True):
        wanted = getattr(x.double(), name)().float()
        tiny = 1e-38 if name == "sigmoid" else 3e-45
        torch.testing.assert_close(got, wanted, rtol=5e-7, atol=tiny, equal_nan=True, msg=name)


def test_fmod_is_exact_at_any_quotient():
    run = compiled(lambda b, x, y: [b.apply("fmod", x, y)], ((N,), F32), ((N,), F32))
    every_size = torch.arange(-(2**31), 2**31, 9_999_991).int().view(torch.float32)
    corners = torch.tensor([0.0, -0.0, 1, -3, 6, 0.1, 1e-45, 3.4e38, torch.inf, torch.nan])
    x, y = torch.cartesian_prod(*[torch.cat([every_size, corners])] * 2).T.contiguous()
    [got], wanted = run(x, y), torch.fmod(x.double(), y.double()).float()
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(got[wanted == 0].signbit(), x[wanted == 0].signbit())


@pytest.mark.parametrize("dtype", [F16, BF16], ids=str)
def test_half_conversions_are_exact(dtype):
    half = getattr(torch, dtype.torch_name)
    run = compiled(lambda b, h, x: [b.cast(h, F32), b.cast(x, dtype)], ((N,), dtype), ((E,), F32))
    halves = torch.arange(-(2**15), 2**15).short().view(half)
    ties = ((halves[:-1].double() + halves[1:].double()) / 2).float()
    floats = torch.cat([ties, torch.arange(-(2**31), 2**31, 4099).int().view(torch.float32)])
    for got, wanted in zip(run(halves, floats), (halves.float(), floats.to(half)), strict=True):
        torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_bad_arguments_are_named():
    run = compiled(lambda b, x, y: [b.apply("add", x, y)], ((N, 4), F32), ((N, 4), F32))
    x = torch.ones(3, 4)
    for arguments, complaint in [
        ((x,), "takes 2 arguments, but got 1"),
        ((x, 1.0), "argument 1 must be a tensor"),
        ((x, x.double()), "argument 1 must have dtype torch.float32, but has torch.float64"),
        ((x, x[:2]), r"argument 1 must have shape \[N, 4\] with N = 3, but has \[2, 4\]"),
        ((x[0], x), r"argument 0 must have shape \[N, 4\]"),
        ((x, x.to_sparse()), "argument 1 must be a dense tensor"),
        ((x, x.to("meta")), "argument 0 is on cpu but argument 1 is on meta"),
        ((x.to("meta"), x.to("meta")), "compiled for the cpu target"),
    ]:
        with pytest.raises(ArgumentError, match=complaint):
            run(*arguments)


@pytest.mark.ci
def test_kernels_pass_under_the_sanitizers(tmp_path):
    def runtime(name):
        return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()

    environment = {
        **os.environ,
        "CC": "gcc",
        "IDXC_CACHE_DIR": str(tmp_path),
        "IDXC_CFLAGS": "-O1 -fsanitize=address,undefined -fno-sanitize-recover=all",
        "IDXC_TEST_BACKENDS": "cpu",
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",
        "OMP_WAIT_POLICY": "passive",
    }
    names = ["test_emitters.py", "test_cpu_kernels.py", "test_cpu_plans.py"]
    files = [next((ROOT / "tests/py").rglob(name)) for name in names]
    command = [sys.executable, "-m", "pytest", "-xqs", "-m", "not ci and not long", *files]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
