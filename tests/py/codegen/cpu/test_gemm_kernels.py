"""The C GEMM, and what a BLAS is given, on tensors of any strides."""

import platform
import shutil
from dataclasses import replace

import pytest
import torch
from gemm_cases import Case, check, kernel_of, launch, numbers_of, random_case, strided, with_biases

from idxc.errors import ArgumentError
from idxc.runtime.blas import blas_call, blas_runner
from idxc.runtime.cpu import gemm
from idxc.runtime.gemm_layout import Signature

FLOATS = ["f32", "bf16", "f16", "f64"]
long = pytest.mark.long


def sized(layout, pairing="", **sizes):
    return Case(layout, sizes, pairing=pairing)


# Each takes another way through the kernel, at sizes that leave a remainder in every block.
LARGE = {
    "blocks": sized("mk,nk->mn", m=1003, n=531, k=270),
    "transposed-left": sized("km,kn->mn", m=103, n=70, k=530),
    "lookahead": sized("bqhd,bkhd->bhqk", b=9, h=9, q=67, k=45, d=66),
    "inner-batch": sized("mkb,nkb->bmn", b=21, m=53, n=140, k=135),
    "inner-batch-result": sized("kmb,bkn->nmb", b=37, m=60, n=50, k=140),
    "small": sized("bmk,bkn->bmn", b=5003, m=3, n=5, k=2),
    "small-inner-batch": sized("mkb,knb->mnb", b=1003, m=7, n=6, k=9),
    "three-vectors": sized("mk,kn->mn", m=1003, n=21, k=270),
    "narrow-sum": sized("km,kn->mn", m=21, n=64, k=5003),
    "many-experts": sized("ek,snk->en", "es", e=601, s=9, k=270, n=40),
    "many-experts-gradient": sized("ek,en->snk", "es", e=901, s=9, k=50, n=140),
    "few-rows": sized("mk,kn->mn", m=3, n=1100, k=1001),
    "dots": sized("bmk,bnk->bmn", b=70, m=2, n=37, k=131),
    "long-dots": sized("mk,nk->mn", m=3, n=6, k=20_001),
    "long-sum": sized("bkm,bkn->bnm", b=2, m=50, n=19, k=9001),
    "typed": sized("ek,skn->en", "es", e=9001, s=11, k=34, n=70),
    "typed-gradient": sized("ek,en->skn", "es", e=9000, s=11, k=34, n=70),
    "typed-heads": sized("ehk,ehn->shkn", "es", e=5001, s=3000, h=2, k=5, n=7),
    "experts": sized("snk,ek->en", "es", e=12, s=8, k=200, n=1030),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("seeds", [range(250), pytest.param(range(250, 5000), marks=long)])
def test_random_strides_and_sizes(dtype, seeds):
    for seed in seeds:
        check(random_case(seed, dtype))


@pytest.fixture
def own_kernels(monkeypatch):
    """With a matrix unit or on another maker's processor, the BLAS would take some of these."""
    monkeypatch.setattr(gemm, "_blas_is_faster", lambda call, dtype: False)
    before = torch.get_num_threads()
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    "dtype", [pytest.param("bf16", marks=pytest.mark.ci), pytest.param("f16", marks=long)]
)
def test_a_bias_in_any_layout(own_kernels, dtype):
    cases = [random_case(seed, dtype) for seed in range(60)]
    cases += [replace(LARGE[name], dtype=dtype) for name in LARGE if name != "blocks"]
    for case in cases:
        for biased in with_biases(case):
            check(biased)


@pytest.mark.parametrize(
    "dtype", ["f32", "bf16", *(pytest.param(d, marks=long) for d in FLOATS[2:])]
)
@pytest.mark.parametrize("name", LARGE)
def test_bits_do_not_depend_on_the_thread_count(own_kernels, name, dtype):
    results = []
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        results.append(check(replace(LARGE[name], dtype=dtype)))
    assert all(torch.equal(result, results[0]) for result in results)


@pytest.fixture
def lifting(own_kernels, monkeypatch):
    """As on the processors that are slow on subnormals."""
    monkeypatch.setenv("IDXC_CFLAGS", "-DSUBNORMALS_ARE_SLOW=1")
    monkeypatch.setattr(gemm, "_entry_point", gemm._entry_point.__wrapped__)


@pytest.mark.parametrize(
    ("dtype", "scales"),
    [
        ("f32", (2.0**-127, 2.0**120)),
        ("f32", (2.0**120, 2.0**-127)),
        pytest.param("f64", (2.0**-1023, 2.0**1010), marks=pytest.mark.ci),
    ],
)
def test_subnormal_operands_keep_their_digits(lifting, dtype, scales):
    for name in ("transposed-left", "inner-batch", "narrow-sum", "typed", "typed-gradient"):
        results = []
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(check(replace(LARGE[name], dtype=dtype, scales=scales)))
        assert torch.equal(*results), name


def test_subnormals_are_lifted_unless_that_overflows(lifting):
    """Each product is a quarter of the smallest number, so only a lifted sum keeps them."""
    case, tiny = sized("mk,kn->mn", m=2000, k=64, n=64), 2.0**-149
    tensors = [torch.full((2000, 64), tiny), torch.full((64, 64), 0.25), torch.empty(2000, 64)]
    launch(case, tensors, tensors)
    assert (tensors[2] == 16 * tiny).all()
    tensors[0][-1, 0] = 2.0**100
    launch(case, tensors, tensors)
    assert (tensors[2][-1] == 2.0**98).all() and (tensors[2][:-1] <= 16 * tiny).all()


