"""A bad index in each case of the shared suite. Each stops the GPU, so needs a new process."""

import pytest
from cases import CASES
from gpu_device_cases import each_schedule, runner_for
from harness import check_runner, trials

CHECKING = [case for case in CASES if any(i.bad_index is not None for i in case.inputs())]


@each_schedule
@pytest.mark.parametrize("case", CHECKING, ids=lambda case: case.name)
def test_a_bad_index_is_named(target, case, atomics):
    bad = [inputs for inputs, _, _ in trials(case, False) if inputs.bad_index is not None]
    chosen = bad[-1 if atomics else 0]
    runner = runner_for(case, target, atomics, grad=False)
    check_runner(runner, case, False, is_wanted=lambda inputs: inputs is chosen)
