# mypy: ignore-errors
"""Functions that kernels call. `helpers.py` copies those that a kernel needs into its file."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Among dimensions that are equally contiguous, Triton gives threads to the last. Older versions
# start from the first, so there every block is held in reverse.
MIRRORED = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.constexpr_function
def dim(number):
    return -1 - number if MIRRORED else number


@triton.constexpr_function
def block(*lengths):
    return lengths[::-1] if MIRRORED else lengths


@triton.jit
def program_number():
    """A grid gets a second dimension, and with it spare programs, when one would be too long."""
    return (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)


@triton.jit
def along(LENGTH: tl.constexpr, DIMENSION: tl.constexpr, RANK: tl.constexpr):
    """0, 1, 2, ... along one dimension of a block."""
    positions = tl.arange(0, LENGTH)
    for _ in tl.static_range(DIMENSION):
        positions = tl.expand_dims(positions, dim(0))
    for _ in tl.static_range(RANK - 1 - DIMENSION):
        positions = tl.expand_dims(positions, dim(-1))
    return positions


@triton.jit
def to_bf16(x):
    if INTERPRETED:  # whose own conversion truncates
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(tl.bfloat16)
    return rounded


@triton.jit
def from_bf16(x):
    return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def floor_divide(a, b):
    """Python's quotient, and 0 for a zero divisor. Triton's own rounds toward zero."""
    divisor = tl.where((b == 0) | (b == -1), 1, b)
    quotient = a // divisor
    is_above = (quotient * divisor != a) & ((a < 0) != (divisor < 0))
    return tl.where(b != divisor, a * b, tl.where(is_above, quotient - 1, quotient))


@triton.jit
def remainder(a, b):
    return tl.where(b == 0, 0, a - floor_divide(a, b) * b)


@triton.jit
def mix_word(word):
    word = (word ^ (word >> 16)) * 0x7FEB352D
    word = (word ^ (word >> 15)) * 0x846CA68B
    return word ^ (word >> 16)


@triton.jit
def random_bits(key, position):
    """As `dialects/random_bits.py`."""
    key, position = key.to(tl.int64), position.to(tl.int64)
    low = key.to(tl.uint32)
    second = (key >> 32).to(tl.uint32) + low * 0x9E3779B1
    word = mix_word(position.to(tl.uint32) + low)
    return (mix_word((word ^ (position >> 32).to(tl.uint32)) + second) >> 1).to(tl.int64)


@triton.jit
def check_index(index, bound, WRAP: tl.constexpr):
    """The position, and whether it is in range."""
    if WRAP:
        index = tl.where(index < 0, index + bound, index)
    is_inside = index.to(tl.uint64) < bound.to(tl.uint64)
    return tl.where(is_inside, index, 0), is_inside


@triton.constexpr_function
def is_nvidia():
    return not INTERPRETED and tl.target_info.is_cuda()


@triton.jit
def report_and_stop_device(errors, site, value, bound, is_bad):
    """One piece of PTX, so that a thread which traps has made the report itself."""
    tl.inline_asm_elementwise(
        "{ .reg .pred bad; setp.ne.b32 bad, $5, 0; mov.b32 $0, 0; @!bad bra done;"
        " st.global.b64 [$2], $3; st.global.b64 [$2+8], $4; st.global.b64 [$1], 1;"
        " membar.sys; trap; done: }",
        "=r,l,l,l,l,r",
        [
            errors.to(tl.int64),
            (errors + site).to(tl.int64),
            value,
            tl.cast(bound, tl.int64) + 1,
            is_bad.to(tl.int32),
        ],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def report(errors, site, value, bound, is_bad):
    """Plain stores: whichever thread wins, the host reads a true report.

    On AMD's GPUs a later kernel stops the device, once the host has had time to print this.
    """
    if is_nvidia():
        report_and_stop_device(errors, site, value, bound, is_bad)
    else:
        words, is_bad = tl.broadcast(errors, is_bad)
        tl.store(words + site, value, mask=is_bad)
        tl.store(words + site + 1, bound + 1, mask=is_bad)
        tl.store(words, 1, mask=is_bad)


@triton.jit
def max_over(x, AXIS: tl.constexpr):
    """Unlike `tl.max`, it propagates NaN."""
    nans = tl.sum(tl.where(x != x, x, 0), AXIS, keep_dims=True)
    return tl.where(nans != nans, nans, tl.max(x, AXIS, keep_dims=True))


@triton.jit
def min_over(x, AXIS: tl.constexpr):
    nans = tl.sum(tl.where(x != x, x, 0), AXIS, keep_dims=True)
    return tl.where(nans != nans, nans, tl.min(x, AXIS, keep_dims=True))


@triton.jit
def only_over(x, AXIS: tl.constexpr):
    """The one element whose bits are not all zero, unchanged."""
    if x.dtype.primitive_bitwidth == 64:
        bits = x.to(tl.int64, bitcast=True)
    else:
        bits = x.to(tl.int32, bitcast=True)
    return tl.sum(bits, AXIS, keep_dims=True).to(x.dtype, bitcast=True)


@triton.jit
def product_over(x, AXIS: tl.constexpr):
    """By way of a scan, which the interpreter runs far faster than a reduction of our own."""
    is_last = tl.cumsum(tl.full(x.shape, 1, tl.int32), AXIS) == x.shape[AXIS]
    return only_over(tl.where(is_last, tl.cumprod(x, AXIS), 0), AXIS)


@triton.jit
def find_segment(offsets, segment, live):
    """Its first sorted position, and its size."""
    first = tl.load(offsets + segment, mask=live, other=0)
    return first, tl.load(offsets + segment + 1, mask=live, other=0) - first


@triton.jit
def find_chunk(keys, offsets, task, live, windows, segments, chunk):
    """The first `windows` tasks each take the later chunk of a long segment that starts in their
    window of `chunk` sorted positions, if there is one. The others take a segment's first chunk.
    """
    is_window = task < windows
    key = tl.load(keys + task * chunk, mask=live & is_window, other=0)
    segment = tl.where(is_window, key, task - windows)
    first, size = find_segment(offsets, segment, live & (segment < segments))
    chunk = tl.cast(chunk, first.dtype)
    window = first // chunk
    skipped = tl.where(is_window, (task - window) * chunk, 0).to(first.dtype)
    count = tl.minimum(tl.maximum(size - skipped, 0), chunk).to(tl.int32)
    count = tl.where(is_window & (skipped == 0), 0, count)
    slot = tl.where(is_window, 2 * task + 1, 2 * window)
    return segment, size, first + skipped, count, slot, live & (is_window == 0) & (size <= chunk)


@triton.jit
def find_long_segment(keys, offsets, window, live, entries, segments, chunk):
    """The segment of several chunks that starts in this window, with its size and their count."""
    inside = live & ((window + 1) * chunk < entries)
    segment = tl.load(keys + (window + 1) * chunk, mask=inside, other=0).to(tl.int64)
    first, size = find_segment(offsets, segment, inside & (segment < segments))
    chunk = tl.cast(chunk, first.dtype)
    is_long = (size > chunk) & (first // chunk == window)
    return segment, size, tl.where(is_long, (size + (chunk - 1)) // chunk, 0).to(tl.int32)
