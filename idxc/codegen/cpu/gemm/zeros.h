// Operands with many zeros. A loss on a few rows gives a gradient whose other rows are zeros, a
// sampled graph leaves most nodes with no message, and a bag of words is nearly all zeros. A zero
// is skipped only where its partner is finite, so no NaN is lost. What is done depends on the
// values and the layout, and never on the count of threads.

#if !IS_HALF
#define FEWEST_PRODUCTS (1 << 21)  // of a problem that repays a look at its values
#define SAMPLED_ROWS 16
#define SAMPLED_RUNS 64
#define RUN (4 * LANES)       // elements that are tested at once
#define LISTED 256            // non-zeros, whose terms are then added in a row
#define SPARSE_ROWS 512       // likewise, down a column
#define SPARSE_COLUMNS 256    // to a task
#define MOST_SPARSE_WIDTH 1024
#define HELD_VECTORS 8

// Consecutive elements for each position of one role.
typedef struct {
    const real *data;
    i64 count, stride, length;
} Rows;

// With no rows if the tensor does not lie so.
static Rows rows_of(const Problem *problem, int tensor, int role) {
    const Role *down = &problem->roles[role],
               *along = &problem->roles[ROW_ROLE[tensor] + COLUMN_ROLE[tensor] - role];
    const bool fits = is_uniform(down) && is_uniform(along) && inner_stride(along, tensor) == 1;
    const i64 count = fits * down->size;
    return (Rows){problem->data[tensor], count, inner_stride(down, tensor), along->size};
}

INLINE bool is_any(bits flags) {
    uint64_t words[VECTOR_BYTES / 8], any = 0;
    __builtin_memcpy(words, &flags, VECTOR_BYTES);
    EACH(i, VECTOR_BYTES / 8) any |= words[i];
    return any;
}

INLINE bool is_zero_run(const real *x) {
    bits found = {0};
    EACH(i, RUN / LANES) found |= (bits)load(x + i * LANES);
    return !is_any(found << 1);
}

static bool is_zero(Rows rows, i64 row) {
    const real *x = rows.data + row * rows.stride;
    i64 at = 0;
    for (; at + RUN <= rows.length; at += RUN)
        if (!is_zero_run(x + at)) return false;
    for (; at < rows.length; at += LANES)
        if (is_any((bits)load_first(x + at, least(LANES, rows.length - at)) << 1)) return false;
    return true;
}

static bool is_finite(Rows rows, i64 row) {
    const real *x = rows.data + row * rows.stride;
    bits found = {0};
    i64 at = 0;
    for (; at + LANES <= rows.length; at += LANES) found |= (bits)(load(x + at) * 0);
    if (at < rows.length) found |= (bits)(load_first(x + at, rows.length - at) * 0);
    return !is_any(found << 1);
}

static bool are_finite(Rows rows) {
    for (i64 row = 0; row < rows.count; row++)
        if (!is_finite(rows, row)) return false;
    return rows.count > 0;
}

// --- Whole rows of zeros, which a plan of the other rows leaves out ---

static bool has_zero_rows(Rows rows) {
    i64 zeros = 0;
    for (i64 i = 0; rows.count >= 4 * SAMPLED_ROWS && i < SAMPLED_ROWS; i++)
        zeros += is_zero(rows, rows.count * (2 * i + 1) / (2 * SAMPLED_ROWS));
    return 3 * zeros > SAMPLED_ROWS;
}

// Lists the rows that count, in `order`. In a sum those are the ones whose product may be nonzero.
static i64 list_rows(const Problem *problem, int role, Rows rows, Rows others, i64 *order,
                     int threads) {
#pragma omp parallel for num_threads(threads) schedule(static, 64)
    for (i64 row = 0; row < rows.count; row++) {
        order[row] = !is_zero(rows, row) || (role == K && !is_finite(others, row));
        if (role == M && !order[row])
            __builtin_memset((real *)others.data + row * others.stride, 0,
                             others.length * REAL_BYTES);
    }
    i64 count = 0;
    for (i64 row = 0; row < rows.count; row++) {
        const i64 counts = order[row];
        order[count] = row, count += counts;
    }
    return count;
}

