"""Batched GEMM on f32, in any layout."""

import triton
import triton.language as tl


@triton.jit
def role_offsets(at, is_inside, order, IS_PAIRED: tl.constexpr, size1, stride0, stride1):
    """Where positions of a role lie in a tensor. A plan reorders the outermost axis."""
    at, at1 = at // size1, at % size1
    if IS_PAIRED:
        at = tl.load(order + at, mask=is_inside, other=0).to(tl.int64)
    return at * stride0 + at1 * stride1


@triton.jit
def gemm_tiles(
    a, b, c, partials, order, keys, offsets,
    segments, segment_stride, per_entry, chunk, windows, batches, rows, columns, depth,
    batch_size0, batch_a0, batch_b0, batch_c0, batch_size1, batch_a1, batch_b1, batch_c1,
    m_size0, m_a0, m_b0, m_c0, m_size1, m_a1, m_b1, m_c1,
    n_size0, n_a0, n_b0, n_c0, n_size1, n_a1, n_b1, n_c1,
    k_size0, k_a0, k_b0, k_c0, k_size1, k_a1, k_b1, k_c1,
    PAIRED: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
    PRECISION: tl.constexpr, SPLITS: tl.constexpr, JOINS: tl.constexpr,
):
    """A tile of c[batch, m, n] = sum over k of a[batch, m, k] * b[batch, k, n], for one unit.

    PAIRED is the role that holds a plan's entries. That role, or else k, is cut into units: the
    first chunk of each segment, then the later chunk that starts in each window. Under SPLITS a
    long segment's chunks leave partial sums, and under JOINS a program adds them up.
    """
    program = program_number()
    column_tiles = (columns + TILE_N - 1) // TILE_N
    n = program % column_tiles * TILE_N + tl.arange(0, TILE_N)
    program = program // column_tiles
    if PAIRED != "m":
        row_tiles = (rows + TILE_M - 1) // TILE_M
        m = program % row_tiles * TILE_M + tl.arange(0, TILE_M)
        in_m = m < rows
        program = program // row_tiles
    batch = program % batches
    unit = program // batches
    if unit >= (windows if JOINS else segments + windows):
        return

    if JOINS:
        window = unit
        probe = tl.minimum((window + 1) * chunk, depth) - 1
    else:
        window = unit - segments
        probe = window * chunk
    if PAIRED == "":
        segment = unit * 0
        start = segment
        stop = segment + depth
    else:
        entry = probe // tl.maximum(per_entry, 1)
        segment = tl.load(keys + entry, mask=window >= 0, other=0).to(tl.int64)
        segment = tl.where(window >= 0, segment, unit)
        start = tl.load(offsets + segment).to(tl.int64) * per_entry
        stop = tl.load(offsets + tl.minimum(segment + 1, segments)).to(tl.int64) * per_entry
    is_long = stop - start > chunk
    first = start + tl.where(window >= 0, (probe - start + chunk - 1) // chunk * chunk, 0)
    end = tl.minimum(first + chunk, stop)
    if JOINS:
        is_live = is_long & (start >= window * chunk)
    else:
        is_live = (window < 0) | ((start < probe) & (first < stop))
    if PAIRED == "m":
        m = first + tl.arange(0, TILE_M)
        in_m = m < end
        is_live = is_live & (first < end)
        b += segment * segment_stride
        first_k = 0
        end_k = depth
    else:
        c += segment * segment_stride
        first_k = tl.multiple_of(first, TILE_K) if PAIRED == "" else first
        end_k = end if SPLITS or PAIRED == "k" else depth

    if is_live:
        in_n = n < columns
        in_c = in_m[:, None] & in_n[None, :]
        slot_size = batches * rows * columns
        slots = partials + (batch * rows + m[:, None]) * columns + n[None, :]
        if JOINS:
            sums = tl.load(slots + 2 * window * slot_size, mask=in_c, other=0)
            for later in range(window + 1, window + (stop - start + chunk - 1) // chunk):
                sums += tl.load(slots + (2 * later + 1) * slot_size, mask=in_c, other=0)
        else:
            a_rows = a + role_offsets(batch, True, order, False, batch_size1, batch_a0, batch_a1)
            a_rows += role_offsets(m, in_m, order, PAIRED == "m", m_size1, m_a0, m_a1)[:, None]
            b_columns = b + role_offsets(batch, True, order, False, batch_size1, batch_b0, batch_b1)
            b_columns += role_offsets(n, in_n, order, False, n_size1, n_b0, n_b1)[None, :]
            sums = tl.zeros((TILE_M, TILE_N), tl.float32)
            for step in range(0, (end_k - first_k + TILE_K - 1) // TILE_K):
                k = first_k + step * TILE_K + tl.arange(0, TILE_K)
                in_k = k < end_k
                a_k = role_offsets(k, in_k, order, PAIRED == "k", k_size1, k_a0, k_a1)
                b_k = role_offsets(k, in_k, order, PAIRED == "k", k_size1, k_b0, k_b1)
                x = tl.load(a_rows + a_k[None, :], mask=in_m[:, None] & in_k[None, :], other=0)
                y = tl.load(b_columns + b_k[:, None], mask=in_k[:, None] & in_n[None, :], other=0)
                sums = tl.dot(x, y, sums, input_precision=PRECISION, out_dtype=tl.float32)
        if SPLITS and not JOINS:
            slot = tl.where(window >= 0, 2 * window + 1, 2 * (start // chunk))
            tl.store(slots + slot * slot_size, sums, mask=in_c & is_long)
            in_c = in_c & (stop - start <= chunk)
        c_rows = c + role_offsets(batch, True, order, False, batch_size1, batch_c0, batch_c1)
        c_rows += role_offsets(m, in_m, order, PAIRED == "m", m_size1, m_c0, m_c1)[:, None]
        c_n = role_offsets(n, in_n, order, False, n_size1, n_c0, n_c1)
        tl.store(c_rows + c_n[None, :], sums.to(tl.float32), mask=in_c)


@triton.jit
def gemm_lanes(
    a, b, c, partials, order, keys, offsets,
    segments, segment_stride, per_entry, chunk, windows, batches, rows, columns, depth,
    batch_size0, batch_a0, batch_b0, batch_c0, batch_size1, batch_a1, batch_b1, batch_c1,
    m_size0, m_a0, m_b0, m_c0, m_size1, m_a1, m_b1, m_c1,
    n_size0, n_a0, n_b0, n_c0, n_size1, n_a1, n_b1, n_c1,
    k_size0, k_a0, k_b0, k_c0, k_size1, k_a1, k_b1, k_c1,
    TILE_BATCH: tl.constexpr, TILE_M: tl.constexpr, TILE_N: tl.constexpr,
):
    """The same product with the batch across the lanes: for small matrices, or an inner batch."""
    program = program_number()
    column_tiles = (columns + TILE_N - 1) // TILE_N
    row_tiles = (rows + TILE_M - 1) // TILE_M
    n = program % column_tiles * TILE_N + tl.arange(0, TILE_N)[None, :, None]
    m = program // column_tiles % row_tiles * TILE_M + tl.arange(0, TILE_M)[:, None, None]
    batch = program // column_tiles // row_tiles * TILE_BATCH
    batch += tl.arange(0, TILE_BATCH)[None, None, :]
    in_a = (m < rows) & (batch < batches)
    in_b = (n < columns) & (batch < batches)
    a += role_offsets(batch, True, order, False, batch_size1, batch_a0, batch_a1)
    a += role_offsets(m, True, order, False, m_size1, m_a0, m_a1)
    b += role_offsets(batch, True, order, False, batch_size1, batch_b0, batch_b1)
    b += role_offsets(n, True, order, False, n_size1, n_b0, n_b1)
    sums = tl.zeros((TILE_M, TILE_N, TILE_BATCH), tl.float32)
    for step in range(0, depth):
        k = tl.cast(step, tl.int64)
        x = tl.load(a + role_offsets(k, True, order, False, k_size1, k_a0, k_a1), mask=in_a, other=0)
        y = tl.load(b + role_offsets(k, True, order, False, k_size1, k_b0, k_b1), mask=in_b, other=0)
        x, y = tl.broadcast(x.to(tl.float32), y.to(tl.float32))
        sums = tl.fma(x, y, sums)
    c += role_offsets(batch, True, order, False, batch_size1, batch_c0, batch_c1)
    c += role_offsets(m, True, order, False, m_size1, m_c0, m_c1)
    c += role_offsets(n, True, order, False, n_size1, n_c0, n_c1)
    tl.store(c, sums.to(tl.float32), mask=in_a & in_b)


@triton.jit
def program_number():
    """A grid gets a second dimension, and with it spare programs, when one would be too long."""
    return (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64)
