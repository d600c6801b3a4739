"""Running sums of bf16 along the middle of three axes, from its first element."""

import triton
import triton.language as tl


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
    place = tl.arange(0, 1024)
    program = program_number()
    across = (inners + width - 1) // width
    chunk = program // across % chunks
    outer = program // across // chunks * (1024 // (width * depth)) + (place >> high)
    inner = program % across * width + (place & (width - 1))
    along = (place >> low) & (depth - 1)
    is_line = (outer < outers) & (inner < inners)
    source += outer * source_outer + inner * source_inner
    result += outer * result_outer + inner * result_inner
    totals += (outer * inners + inner) * chunks

    before = tl.zeros([1024], tl.float32)
    for earlier in range(0, chunk * stores):
        before += tl.load(totals + earlier, mask=is_line, other=0)
    carry = tl.zeros([1024], tl.float32)
    end = tl.minimum((chunk + 1) * chunk_length, length)
    for start in range(chunk * chunk_length, end, depth.to(tl.int64)):
        at = start + along.to(tl.int64)
        is_inside = is_line & (at < end)
        x = tl.load(source + at * source_along, mask=is_inside, other=0)
        sums = from_bf16(x)
        # In tl.cumsum's order of additions, a sum may come out below the one before it.
        for bit in range(low, high):
            is_upper = ((place >> bit) & 1) != 0
            lower_end = (place >> bit << bit) - width + (place & (width - 1))
            lower = tl.gather(sums, tl.where(is_upper, lower_end, place), 0)
            sums = tl.where(is_upper, lower + sums, sums)
        whole = before + (carry + sums)
        tl.store(result + at * result_along, to_bf16(whole), mask=is_inside & (stores != 0))
        carry += tl.gather(sums, place | ((depth - 1) << low), 0)
    tl.store(totals + chunk, carry, mask=is_line & (along == 0) & (stores == 0))


INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


# Among dimensions that are equally contiguous, Triton gives threads to the last. Older versions
# start from the first, so there every block is held in reverse.
MIRRORED = tl.constexpr(triton.__version__.startswith("3.6."))


@triton.constexpr_function
def dim(number):
    return -1 - number if MIRRORED else number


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
