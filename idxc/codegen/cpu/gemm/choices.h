// Which kernel suits a problem, and in which blocks.

#define MOST_DEPTH 256
#define MOST_ROWS 960
// It stays in L2, with its source and the next block's. L2 is larger beside wider vectors.
#define B_BLOCK_BYTES (VECTOR_BYTES == 64 ? 256 << 10 : VECTOR_BYTES * 6144)
#define CACHED_BYTES (2 << 20)  // a problem this small is likely to be in a cache already
// Up to this size the hardware alone can feed a run in time, from the last cache.
#define LAST_CACHE_BYTES (VECTOR_BYTES == 64 ? CACHED_BYTES : 16 << 20)
#define L1_BYTES 32768
#define NEAR_BYTES 65536        // a block that spans no more is read where it lies
#define TINY_ELEMENTS 1024      // matrices this small go in groups, to share the cost of a block
#define GROUP_BYTES (1 << 20)

INLINE i64 even_part(i64 whole, i64 parts, i64 unit) {
    return round_up(most(parts_of(whole, parts), 1), unit);
}

INLINE bool has_batch_innermost(const Problem *problem, int tensor) {
    const Role *batch = &problem->roles[BATCH];
    return inner_stride(batch, tensor) == 1 &&
           batch->axes[batch->rank - 1].size >= FEWEST_TRANSPOSED;
}

// Estimated cycles for each matrix, by the two kernels.
static bool prefers_lanes(const Problem *problem) {
    const Role *roles = problem->roles;
    const i64 m = roles[M].size, n = roles[N].size, k = roles[K].size,
              sizes[3] = {m * k, k * n, m * n};
    if (problem->paired != NO_ROLE || !k || roles[BATCH].size < LANES) return false;
    if (most(sizes[A], most(sizes[B], sizes[C])) > TABLE_SIZE) return false;
    double by_lanes = 0.7 * round_up(m, SQUARE) * round_up(n, SQUARE) * (k + 2) / LANES;
    double by_tiles = 60 + (0.6 * k + 2) * m * parts_of(n, LANES);
    if (n % LANES) by_tiles += 12.0 * (m + k);  // each row of B and C ends in a masked access
    for (int tensor = A; tensor <= C; tensor++) {
        const bool is_innermost = has_batch_innermost(problem, tensor);
        by_lanes +=
            (is_innermost ? 2.0 * sizes[tensor] : 5.0 * round_up(sizes[tensor], LANES)) / LANES;
        if (is_innermost)
            by_tiles += 5.0 * roles[ROW_ROLE[tensor]].size *
                        parts_of(roles[COLUMN_ROLE[tensor]].size, LANES);
    }
    return by_lanes < by_tiles;
}

// Likewise, for the dot kernel against tiles, which would have to transpose B.
static bool prefers_dots(const Problem *problem) {
    const Role *roles = problem->roles;
    if (!is_uniform(&roles[K]) || inner_stride(&roles[K], A) != 1 ||
        inner_stride(&roles[K], B) != 1)
        return false;
    const i64 m = parts_of(roles[M].size, problem->segments), n = roles[N].size, k = roles[K].size;
    const i64 thin = least(m, n), tiles = parts_of(most(m, n), DOT_ROWS);
    const double width = thin <= DOT_COLUMNS / 2 ? 1.4 * thin : round_up(thin, DOT_COLUMNS);
    const double by_dots = tiles * width * (0.6 * DOT_ROWS * parts_of(k, LANES) + 12);
    const double by_tiles =
        parts_of(n, LANES) * (5.0 * round_up(k, LANES) + (n > LANES ? 0.55 : 0.75) * m * k);
    return thin <= 16 && by_dots < by_tiles;
}

static const Blocking DOT_BLOCKS = {
    .batch = 64, .group = 1, .rows = MOST_ROWS, .columns = TABLE_SIZE};

static Blocking block_lanes(const Problem *problem) {
    Blocking cut = {.rows = problem->roles[M].size,
                    .columns = problem->roles[N].size,
                    .packs = {true, true, true}};
    i64 elements = 0;
    for (int tensor = A; tensor <= C; tensor++)
        elements += cut.matrix_stride[tensor] =
            (problem->roles[ROW_ROLE[tensor]].size * problem->roles[COLUMN_ROLE[tensor]].size) | 1;
    const i64 fewest =
        (has_batch_innermost(problem, A) || has_batch_innermost(problem, B) ? 4 : 1) * LINE_BYTES;
    cut.group = round_up(least(256, most(24576 / elements, fewest) / REAL_BYTES), LANES);
    return cut;
}

// A stride of an odd number of cache lines spreads over every set of the cache.
INLINE i64 odd_lines(i64 count) {
    const i64 line = LINE_BYTES / REAL_BYTES;
    return (parts_of(count, line) | 1) * line;
}

// Whether the blocks of a tensor's matrices follow each other, so that the hardware prefetches
// them.
static bool is_sequential(const Problem *problem, int tensor) {
    const Role *rows = &problem->roles[ROW_ROLE[tensor]],
               *columns = &problem->roles[COLUMN_ROLE[tensor]];
    if (!is_uniform(rows) || !is_uniform(columns)) return false;
    const i64 down = inner_stride(rows, tensor), across = inner_stride(columns, tensor);
    return most(down, across) <= least(MOST_DEPTH, down > across ? columns->size : rows->size);
}

