"""The Triton and HIP scans, built in the types that the shared suite does not have."""

from importlib import import_module

import hip_assembly
import pytest
import triton_assembly
from gpu_targets import needs_triton

from idxc.dialects.launches import ScanOp
from idxc.program.artifact import Kernel
from idxc.runtime.triton.driver import scan_variant
from idxc.targets import GPUS

pytestmark = [
    pytest.mark.long,
    pytest.mark.parametrize("architecture", GPUS),
    pytest.mark.parametrize("dtype", ["f64", "i64", "bf16", "ui8"]),
]


def kernel_of(dtype, target):
    scan = ScanOp.make(None, sym_name="scan", element=dtype, reversed=dtype != "f64")
    source = import_module(f"idxc.codegen.{target}").print_scan(scan)
    return Kernel("scan", "scan", "", source.text + source.footer, source.details, source.header)


@needs_triton
def test_triton_builds(dtype, architecture):
    built = triton_assembly.assemble(scan_variant(kernel_of(dtype, "triton")), GPUS[architecture])
    assert not built.spilled_bytes and not built.atomics


def test_hip_builds(dtype, architecture):
    built = hip_assembly.assemble(kernel_of(dtype, "hip").code, GPUS[architecture])
    assert not built.stack_accesses and not built.atomics
