# mypy: ignore-errors
# ruff: noqa: F821
"""The kernels that `GpuDriver` asks for. `idxc.runtime.gpu.slots` says what their words mean.

The driver reads this file as text, and puts it after `codegen/triton/library.py`.
"""

import triton
import triton.language as tl


@triton.jit
def check_keys(
    program,
    index,
    keys,
    errors,
    state,
    site,
    stride,
    count,
    segments,
    lowest,
    ticket,
    VERIFY: tl.constexpr,
    BLOCK: tl.constexpr,
):
    entry = program * BLOCK + tl.arange(0, BLOCK)
    live = entry < count
    value = tl.load(index + entry * stride, mask=live, other=0).to(tl.int64)
    is_bad = (value < lowest) | (value >= segments)
    key = tl.where(is_bad, segments, tl.where(value < 0, value + segments, value))
    is_new = live
    if VERIFY:
        is_new = live & (tl.load(keys + entry, mask=live) != key)
        tl.store(tl.broadcast_to(state, is_new.shape), ticket, mask=is_new)
    tl.store(keys + entry, key.to(keys.dtype.element_ty), mask=is_new)
    report(errors, site, value, segments, live & is_bad)


@triton.jit
def append(target, end, entry, is_taken):
    """Stores the entries that are taken, in order, from `end` on. Returns the new end."""
    taken = is_taken.to(tl.int32)
    place = end + tl.cumsum(taken, 0) - 1
    tl.store(target + place, entry.to(target.dtype.element_ty), mask=is_taken)
    return end + tl.sum(taken)


@triton.jit
def find_offsets(sorted_keys, offsets, low, high, first, last, BLOCK: tl.constexpr):
    """For each segment from `low` to `high`, bisects the positions from `first` to `last`."""
    for start in range(low, high, BLOCK):
        segment = start + tl.arange(0, BLOCK).to(tl.int64)
        begin = tl.zeros((BLOCK,), tl.int64) + first
        end = tl.zeros((BLOCK,), tl.int64) + last
        longest = last - first
        while longest > 0:
            middle = (begin + end) // 2
            is_open = begin < end
            is_below = is_open & (tl.load(sorted_keys + middle, mask=is_open, other=0) < segment)
            begin = tl.where(is_below, middle + 1, begin)
            end = tl.where(is_below, end, middle)
            longest = longest // 2
        tl.store(offsets + segment, begin.to(offsets.dtype.element_ty), mask=segment < high)


@triton.jit
def repair(
    program,
    keys,
    order,
    sorted_keys,
    offsets,
    state,
    notice,
    number,
    count,
    segments,
    span,
    bits,
    BLOCK: tl.constexpr,
):
    """A stable radix sort, one bit at a time, that passes between `order` and `sorted_keys`."""
    ticket = tl.load(state)
    if tl.load(state + 1 + program) != ticket:
        lane = tl.arange(0, BLOCK).to(tl.int64)
        low = program * span
        high = tl.minimum(low + span, segments + 1)
        first = tl.full([], 0, tl.int64)
        for start in range(0, count, BLOCK):
            key = tl.load(keys + start + lane, mask=start + lane < count, other=0)
            first += tl.sum(((start + lane < count) & (key < low)).to(tl.int32))
        last = first
        unsorted = tl.where(bits % 2 == 0, order, sorted_keys)
        for start in range(0, count, BLOCK):
            key = tl.load(keys + start + lane, mask=start + lane < count, other=-1)
            last = append(unsorted, last, start + lane, (key >= low) & (key < high))
        tl.debug_barrier()
        for bit in range(0, bits):
            source = tl.where((bits - bit) % 2 == 0, order, sorted_keys)
            target = tl.where((bits - bit) % 2 == 0, sorted_keys, order)
            end = first
            for digit in range(0, 2):
                for start in range(first, last, BLOCK):
                    live = start + lane < last
                    entry = tl.load(source + start + lane, mask=live, other=0)
                    key = tl.load(keys + entry, mask=live, other=0)
                    end = append(target, end, entry, live & (((key - low) >> bit & 1) == digit))
            tl.debug_barrier()
        for start in range(first, last, BLOCK):
            live = start + lane < last
            entry = tl.load(order + start + lane, mask=live, other=0)
            tl.store(sorted_keys + start + lane, tl.load(keys + entry, mask=live), mask=live)
        tl.debug_barrier()
        find_offsets(sorted_keys, offsets, low, high, first, last, BLOCK)
        tl.store(state + 1 + program, ticket)
        tl.store(notice, number, mask=program == 0)


@triton.jit
def idxc_check_offsets(offsets, errors, site, length, count, BLOCK: tl.constexpr):
    at = program_number() * BLOCK + tl.arange(0, BLOCK)
    live = at < length
    offset = tl.load(offsets + at, mask=live, other=0)
    before = tl.load(offsets + at - 1, mask=live & (at > 0), other=0)
    is_bad = (
        (offset < before) | ((at == 0) & (offset != 0)) | ((at == length - 1) & (offset != count))
    )
    report(errors, site, offset, count, live & is_bad)


@triton.jit
def idxc_guard(errors, sleeps):
    if tl.load(errors) != 0:
        if is_nvidia():
            tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
        else:
            for _ in range(0, sleeps):
                tl.inline_asm_elementwise("s_sleep 127", "=v", [], tl.int32, False, 1)
            tl.inline_asm_elementwise("s_trap 2", "=v", [], tl.int32, False, 1)