// Returns false if it leaves the problem undone, with no harm.
static bool multiply_nonzero_rows(Problem problem, int threads, Status *status) {
    const Rows a = rows_of(&problem, A, K), b = rows_of(&problem, B, K);
    Rows rows = rows_of(&problem, A, M), others = rows_of(&problem, C, M);
    int role = M;
    if (a.count && b.count) {
        role = K, rows = a, others = b;
        if (!has_zero_rows(a)) rows = b, others = a;
    }
    if (!others.count || !has_zero_rows(rows)) return false;
    if (role == M && !are_finite(b.count ? b : rows_of(&problem, B, N))) return false;
    i64 *order = malloc(rows.count * sizeof(i64));
    if (!order) return false;
    const i64 starts[2] = {0, list_rows(&problem, role, rows, others, order, threads)};
    const Plan plan = {order, starts, true};
    problem.paired = role, problem.segments = 1, problem.segment_stride = 0;
    problem.roles[role].plan = &plan, problem.roles[role].size = starts[1];
    *status = role == M && !starts[1] ? DONE : multiply_safely(problem, threads);
    free(order);
    return true;
}

// --- Scattered non-zeros, each of which scales a row of the other operand ---

// By estimated cycles for each element, against those of the tile kernel.
static bool is_sparse(Rows rows, i64 width) {
    if (rows.count < SAMPLED_RUNS || rows.length < 2 * RUN || width > MOST_SPARSE_WIDTH)
        return false;
    const double vectors = parts_of(width, LANES), samples = SAMPLED_RUNS * RUN;
    double cycles = 0.25 * samples;
    for (uint32_t i = 0, random = 1; i < SAMPLED_RUNS; i++) {
        random = random * 1664525 + 1013904223;
        const real *x = rows.data + rows.count * i / SAMPLED_RUNS * rows.stride +
                        (i64)(random * 0x1p-32 * (rows.length - RUN + 1));
        if (is_zero_run(x)) continue;
        cycles += 1.5 * RUN;
        for (i64 at = 0; at < RUN; at++) cycles += (x[at] != 0) * (4 + 1.5 * vectors);
        if (cycles > 0.35 * vectors * samples) return false;
    }
    return true;
}

// Lists the places of the non-zeros from `*at` on, until it has LISTED or comes to `end`.
INLINE i64 list_nonzeros(const real *x, i64 *at, i64 end, i64 places[LISTED + RUN]) {
    i64 count = 0, next = *at;
    for (; next < end && count < LISTED; next += RUN) {
        if (next + RUN <= end && is_zero_run(x + next)) continue;
        for (i64 i = next; i < least(next + RUN, end); i++) places[count] = i, count += x[i] != 0;
    }
    *at = next;
    return count;
}

// One row of A, times a B whose rows are padded to whole vectors.
static void multiply_sparse_row(const real *a, i64 depth, const real *b, i64 width, real *c) {
    const i64 stride = round_up(width, HELD_VECTORS * LANES);
    i64 places[LISTED + RUN];
    for (i64 at = 0; at < depth;) {
        const bool is_first = at == 0;
        const i64 count = list_nonzeros(a, &at, depth, places);
        for (i64 n = 0; n < width; n += HELD_VECTORS * LANES) {
            vector sums[HELD_VECTORS];
            EACH(j, HELD_VECTORS) sums[j] = splat(0);
            for (i64 i = 0; i < count; i++) {
                const real *row = b + places[i] * stride + n;
                EACH(j, HELD_VECTORS)
                    sums[j] = multiply_add(splat(a[places[i]]), load(row + j * LANES), sums[j]);
            }
            EACH(j, HELD_VECTORS) {
                const i64 lanes = least(LANES, width - n - j * LANES);
                if (lanes <= 0) break;
                if (!is_first) sums[j] += load_first(c + n + j * LANES, lanes);
                store_first(c + n + j * LANES, sums[j], lanes);
            }
        }
    }
}

static bool multiply_sparse_rows(const Problem *problem, int threads) {
    const Rows a = rows_of(problem, A, M), c = rows_of(problem, C, M), b = rows_of(problem, B, K);
    if (!c.count || !is_sparse(a, c.length)) return false;
    if (!are_finite(b.count ? b : rows_of(problem, B, N))) return false;
    const i64 stride = round_up(c.length, HELD_VECTORS * LANES);
    const i64 down = inner_stride(&problem->roles[K], B),
              across = inner_stride(&problem->roles[N], B);
    real *packed = calloc(a.length * stride, REAL_BYTES);
    if (!packed) return false;
    fenv_t callers;
    fegetenv(&callers);
#pragma omp parallel num_threads(threads)
    {
        fenv_t own;
        fegetenv(&own), fesetenv(&callers);
#pragma omp for
        for (i64 k = 0; k < a.length; k++)
            for (i64 n = 0; n < c.length; n++)
                packed[k * stride + n] = b.data[k * down + n * across];
#pragma omp for schedule(dynamic, 64) nowait
        for (i64 m = 0; m < a.count; m++)
            multiply_sparse_row(a.data + m * a.stride, a.length, packed, c.length,
                                (real *)c.data + m * c.stride);
        fesetenv(&own);
    }
    free(packed);
    return true;
}

