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

// Which part of B is in scratch.
typedef struct {
    const element *data;
    i64 batch, k, n;
} Packed;

typedef struct {
    Table tables[TENSORS][4];  // by tensor and role
    i64 a_rows[STRIP_ROWS], c_rows[STRIP_ROWS];
    real *scratch[3];
    Table next[3][4];  // likewise, for what is looked ahead at
    Packed packed_b;
    Lookahead ahead;
} Worker;

typedef struct {
    i64 first, end;
} Range;

// The work of one call to `multiply_block`. With `partial` set, sums go there and not into C.
typedef struct Block {
    Range of[4];
    element *data[3];
    real *partial;
    const struct Block *next;  // the one that its thread is likely to take after it, if any
} Block;

// Passes over a sum are of near-equal depth, since a shallow one costs as much to start.
INLINE i64 pass_depth(const Blocking *cut, Range k) {
    const i64 length = k.end - k.first;
    return length <= cut->depth ? length
                                : round_up(parts_of(length, parts_of(length, cut->depth)), LANES);
}

INLINE Offsets offsets_of(Worker *worker, const Problem *problem, int tensor, int role, i64 first,
                          i64 count) {
    return offsets(&worker->tables[tensor][role], &problem->roles[role], tensor, first, count);
}

INLINE i64 partial_row_stride(const Problem *problem) {
    return round_up(problem->roles[N].size, LANES);
}

// Where a strip starts.
typedef struct {
    const Block *block;
    i64 at[4];
} Place;

// The first strip of the pass after this one, with no block if there is none.
INLINE Place next_pass(Place place, i64 depth) {
    const Range *of = place.block->of;
    place.at[M] = of[M].first;
    if ((place.at[K] += depth) < of[K].end) return place;
    place.at[K] = of[K].first;
    if (++place.at[BATCH] < of[BATCH].end) return place;
    place.block = place.block->next;
    for (int role = BATCH; place.block && role <= K; role++)
        place.at[role] = place.block->of[role].first;
    return place;
}

INLINE bool is_same_part(Packed a, Packed b) {
    return a.data == b.data && a.batch == b.batch && a.k == b.k && a.n == b.n;
}

INLINE Packed part_of_b(Place place) {
    return (Packed){place.block->data[B], place.at[BATCH], place.at[K], place.at[N]};
}

// Lists what follows a strip: the next strip of A and C, and a share of the next pass's B.
OUTLINE void look_ahead(const Problem *problem, const Blocking *cut, Worker *worker, Place now,
                        i64 depth) {
    const Range rows = now.block->of[M];
    const i64 done = now.at[M] - rows.first, height = rows.end - rows.first;
    Place strip = now, pass = next_pass(now, depth);
    if ((strip.at[M] += STRIP_ROWS) >= rows.end) strip = pass;
    for (int tensor = A; tensor <= C; tensor++) {
        const Place *place = tensor == B ? &pass : &strip;
        const Block *block = place->block;
        if (!cut->lists[tensor] || !block) continue;
        const i64 spans[4] = {1, STRIP_ROWS, cut->columns, pass_depth(cut, block->of[K])};
        const bool is_last = place->at[K] + spans[K] >= block->of[K].end;
        if (tensor == C && (block->partial || (cut->packs[C] && !is_last))) continue;
        if (tensor == B && is_same_part(part_of_b(now), part_of_b(pass))) continue;
        const int roles[3] = {BATCH, ROW_ROLE[tensor], COLUMN_ROLE[tensor]};
        Offsets found[3];
        for (int i = 0, role; i < 3; i++) {
            role = roles[i];
            found[i] = offsets(&worker->next[tensor][role], &problem->roles[role], tensor,
                               place->at[role],
                               least(spans[role], block->of[role].end - place->at[role]));
        }
        const element *matrix = block->data[tensor] + found[0].at[0];
        if (tensor == B)
            list_lines(&worker->ahead, matrix, found[1], found[2], done,
                       least(done + STRIP_ROWS, height), height);
        else list_lines(&worker->ahead, matrix, found[1], found[2], 0, 1, 1);
    }
}

// A group of matrices, and the range of k that they are multiplied over next.
typedef struct {
    i64 batch, k, depth;
    Offsets group[TENSORS];
} Pass;

