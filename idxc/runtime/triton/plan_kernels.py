# mypy: ignore-errors
# ruff: noqa: F821
"""The kernels that `GpuDriver` asks for. `idxc.runtime.gpu.slots` says what their words mean.

The driver reads this file as text, and puts it after `codegen/triton/library.py`.
"""

import triton
import triton.language as tl


@triton.jit
def load_keys(index, stride, entry, live, segments, lowest):
    """The keys, the values that they come from, and which of those are out of range."""
    value = tl.load(index + entry * stride, mask=live, other=0).to(tl.int64)
    is_bad = (value < lowest) | (value >= segments)
    key = tl.where(is_bad, segments, tl.where(value < 0, value + segments, value))
    return key, value, live & is_bad


@triton.jit
def clear_state(program, state, clears, WORDS: tl.constexpr):
    word = tl.arange(0, WORDS)
    tl.store(state + word, 0, mask=(word < clears) & (program == 0))


@triton.jit
def check_keys(
    program,
    index,
    keys,
    state,
    errors,
    site,
    stride,
    count,
    segments,
    lowest,
    ticket,
    clears,
    base,
    BLOCK: tl.constexpr,
    WORDS: tl.constexpr,
):
    entry = program * BLOCK + tl.arange(0, BLOCK)
    live = entry < count
    key, value, is_bad = load_keys(index, stride, entry, live, segments, lowest)
    is_new = live & (tl.load(keys + entry, mask=live & (ticket != 0), other=-1) != key)
    tl.store(tl.broadcast_to(state, is_new.shape), ticket, mask=is_new & (ticket != 0))
    tl.store(keys + entry, (key + base).to(keys.dtype.element_ty), mask=is_new)
    clear_state(program, state, clears, WORDS)
    report(errors, site, value, segments, is_bad & (site != 0))


@triton.jit
def as_rows(vector):
    return tl.expand_dims(vector.to(tl.int32), dim(1))


@triton.jit
def as_columns(vector):
    return tl.expand_dims(vector.to(tl.int32), dim(0))


@triton.jit
def rank(
    program,
    index,
    order,
    sorted_keys,
    offsets,
    state,
    errors,
    site,
    stride,
    count,
    segments,
    lowest,
    run,
    items,
    clears,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    WORDS: tl.constexpr,
):
    item = program * ROWS + tl.arange(0, ROWS)
    is_entry = item < count
    key, value, is_bad = load_keys(index, stride, item, is_entry, segments, lowest)
    key = tl.where(is_entry, key, item - count).to(tl.int32)
    row_key, row_entry = as_rows(key), as_rows(tl.where(is_entry, item, 0))
    first = program * ROWS & -run
    last = tl.minimum(first + run, count)
    before = tl.zeros(block(ROWS, COLUMNS), tl.int32)
    for start in range(first, last, COLUMNS):
        entry = start + tl.arange(0, COLUMNS)
        other = load_keys(index, stride, entry, entry < last, segments, lowest)[0]
        other = tl.where(entry < last, other, segments)
        is_earlier = (as_columns(entry) < row_entry).to(tl.int32)
        before += (as_columns(other) < row_key + is_earlier).to(tl.int32)
    place = first.to(tl.int32) + tl.sum(before, dim(1))
    tl.store(order + place, item.to(tl.int32), mask=is_entry)
    tl.store(sorted_keys + place, key, mask=is_entry)
    tl.store(offsets + key, place, mask=(item >= count) & (item < items))
    keys = (state + clears).to(sorted_keys.dtype)
    tl.store(keys + item, key, mask=is_entry & (clears != 0))
    clear_state(program, state, clears, WORDS)
    report(errors, site, value, segments, is_bad & (site != 0))


@triton.jit
def merge(
    program,
    run_order,
    run_keys,
    order,
    sorted_keys,
    offsets,
    count,
    items,
    BLOCK: tl.constexpr,
    BITS: tl.constexpr,
    WAYS: tl.constexpr,
):
    item = program * BLOCK + tl.arange(0, BLOCK)
    is_entry = item < count
    key = tl.where(is_entry, tl.load(run_keys + item, mask=is_entry), item - count).to(tl.int32)
    row_key, row_position = as_rows(key), as_rows(tl.where(is_entry, item, 0))
    before = tl.zeros(block(BLOCK, WAYS), tl.int32)
    for start in range(0, count, WAYS << BITS):
        starts = start + (tl.arange(0, WAYS) << BITS)
        first, last = as_columns(starts), as_columns(tl.minimum(starts + (1 << BITS), count))
        end = first + tl.zeros_like(before)
        for bit in tl.static_range(BITS, -1, -1):
            probe = end + ((1 << bit) - 1)
            other = tl.load(run_keys + probe, mask=probe < last, other=0)
            is_before = (probe < last) & (other < row_key + (probe < row_position).to(tl.int32))
            end = tl.where(is_before, probe + 1, end)
        before += end - first
    place = tl.sum(before, dim(1))
    tl.store(order + place, tl.load(run_order + item, mask=is_entry), mask=is_entry)
    tl.store(sorted_keys + place, key, mask=is_entry)
    tl.store(offsets + key, place, mask=(item >= count) & (item < items))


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
def offset_at(given, stride, at, live):
    return tl.load(given + at * stride, mask=live, other=0).to(tl.int64)


