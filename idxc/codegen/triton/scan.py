"""The Triton scan. One build serves every shape: `runtime/gpu/scan.py` describes its tiles."""

from __future__ import annotations

from string import Template

from idxc.codegen.scan import GPU_TILE, scan_details, scan_title, sum_type
from idxc.codegen.text import Source
from idxc.codegen.triton.helpers import with_helpers
from idxc.codegen.triton.scalars import cast, type_name
from idxc.dialects.launches import ScanOp

_KERNEL = Template("""
@triton.jit
def idxc_scan(
    source, result, totals,
    source_outer, source_along, source_inner, result_outer, result_along, result_inner,
    outers, length, inners, inner_bits, length_bits, chunk_length, chunks, stores,
):
    low = inner_bits.to(tl.int32)
    high = low + length_bits.to(tl.int32)
    width = tl.full([], 1, tl.int32) << low
    depth = tl.full([], 1, tl.int32) << (high - low)
    place = tl.arange(0, $tile)
    program = program_number()
    across = (inners + width - 1) // width
    chunk = program // across % chunks
    outer = program // across // chunks * ($tile // (width * depth)) + (place >> high)
    inner = program % across * width + (place & (width - 1))
    along = (place >> low) & (depth - 1)
    is_line = (outer < outers) & (inner < inners)
    source += outer * source_outer + inner * source_inner
    result += outer * result_outer + inner * result_inner
    totals += (outer * inners + inner) * chunks

    before = tl.zeros([$tile], $sum)
    for earlier in range(0, chunk * stores):
        before += tl.load(totals + earlier, mask=is_line, other=0)
    carry = tl.zeros([$tile], $sum)
    end = tl.minimum((chunk + 1) * chunk_length, length)
    for start in range(chunk * chunk_length, end, depth.to(tl.int64)):
        at = start + along.to(tl.int64)
        is_inside = is_line & (at < end)
$reverse        x = tl.load(source + at * source_along, mask=is_inside, other=0)
        sums = $widened
        # In tl.cumsum's order of additions, a sum may come out below the one before it.
        for bit in range(low, high):
            is_upper = ((place >> bit) & 1) != 0
            lower_end = (place >> bit << bit) - width + (place & (width - 1))
            lower = tl.gather(sums, tl.where(is_upper, lower_end, place), 0)
            sums = tl.where(is_upper, lower + sums, sums)
        whole = before + (carry + sums)
        tl.store(result + at * result_along, $narrowed, mask=is_inside & (stores != 0))
        carry += tl.gather(sums, place | ((depth - 1) << low), 0)
    tl.store(totals + chunk, carry, mask=is_line & (along == 0) & (stores == 0))
""")


def print_scan(scan: ScanOp) -> Source:
    dtype, wide = scan.dtype, sum_type(scan.dtype)
    kernel = _KERNEL.substitute(
        tile=GPU_TILE,
        sum=type_name(wide),
        reverse="        at = length - 1 - at\n" * scan.reversed,
        widened=cast("x", dtype, wide),
        narrowed=cast("whole", wide, dtype),
    )
    return with_helpers(scan_title(scan), kernel, scan_details(scan))
