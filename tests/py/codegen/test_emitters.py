"""Every case on every backend, against float64 torch and the interpreter.

`IDXC_TEST_BACKENDS=cpu,hip` limits which of the `backend_<name>.py` modules take part.
"""

import pytest
from cases_inputs import HOT_ENTRIES
from harness import VARIANTS, check_backend, find_backends, variant_id

BACKENDS = find_backends()


def marks_of(backend, case, grad):
    if grad != case.grad:  # the forward half of a gradient is nearly the plain function
        return [pytest.mark.long]
    return [] if backend.is_quick(case) else [pytest.mark.ci]


@pytest.mark.parametrize(
    ("backend", "case", "grad"),
    [
        pytest.param(
            backend,
            case,
            grad,
            id=f"{backend.name}-{variant_id(case, grad)}",
            marks=marks_of(backend, case, grad),
        )
        for backend in BACKENDS
        for case, grad in VARIANTS
    ],
)
def test_case(backend, case, grad):
    check_backend(backend, case, grad)


@pytest.mark.long
@pytest.mark.parametrize(
    ("backend", "case", "grad"),
    [
        pytest.param(backend, case, grad, id=f"{backend.name}-{variant_id(case, grad)}")
        for backend in BACKENDS
        for case, grad in VARIANTS
        if case.hot and backend.max_entries < HOT_ENTRIES
    ],
)
def test_case_on_many_entries(backend, case, grad):
    check_backend(backend, case, grad, range(backend.max_entries + 1, HOT_ENTRIES + 1))
