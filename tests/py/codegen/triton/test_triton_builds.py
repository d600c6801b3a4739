"""Triton kernels built ahead of time for the five architectures, and their assembly."""

import itertools
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
from backend_triton import backends
from cases import CASES
from harness import VARIANTS, Backend, Runner, compile_case, trials, variant_id
from hip_forms import FORMS, compile_form
from triton_assembly import assemble_apart, recording
from triton_programs import ELEMENT_TYPES, elementwise_module, group_module
from xdsl.dialects.builtin import ModuleOp

from idxc.dialects.builder import build_function
from idxc.dialects.dtypes import F32, F64, I32, I64
from idxc.dialects.sizes import Size
from idxc.dialects.types import tensor_type
from idxc.errors import IdxcError
from idxc.pipeline import compile_module
from idxc.runtime.gpu.slots import MAX_DTYPES, ROUTINES
from idxc.runtime.triton import driver
from idxc.runtime.triton.variants import Variant
from idxc.targets import GPUS, Architecture, Target

SKIP = backends()[0].skip
pytestmark = pytest.mark.skipif(bool(SKIP), reason=SKIP)
SORTED, ATOMIC = (Target("triton", GPUS["sm_90"], atomics) for atomics in (False, True))
CASE = {case.name: case for case in CASES}


@dataclass(frozen=True)
class Build:
    label: str
    variant: Variant
    allows_atomics: bool = False


def variants_of(program, calls):
    """What a GPU would build for these calls, each of arguments and perhaps cotangents."""
    with recording() as variants:
        run = Runner.running(program, Backend("recording", SORTED, guard_zones=False))
        for call in calls:
            with suppress(IdxcError):
                run(*call)
    assert variants
    return list(dict.fromkeys(variants))


def case_builds(case, grad, target, every_layout=False):
    """The ordinary inputs, and long segments, whose fix-up is a kernel of its own."""
    calls = [
        (inputs.arguments, cotangents)
        for number, (inputs, cotangents, _) in enumerate(trials(case, grad))
        if inputs.bad_index is None and (every_layout or number == 0 or "chunks" in inputs.label)
    ]
    variants = variants_of(compile_case(case, target, grad), calls)
    return [Build(variant_id(case, grad), variant, target.atomics) for variant in variants]


def suite_builds(pairs, every_layout=False):
    """A kernel that both schedules use is built once, and held to the sorted one's rules."""
    found = {}
    for target, (case, grad) in itertools.product((SORTED, ATOMIC), pairs):
        for build in case_builds(case, grad, target, every_layout):
            found.setdefault(build.variant, build)
    return list(found.values())


def other_builds():
    programs = [
        (form.name, compile_form(form, SORTED), [(form.inputs(trial),) for trial in form.trials])
        for form in FORMS
    ]
    for dtype in ELEMENT_TYPES:
        vector = torch.zeros(8, dtype=getattr(torch, dtype.torch_name))
        program = compile_module(elementwise_module(dtype)[0], SORTED)
        programs.append((f"functions of {dtype}", program, [([vector, vector],)]))
    widths = [8, 3, 36, 1] * 16
    arguments = [*(torch.zeros(2, w) for w in widths), *[torch.zeros(1, dtype=torch.int64)] * 64]
    group = compile_module(group_module(widths), Target("triton", GPUS["gfx942"], False))
    programs.append(("a group of 64", group, [(arguments,)]))
    return [
        Build(name, v) for name, program, calls in programs for v in variants_of(program, calls)
    ]


def check_builds(jobs, directory):
    assemblies = assemble_apart([(build.variant, name) for build, name in jobs], directory)
    faults = [
        (build.label, build.variant.function, name, assembly)
        for (build, name), assembly in zip(jobs, assemblies, strict=True)
        if assembly.spilled_bytes or (assembly.atomics and not build.allows_atomics)
    ]
    assert not faults


def in_rotation(builds):
    return list(zip(builds, itertools.cycle(GPUS)))


def test_a_twelfth_of_the_kernels_build_each_for_one_architecture(tmp_path):
    """A build takes half a second, so the whole product is left to CI."""
    pairs = [(case, grad) for case, grad in VARIANTS if grad == case.grad]
    check_builds(in_rotation(suite_builds(pairs)[::12]), tmp_path)


@pytest.mark.parametrize(
    "architecture",
    [
        pytest.param(n, marks=pytest.mark.ci if n in ("sm_90", "gfx942") else pytest.mark.long)
        for n in GPUS
    ],
)
def test_every_kernel_builds(architecture, tmp_path):
    builds = [*suite_builds(VARIANTS), *other_builds()]
    check_builds([(build, architecture) for build in builds], tmp_path)


@pytest.mark.long
def test_kernels_for_every_layout_build(tmp_path):
    check_builds(in_rotation(suite_builds(VARIANTS, every_layout=True)), tmp_path)


