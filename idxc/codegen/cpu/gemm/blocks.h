// One block by the general kernel: in passes along k, which each pack B once, and in strips of m.

// How a problem is cut into blocks. Only `depth` affects the bits, and no thread count affects it.
typedef struct {
    i64 batch, rows, columns, depth;  // the most of each role that a table holds
    i64 group;  // matrices packed together: if they are tiny, or the batch is innermost
    bool packs[3], lists[3];  // whether each tensor is packed, and is looked ahead at
    i64 b_ahead;              // how far on B is prefetched while it is packed
    bool may_read_b;          // where it lies, for a block with too few rows to repay packing
    bool a_by_rows;           // whether packed A has a row for each m, or for each k
    i64 row_stride[3], matrix_stride[3];  // in scratch
} Blocking;

typedef struct {
    Table tables[3][4];  // by tensor and role
    i64 a_rows[STRIP_ROWS], c_rows[STRIP_ROWS];
    real *scratch[3];
    Table next_k[2], next_batch[3];
    Lookahead ahead;
} Worker;

typedef struct {
    i64 first, end;
} Range;

// The work of one call to `multiply_block`. With `partial` set, sums go there and not into C.
typedef struct {
    Range of[4];
    element *data[3];
    real *partial;
} Block;

INLINE Offsets offsets_of(Worker *worker, const Problem *problem, int tensor, int role, i64 first,
                          i64 count) {
    return offsets(&worker->tables[tensor][role], &problem->roles[role], tensor, first, count);
}

INLINE i64 partial_row_stride(const Problem *problem) {
    return round_up(problem->roles[N].size, LANES);
}

// Lists what follows the strip at (batch, k, m): the next strip of A and C, and part of the next B.
OUTLINE void look_ahead(const Problem *problem, const Blocking *cut, Worker *worker,
                        const Block *block, i64 batch, i64 k, i64 m) {
    const Range *of = block->of;
    const i64 rows = of[M].end - of[M].first;
    const bool is_last_pass = k + cut->depth >= of[K].end;
    for (int tensor = A; tensor <= C; tensor++) {
        const bool moves_on = tensor == B || m + STRIP_ROWS >= rows;
        const i64 next_batch = batch + (moves_on && is_last_pass);
        const i64 next_k = !moves_on ? k : is_last_pass ? of[K].first : k + cut->depth;
        const bool is_written =
            !block->partial && (!cut->packs[C] || next_k + cut->depth >= of[K].end);
        if (!cut->lists[tensor] || next_batch == of[BATCH].end || (tensor == C && !is_written))
            continue;
        const i64 start = next_batch - (next_batch - of[BATCH].first) % cut->batch;
        const Offsets batches = offsets(&worker->next_batch[tensor], &problem->roles[BATCH], tensor,
                                        start, least(cut->batch, of[BATCH].end - start));
        Offsets x = held(&worker->tables[tensor][tensor == B ? N : M]),
                y = held(&worker->tables[C][N]);
        if (tensor != B) x = part(x, moves_on ? 0 : m + STRIP_ROWS, STRIP_ROWS);
        if (tensor != C)
            y = offsets(&worker->next_k[tensor], &problem->roles[K], tensor, next_k,
                        least(cut->depth, of[K].end - next_k));
        list_lines(&worker->ahead, block->data[tensor] + batches.at[next_batch - start], x, y,
                   tensor == B ? m / STRIP_ROWS : 0, tensor == B ? parts_of(rows, STRIP_ROWS) : 1);
    }
}

// A group of matrices, and the range of k that they are multiplied over next.
typedef struct {
    i64 batch, k, depth;
    Offsets group[3];
} Pass;

// Packs B for a pass, and returns its first matrix.
INLINE Matrix pack_b(const Problem *problem, const Blocking *cut, Worker *worker,
                     const Block *block, const Pass *pass) {
    const Offsets k = offsets_of(worker, problem, B, K, pass->k, pass->depth),
                  n = held(&worker->tables[B][N]);
    const Panels panels = {worker->scratch[B], cut->row_stride[B], TILE_WIDTH,
                           pass->depth * TILE_WIDTH};
    move_group(false, panels, cut->matrix_stride[B], block->data[B], pass->group[B], k, n,
               cut->b_ahead);
    for (i64 g = 0; K_PER_REAL > 1 && g < pass->group[B].count; g++) {
        for (i64 column = 0; column < n.count; column += TILE_WIDTH) {
            real *panel = panel_column(panels, column) + g * cut->matrix_stride[B];
            pair_up(panel, panels.row_stride, k.count, least(TILE_WIDTH, n.count - column), true);
        }
    }
    return (Matrix){panels.data, NULL, panels.row_stride};
}

// Packs a strip of A, and returns its first matrix.
INLINE Matrix pack_a(const Problem *problem, const Blocking *cut, Worker *worker,
                     const Block *block, const Pass *pass, Offsets strip) {
    const Offsets k = offsets_of(worker, problem, A, K, pass->k, pass->depth);
    const Offsets rows = cut->a_by_rows ? strip : k, columns = cut->a_by_rows ? k : strip;
    const Panels panels = plain_rows(worker->scratch[A], cut->row_stride[A]);
    move_group(false, panels, cut->matrix_stride[A], block->data[A], pass->group[A], rows, columns,
               0);
    for (i64 g = 0; K_PER_REAL > 1 && g < pass->group[A].count; g++) {
        real *matrix = panels.data + g * cut->matrix_stride[A];
        pair_up(matrix, panels.row_stride, rows.count, columns.count, !cut->a_by_rows);
    }
    return (Matrix){panels.data, worker->a_rows, cut->a_by_rows ? 1 : panels.row_stride};
}

