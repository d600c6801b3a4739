"""HIP kernels through hiprtc, NVRTC and nvcc. `make test` builds a sample, and CI all of them."""

import re
from dataclasses import replace

import pytest
from cases import CASES
from harness import VARIANTS, compile_case
from hip_assembly import assemble, assemble_together, build_with_nvcc, compiler_for
from hip_forms import FORMS, compile_form

from idxc.errors import ToolchainError
from idxc.runtime.hip.driver import CHECKS
from idxc.targets import GPUS, Target

each_architecture = pytest.mark.parametrize("gpu", GPUS.values(), ids=list(GPUS))
# These keep a table or a small array of their own on the stack.
USES_STACK = re.compile(r"= (?:sin|cos)f?\(")
SLOWEST = {"IDX_UNPACKED": 2**62 - 1, "IDX_WIDE_NUMBERS": 1, "IDX_WIDE_PLANS": 1}


def kernels_of(name, target, grad=False):
    return compile_case(next(case for case in CASES if case.name == name), target, grad).kernels


def all_kernels(gpu):
    """Each distinct kernel of the shared suite and the forms, and whether it may use atomics."""
    found = {}
    for target in (Target("hip", gpu, atomics=False), Target("hip", gpu)):
        programs = [compile_case(case, target, grad) for case, grad in VARIANTS]
        programs += [compile_form(form, target) for form in FORMS]
        for kernel in (kernel for program in programs for kernel in program.kernels):
            found.setdefault(kernel.code, (kernel, target.atomics))
    return list(found.values())


def promises_vectors(kernel):
    """Whether the host is asked to vouch for the alignment of four 32-bit floats."""
    return "V = 4," in kernel.code and any(
        alignment == 4 and f"float* const in{buffer} " in kernel.code
        for part in kernel.details.get("parts", ())[:1]
        for _, buffer, alignment, *_ in part["packed"]
    )


@each_architecture
def test_the_sorted_schedule_moves_16_bytes_with_no_atomics_or_spills(gpu):
    _, backward = kernels_of("gcn", Target("hip", gpu, atomics=False), grad=True)
    assembly = assemble(backward.code, gpu)
    assert len(assembly.vector_loads) >= 4 + 8  # a batch of rows, and one of partial results
    assert len(assembly.vector_stores) >= 3
    assert assembly.fused_multiply_adds
    assert not assembly.atomics
    assert not assembly.stack_accesses


def test_a_batch_of_rows_is_in_flight_before_any_is_used():
    [kernel] = kernels_of("gcn", Target("hip", GPUS["sm_90"], atomics=False))
    steps = re.findall(r"LDG\.E\.128|FFMA", assemble(kernel.code, GPUS["sm_90"]).text)
    first_use = steps.index("FFMA")
    assert steps[first_use - 4 : first_use] == ["LDG.E.128"] * 4
    assert steps[first_use : first_use + 16] == ["FFMA"] * 16


@pytest.mark.parametrize(
    ("name", "instruction"),
    [
        ("sm_80", r"RED\.E\.ADD\.F32\."),
        ("sm_90", r"REDG\.E\.ADD\.F32x4"),
        ("gfx942", "atomic_add_f32"),
    ],
)
def test_float_atomics_are_native(name, instruction):
    *_, kernel = kernels_of("gcn", Target("hip", GPUS[name]))
    atomics = assemble(kernel.code, GPUS[name]).atomics
    assert atomics
    assert all(re.search(instruction, found) for found in atomics), atomics


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_products_are_not_contracted(name):
    form = next(form for form in FORMS if form.name == "no_axes")
    body = form.body.replace(
        "%twice = idx.add %v,", "%p = idx.mul %v, %v : f64\n%twice = idx.add %p,"
    )
    [kernel] = compile_form(replace(form, body=body), Target("hip", GPUS[name])).kernels
    assembly = assemble(kernel.code, GPUS[name])
    assert re.search("DMUL|v_mul_f64", assembly.text)
    assert not assembly.fused_multiply_adds


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_every_scalar_function_and_variant_builds(name):
    gpu, target = GPUS[name], Target("hip", GPUS[name], atomics=False)
    for case in ("float_functions", "casts"):
        for kernel in kernels_of(case, target):
            compiler_for(gpu.vendor).build(kernel.code, name, {})
    [kernel] = kernels_of("unequal_tables", target)
    packed, unpacked = (assemble(kernel.code, gpu, chosen) for chosen in ({}, SLOWEST))
    assert packed.vector_loads
    assert not (unpacked.vector_loads or packed.stack_accesses or unpacked.stack_accesses)


