"""The HIP schedules at their corners: on the emulator, or on a GPU for `make gpu-check`."""

from dataclasses import replace

import pytest
import torch
from backend_hip import backends
from cases import CASES
from harness import Runner, assert_same_bits, check_backend, compile_case
from hip_forms import ATOMIC_FORMS, FORMS, compile_form, index_of

from idxc.targets import GPUS, Target

SORTED, ATOMIC = backends()
pytestmark = pytest.mark.skipif(bool(SORTED.skip), reason=SORTED.skip)


def case_named(name):
    return next(case for case in CASES if case.name == name)


def shifted(tensor):
    """The same values, one element past an aligned address."""
    return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)


def transposed(tensor):
    order = list(reversed(range(tensor.dim())))
    return tensor.permute(order).contiguous().permute(order)


@pytest.mark.parametrize("form", [*FORMS, *ATOMIC_FORMS], ids=lambda form: form.name)
@pytest.mark.ci
def test_form(form):
    backend = ATOMIC if form in ATOMIC_FORMS else SORTED
    run = Runner.running(compile_form(form, backend.target), backend)
    for trial in form.trials:
        arguments = form.inputs(trial)
        expected = form.expected(arguments)
        is_small = all(argument.numel() < 50_000 for argument in arguments)
        layouts = (shifted, transposed) if is_small else ()
        for layout in (torch.clone, *layouts):
            results = run(list(map(layout, arguments)))
            for result, wanted in zip(results, expected, strict=True):
                label = f"{trial}, {layout.__name__}"
                torch.testing.assert_close(result.cpu(), wanted, rtol=0, atol=0, msg=label)


@pytest.mark.parametrize("length", [30, 100, 1100])
def test_a_segments_bits_depend_on_nothing_but_its_entries(length):
    run = Runner.running(compile_case(case_named("add_width_100"), SORTED.target, True), SORTED)
    values = torch.randn(length, 100, generator=torch.Generator().manual_seed(0))
    sums = []
    for before, layout in ((0, torch.clone), (7, shifted), (45, transposed)):
        index = index_of([before, length, 3]).int()
        updates = torch.ones(len(index), 100).index_put_([index == 1], values)
        forward = run.functions[run.gradients[0].forward]
        sums.append(forward(torch.zeros(3, 100), index, layout(updates))[0][1])
    for other in sums[1:]:
        assert_same_bits(other, sums[0], "the segment's place or the layout changed its bits")


def test_atomics_on_single_elements():
    """Only sm_90 adds 16 bytes at once, and the shared suite runs its schedule."""
    backend = replace(ATOMIC, target=Target("hip", GPUS["gfx942"]))
    check_backend(backend, case_named("add_width_100"), False)
