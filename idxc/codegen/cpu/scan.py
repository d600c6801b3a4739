"""The C scan, which is called as a fused kernel is, and takes any strides."""

from __future__ import annotations

from idxc.codegen.cpu.launch import c_header
from idxc.codegen.scan import c_family_scan
from idxc.codegen.text import Source, packaged_text
from idxc.dialects.dtypes import F16
from idxc.dialects.launches import ScanOp

_ONE_AT_A_TIME = """\
#if {is_f16} && defined(__FLT16_MAX__) && (defined(__F16C__) || defined(__aarch64__))
/* The usual conversions are written to be vectorised. For one element an instruction is quicker. */
typedef union {{ Element bits; _Float16 value; }} Half;
#define widen_one(x) (Sum)(Half){{.bits = x}}.value
#define narrow_one(x) (Half){{.value = (_Float16)(x)}}.bits
#else
#define widen_one widen
#define narrow_one narrow
#endif

"""


def print_scan(scan: ScanOp) -> Source:
    conversions = _ONE_AT_A_TIME.format(is_f16=int(scan.dtype == F16))
    text = c_family_scan(scan, conversions + packaged_text(__package__, "scan.h"))
    return Source(text, {"assumptions": []}, c_header(has_unsorted=False))
