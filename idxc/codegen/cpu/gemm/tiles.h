// The general kernel. A tile of C stays in registers while its rows of A are broadcast, an element
// at a time, against a panel of B. Any of the three is used where it lies if its strides allow.

#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define TILE_WIDTH (TILE_VECTORS * LANES)
#define STRIP_ROWS 48  // packed at a time: whole tiles and whole vectors

// A matrix in a tensor or in scratch. A step goes along k in an operand, and is 1 in a result.
typedef struct {
  real *data;
  const i64 *rows;
  i64 step;
} Matrix;

typedef struct {
  i64 depth, a_step, b_step, last_lanes;
  bool accumulates;
  Lookahead *ahead;
} TileShape;

typedef void Tile(const TileShape *, const real *a, const i64 *a_rows, const real *b, real *c, const i64 *c_rows);

INLINE void tile(int height, int width, const TileShape *shape, const real *a, const i64 *a_rows,
                 const real *b, real *c, const i64 *c_rows) {
  vector sums[TILE_ROWS][TILE_VECTORS];
  const real *rows[TILE_ROWS];
  UNROLL for (int i = 0; i < height; i++) {
    rows[i] = (const real *)((const char *)a + a_rows[i] * (REAL_BYTES / K_PER_REAL));
    UNROLL for (int j = 0; j < width; j++) {
      sums[i][j] = splat(0);
      __builtin_prefetch(c + c_rows[i] + j * LANES, 1);
    }
  }
  const i64 a_step = shape->a_step, b_step = shape->b_step;
  Lookahead *ahead = shape->ahead;
  const uint64_t rate = ahead->rate;
  uint64_t at = ahead->at;
  for (i64 left = shape->depth, k = 0; left > 0; left--, k += a_step, b += b_step, at += rate) {
    prefetch(ahead->lines[at / WHOLE_LINE]);
    vector columns[TILE_VECTORS];
    UNROLL for (int j = 0; j < width; j++) columns[j] = *(const vector *)(b + j * LANES);
    UNROLL for (int i = 0; i < height; i++) {
      vector x = splat(((const loose_real *)rows[i])[k]);
      UNROLL for (int j = 0; j < width; j++) sums[i][j] = tile_multiply_add(x, columns[j], sums[i][j]);
    }
  }
  ahead->at = at;
  const i64 last_lanes = shape->last_lanes;
  const bool accumulates = shape->accumulates;
  UNROLL for (int i = 0; i < height; i++) {
    real *row = c + c_rows[i];
    UNROLL for (int j = 0; j < width; j++) {
#if !IS_HALF  // whose tiles always go to padded scratch
      if (j == width - 1) {
        if (accumulates) sums[i][j] += load_first(row + j * LANES, last_lanes);
        store_first(row + j * LANES, sums[i][j], last_lanes);
        continue;
      }
#endif
      if (accumulates) sums[i][j] += *(vector *)(row + j * LANES);
      *(vector *)(row + j * LANES) = sums[i][j];
    }
  }
}

#define DEFINE_TILE(height, width)                                                                   \
  static void tile_##height##_##width(const TileShape *shape, const real *a, const i64 *a_rows,      \
                                      const real *b, real *c, const i64 *c_rows) {                   \
    tile(height, width, shape, a, a_rows, b, c, c_rows);                                             \
  }
#define NAME_TILE(height, width) [height][width] = tile_##height##_##width,
#if TILE_VECTORS == 4
#define EACH_WIDTH(f, height) f(height, 1) f(height, 2) f(height, 3) f(height, 4)
#else
#define EACH_WIDTH(f, height) f(height, 1) f(height, 2)
#endif
#define EACH_TILE(f) EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 4) EACH_WIDTH(f, 6)
EACH_TILE(DEFINE_TILE)
static Tile *const TILES[TILE_ROWS + 1][TILE_VECTORS + 1] = {EACH_TILE(NAME_TILE)};