@triton.jit
def expand_offsets(
    program,
    given,
    ids,
    order,
    keys,
    offsets,
    errors,
    site,
    stride,
    length,
    count,
    bounds,
    BLOCK: tl.constexpr,
):
    """Each item is an entry, which looks for its segment, and a segment, which narrows down the
    entries that would come its way.
    """
    at = program * BLOCK + tl.arange(0, BLOCK)
    zero = tl.zeros((BLOCK,), tl.int64)
    segment, above = zero, zero + length - 2
    low, high, begin, end = zero, above, zero, zero + count
    longest = length - 2
    while longest > 0:
        middle, is_open = (segment + above + 1) >> 1, (segment < above) & (at < count)
        is_after = offset_at(given, stride, middle, is_open) <= at
        segment = tl.where(is_open & is_after, middle, segment)
        above = tl.where(is_open & ~is_after, middle - 1, above)
        middle, is_open = (low + high + 1) >> 1, (low < high) & (at < bounds)
        split = tl.minimum(tl.maximum(offset_at(given, stride, middle, is_open), begin), end)
        is_right, is_left = is_open & (at >= middle), is_open & (at < middle)
        low, begin = tl.where(is_right, middle, low), tl.where(is_right, split, begin)
        high, end = tl.where(is_left, middle - 1, high), tl.where(is_left, split, end)
        longest = longest >> 1
    tl.store(ids + at, segment, mask=at < count)
    tl.store(order + at, at.to(order.dtype.element_ty), mask=(at < count) & (bounds != 0))
    tl.store(keys + at, segment.to(keys.dtype.element_ty), mask=(at < count) & (bounds != 0))
    begin = tl.where(at < length - 1, begin, count)
    tl.store(offsets + at, begin.to(offsets.dtype.element_ty), mask=at < bounds)

    offset = offset_at(given, stride, at, at < length)
    is_bad = offset < offset_at(given, stride, at - 1, (at < length) & (at > 0))
    is_bad |= ((at == 0) & (offset != 0)) | ((at == length - 1) & (offset != count))
    report(errors, site, offset, count, (at < length) & is_bad)


@triton.jit
def list_distinct(
    program,
    sorted_keys,
    sorted_order,
    changes,
    order,
    keys,
    offsets,
    rows,
    found,
    start,
    count,
    base,
    first,
    BLOCK: tl.constexpr,
):
    """There is one more item than entries, which ends the last segment."""
    at = program * BLOCK + tl.arange(0, BLOCK)
    live, follows = at < count, (at > 0) & (at <= count)
    key = tl.load(sorted_keys + start + at, mask=live, other=-1) - base
    previous = tl.load(sorted_keys + start + at - 1, mask=follows, other=-2) - base
    is_head = (at <= count) & (key != previous)
    earlier = tl.load(changes + start - 1, mask=(start > 0) & (count > 0), other=0)
    passed = tl.load(changes + start + at - 2, mask=follows & (start + at > 1), other=0)
    segment = tl.where(at > 0, passed - earlier + is_head.to(passed.dtype), 0)
    entry = tl.load(sorted_order + start + at, mask=live, other=0) - first
    tl.store(order + at, entry.to(order.dtype.element_ty), mask=live)
    tl.store(keys + at, segment, mask=live)
    tl.store(offsets + segment, at.to(offsets.dtype.element_ty), mask=is_head)
    tl.store(rows + segment, key, mask=is_head & live)
    found = tl.broadcast_to(found, at.shape)
    tl.store(found, segment.to(tl.int64), mask=at == count)
    tl.store(found + 1, previous, mask=at == count)


@triton.jit
def idxc_guard(errors, sleeps):
    if tl.load(errors) != 0:
        if is_nvidia():
            tl.inline_asm_elementwise("trap; mov.b32 $0, 0;", "=r", [], tl.int32, False, 1)
        else:
            for _ in range(0, sleeps):
                tl.inline_asm_elementwise("s_sleep 127", "=v", [], tl.int32, False, 1)
            tl.inline_asm_elementwise("s_trap 2", "=v", [], tl.int32, False, 1)
