"""Each op that has a rule, against float64: at long lengths, large offsets and exact points.

Its error is at most four times eager's own, or one unit in the last place. f32 runs in C kernels.
The half types, whose kernels compute in f32, run on the interpreter, which rounds where they do.
"""

import math

import numpy as np
import pytest
import torch
from accuracy import F64, compare, ops_with_rules, sweep
from accuracy_cases import ELEMENTARY, GROUPS, LONG_COLUMNS, LONG_ROWS, SPANS

import idxc

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture
def check(record_property):
    def check(findings):
        findings = list(findings)
        record_property("worst ratio", str(max(findings, key=lambda finding: finding.ratio)))
        assert not (faults := [f for f in findings if f.is_fault]), "\n".join(map(str, faults))

    return check


def test_each_rule_has_a_case():
    held = set().union(*(group.ops for group in GROUPS.values()))
    assert not ops_with_rules() - held, "add a line to accuracy_cases.py"


@pytest.mark.ci
@pytest.mark.parametrize(
    "name, keys",
    [("functions", ["log2", "cos", "cosh"]), ("long rows", ["mean"]), ("long columns", ["sum"])],
)
def test_a_sample(name, keys, check):
    check(sweep(GROUPS[name].only(*keys), F32))


@pytest.mark.long
@pytest.mark.parametrize("name", sorted(GROUPS.keys() - {"grouped"}))
def test_f32(name, check):
    check(sweep(GROUPS[name], F32, in_kernels=not GROUPS[name].is_exact))


@pytest.mark.long
@pytest.mark.parametrize("name", ["functions", "arithmetic", "activations", "rows", "norms"])
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_half_types(name, dtype, check):
    check(sweep(GROUPS[name], dtype, in_kernels=False))


@pytest.mark.long
@pytest.mark.parametrize("name", ["segments", "grouped"])
def test_long_sums_of_bf16(name, check):
    check(sweep(GROUPS[name], BF16, in_kernels=name == "grouped"))


def against_long_double(where, ours, eager, truth, is_exact=False):
    nearest = truth.astype(np.float64)
    lost = torch.from_numpy((truth - nearest).astype(np.float64))
    return compare(where, ours, eager, torch.from_numpy(nearest), is_exact, lost)


needs_long_double = pytest.mark.skipif(
    np.finfo(np.longdouble).eps >= math.ulp(1), reason="nothing here is more precise than f64"
)


@pytest.mark.long
@needs_long_double
def test_functions_in_f64(check):
    def together(x):
        return [function(x) for function in ELEMENTARY.values()]

    compiled = idxc.compile(together, pure=True)

    def findings():
        for regime, draw in SPANS.items():
            torch.manual_seed(0)
            x = draw(F64)["x"]
            for name, *both in zip(ELEMENTARY, compiled(x), together(x), strict=True):
                exact = getattr(np, f"arc{name[1:]}" if name.startswith("a") else name)
                truth = exact(x.numpy().astype(np.longdouble))
                yield against_long_double(f"{name}, {regime}", *both, truth, "exact" in regime)

    with np.errstate(all="ignore"):
        check(findings())


@pytest.mark.long
@needs_long_double
@pytest.mark.parametrize("group", [LONG_ROWS, LONG_COLUMNS], ids=["rows", "columns"])
def test_sums_in_f64(group, check):
    compiled = idxc.compile(lambda x, dim: x.sum(dim), pure=True)

    def findings():
        for regime, draw in group.regimes.items():
            torch.manual_seed(0)
            x, dim = (drawn := draw(F64))["x"] / 3, drawn["dim"]  # so that all its digits count
            # NumPy adds in pairs along the last axis.
            truth = x.movedim(dim, 1).contiguous().numpy().astype(np.longdouble).sum(1)
            yield against_long_double(regime, compiled(x, dim), x.sum(dim), truth)

    check(findings())
