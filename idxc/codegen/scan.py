"""What the scan printers of all targets share."""

from __future__ import annotations

from typing import Any

from idxc.codegen.c_family import C_TYPES, cast
from idxc.codegen.text import Writer
from idxc.dialects.dtypes import F32, F64, I64, DType
from idxc.dialects.launches import ScanOp
from idxc.program.artifact import INCLUDE

GPU_TILE = 1024  # the elements that a program scans at once


def sum_type(dtype: DType) -> DType:
    """The type in which the sums run, as in eager on a CPU."""
    return F32 if dtype.is_half else F64 if dtype.is_float else I64


def scan_details(scan: ScanOp) -> dict[str, Any]:
    """What a GPU's launcher reads."""
    return {"dtype": scan.element, "sum": sum_type(scan.dtype).name, "tile": GPU_TILE}


def scan_title(scan: ScanOp) -> str:
    end = "last" if scan.reversed else "first"
    return f"Running sums of {scan.dtype} along the middle of three axes, from its {end} element."


def c_family_scan(scan: ScanOp, kernels: str) -> str:
    """The kernels, after the types and conversions that they use. Integers wrap around."""
    dtype, wide, out = scan.dtype, sum_type(scan.dtype), Writer()
    out.line(f"// {scan_title(scan)}", INCLUDE, "", f"typedef {C_TYPES[dtype]} Element;")
    out.line(f"typedef {C_TYPES[wide] if dtype.is_float else 'uint64_t'} Sum;")
    out.line(f"IDX_INLINE Sum widen(Element x) {{ return {cast('x', dtype, wide)}; }}")
    out.line(f"IDX_INLINE Element narrow(Sum x) {{ return {cast('x', wide, dtype)}; }}")
    out.line(f"enum {{ IS_REVERSED = {scan.reversed:d} }};", "", kernels)
    return out.text()
