// The kernel for a thin product whose operands are both contiguous along k, such as a matrix times
// a vector. It runs its vectors along k, so it reads each operand where it lies, and transposes
// nothing.

#define DOT_ROWS 4
#define DOT_COLUMNS (REGISTERS / 8)

#define FOLD_PAIRS(sums, count, d)                                                         \
    EACH(i, (count + 2 * d - 1) / (2 * d)) {                                               \
        vector a = sums[2 * i], b = sums[2 * i + ((2 * i + 1) * d < count)];               \
        sums[i] = SHUFFLE(a, b, EACH_LANE(UPPER, d)) + SHUFFLE(a, b, EACH_LANE(LOWER, d)); \
    }

// Afterwards the array's i-th real is the sum of the lanes that its i-th vector had.
INLINE void sum_lanes(vector *sums, int count) {
    FOLD_PAIRS(sums, count, 1)
#if LANES > 2
    FOLD_PAIRS(sums, count, 2)
#endif
#if LANES > 4
    FOLD_PAIRS(sums, count, 4)
#endif
#if LANES > 8
    FOLD_PAIRS(sums, count, 8)
#endif
}

// Rows of one operand, and their places in the result and in any bias.
typedef struct {
    const element *data;
    const i64 *rows, *results;
    i64 count;
    const i64 *biases;
} Factor;

// A tile that hangs over an edge repeats the last row. `next` is how far off the next tile's x is.
INLINE void dot_tile(int width, Factor x, Factor y, i64 depth, i64 next, real *results) {
    const element *x_rows[DOT_ROWS], *y_rows[DOT_COLUMNS];
    vector sums[DOT_ROWS * DOT_COLUMNS], ys[DOT_COLUMNS];
    EACH(i, DOT_ROWS) x_rows[i] = x.data + x.rows[least(i, x.count - 1)];
    EACH(j, width) y_rows[j] = y.data + y.rows[least(j, y.count - 1)];
    EACH(i, DOT_ROWS * width) sums[i] = splat(0);
    i64 k = 0;
    for (; k + LANES <= depth; k += LANES) {
        EACH(j, width) ys[j] = load(y_rows[j] + k);
        EACH(i, DOT_ROWS) {
            const vector own = load(x_rows[i] + k);
            prefetch(x_rows[i] + k + next);
            EACH(j, width)
                sums[j * DOT_ROWS + i] = multiply_add(own, ys[j], sums[j * DOT_ROWS + i]);
        }
    }
    if (k < depth) {
        EACH(j, width) ys[j] = load_first(y_rows[j] + k, depth - k);
        EACH(i, DOT_ROWS) {
            const vector own = load_first(x_rows[i] + k, depth - k);
            EACH(j, width)
                sums[j * DOT_ROWS + i] = multiply_add(own, ys[j], sums[j * DOT_ROWS + i]);
        }
    }
    sum_lanes(sums, DOT_ROWS * width);
    EACH(i, (DOT_ROWS * width + LANES - 1) / LANES) ((vector *)results)[i] = sums[i];
}

INLINE Factor from_row(Factor whole, i64 first) {
    return (Factor){whole.data, whole.rows + first, whole.results + first, whole.count - first};
}

// The longer factor, x, is read once. Sums go to `partial` if that is set.
OUTLINE void multiply_factors(Factor x, Factor y, i64 depth, const element *bias, element *c,
                              real *partial) {
    const i64 stride = x.count > 1 ? x.rows[1] - x.rows[0] : 0;
    const i64 next = stride * round_up(parts_of(4096 / sizeof(element), most(depth, 1)), DOT_ROWS);
    for (i64 i = 0; i < x.count; i += DOT_ROWS) {
        for (i64 j = 0, width; j < y.count; j += width) {
            real sums[DOT_ROWS * DOT_COLUMNS];
            element rounded[DOT_ROWS * DOT_COLUMNS];
            width = y.count - j > DOT_COLUMNS / 2 ? DOT_COLUMNS : 1;
            if (width == 1) dot_tile(1, from_row(x, i), from_row(y, j), depth, next, sums);
            else dot_tile(DOT_COLUMNS, from_row(x, i), from_row(y, j), depth, next, sums);
            element added[DOT_ROWS * DOT_COLUMNS] = {0};
            for (i64 at = 0; HAS_BIAS && bias && at < DOT_ROWS * width; at++)
                added[at] = bias[x.biases[least(i + at % DOT_ROWS, x.count - 1)] +
                                 y.biases[least(j + at / DOT_ROWS, y.count - 1)]];
            for (i64 at = 0; at < DOT_ROWS * width; at += LANES) {
                if (HAS_BIAS) *(vector *)(sums + at) += load(added + at);
                store(rounded + at, *(vector *)(sums + at));
            }
            for (i64 column = 0; column < least(width, y.count - j); column++) {
                for (i64 row = 0; row < least(DOT_ROWS, x.count - i); row++) {
                    const i64 to = x.results[i + row] + y.results[j + column],
                              from = column * DOT_ROWS + row;
                    if (partial) partial[to] = sums[from];
                    else c[to] = rounded[from];
                }
            }
        }
    }
}

OUTLINE void multiply_dots(const Problem *problem, const Blocking *cut, Worker *worker,
                           const Block *block) {
    const Range *of = block->of;
    const i64 rows = of[M].end - of[M].first, columns = of[N].end - of[N].first;
    const i64 partial_stride = partial_row_stride(problem), depth = of[K].end - of[K].first;
    Factor a = {NULL, offsets_of(worker, problem, A, M, of[M].first, rows).at,
                worker->tables[C][M].at, rows};
    Factor b = {NULL, offsets_of(worker, problem, B, N, of[N].first, columns).at,
                worker->tables[C][N].at, columns};
#if HAS_BIAS
    a.biases = offsets_of(worker, problem, BIAS, M, of[M].first, rows).at;
    b.biases = offsets_of(worker, problem, BIAS, N, of[N].first, columns).at;
#endif
    if (block->partial) {
        worker->tables[C][M].first = worker->tables[C][N].first = -1;
        for (i64 i = 0; i < rows; i++)
            worker->tables[C][M].at[i] = (of[M].first + i) * partial_stride;
        for (i64 j = 0; j < columns; j++) worker->tables[C][N].at[j] = of[N].first + j;
    } else {
        offsets_of(worker, problem, C, M, of[M].first, rows);
        offsets_of(worker, problem, C, N, of[N].first, columns);
    }
    for (i64 first = of[BATCH].first; first < of[BATCH].end; first += cut->batch) {
        const i64 count = least(cut->batch, of[BATCH].end - first), *at[TENSORS];
        for (int tensor = A; tensor < TENSORS; tensor++)
            at[tensor] = offsets_of(worker, problem, tensor, BATCH, first, count).at;
        for (i64 i = 0; i < count; i++) {
            a.data = block->data[A] + at[A][i] + of[K].first,
            b.data = block->data[B] + at[B][i] + of[K].first;
            real *partial = block->partial ? block->partial + (first + i) * problem->roles[M].size *
                                                                  partial_stride
                                           : NULL;
            const element *bias =
                HAS_BIAS && of[K].first == 0 ? problem->bias + at[TENSORS - 1][i] : NULL;
            multiply_factors(rows > columns ? a : b, rows > columns ? b : a, depth, bias,
                             block->data[C] + at[C][i], partial);
        }
    }
}
