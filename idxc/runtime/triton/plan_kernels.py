# mypy: ignore-errors
"""The kernels that `GpuDriver` asks for. The driver reads this file as text."""

import triton
import triton.language as tl


@triton.jit
def report(errors, site, value, bound, is_bad):
    words = tl.broadcast_to(errors, is_bad.shape)
    tl.store(words + site, value, mask=is_bad)
    tl.store(words + site + 1, bound + 1, mask=is_bad)
    tl.store(words, 1, mask=is_bad)


@triton.jit
def check_keys(
    program,
    index,
    keys,
    errors,
    site,
    stride,
    count,
    segments,
    lowest,
    VERIFY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry = program * BLOCK + tl.arange(0, BLOCK)
    live = entry < count
    value = tl.load(index + entry * stride, mask=live, other=0).to(tl.int64)
    is_bad = (value < lowest) | (value >= segments)
    key = tl.where(is_bad, segments, tl.where(value < 0, value + segments, value))
    if VERIFY:
        report(errors, site + 2, entry, 0, live & (tl.load(keys + entry, mask=live) != key))
    else:
        tl.store(keys + entry, key.to(keys.dtype.element_ty), mask=live)
    report(errors, site, value, segments, live & is_bad)


@triton.jit
def idxc_check_offsets(offsets, errors, site, length, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    live = at < length
    offset = tl.load(offsets + at, mask=live, other=0)
    before = tl.load(offsets + at - 1, mask=live & (at > 0), other=0)
    is_bad = (
        (offset < before) | ((at == 0) & (offset != 0)) | ((at == length - 1) & (offset != count))
    )
    report(errors, site, offset, count, live & is_bad)
