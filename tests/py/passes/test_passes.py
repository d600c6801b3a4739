"""The interpreter agrees with float64 torch on every case, before and after each pass."""

import pytest
from cases import CASES
from harness import Runner, check_runner

from idxc.pipeline import LOWERING, run_passes
from idxc.targets import find_target

SMALL = range(1000)


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_interpreter(case):
    check_runner(Runner.interpreting(case.module()), case, grad=False)


@pytest.mark.parametrize(
    "target",
    [pytest.param("cpu", id="sorted"), pytest.param("triton", id="atomic", marks=pytest.mark.long)],
)
@pytest.mark.parametrize("case", CASES, ids=repr)
def test_each_pass_keeps_the_meaning(case, target):
    module, checked = case.module(), ""
    for name in ["differentiate"] * case.grad + list(LOWERING):
        run_passes(module, [name], find_target(target))
        if str(module) != checked:
            checked = str(module)
            print(f"// After {name}:\n{checked}")
            check_runner(Runner.interpreting(module), case, case.grad, SMALL)
