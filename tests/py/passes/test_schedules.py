"""Every target's schedules mean what the fused ops mean, and survive printing."""

import pytest
from cases import CASES
from harness import Runner, assert_close, check_runner
from hip_forms import ATOMIC_FORMS, FORMS

from idxc.dialects import schedule as sched
from idxc.errors import ArgumentError, UnsupportedError
from idxc.pipeline import SCHEDULE_PASSES, compile_module, default_passes, run_passes
from idxc.source import parse_module
from idxc.targets import find_target

TARGETS = {
    "cpu": find_target("cpu"),
    "triton": find_target("triton", atomics=False),
    "hip": find_target("hip", atomics=False),
    "triton-atomic": find_target("triton"),
    "hip-atomic": find_target("hip", "sm_90"),
}
ENTRIES = range(3000)


def lowered(case, target):
    module = case.module()
    run_passes(module, default_passes(case.grad), target)
    return module


@pytest.mark.parametrize(
    "name",
    [
        name if "atomic" not in name else pytest.param(name, marks=pytest.mark.ci)
        for name in TARGETS
    ],
)
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_stage_keeps_the_meaning(case, name):
    module = lowered(case, TARGETS[name])
    check_runner(Runner.interpreting(module), case, case.grad, ENTRIES)
    shortcuts = [stage for stage in sched.inside(module, sched.StageOp) if stage.when != "always"]
    for stage in shortcuts:  # the interpreter follows a kernel's first stage
        block = stage.parent
        stage.detach()
        block.insert_op_before(stage, block.first_op)
    if shortcuts:
        check_runner(Runner.interpreting(module), case, case.grad, ENTRIES)


@pytest.mark.parametrize("name", ["cpu", "triton", "hip"])
@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_kernels_written_by_hand(form, name):
    if name == "cpu" and form.name.startswith("feature_reductions"):
        with pytest.raises(UnsupportedError, match="reductions over different features"):
            run_passes(form.module(), SCHEDULE_PASSES, TARGETS[name])
    else:
        check_form(form, TARGETS[name])


@pytest.mark.parametrize("form", ATOMIC_FORMS, ids=lambda form: form.name)
def test_atomics_after_a_reduction(form):
    check_form(form, TARGETS["hip-atomic"])


def check_form(form, target):
    module = form.module()
    run_passes(module, SCHEDULE_PASSES, target)
    for trial in form.trials:
        arguments = form.inputs(trial)
        try:
            results = Runner.interpreting(module)(arguments)
        except ArgumentError as error:
            assert target.name == "cpu" and trial[str(error).split()[-3]] == 0
            continue
        pairs = zip(results, form.expected(arguments), strict=True)
        for number, (found, wanted) in enumerate(pairs):
            assert_close(found, wanted, f"{trial}, result {number}")


@pytest.mark.parametrize("name", ["cpu", "triton", "hip-atomic"])
@pytest.mark.parametrize("case", CASES[::3], ids=repr)
@pytest.mark.ci
def test_a_printed_schedule_compiles_to_the_same_program(case, name):
    target = TARGETS[name]
    again = compile_module(parse_module(str(lowered(case, target))), target)
    direct = compile_module(case.module(), target, grad=case.grad)
    assert again.functions == direct.functions
    assert [kernel.code for kernel in again.kernels] == [kernel.code for kernel in direct.kernels]


def test_a_schedule_is_for_one_target_and_has_no_derivative():
    text = str(lowered(CASES[0], TARGETS["triton"]))
    with pytest.raises(
        UnsupportedError, match='scheduled for "triton sm_90 with no atomics", not for "cpu"'
    ):
        compile_module(parse_module(text), TARGETS["cpu"])
    with pytest.raises(UnsupportedError, match="jvp must come before the module is scheduled"):
        compile_module(parse_module(text), TARGETS["triton"], jvp=True)