// Matrix `g` of a pass. `first` is in scratch, where the others follow it, or else in the tensor.
INLINE Matrix member(Matrix first, bool is_packed, i64 matrix_stride, Offsets group, i64 g) {
    first.data =
        is_packed ? first.data + g * matrix_stride : (real *)((element *)first.data + group.at[g]);
    return first;
}

INLINE void multiply_pass(const Problem *problem, const Blocking *cut, Worker *worker,
                          const Block *block, const Pass *pass) {
    const Range *of = block->of;
    const Offsets *group = pass->group;
    const Offsets a_m = held(&worker->tables[A][M]), c_m = held(&worker->tables[C][M]);
    const Offsets c_n = held(&worker->tables[C][N]);
    const i64 a_step = inner_stride(&problem->roles[K], A),
              b_step = inner_stride(&problem->roles[K], B);
    const i64 rows = problem->roles[M].size, partial_stride = partial_row_stride(problem);
    const bool is_first = pass->k == of[K].first, is_last = pass->k + pass->depth == of[K].end;
    const bool packs_b = cut->packs[B] && !(a_m.count <= TILE_ROWS && cut->may_read_b);
    const bool packs_c = cut->packs[C] || block->partial;
    const i64 panel_stride = packs_b ? pass->depth * TILE_WIDTH : TILE_WIDTH;
    const i64 c_stride = block->partial ? rows * partial_stride : cut->matrix_stride[C];

    Matrix a, b, c;
    if (packs_b) b = pack_b(problem, cut, worker, block, pass);
    else b = (Matrix){(real *)(block->data[B] + pass->k * b_step + of[N].first), NULL, b_step};
    for (i64 m = 0; m < a_m.count; m += STRIP_ROWS) {
        const Offsets strip = part(a_m, m, STRIP_ROWS);
        if (cut->packs[A]) a = pack_a(problem, cut, worker, block, pass, strip);
        else a = (Matrix){(real *)(block->data[A] + pass->k * a_step), strip.at, a_step};
        if (block->partial) {
            const i64 row = pass->batch * rows + of[M].first + m;
            c = (Matrix){block->partial + row * partial_stride + of[N].first, worker->c_rows, 1};
        } else if (packs_c) {
            const i64 row =
                is_first && is_last ? 0 : m;  // with one pass, strips share their scratch
            c = (Matrix){worker->scratch[C] + row * cut->row_stride[C], worker->c_rows, 1};
        } else {
            c = (Matrix){(real *)(block->data[C] + of[N].first), c_m.at + m, 1};
        }
        if (cut->lists[A] || cut->lists[B] || cut->lists[C])
            look_ahead(problem, cut, worker, block, pass->batch, pass->k, m);

        for (i64 g = 0; g < group[A].count; g++) {
            multiply_strip(member(a, cut->packs[A], cut->matrix_stride[A], group[A], g),
                           member(b, packs_b, cut->matrix_stride[B], group[B], g), panel_stride,
                           member(c, packs_c, c_stride, group[C], g), strip.count, c_n.count,
                           parts_of(pass->depth, K_PER_REAL), !is_first, &worker->ahead);
        }
        if (packs_c && !block->partial && is_last) {
            move_group(true, plain_rows(c.data, cut->row_stride[C]), c_stride, block->data[C],
                       group[C], part(c_m, m, STRIP_ROWS), c_n, 0);
        }
    }
}

OUTLINE void multiply_block(const Problem *problem, const Blocking *cut, Worker *worker,
                            const Block *block) {
    const Range *of = block->of;
    const i64 rows = of[M].end - of[M].first, columns = of[N].end - of[N].first;
    offsets_of(worker, problem, A, M, of[M].first, rows);
    offsets_of(worker, problem, C, M, of[M].first, rows);
    offsets_of(worker, problem, B, N, of[N].first, columns);
    offsets_of(worker, problem, C, N, of[N].first, columns);
    const i64 c_stride = block->partial ? partial_row_stride(problem) : cut->row_stride[C];
    if (block->partial || cut->packs[C])
        for (i64 i = 0; i < least(rows, STRIP_ROWS); i++) worker->c_rows[i] = i * c_stride;

    for (i64 start = of[BATCH].first; start < of[BATCH].end; start += cut->batch) {
        const i64 count = least(cut->batch, of[BATCH].end - start);
        Offsets batches[3];
        for (int tensor = A; tensor <= C; tensor++)
            batches[tensor] = offsets_of(worker, problem, tensor, BATCH, start, count);
        for (i64 first = 0; first < count; first += cut->group) {
            Pass pass;
            pass.batch = start + first, pass.k = of[K].first;
            for (int tensor = A; tensor <= C; tensor++)
                pass.group[tensor] = part(batches[tensor], first, cut->group);
            do {  // at least once, since a sum of nothing is zero
                pass.depth = least(cut->depth, of[K].end - pass.k);
                multiply_pass(problem, cut, worker, block, &pass);
                pass.k += pass.depth;
            } while (pass.k < of[K].end);
        }
    }
}
