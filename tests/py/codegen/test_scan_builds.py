"""The Triton and HIP scans, built for each architecture. test_eager_running_sums.py runs them."""

from importlib import import_module

import hip_assembly
import pytest
import triton_assembly
from gpu_targets import needs_triton

from idxc.dialects.launches import ScanOp
from idxc.program.artifact import Kernel
from idxc.runtime.triton.driver import scan_variant
from idxc.targets import GPUS

IN_CI = [("f32", "sm_90"), ("i64", "gfx942")]
BUILDS = pytest.mark.parametrize(
    ("dtype", "architecture"),
    [
        pytest.param(d, a, marks=pytest.mark.ci if (d, a) in IN_CI else pytest.mark.long)
        for d in ("f32", "i64", "bf16", "ui8")
        for a in GPUS
    ],
)


def kernel_of(dtype, target):
    scan = ScanOp.make(None, sym_name="scan", element=dtype, reversed=dtype != "f32")
    source = import_module(f"idxc.codegen.{target}").print_scan(scan)
    return Kernel("scan", "scan", "", source.text + source.footer, source.details, source.header)


@needs_triton
@BUILDS
def test_triton_builds(dtype, architecture):
    built = triton_assembly.assemble(scan_variant(kernel_of(dtype, "triton")), GPUS[architecture])
    assert not built.spilled_bytes and not built.atomics


@BUILDS
def test_hip_builds(dtype, architecture):
    built = hip_assembly.assemble(kernel_of(dtype, "hip").code, GPUS[architecture])
    assert not built.stack_accesses and not built.atomics
