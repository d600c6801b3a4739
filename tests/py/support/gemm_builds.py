"""Builds the GPU GEMMs ahead of time, in the variants that large problems get on a GPU."""

from dataclasses import replace
from importlib import import_module

import hip_assembly
import torch
import triton_assembly
from gemm_cases import Case, kernel_of, numbers_of

from idxc.dialects.dtypes import DTYPES
from idxc.runtime.gemm_layout import Signature
from idxc.runtime.gpu.gemm import Conditions, schedule_for
from idxc.runtime.hip.gemm import defines
from idxc.runtime.triton.gemm import variants
from idxc.targets import GPUS

HEADS = {"b": 32, "h": 16, "q": 512, "k": 512, "d": 64}
TYPED = {"e": 16384, "s": 46, "k": 32, "n": 32}
EXPERTS = {"e": 8192, "s": 8, "k": 1024, "n": 4096}
CUBE = dict.fromkeys("bmnk", 128)
# With whether the kernel should read 16 bytes at a time.
PROBLEMS = {
    "scores": (Case("bqhd,bkhd->bhqk", HEADS), True),
    "typed-gradient": (Case("ek,en->skn", TYPED, pairing="es"), True),
    "batch-innermost": (Case("mkb,knb->mnb", CUBE), False),
    "experts": (Case("ek,snk->en", EXPERTS, pairing="es"), True),
    "scores-gradient": (Case("bhqk,bqhd->bkhd", HEADS), True),
    "biased-experts": (Case("ek,snk->en", EXPERTS, pairing="es", bias="n"), True),
    "tiny": (Case("bmk,bkn->bmn", {"b": 100_000, "m": 3, "k": 3, "n": 3}), False),
    "odd": (Case("lmk,kln->mn", {"l": 19, "m": 99, "k": 333, "n": 77}), False),
    "typed": (Case("ek,skn->en", TYPED, pairing="es"), True),
}


def scheduled(name, dtype, target):
    """The kernel, schedule and conditions of a launch on contiguous tensors."""
    case = replace(PROBLEMS[name][0], dtype=dtype)
    case = case if DTYPES[dtype].is_half else replace(case, bias=None)
    kernel = kernel_of(case, target)
    views = [torch.empty([case.sizes[x] for x in own], device="meta") for own in case.letters]
    if case.bias is not None:
        row = [case.sizes[x] if x in case.bias else 1 for x in case.letters[2]]
        views.insert(0, torch.empty(row, device="meta").expand_as(views[2]))
    signature = Signature(kernel)
    largest = import_module(f"idxc.runtime.{target}.gemm").LARGEST_TILES[signature.dtype.itemsize]
    schedule = schedule_for(signature.layout(numbers_of(case, views)), largest)
    return (
        kernel,
        schedule,
        Conditions(
            torch.device("cpu"), (True,) * len(views), False, (name, dtype) == ("experts", "f32")
        ),
    )


def faults(build, assembly, spills):
    lacks_vectors = PROBLEMS[build[0]][1] and not assembly.vector_loads
    found = {"spills": spills, "atomics": assembly.atomics, "no vector loads": lacks_vectors}
    return [(*build, fault) for fault, is_there in found.items() if is_there]


def triton_faults(name, dtype, architecture):
    kernel, schedule, conditions = scheduled(name, dtype, "triton")
    if GPUS[architecture].vendor == "amd" and architecture != "gfx942":
        conditions = replace(conditions, allows_tf32=False)
    found = []
    for variant in variants(kernel, schedule, conditions):
        assembly = triton_assembly.assemble(variant, GPUS[architecture])
        found += faults((name, dtype, architecture), assembly, assembly.spilled_bytes)
    return found


def hip_faults(name, dtype, architecture):
    kernel, schedule, conditions = scheduled(name, dtype, "hip")
    variant = defines(kernel, schedule, conditions)
    assembly = hip_assembly.assemble(kernel.code, GPUS[architecture], variant)
    return faults((name, dtype, architecture), assembly, assembly.stack_accesses)