@pytest.mark.ci
def test_rows_move_16_bytes_at_a_time_on_every_architecture(tmp_path):
    """A gather, and the sorted scatter of its gradient with its fix-up, in f32 and in bf16."""
    builds = [
        build
        for name in ("rows", "embedding_bf16")
        for build in case_builds(CASE[name], True, SORTED)
        if build.variant.function in ("idxc_fused", "idxc_fix_up")
    ]
    assert len(builds) == 6
    jobs = [(build.variant, name) for build in builds for name in GPUS]
    for (variant, name), assembly in zip(jobs, assemble_apart(jobs, tmp_path), strict=True):
        assert assembly.vector_loads, (variant.function, name)
        assert not assembly.spilled_bytes, (variant.function, name)
        assert not assembly.atomics, (variant.function, name)
        assert assembly.buffer_loads or name != "gfx942", variant.function


def test_only_tensors_under_2_gib_are_promised_to_be_near():
    types = [tensor_type([Size.named("N"), 8], F32)]
    for rows, is_near in ((2, True), (2**26, False)):
        x = torch.empty(rows, 8)[:: rows - 1]  # whose pages are never touched
        variant = _only_variant(lambda b, x: [b.apply("neg", x)], types, [x])
        assert variant.parameters[0].is_near is is_near


@pytest.mark.ci
def test_the_runtimes_own_kernels_build(tmp_path):
    cpu = torch.device("cpu")
    with recording() as variants:
        runtime = driver.TritonDriver(None)
        for routine in ROUTINES:
            for slots, keys in ((1, torch.int32), (routine.most, torch.int64)):
                runtime.slot_kernel(routine, torch.device("cuda"), slots, (keys,) * MAX_DTYPES)
        driver._guard.__wrapped__(cpu)
    builds = [Build("runtime", variant) for variant in variants]
    # Those with the most slots are slow to build, so they get the GPUs that spill soonest.
    jobs = [*itertools.product(builds[::2], GPUS)]
    check_builds([*jobs, *itertools.product(builds[1::2], ["sm_80", "gfx1100"])], tmp_path)


def test_what_stops_the_device_survives_the_compiler(tmp_path):
    with recording() as variants:
        driver._guard.__wrapped__(torch.device("cpu"))
    variants.append(case_builds(CASE["rows"], False, SORTED)[0].variant)
    jobs = list(itertools.product(variants, ["sm_90", "gfx942"]))
    stops = [assembly.stops for assembly in assemble_apart(jobs, tmp_path)]
    assert stops == [{"trap"}, {"s_sleep", "s_trap"}, {"membar.sys", "trap"}, set()]


def _only_variant(body, types, arguments, target=SORTED):
    program = compile_module(ModuleOp([build_function("main", types, body)]), target)
    return variants_of(program, [(arguments,)])[-1]


def test_only_a_sum_of_products_is_fused(tmp_path):
    types, x = [tensor_type([Size.named("N"), 8], F32)] * 2, [torch.zeros(2, 8)] * 2
    bodies = [
        lambda b, x, y: [b.apply("add", b.apply("mul", x, y), x)],
        lambda b, x, y: [b.reduce("add", b.apply("mul", x, y), [0])],
    ]
    jobs = [
        (_only_variant(body, types, x), name) for name in ("sm_90", "gfx942") for body in bodies
    ]
    counts = [assembly.fused_multiply_adds for assembly in assemble_apart(jobs, tmp_path)]
    assert list(map(bool, counts)) == [False, True, False, True]


@pytest.mark.ci
def test_the_records_list_the_atomics_that_the_assembly_has(tmp_path):
    """The others become compare-and-swap loops."""
    dtypes, jobs, listed = (F32, F64, I32, I64), [], []
    able = Target("triton", Architecture("able", "nvidia", 32, frozenset(dtypes)))
    for dtype in dtypes:
        rows = tensor_type([Size.named("N"), 8], dtype)
        x = torch.zeros(2, 8, dtype=getattr(torch, dtype.torch_name))
        variant = _only_variant(
            lambda b, x, i: [b.scatter("add", x, [i], x, 0)],
            [rows, tensor_type([Size.named("N")], I32)],
            [x, torch.zeros(2, dtype=torch.int32)],
            able,
        )
        # A record must hold for tensors of any size, and so without buffer instructions.
        far = [parameter._replace(is_near=False) for parameter in variant.parameters]
        jobs += [(variant._replace(parameters=far), name) for name in GPUS]
        listed += [(dtype, gpu) for gpu in GPUS.values()]
    for (dtype, gpu), assembly in zip(listed, assemble_apart(jobs, tmp_path), strict=True):
        text = " ".join(assembly.atomics)
        is_native = "add" in text and "cmpswap" not in text and ".cas" not in text
        assert is_native == (dtype in gpu.atomic_adds), (dtype, gpu.name, text)
        if dtype == F32:
            assert ("v4.f32" in text) == (gpu.atomic_bytes == 16)
