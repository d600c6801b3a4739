"""Checks random programs against the interpreter, seeded, in a quick form and a long one.

`IDXC_TEST_SEED` gives the long forms other programs, and `IDXC_TEST_SCALE` more or fewer of them.
"""

import os
import zlib

import pytest
import torch
from harness import TOLERANCES, Runner, assert_close
from hypothesis import HealthCheck, Phase, Verbosity, given, seed, settings
from programs import CROWDED, LARGEST, SMALLEST, programs

from idxc.autodiff.functions import float_positions, results_of
from idxc.dialects.builder import functions
from idxc.dialects.sizes import substitute
from idxc.dialects.types import dtype_of, is_tensor
from idxc.errors import IndexRangeError
from idxc.pipeline import compile_module, run_passes
from idxc.targets import find_target

CPU = find_target("cpu")


def counts(quick, long):
    long = int(long * float(os.environ.get("IDXC_TEST_SCALE", "1")))
    marked = pytest.param(long, id="long", marks=pytest.mark.long)
    return pytest.mark.parametrize("count", [pytest.param(quick, id="quick"), marked])


@pytest.fixture
def for_all(count, record_property, request):
    """Runs a check on a share of `count` programs, and records how many it was given."""

    def run(check, strategy=None, shrink=True, share=1):
        seen = []

        @seed(zlib.crc32(f"{request.node.name} {os.environ.get('IDXC_TEST_SEED', 0)}".encode()))
        @settings(
            max_examples=int(count * share) + 1,  # the first is always the simplest
            database=None,
            deadline=None,
            verbosity=Verbosity.quiet,  # its repr of a module runs to megabytes
            phases=[Phase.generate, *[Phase.shrink] * shrink],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        @given(programs() if strategy is None else strategy)
        def test(program):
            seen.append(None)
            try:
                check(program)
            except Exception as error:
                error.add_note(str(program.source))
                raise

        test()
        record_property("random programs", len(seen))

    return run


def has_gradient(program):
    [function] = functions(program.source)
    return bool(float_positions(function.args) and float_positions(results_of(function)))


def assert_agree(results, expected, program, label):
    """Errors add up along a program, from its coarsest float type."""
    [function] = functions(program.source)
    values = [*function.args, *(result for op in function.walk() for result in op.results)]
    dtypes = {getattr(torch, dtype_of(v).torch_name) for v in values if is_tensor(v)}
    coarsest = max(TOLERANCES.get(dtype, 0) for dtype in dtypes)
    for number, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        assert result.dtype == wanted.dtype
        slack = 10 * coarsest / TOLERANCES.get(result.dtype, 1)
        assert_close(result, wanted, f"{label}, result {number}", slack)


def random_like(tensors, seed):
    generator = torch.Generator().manual_seed(seed)
    floats = [t for t in tensors if torch.is_tensor(t) and t.is_floating_point()]
    return [torch.randn(t.shape, generator=generator).to(t.dtype) for t in floats]


class Oracle:
    """What the interpreter makes of a program as it was written."""

    def __init__(self, program, grad, crowded=False):
        self.program, module = program, program.module()
        run_passes(module, ["differentiate"] * grad, CPU)
        run = Runner.interpreting(module)
        self.trials = [("nan and inf", program.arguments(special=True), None)]
        for sizes in (program.sizes, SMALLEST, *[CROWDED] * (crowded and program.can_be_crowded())):
            arguments = program.arguments(sizes)
            cotangents = random_like(run(arguments), program.seed) if grad else None
            self.trials.append((str(sizes), arguments, cotangents))
        self.expected = [run(arguments, cotangents) for _, arguments, cotangents in self.trials]
        self.safe = run(program.arguments(LARGEST))

    def check(self, run, stage):
        for (label, arguments, seeds), expected in zip(self.trials, self.expected, strict=True):
            assert_agree(run(arguments, seeds), expected, self.program, f"{stage}, {label}")
        for number, parameter in enumerate(self.program.parameters):
            arguments = self.program.arguments(LARGEST) if parameter.is_index else None
            if arguments and arguments[number].numel():
                arguments[number][(0,) * len(parameter.shape)] = substitute(
                    parameter.bound, LARGEST
                )
                self.check_bad_index(run, arguments, f"{stage}, bad index in argument {number}")

    def check_bad_index(self, run, arguments, label):
        """It is refused, unless no result is read through it."""
        try:
            results = run(arguments)
        except IndexRangeError:
            return
        assert_agree(results, self.safe, self.program, label)


def check_emitter(backend, program):
    grad = has_gradient(program) and program.seed % 2 == 1
    compiled = compile_module(program.module(), backend.target, grad=grad)
    with backend.session():
        Oracle(program, grad, crowded=backend.max_entries >= CROWDED["E"]).check(
            Runner.running(compiled, backend), backend.name
        )