def check_every_half(dtype):
    """Times 1.5, every value is widened, and rounds up, down or to even, or overflows."""
    kind = {"f16": torch.float16, "bf16": torch.bfloat16}[dtype]
    values = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(kind)
    if dtype == "bf16":  # the instruction for bf16 products takes subnormals as zero
        values = values[~(values.abs() < 2**-126)]
    tensors = [torch.tensor([[1.5]], dtype=kind), values[None], torch.empty_like(values)[None]]
    launch(Case("mk,kn->mn", {"m": 1, "k": 1, "n": len(values)}, dtype), tensors, tensors)
    wanted = (values.float() * 1.5).to(kind)
    torch.testing.assert_close(tensors[2][0], wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", ["f16", "bf16"])
def test_every_half_value_rounds_as_in_torch(dtype):
    check_every_half(dtype)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the flags are x86's")
@pytest.mark.parametrize(
    ("compiler", "flags", "dtype"),
    [
        pytest.param(compiler, flags, dtype, marks=[] if is_quick else long)
        for compiler in ("cc", "clang")
        for flags in ("-mno-avx512bf16", "-mno-avx512f", "-mno-avx")
        for dtype in FLOATS
        for is_quick in [
            compiler == "cc" and (flags, dtype) in {("-mno-avx512f", "f32"), ("-mno-avx", "f16")}
        ]
    ],
)
@pytest.mark.filterwarnings("ignore:the C compiler .* has no OpenMP")
@pytest.mark.ci
def test_other_instruction_sets(own_kernels, monkeypatch, compiler, flags, dtype):
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("IDXC_CFLAGS", flags)
    monkeypatch.setattr(gemm, "_entry_point", gemm._entry_point.__wrapped__)
    for case in [*LARGE.values(), *(random_case(seed, dtype) for seed in range(100))]:
        check(replace(case, dtype=dtype))
    if dtype.endswith("16"):
        check_every_half(dtype)


@pytest.mark.parametrize("strides", [(0, 1), (1, 1), (2, 1)])
def test_a_destination_that_overlaps_itself_is_refused(strides):
    tensors = [torch.ones(2, 4), torch.ones(4, 3), torch.zeros(9).as_strided((2, 3), strides)]
    with pytest.raises(ArgumentError, match=r"overlaps itself: it has the shape \[2, 3\]"):
        launch(sized("mk,kn->mn", m=2, k=4, n=3), tensors, tensors)
    assert not tensors[2].any()


@pytest.mark.parametrize("layout", ["ehk,kn->ehn", "ehk,ehn->kn"])
def test_a_new_count_of_rows_needs_no_new_layout(monkeypatch, layout):
    found, work_out = [], Signature.layout
    monkeypatch.setattr(Signature, "layout", lambda *given: found.append(1) or work_out(*given))
    launcher = gemm.make_launcher(None, kernel_of(sized(layout), "cpu"), None)
    for count in range(65, 128, 7):
        case = sized(layout, e=count, h=3, k=5, n=9)
        a, b, c = (torch.randn([case.sizes[x] for x in own]) for own in case.letters)
        a = (buffer := torch.cat([torch.zeros(count), a.flatten()]))[count:].view_as(a)
        launcher((buffer, b, c), numbers_of(case, (a, b, c)), ())
        torch.testing.assert_close(c, torch.einsum(layout, a, b), atol=1e-4, rtol=1e-4)
    assert len(found) == 2


def layout_of(case, views):
    return Signature(kernel_of(case, "cpu")).layout(numbers_of(case, views))


def test_a_blas_computes_whatever_it_is_given():
    """The views that it gets are made from the flags and leading dimensions alone."""
    accepted = []
    for seed in range(1500):
        case = random_case(seed, "f64", sizes=(1, 2, 3, 5))
        buffers, views = zip(*(strided(case, number, "cpu") for number in range(3)), strict=True)
        layout = layout_of(case, views)
        if call := blas_call(layout):
            accepted.append(tuple(matrix.is_transposed for matrix in call.matrices))
            blas_runner(layout, call)(*buffers)
            torch.testing.assert_close(views[2], torch.einsum(case.layout, *views[:2]))
    assert len(set(accepted)) == 8


@pytest.mark.parametrize(
    ("strides", "wanted"),
    [
        ((12, 4, 1), (False, 4)),
        ((12, 1, 3), (True, 3)),
        ((4, 8, 1), (False, 8)),
        ((0, 7, 1), (False, 7)),
        ((1, 8, 2), None),  # 8 is a legal leading dimension, but neither axis has a stride of 1
        ((24, 8, 2), None),
        ((12, 0, 1), None),
        ((12, 2, 1), None),  # the rows overlap
        ((1, 2**31, 1), None),
    ],
)
def test_what_a_blas_may_be_given(strides, wanted):
    left = torch.empty_strided((2, 3, 4), strides, device="meta")
    views = [left, torch.empty(2, 4, 5), torch.empty(2, 3, 5)]
    call = blas_call(layout_of(sized("bmk,bkn->bmn", b=2, m=3, k=4, n=5), views))
    assert (call and call.matrices[0][2:]) == wanted


def test_the_blas_takes_large_products_where_it_is_tuned(monkeypatch):
    monkeypatch.setattr(gemm, "cpu_info", lambda: {"flags": "avx2 amx_bf16"})
    monkeypatch.setattr(gemm, "_entry_point", None)
    check(sized("km,nk->nm", m=200, k=193, n=197))
    check(replace(sized("bmk,bnk->bmn", b=2, m=33, k=34, n=35), dtype="bf16"))