// C = A B, or C += A B, for one strip. `panel_stride` parts the panels of B.
INLINE void multiply_strip(Matrix a, Matrix b, i64 panel_stride, Matrix c, i64 rows, i64 columns, i64 depth,
                           bool accumulates, Lookahead *ahead) {
  TileShape shape = {depth, a.step, b.step, LANES, accumulates, ahead};
  const i64 row_tiles = parts_of(rows, TILE_ROWS) + (rows % 2 && rows % TILE_ROWS > 1);
  pace(ahead, row_tiles * parts_of(columns, TILE_WIDTH) * depth);
  for (i64 i = 0, height; i < rows; i += height) {
    const i64 left = rows - i;  // two tiles of 4 rows keep more sums in flight than 6 and 2
    height = left == 8 ? 4 : left >= TILE_ROWS ? TILE_ROWS : left == 1 ? 1 : left & ~1;
    const real *panel = b.data;
    for (i64 j = 0; j < columns; j += TILE_WIDTH, panel += panel_stride) {
      const i64 width = least(TILE_WIDTH, columns - j), vectors = parts_of(width, LANES);
      shape.last_lanes = width - (vectors - 1) * LANES;
      TILES[height][vectors](&shape, a.data, a.rows + i, panel, c.data + j, c.rows + i);
    }
  }
  fetch_the_rest(ahead);
}

