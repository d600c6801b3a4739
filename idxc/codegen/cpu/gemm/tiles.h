// The general kernel. A tile of C stays in registers while its rows of A are broadcast, an element
// at a time, against a panel of B. Any of the three is used where it lies if its strides allow.

#define TILE_ROWS 6
#define TILE_VECTORS (REGISTERS / 8)
#define MOST_VECTORS (TILE_VECTORS + 1)
#define TILE_WIDTH (TILE_VECTORS * LANES)
#define TURN_STEPS 4  // of k, since one cannot hide the cost of the loop
#define STRIP_ROWS 48  // packed at a time: whole tiles and whole vectors

// A matrix in a tensor or in scratch. A step goes along k in an operand, and is 1 in a result.
typedef struct {
    real *data;
    const i64 *rows;
    i64 step;
} Matrix;

typedef struct {
    i64 depth, a_step, b_step, panel_stride, last_lanes;
    bool accumulates;
    Lookahead *ahead;
} TileShape;

typedef void Tile(const TileShape *, const real *a, const i64 *a_rows, const real *b, real *c,
                  const i64 *c_rows);

INLINE void tile_step(int height, int width, vector sums[][MOST_VECTORS], const real **rows, i64 k,
                      const real *b, i64 panel_stride) {
    vector columns[MOST_VECTORS];
    EACH(j, width)
        columns[j] = *(const vector *)(b + (j < TILE_VECTORS ? j * LANES : panel_stride));
    EACH(i, height) {
        vector x = splat(((const loose_real *)rows[i])[k]);
        EACH(j, width) sums[i][j] = tile_multiply_add(x, columns[j], sums[i][j]);
    }
}

INLINE void tile(int height, int width, i64 a_step, i64 b_step, const TileShape *shape,
                 const real *a, const i64 *a_rows, const real *b, real *c, const i64 *c_rows) {
    vector sums[TILE_ROWS][MOST_VECTORS];
    const real *rows[TILE_ROWS];
    EACH(i, height) {
        rows[i] = (const real *)((const char *)a + a_rows[i] * (REAL_BYTES / K_PER_REAL));
        EACH(j, width) {
            sums[i][j] = splat(0);
            if (j * VECTOR_BYTES % LINE_BYTES == 0)
                __builtin_prefetch(c + c_rows[i] + j * LANES, 1);
        }
    }
    const i64 panel_stride = shape->panel_stride;
    Lookahead *ahead = shape->ahead;
    const uint64_t rate = ahead->rate;
    uint64_t at = ahead->at;
    i64 k = 0;
    for (i64 turns = (uint64_t)shape->depth / TURN_STEPS; turns > 0; turns--) {
        EACH(step, TURN_STEPS) {
            if (step % FETCH_STEPS == 0) fetch_early(ahead->lines[at / WHOLE_LINE]), at += rate;
            tile_step(height, width, sums, rows, k, b, panel_stride);
            k += a_step, b += b_step;
        }
    }
    for (i64 left = (uint64_t)shape->depth % TURN_STEPS; left > 0; left--, k += a_step, b += b_step)
        tile_step(height, width, sums, rows, k, b, panel_stride);
    ahead->at = at;
#if !IS_HALF
    const i64 last_lanes = shape->last_lanes;
#endif
    const bool accumulates = shape->accumulates;
    EACH(i, height) {
        real *row = c + c_rows[i];
        EACH(j, width) {
#if !IS_HALF  // whose tiles always go to padded scratch
            if (j == width - 1 && last_lanes < LANES) {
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

#define DEFINE_STEPPED(name, height, width, a_step, b_step)                           \
    static void name(const TileShape *shape, const real *a, const i64 *a_rows, const real *b, \
                     real *c, const i64 *c_rows) {                                    \
        tile(height, width, a_step, b_step, shape, a, a_rows, b, c, c_rows);          \
    }
// Whole tiles with B packed do most of the work, and constant steps spare them some registers.
DEFINE_STEPPED(tile_by_rows, TILE_ROWS, TILE_VECTORS, 1, TILE_WIDTH)
DEFINE_STEPPED(tile_by_columns, TILE_ROWS, TILE_VECTORS, STRIP_ROWS, TILE_WIDTH)
#define DEFINE_TILE(height, width) \
    DEFINE_STEPPED(tile_##height##_##width, height, width, shape->a_step, shape->b_step)
#define NAME_TILE(height, width) [height][width] = tile_##height##_##width,
#if TILE_VECTORS == 4
#define EACH_WIDTH(f, height) f(height, 1) f(height, 2) f(height, 3) f(height, 4)
#else
#define EACH_WIDTH(f, height) f(height, 1) f(height, 2)
#endif
#define EACH_TILE(f) EACH_WIDTH(f, 1) EACH_WIDTH(f, 2) EACH_WIDTH(f, 4) EACH_WIDTH(f, 6)
EACH_TILE(DEFINE_TILE)
#if TILE_VECTORS == 2
DEFINE_TILE(4, 3)
#endif
static Tile *const TILES[TILE_ROWS + 1][TILE_VECTORS + 1] = {EACH_TILE(NAME_TILE)};

// C = A B, or C += A B, for one strip. `panel_stride` parts the panels of B.
INLINE void multiply_strip(Matrix a, Matrix b, i64 panel_stride, Matrix c, i64 rows, i64 columns,
                           i64 depth, bool accumulates, Lookahead *ahead) {
    TileShape shape = {depth, a.step, b.step, panel_stride, LANES, accumulates, ahead};
    Tile *const whole = b.step != TILE_WIDTH   ? TILES[TILE_ROWS][TILE_VECTORS]
                        : a.step == 1          ? tile_by_rows
                        : a.step == STRIP_ROWS ? tile_by_columns
                                               : TILES[TILE_ROWS][TILE_VECTORS];
    const i64 row_tiles = parts_of(rows, TILE_ROWS) + (rows % 2 && rows % TILE_ROWS > 1);
    const i64 most_tiles = row_tiles * parts_of(columns, TILE_WIDTH) + 1;
    pace(ahead, most_tiles * (depth / TURN_STEPS) * (TURN_STEPS / FETCH_STEPS));
    i64 i = 0;
#if TILE_VECTORS == 2
    // A last vector by itself would keep too few sums in flight, so it joins the first two.
    shape.last_lanes = columns - TILE_WIDTH;
    for (; parts_of(columns, LANES) == 3 && i + 4 <= rows; i += 4)
        tile_4_3(&shape, a.data, a.rows + i, b.data, c.data, c.rows + i);
#endif
    for (i64 height; i < rows; i += height) {
        const i64 left = rows - i;  // two tiles of 4 rows keep more sums in flight than 6 and 2
        height = left == 8 ? 4 : left >= TILE_ROWS ? TILE_ROWS : left == 1 ? 1 : left & ~1;
        const real *panel = b.data;
        for (i64 j = 0; j < columns; j += TILE_WIDTH, panel += panel_stride) {
            const i64 width = least(TILE_WIDTH, columns - j), vectors = parts_of(width, LANES);
            shape.last_lanes = width - (vectors - 1) * LANES;
            Tile *kernel =
                height == TILE_ROWS && vectors == TILE_VECTORS ? whole : TILES[height][vectors];
            kernel(&shape, a.data, a.rows + i, panel, c.data + j, c.rows + i);
        }
    }
    fetch_the_rest(ahead);
}