// Packs B for a pass, and returns its first matrix.
INLINE Matrix pack_b(const Problem *problem, const Blocking *cut, Worker *worker,
                     const Block *block, const Pass *pass) {
    const Panels panels = {worker->scratch[B], cut->row_stride[B], TILE_WIDTH,
                           pass->depth * TILE_WIDTH};
    const Matrix first = {panels.data, NULL, panels.row_stride};
    const Packed part = {block->data[B], pass->batch, pass->k, block->of[N].first};
    if (!pass->depth || is_same_part(part, worker->packed_b)) return first;
    worker->packed_b = part;
    const Offsets k = offsets_of(worker, problem, B, K, pass->k, pass->depth),
                  n = held(&worker->tables[B][N]);
    move_group(false, panels, cut->matrix_stride[B], block->data[B], pass->group[B], k, n,
               cut->b_ahead);
    for (i64 g = 0; (K_PER_REAL > 1 || problem->lifts[B]) && g < pass->group[B].count; g++) {
        for (i64 column = 0; column < n.count; column += TILE_WIDTH) {
            real *panel = panel_column(panels, column) + g * cut->matrix_stride[B];
            const i64 width = least(TILE_WIDTH, n.count - column);
            if (problem->lifts[B]) lift(panel, panels.row_stride, k.count, width);
            pair_up(panel, panels.row_stride, k.count, width, true);
        }
    }
    return first;
}

// Packs a strip of A, and returns its first matrix.
INLINE Matrix pack_a(const Problem *problem, const Blocking *cut, Worker *worker,
                     const Block *block, const Pass *pass, Offsets strip) {
    const Offsets k = offsets_of(worker, problem, A, K, pass->k, pass->depth);
    const Offsets rows = cut->a_by_rows ? strip : k, columns = cut->a_by_rows ? k : strip;
    const Panels panels = plain_rows(worker->scratch[A], cut->row_stride[A]);
    move_group(false, panels, cut->matrix_stride[A], block->data[A], pass->group[A], rows, columns,
               0);
    for (i64 g = 0; (K_PER_REAL > 1 || problem->lifts[A]) && g < pass->group[A].count; g++) {
        real *matrix = panels.data + g * cut->matrix_stride[A];
        if (problem->lifts[A]) lift(matrix, panels.row_stride, rows.count, columns.count);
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
    const bool accumulates = !is_first || (HAS_BIAS && pass->k == 0);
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
#if HAS_BIAS
        if (pass->k == 0)
            move_group(false,
                       plain_rows(c.data, block->partial ? partial_stride : cut->row_stride[C]),
                       c_stride, problem->bias, group[BIAS],
                       part(held(&worker->tables[BIAS][M]), m, STRIP_ROWS),
                       held(&worker->tables[BIAS][N]), 0);
#endif
        if (cut->lists[A] || cut->lists[B] || cut->lists[C])
            look_ahead(problem, cut, worker,
                       (Place){block, {pass->batch, of[M].first + m, of[N].first, pass->k}},
                       pass->depth);

        for (i64 g = 0; g < group[A].count; g++) {
            multiply_strip(member(a, cut->packs[A], cut->matrix_stride[A], group[A], g),
                           member(b, packs_b, cut->matrix_stride[B], group[B], g), panel_stride,
                           member(c, packs_c, c_stride, group[C], g), strip.count, c_n.count,
                           parts_of(pass->depth, K_PER_REAL), accumulates, &worker->ahead);
        }
        if (packs_c && !block->partial && is_last) {
            for (i64 g = 0; g < group[C].count; g++)
                lower(problem, c.data + g * c_stride, cut->row_stride[C], strip.count, c_n.count);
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
    offsets_of(worker, problem, B, N, of[N].first, columns);
    for (int tensor = C; tensor < TENSORS; tensor++) {
        offsets_of(worker, problem, tensor, M, of[M].first, rows);
        offsets_of(worker, problem, tensor, N, of[N].first, columns);
    }
    const i64 c_stride = block->partial ? partial_row_stride(problem) : cut->row_stride[C];
    if (block->partial || cut->packs[C])
        for (i64 i = 0; i < least(rows, STRIP_ROWS); i++) worker->c_rows[i] = i * c_stride;

    const i64 depth = pass_depth(cut, of[K]);
    for (i64 start = of[BATCH].first; start < of[BATCH].end; start += cut->batch) {
        const i64 count = least(cut->batch, of[BATCH].end - start);
        Offsets batches[TENSORS];
        for (int tensor = A; tensor < TENSORS; tensor++)
            batches[tensor] = offsets_of(worker, problem, tensor, BATCH, start, count);
        for (i64 first = 0; first < count; first += cut->group) {
            Pass pass;
            pass.batch = start + first, pass.k = of[K].first;
            for (int tensor = A; tensor < TENSORS; tensor++)
                pass.group[tensor] = part(batches[tensor], first, cut->group);
            do {  // at least once, since a sum of nothing is zero
                pass.depth = least(depth, of[K].end - pass.k);
                multiply_pass(problem, cut, worker, block, &pass);
                pass.k += pass.depth;
            } while (pass.k < of[K].end);
        }
    }
}