// How a problem is cut into blocks. Only `depth` affects the bits, and no thread count affects it.
typedef struct {
  i64 batch, rows, columns, depth;  // the most of each role that a table holds
  i64 group;                        // matrices packed together: several if the batch is innermost
  bool packs[3], lists[3];              // whether each tensor is packed, and is looked ahead at
  i64 b_ahead;                          // how far on B is prefetched while it is packed
  bool may_read_b;                      // where it lies, for a block with too few rows to repay packing
  bool a_by_rows;                       // whether packed A has a row for each m, or for each k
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

INLINE Offsets offsets_of(Worker *worker, const Problem *problem, int tensor, int role, i64 first, i64 count) {
  return offsets(&worker->tables[tensor][role], &problem->roles[role], tensor, first, count);
}

INLINE i64 partial_row_stride(const Problem *problem) { return round_up(problem->roles[N].size, LANES); }

// Lists what follows the strip at (batch, k, m): the next strip of A and C, and a share of the next B.
OUTLINE void look_ahead(const Problem *problem, const Blocking *cut, Worker *worker, const Block *block, i64 batch,
                        i64 k, i64 m) {
  const Range *of = block->of;
  const i64 rows = of[M].end - of[M].first;
  const bool is_last_pass = k + cut->depth >= of[K].end;
  for (int tensor = A; tensor <= C; tensor++) {
    const bool moves_on = tensor == B || m + STRIP_ROWS >= rows;
    const i64 next_batch = batch + (moves_on && is_last_pass);
    const i64 next_k = !moves_on ? k : is_last_pass ? of[K].first : k + cut->depth;
    const bool is_written = !block->partial && (!cut->packs[C] || next_k + cut->depth >= of[K].end);
    if (!cut->lists[tensor] || next_batch == of[BATCH].end || (tensor == C && !is_written)) continue;
    const i64 start = next_batch - (next_batch - of[BATCH].first) % cut->batch;
    const Offsets batches = offsets(&worker->next_batch[tensor], &problem->roles[BATCH], tensor, start,
                                    least(cut->batch, of[BATCH].end - start));
    Offsets x = held(&worker->tables[tensor][tensor == B ? N : M]), y = held(&worker->tables[C][N]);
    if (tensor != B) x = part(x, moves_on ? 0 : m + STRIP_ROWS, STRIP_ROWS);
    if (tensor != C)
      y = offsets(&worker->next_k[tensor], &problem->roles[K], tensor, next_k, least(cut->depth, of[K].end - next_k));
    list_lines(&worker->ahead, block->data[tensor] + batches.at[next_batch - start], x, y,
               tensor == B ? m / STRIP_ROWS : 0, tensor == B ? parts_of(rows, STRIP_ROWS) : 1);
  }
}

OUTLINE void multiply_block(const Problem *problem, const Blocking *cut, Worker *worker, const Block *block) {
  const Role *roles = problem->roles;
  const Range *of = block->of;
  const i64 rows = of[M].end - of[M].first, columns = of[N].end - of[N].first;
  const Offsets a_m = offsets_of(worker, problem, A, M, of[M].first, rows);
  const Offsets c_m = offsets_of(worker, problem, C, M, of[M].first, rows);
  const Offsets b_n = offsets_of(worker, problem, B, N, of[N].first, columns);
  const Offsets c_n = offsets_of(worker, problem, C, N, of[N].first, columns);
  const bool packs_b = cut->packs[B] && !(rows <= TILE_ROWS && cut->may_read_b);
  const bool is_one_pass = of[K].end - of[K].first <= cut->depth;
  const i64 c_stride = block->partial ? partial_row_stride(problem) : cut->row_stride[C];
  if (block->partial || cut->packs[C])
    for (i64 i = 0; i < least(rows, STRIP_ROWS); i++) worker->c_rows[i] = i * c_stride;

  for (i64 start = of[BATCH].first; start < of[BATCH].end; start += cut->batch) {
    Offsets batches[3];
    for (int tensor = A; tensor <= C; tensor++)
      batches[tensor] = offsets_of(worker, problem, tensor, BATCH, start, least(cut->batch, of[BATCH].end - start));
    for (i64 first = 0; first < batches[A].count; first += cut->group) {
      Offsets group[3];
      for (int tensor = A; tensor <= C; tensor++) group[tensor] = part(batches[tensor], first, cut->group);
      i64 k = of[K].first;
      do {  // at least once, since a sum of nothing is zero
        const i64 depth = least(cut->depth, of[K].end - k);
        const Offsets a_k = offsets_of(worker, problem, A, K, k, depth);
        const Offsets b_k = offsets_of(worker, problem, B, K, k, depth);
        const Panels panels = {worker->scratch[B], cut->row_stride[B], TILE_WIDTH, depth * TILE_WIDTH};
        if (packs_b) move_group(false, panels, cut->matrix_stride[B], block->data[B], group[B], b_k, b_n, cut->b_ahead);
        for (i64 g = 0; K_PER_REAL > 1 && g < group[B].count; g++)
          for (i64 n = 0; n < columns; n += TILE_WIDTH)
            pair_up(panel_column(panels, n) + g * cut->matrix_stride[B], panels.row_stride, depth,
                    least(TILE_WIDTH, columns - n), true);

        for (i64 m = 0; m < rows; m += STRIP_ROWS) {
          const Offsets strip = part(a_m, m, STRIP_ROWS);
          const Panels sums = plain_rows(worker->scratch[C] + (is_one_pass ? 0 : m * c_stride), c_stride);
          if (cut->packs[A])
            move_group(false, plain_rows(worker->scratch[A], cut->row_stride[A]), cut->matrix_stride[A],
                       block->data[A], group[A], cut->a_by_rows ? strip : a_k, cut->a_by_rows ? a_k : strip, 0);
          if (cut->lists[A] || cut->lists[B] || cut->lists[C]) look_ahead(problem, cut, worker, block, start + first, k, m);

          for (i64 g = 0; g < group[A].count; g++) {
            Matrix a = {worker->scratch[A] + g * cut->matrix_stride[A], worker->a_rows,
                        cut->a_by_rows ? 1 : cut->row_stride[A]};
            Matrix b = {panels.data + g * cut->matrix_stride[B], NULL, panels.row_stride};
            Matrix c = {sums.data + g * cut->matrix_stride[C], worker->c_rows, 1};
            if (!cut->packs[A]) {
              const i64 step = inner_stride(&roles[K], A);
              a = (Matrix){(real *)(block->data[A] + group[A].at[g] + k * step), strip.at, step};
            } else if (K_PER_REAL > 1) {
              pair_up(a.data, cut->row_stride[A], cut->a_by_rows ? strip.count : depth,
                      cut->a_by_rows ? depth : strip.count, !cut->a_by_rows);
            }
            if (!packs_b) {
              const i64 step = inner_stride(&roles[K], B);
              b = (Matrix){(real *)block->data[B] + group[B].at[g] + k * step + of[N].first, NULL, step};
            }
            if (block->partial)
              c.data = block->partial + ((start + first + g) * roles[M].size + of[M].first + m) * c_stride + of[N].first;
            else if (!cut->packs[C])
              c = (Matrix){(real *)block->data[C] + group[C].at[g] + of[N].first, c_m.at + m, 1};
            multiply_strip(a, b, packs_b ? panels.panel_stride : TILE_WIDTH, c, strip.count, columns,
                           parts_of(depth, K_PER_REAL), k > of[K].first, &worker->ahead);
          }
          if (cut->packs[C] && !block->partial && k + depth == of[K].end)
            move_group(true, sums, cut->matrix_stride[C], block->data[C], group[C], part(c_m, m, STRIP_ROWS), c_n, 0);
        }
        k += depth;
      } while (k < of[K].end);
    }
  }
}
