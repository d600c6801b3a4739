"""The Triton and HIP GEMMs: run with no GPU, or on one, and built for each architecture."""

import multiprocessing
import random
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton_assembly
from backend_triton import DEVICE
from gemm_builds import PROBLEMS, hip_faults, triton_faults
from gemm_cases import Case, check, gpu_cases, launch, random_case, with_biases
from gpu_targets import needs_triton

from idxc.runtime.gpu import gemm
from idxc.targets import GPUS

long = pytest.mark.long
FLOATS = ["f32", "bf16", "f16", "f64"]


@pytest.mark.parametrize(
    "dtype", ["f32", "bf16", *(pytest.param(d, marks=long) for d in FLOATS[2:])]
)
def test_each_way_through_the_kernels(target, dtype):
    for case in gpu_cases(dtype):
        check(case, target, DEVICE)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 200), marks=long)])
def test_random_strides_and_sizes(target, seeds):
    for seed in seeds:
        sizes = (0, 1, 1, 2, 3, 5, 8, 16, 17, 33)
        check(random_case(seed, FLOATS[seed // 2 % 4], sizes, budget=20_000), target, DEVICE)


@pytest.mark.parametrize(
    ("dtype", "step"),
    [pytest.param("bf16", 4, marks=pytest.mark.ci), pytest.param("f16", 1, marks=long)],
)
def test_a_bias_each_way_through_the_kernels(target, dtype, step):
    cases = [biased for case in gpu_cases(dtype) for biased in with_biases(case)]
    for case in cases[::step]:
        check(case, target, DEVICE)


def test_the_blas_adds_a_bias(target, monkeypatch):
    monkeypatch.setattr(gemm, "schedule_for", None)
    for layout in ("mk,nk->mn", "kbm,nbk->bnm"):
        for case in with_biases(Case(layout, {"b": 2, "m": 33, "k": 34, "n": 35}, "bf16")):
            check(case, target, DEVICE)


def test_the_largest_tiles(target, monkeypatch):
    monkeypatch.setattr(gemm, "_BUSY", 1)
    for dtype in ("f32", "f16"):
        check(
            Case("ek,skn->en", {"e": 300, "s": 2, "k": 20, "n": 132}, dtype, "es"), target, DEVICE
        )


def test_the_blas_takes_what_it_can(target, monkeypatch):
    monkeypatch.setattr(gemm, "schedule_for", None)
    check(Case("kbm,nbk->bnm", {"b": 2, "m": 33, "k": 34, "n": 35}), target, DEVICE)
    monkeypatch.setattr(gemm, "_BLAS_LAUNCH", 1)
    heads = {"b": 2, "h": 3, "q": 33, "k": 34, "d": 35}
    check(Case("bqhd,bkhd->bhqk", heads), target, DEVICE)


@needs_triton
@pytest.mark.parametrize(
    ("setting", "wanted"), [("none", "ieee"), ("ieee", "ieee"), ("tf32", "tf32")]
)
def test_tf32_follows_torch(request, setting, wanted):
    settings = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, settings, "fp32_precision", settings.fp32_precision))
    settings.fp32_precision = setting
    case = Case("lmk,kln->mn", {"l": 2, "m": 20, "k": 3, "n": 20})
    with triton_assembly.recording() as recorded:
        for dtype, kind in (("f32", torch.float32), ("f64", torch.float64)):
            tensors = [
                torch.empty([case.sizes[x] for x in own], dtype=kind) for own in case.letters
            ]
            launch(replace(case, dtype=dtype), tensors, tensors, target="triton")
    assert [variant.parameters[-3].value for variant in recorded] == [wanted, "ieee"]


@needs_triton
@pytest.mark.parametrize(
    ("layout", "pairing"),
    [("blhd,bshd->bhls", ""), ("bhls,bshd->blhd", ""), ("lk,skn->ln", "ls"), ("lk,ln->skn", "ls")],
)
def test_changing_lengths_build_few_triton_kernels(layout, pairing):
    """Those that remain differ in their tiles, in splitting a sum, or in reading vectors."""
    lengths = random.Random(0)
    with triton_assembly.recording() as recorded:
        for _ in range(100):
            sizes = {"l": 2 * lengths.randint(10, 500), "s": lengths.randint(20, 300)}
            sizes |= {"b": 3, "h": 4, "d": 16, "k": 32, "n": 32}
            case = Case(layout, sizes, pairing=pairing)
            tensors = [torch.empty([sizes[x] for x in own]) for own in case.letters]
            launch(case, tensors, tensors, torch.zeros(sizes["l"], dtype=torch.int64), "triton")
    assert len(set(recorded)) <= 6


def builds(is_quick):
    """Every problem, type and architecture. The quick ones have each of those at least once."""
    return [
        (name, dtype, architecture)
        for p, name in enumerate(PROBLEMS)
        for d, dtype in enumerate(FLOATS)
        for a, architecture in enumerate(GPUS)
        if is_quick == ((p % 4, p % 5) == (d, a))
    ]


QUICK_AND_LONG = pytest.mark.parametrize("is_quick", [True, pytest.param(False, marks=long)])


@needs_triton
@QUICK_AND_LONG
def test_triton_builds(is_quick):
    """In a process that has never run the interpreter."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert [
            fault for found in pool.starmap(triton_faults, builds(is_quick)) for fault in found
        ] == []


@QUICK_AND_LONG
@pytest.mark.ci
def test_hip_builds(is_quick):
    assert [fault for build in builds(is_quick) for fault in hip_faults(*build)] == []