// Some columns of `sparse`, transposed, times `dense`. Each has a row in `totals` and in `sums`.
static void multiply_sparse_columns(Rows sparse, Rows dense, Range columns, vector *totals,
                                    vector *sums) {
    const i64 vectors = parts_of(dense.length, LANES), count = columns.end - columns.first;
    const i64 last_lanes = dense.length - (vectors - 1) * LANES;
    i64 places[LISTED + RUN];
    for (i64 i = 0; i < count * vectors; i++) totals[i] = sums[i] = splat(0);
    for (i64 row = 0; row < sparse.count; row++) {
        const real *x = sparse.data + row * sparse.stride, *y = dense.data + row * dense.stride;
        for (i64 at = columns.first; at < columns.end; at += LINE_BYTES / REAL_BYTES)
            prefetch(x + 4 * sparse.stride + at);
        for (i64 at = columns.first; at < columns.end;) {
            for (i64 i = list_nonzeros(x, &at, columns.end, places); i-- > 0;) {
                vector *sum = sums + (places[i] - columns.first) * vectors;
                const vector factor = splat(x[places[i]]);
                i64 j = 0;
                for (; j + 1 < vectors; j++)
                    sum[j] = multiply_add(factor, load(y + j * LANES), sum[j]);
                sum[j] = multiply_add(factor, load_first(y + j * LANES, last_lanes), sum[j]);
            }
        }
        if ((row + 1) % SPARSE_ROWS == 0 || row + 1 == sparse.count)
            for (i64 i = 0; i < count * vectors; i++) totals[i] += sums[i], sums[i] = splat(0);
    }
}

static bool multiply_sparse_sum(const Problem *problem, int threads) {
    const Rows a = rows_of(problem, A, K), b = rows_of(problem, B, K);
    if (!a.count || !b.count) return false;
    const bool is_a = is_sparse(a, b.length);
    if (!(is_a || is_sparse(b, a.length)) || !are_finite(is_a ? b : a)) return false;
    const Rows sparse = is_a ? a : b, dense = is_a ? b : a;
    const i64 down = inner_stride(&problem->roles[is_a ? M : N], C),
              across = inner_stride(&problem->roles[is_a ? N : M], C);
    const i64 stride = round_up(dense.length, LANES), room = SPARSE_COLUMNS * stride;
    const i64 span = least(SPARSE_COLUMNS, even_part(sparse.length, 4 * threads, RUN));
    real *memory = aligned_alloc(LINE_BYTES, 2 * threads * room * REAL_BYTES);
    if (!memory) return false;
    fenv_t callers;
    fegetenv(&callers);
#pragma omp parallel num_threads(threads)
    {
        fenv_t own;
        fegetenv(&own), fesetenv(&callers);
        real *totals = memory + 2 * THREAD_NUMBER * room;
#pragma omp for schedule(dynamic, 1) nowait
        for (i64 first = 0; first < sparse.length; first += span) {
            const Range columns = {first, least(first + span, sparse.length)};
            multiply_sparse_columns(sparse, dense, columns, (vector *)totals,
                                    (vector *)(totals + room));
            for (i64 j = 0; j < dense.length; j++)
                for (i64 i = first; i < columns.end; i++)
                    problem->data[C][i * down + j * across] = totals[(i - first) * stride + j];
        }
        fesetenv(&own);
    }
    free(memory);
    return true;
}

static Status multiply_around_zeros(Problem problem, int threads) {
    const Role *roles = problem.roles;
    Status status = DONE;
    const bool is_done =
        problem.paired == NO_ROLE && roles[BATCH].size == 1 &&
        (double)roles[M].size * roles[N].size * roles[K].size >= FEWEST_PRODUCTS &&
        (multiply_nonzero_rows(problem, threads, &status) ||
         multiply_sparse_rows(&problem, threads) || multiply_sparse_sum(&problem, threads));
    return is_done ? status : multiply_safely(problem, threads);
}
#else
#define multiply_around_zeros multiply_safely
#endif