@pytest.mark.parametrize("name", ["sm_90", "gfx90a", "gfx1100"])
def test_the_wave_width_comes_from_the_compiler(name):
    gpu = GPUS[name]
    [kernel] = kernels_of("rows", Target("hip", GPUS["gfx942"]))
    source = kernel.code + f'static_assert(IDX_WAVE == {gpu.wave_width}, "");'
    compiler_for(gpu.vendor).build(source, name, {})


@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_a_failed_build_gives_the_compilers_words(name):
    with pytest.raises(ToolchainError, match="no_such_type"):
        compiler_for(GPUS[name].vendor).build("no_such_type x;", name, {})


def test_a_failed_check_stops_nvidias_gpu_once_the_host_can_see_why():
    [kernel] = kernels_of("rows", Target("hip", GPUS["sm_90"]))
    steps = re.findall(
        r"STG\.E\.64|MEMBAR\.SC\.SYS|BPT\.TRAP", assemble(kernel.code, GPUS["sm_90"]).text
    )
    assert steps == [*["STG.E.64"] * 3, "MEMBAR.SC.SYS", "BPT.TRAP"]


@pytest.mark.parametrize("name", ["sm_90", "gfx942", "gfx1100"])
def test_the_runtimes_own_kernels(name):
    assembly = assemble(CHECKS, GPUS[name])
    assert not (assembly.atomics or assembly.stack_accesses)
    assert re.search(r"BPT\.TRAP|s_sleep.*s_trap 2", assembly.text, re.S)


def test_nvrtc_makes_ptx_for_a_newer_gpu_and_refuses_an_older():
    compiler = compiler_for("nvidia")
    assert compiler.build(CHECKS, "sm_120", {}).startswith(b"\x7fELF")
    assert re.search(rb"\n\.target sm_12\d\n.*\0$", compiler.build(CHECKS, "sm_130", {}), re.S)
    with pytest.raises(ToolchainError, match="builds for sm_75 and later"):
        compiler.build(CHECKS, "sm_61", {})


def test_nvcc_builds_a_file_as_it_stands(tmp_path):
    _, backward = kernels_of("gcn", Target("hip", GPUS["gfx942"], atomics=False), grad=True)
    build_with_nvcc([backward.code], tmp_path)


@pytest.mark.ci
@each_architecture
def test_every_kernel_builds(gpu):
    assert not assemble(CHECKS, gpu).atomics
    kernels = all_kernels(gpu)
    fused = [kernel.code for kernel, _ in kernels if kernel.kind == "fused"]
    assemblies = {}
    for batch in (fused[first : first + 25] for first in range(0, len(fused), 25)):
        assemblies.update(zip(batch, assemble_together(batch, gpu), strict=True))
    for kernel, may_use_atomics in kernels:
        assembly = assemblies.get(kernel.code) or assemble(kernel.code, gpu)
        assert may_use_atomics or not assembly.atomics, kernel.code
        assert not any("cmpswap" in atomic or "CAS" in atomic for atomic in assembly.atomics)
        assert USES_STACK.search(kernel.code) or not assembly.stack_accesses, kernel.code
        if promises_vectors(kernel):
            assert assembly.vector_loads, kernel.code


@pytest.mark.long
@pytest.mark.parametrize("name", ["sm_90", "gfx942"])
def test_every_kernel_builds_in_its_slowest_variant(name):
    fused = [kernel.code for kernel, _ in all_kernels(GPUS[name]) if kernel.kind == "fused"]
    assemble_together(fused, GPUS[name], SLOWEST)


@pytest.mark.ci
def test_nvcc_builds_every_kernel(tmp_path):
    kernels = [kernel for kernel, _ in all_kernels(GPUS["sm_90"])]
    build_with_nvcc([kernel.code for kernel in kernels if kernel.kind == "fused"], tmp_path)
    for source in (CHECKS, *(kernel.code for kernel in kernels if kernel.kind != "fused")):
        build_with_nvcc([source], tmp_path)
