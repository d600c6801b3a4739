"""The HIP scan. One build serves every shape."""

from __future__ import annotations

from idxc.codegen.hip.prelude import header, prelude
from idxc.codegen.scan import GPU_TILE, c_family_scan, scan_details
from idxc.codegen.text import Source
from idxc.dialects.launches import ScanOp


def print_scan(scan: ScanOp) -> Source:
    text = c_family_scan(scan, f"constexpr int TILE = {GPU_TILE};\n{header('scan')}")
    return Source(text, scan_details(scan), prelude())