static Blocking block_tiles(const Problem *problem) {
    const Role *roles = problem->roles;
    const i64 m = roles[M].size, n = roles[N].size, k = roles[K].size;
    Blocking cut = {.batch = 64, .group = 1};
    bool across[3];
    for (int tensor = A; tensor <= C; tensor++)
        if ((across[tensor] = has_batch_innermost(problem, tensor)))
            cut.group = LINE_BYTES / REAL_BYTES;
    const i64 a_step = inner_stride(&roles[K], A), b_step = inner_stride(&roles[K], B);
    const double elements = (double)m * k + (double)k * n + (double)m * n;
    const double bytes_in_all = roles[BATCH].size * elements * sizeof(element);
    const bool is_large = bytes_in_all > CACHED_BYTES;
    if (elements < TINY_ELEMENTS && roles[BATCH].size > 1) cut.group = LINE_BYTES / REAL_BYTES;
    // With few rows there is no arithmetic to hide behind, so B is read in a few long runs.
    const bool streams_b = is_large && m <= 16 && is_uniform(&roles[K]) &&
                           inner_stride(&roles[N], B) == 1 && n > 2 * TILE_WIDTH &&
                           problem->paired == NO_ROLE;
    // A tile that walks down the columns of A takes a line for each step, so fewer steps fit in L1.
    const bool walks_columns = a_step != 1;
    const bool stays_in_l1 = walks_columns && !IS_HALF && is_uniform(&roles[K]) &&
                             most(a_step, b_step) <= L1_BYTES / 2 / REAL_BYTES / (MOST_DEPTH / 4);
    const i64 deepest = streams_b                        ? 16
                        : stays_in_l1                    ? MOST_DEPTH / 4
                        : cut.group > 1 || walks_columns ? MOST_DEPTH / 2
                                                         : MOST_DEPTH;
    cut.depth = problem->paired == K ? deepest : even_part(k, most(parts_of(k, deepest), 1), LANES);

    // What to pack.
    const bool reads_k = !IS_HALF && is_uniform(&roles[K]);
    const i64 near = NEAR_BYTES / REAL_BYTES / cut.depth;
    cut.packs[A] =
        !reads_k || across[A] || (a_step > most(near, 4) && (m > TILE_ROWS || n > TILE_WIDTH));
    if (K_PER_REAL > 1 && is_uniform(&roles[K]) && a_step == 1 && k % 2 == 0) cut.packs[A] = false;
    const i64 rows_for_each_b = problem->paired == M ? m / most(problem->segments, 1) : m;
    cut.may_read_b =
        reads_k && is_uniform(&roles[N]) && inner_stride(&roles[N], B) == 1 && n % LANES == 0;
    cut.packs[B] = !cut.may_read_b || b_step > most(near, TILE_WIDTH) ||
                   (b_step != TILE_WIDTH && rows_for_each_b >= 2 * STRIP_ROWS);
    cut.packs[C] = IS_HALF || across[C] || !is_uniform(&roles[N]) ||
                   (n > 1 && inner_stride(&roles[N], C) != 1);
    if (problem->lifts[A]) cut.packs[A] = cut.packs[C] = true;
    if (problem->lifts[B]) cut.packs[B] = cut.packs[C] = true, cut.may_read_b = false;
    cut.a_by_rows = across[A]
                        ? (k >= LANES && a_step < inner_stride(&roles[M], A)) || m < least(k, LANES)
                        : a_step == 1 || inner_stride(&roles[M], A) != 1;

    // The size of a block.
    const i64 bytes = cut.group > 1 ? GROUP_BYTES / cut.group : B_BLOCK_BYTES;
    const i64 widest =
        least(512, most(bytes / REAL_BYTES / cut.depth / TILE_WIDTH, 1) * TILE_WIDTH);
    cut.columns = even_part(n, parts_of(n, widest), TILE_WIDTH);
    i64 tallest = MOST_ROWS;
    if (cut.packs[C] && k > cut.depth)  // its sums wait in scratch between passes
        tallest = least(
            tallest,
            round_up(most(GROUP_BYTES / REAL_BYTES / cut.group / cut.columns, 1), STRIP_ROWS));
    cut.rows = even_part(m, most(parts_of(m, tallest), 1), TILE_ROWS);

    // What to prefetch.
    const bool waits_for_memory = (double)m * n * k < 8 * elements;
    for (int tensor = A; tensor <= C; tensor++) {
        const bool is_near = bytes_in_all <= LAST_CACHE_BYTES && !cut.packs[tensor];
        const bool keeps_up = (waits_for_memory || is_near) && is_sequential(problem, tensor);
        cut.lists[tensor] = is_large && cut.group == 1 && !keeps_up;
    }
    if (streams_b) {
        cut.lists[B] = cut.may_read_b = false;
        cut.packs[B] = true;
        cut.b_ahead = cut.depth / 2 * b_step;
    }

    // The layout of scratch memory.
    const i64 width = round_up(least(cut.columns, n), LANES);
    const i64 strip = least(STRIP_ROWS, round_up(m, LANES));
    cut.row_stride[A] = cut.a_by_rows ? odd_lines(cut.depth) : strip;
    cut.row_stride[B] = least(TILE_WIDTH, width);
    cut.row_stride[C] = odd_lines(width);
    cut.matrix_stride[A] = odd_lines(cut.row_stride[A] * (cut.a_by_rows ? strip : cut.depth));
    cut.matrix_stride[B] = odd_lines(round_up(width, cut.row_stride[B]) * cut.depth);
    cut.matrix_stride[C] = odd_lines(cut.row_stride[C] * (k > cut.depth ? cut.rows : strip));
    return cut;
}
