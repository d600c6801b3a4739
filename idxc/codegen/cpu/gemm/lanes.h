// The kernel for many small matrices. Each lane works on a matrix of its own, so none is idle
// however narrow the matrices are. With the batch innermost, packing is a plain copy.

#define SQUARE (REGISTERS == 32 ? 4 : 3)

// A whole small matrix as one table, in the order of its memory. A bias follows C's order.
typedef struct {
    Offsets offsets;
    i64 row_step, column_step;  // in packed vectors
} Flat;


OUTLINE Flat flatten(Worker *worker, const Problem *problem, int tensor) {
    const Role *roles = problem->roles;
    int outer = ROW_ROLE[tensor], inner = COLUMN_ROLE[tensor];
    const bool is_transposed = inner_stride(&roles[outer], least(tensor, C)) == 1;
    if (is_transposed) outer = COLUMN_ROLE[tensor], inner = ROW_ROLE[tensor];
    const Offsets slow = offsets_of(worker, problem, tensor, outer, 0, roles[outer].size);
    const Offsets fast = offsets_of(worker, problem, tensor, inner, 0, roles[inner].size);
    Table *table = &worker->tables[tensor][M + N + K - outer - inner];  // of the role that it lacks
    table->count = slow.count * fast.count;
    for (i64 i = 0; i < slow.count; i++)
        for (i64 j = 0; j < fast.count; j++)
            table->at[i * fast.count + j] = slow.at[i] + fast.at[j];
    return (Flat){find_dense(table), is_transposed ? 1 : fast.count,
                  is_transposed ? fast.count : 1};
}

// At the edges a square repeats the last row or column.
OUTLINE void multiply_lanes(const Flat flat[3], i64 rows, i64 columns, i64 depth, const vector *a,
                            const vector *b, vector *c) {
    const i64 a_step = flat[A].column_step, b_step = flat[B].row_step;
    for (i64 m = 0; m < rows; m += SQUARE) {
        for (i64 n = 0; n < columns; n += SQUARE) {
            vector sums[SQUARE][SQUARE];
            const vector *a_rows[SQUARE], *b_columns[SQUARE];
            EACH(i, SQUARE) {
                a_rows[i] = a + least(m + i, rows - 1) * flat[A].row_step;
                b_columns[i] = b + least(n + i, columns - 1) * flat[B].column_step;
                EACH(j, SQUARE) {
                    const i64 at = least(m + i, rows - 1) * flat[C].row_step +
                                   least(n + j, columns - 1) * flat[C].column_step;
                    sums[i][j] = HAS_BIAS ? c[at] : splat(0);
                }
            }
            for (i64 k = 0; k < depth; k++) {
                EACH(i, SQUARE)
                    EACH(j, SQUARE)
                        sums[i][j] = multiply_add(a_rows[i][k * a_step], b_columns[j][k * b_step],
                                                  sums[i][j]);
            }
            EACH(i, SQUARE)
                if (m + i < rows)
                    EACH(j, SQUARE)
                        if (n + j < columns)
                            c[(m + i) * flat[C].row_step + (n + j) * flat[C].column_step] =
                                sums[i][j];
        }
    }
}

OUTLINE void multiply_small(const Problem *problem, const Blocking *cut, Worker *worker,
                            Range batch) {
    const Role *roles = problem->roles;
    Flat flat[3];
    Panels panels[3];
    i64 next[3];
    for (int tensor = A; tensor <= C; tensor++) {
        flat[tensor] = flatten(worker, problem, tensor);
        next[tensor] = cut->group * inner_stride(&roles[BATCH], tensor);
        panels[tensor] =
            (Panels){worker->scratch[tensor], LANES, LANES, cut->matrix_stride[tensor] * LANES};
    }
#if HAS_BIAS
    const Offsets in_bias = flatten(worker, problem, BIAS).offsets;
#endif
    const bool repeats = is_uniform(&roles[BATCH]);  // so that one table serves every group
    for (i64 first = batch.first; first < batch.end; first += cut->group) {
        const i64 count = least(cut->group, batch.end - first);
        Offsets group[3];
        element *data[3];
        for (int tensor = A; tensor <= C; tensor++) {
            group[tensor] = offsets_of(worker, problem, tensor, BATCH, repeats ? 0 : first, count);
            data[tensor] =
                problem->data[tensor] + repeats * first * inner_stride(&roles[BATCH], tensor);
            if (tensor != C)
                pack(panels[tensor], data[tensor], flat[tensor].offsets, group[tensor],
                     next[tensor]);
        }
#if HAS_BIAS
        pack(panels[C], problem->bias, in_bias,
             offsets_of(worker, problem, BIAS, BATCH, first, count), 0);
#endif
        for (i64 lane = 0; lane < count; lane += LANES)
            multiply_lanes(flat, roles[M].size, roles[N].size, roles[K].size,
                           (vector *)panel_column(panels[A], lane),
                           (vector *)panel_column(panels[B], lane),
                           (vector *)panel_column(panels[C], lane));
        unpack(panels[C], data[C], flat[C].offsets, group[C], next[C]);
    }
}
