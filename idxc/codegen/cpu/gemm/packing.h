// Packing: moving a cache-sized block between a tensor and scratch memory, by whole vectors if
// either its columns or its rows are consecutive.

// Scratch memory that holds columns in panels. Each row is padded to whole vectors.
typedef struct {
    real *data;
    i64 row_stride, panel_width, panel_stride;  // the width is a power of two, and at least LANES
} Panels;

INLINE Panels plain_rows(real *data, i64 row_stride) {
    return (Panels){data, row_stride, LANES, LANES};
}

INLINE real *panel_column(Panels panels, i64 column) {
    i64 panel = column >> __builtin_ctzll(panels.panel_width);
    return panels.data + panel * panels.panel_stride + (column & (panels.panel_width - 1));
}

INLINE bool all_dense(Offsets offsets) {
    for (i64 at = 0; at < offsets.count; at += LANES)
        if (!offsets.is_dense[at / LANES]) return false;
    return true;
}

// A transposition of fewer rows than this costs more than moving each element.
#define FEWEST_TRANSPOSED (LANES > 8 ? 3 : 2)

// to[row, column] = from[rows[row] + columns[column]]. It prefetches for a later call `next`
// further on.
OUTLINE void pack(Panels to, element *from, Offsets rows, Offsets columns, i64 next) {
    if (all_dense(columns)) {
        const i64 whole = columns.count / LANES * LANES;
        for (i64 r = 0; r < rows.count; r++, to.data += to.row_stride) {
            const element *row = from + rows.at[r];
            for (i64 c = 0; c < whole; c += LANES) {
                prefetch(row + columns.at[c] + next);
                *(vector *)panel_column(to, c) = load(row + columns.at[c]);
            }
            if (whole < columns.count)
                *(vector *)panel_column(to, whole) =
                    load_first(row + columns.at[whole], columns.count - whole);
        }
        return;
    }
    for (i64 c = 0; c < columns.count; c += LANES) {
        const i64 width = least(LANES, columns.count - c), *at = columns.at + c;
        for (i64 r = 0; r < rows.count; r += LANES) {
            const i64 height = least(LANES, rows.count - r);
            real *target = panel_column(to, c) + r * to.row_stride;
            if (columns.is_dense[c / LANES]) {
                for (i64 i = 0; i < height; i++)
                    *(vector *)(target + i * to.row_stride) =
                        load_first(from + rows.at[r + i] + at[0], width);
            } else if (rows.is_dense[r / LANES] && height >= FEWEST_TRANSPOSED) {
                const element *source = from + rows.at[r];
                vector square[LANES];
                EACH(j, LANES) {
                    const element *column = source + at[least(j, width - 1)];
                    prefetch(column + next);
                    square[j] = load_first(column, height);
                }
                transpose(square);
                EACH(i, LANES)
                    if (i < height) *(vector *)(target + i * to.row_stride) = square[i];
            } else {
                element square[LANES][LANES];
                for (i64 j = 0; j < LANES; j++)
                    for (i64 i = 0; i < height; i++)
                        square[i][j] = from[rows.at[r + i] + at[least(j, width - 1)]];
                for (i64 i = 0; i < height; i++)
                    *(vector *)(target + i * to.row_stride) = load(square[i]);
            }
        }
    }
}

// to[rows[row] + columns[column]] = from[row, column]
OUTLINE void unpack(Panels from, element *to, Offsets rows, Offsets columns, i64 next) {
    if (all_dense(columns)) {
        const i64 whole = columns.count / LANES * LANES;
        for (i64 r = 0; r < rows.count; r++, from.data += from.row_stride) {
            element *row = to + rows.at[r];
            for (i64 c = 0; c < whole; c += LANES) {
                prefetch(row + columns.at[c] + next);
                store(row + columns.at[c], *(vector *)panel_column(from, c));
            }
            if (whole < columns.count)
                store_first(row + columns.at[whole], *(vector *)panel_column(from, whole),
                            columns.count - whole);
        }
        return;
    }
    for (i64 c = 0; c < columns.count; c += LANES) {
        const i64 width = least(LANES, columns.count - c), *at = columns.at + c;
        for (i64 r = 0; r < rows.count; r += LANES) {
            const i64 height = least(LANES, rows.count - r);
            const real *source = panel_column(from, c) + r * from.row_stride;
            if (rows.is_dense[r / LANES] && height >= FEWEST_TRANSPOSED) {
                element *target = to + rows.at[r];
                vector square[LANES];
                EACH(i, LANES)
                    square[i] = *(vector *)(source + least(i, height - 1) * from.row_stride);
                transpose(square);
                EACH(j, LANES)
                    if (j < width) {
                        prefetch(target + at[j] + next);
                        store_first(target + at[j], square[j], height);
                    }
            } else {
                for (i64 i = 0; i < height; i++) {
                    element row[LANES];
                    store(row, *(vector *)(source + i * from.row_stride));
                    for (i64 j = 0; j < width; j++) to[rows.at[r + i] + at[j]] = row[j];
                }
            }
        }
    }
}

// Puts two steps of k into each `real` of a packed block, in place. An odd step is paired with
// zero.
OUTLINE void pair_up(real *block, i64 row_stride, i64 rows, i64 columns, bool k_is_rows) {
#if K_PER_REAL == 2
    for (i64 r = 0; r < rows; r += 1 + k_is_rows) {
        real *row = block + r * row_stride;
        if (k_is_rows) {
            for (i64 c = 0; c < columns; c += LANES) {
                const bits odd = r + 1 < rows ? *(bits *)(row + row_stride + c) : (bits){0};
                *(bits *)(block + r / 2 * row_stride + c) = *(bits *)(row + c) >> 16 | odd;
            }
        } else {
            if (columns % 2) row[columns] = 0;
            for (i64 c = 0; c < columns; c += LANES)
                *(elements *)(row + c / 2) =
                    __builtin_convertvector(*(bits *)(row + c) >> 16, elements);
        }
    }
#endif
}

// Packs or unpacks the same block of several matrices, which lie `matrix_stride` apart in scratch.
// Where the batch is innermost in the tensor, it takes the place of the rows in each transposition,
// and the other two are walked in the order of memory.
OUTLINE void move_group(bool is_result, Panels panels, i64 matrix_stride, element *tensor,
                        Offsets batch, Offsets rows, Offsets columns, i64 next) {
    void (*move)(Panels, element *, Offsets, Offsets, i64) = is_result ? unpack : pack;
    if (batch.count < FEWEST_TRANSPOSED || !batch.is_dense[0]) {
        for (i64 i = 0; i < batch.count; i++, panels.data += matrix_stride)
            move(panels, tensor + batch.at[i], rows, columns, next);
        return;
    }
    const i64 width = spacing(columns) > spacing(rows) ? LANES : most(columns.count, 1);
    const i64 rows_ahead = parts_of(64, width);
    for (i64 c = 0; c < columns.count; c += width) {
        Panels some = {panel_column(panels, c), matrix_stride, panels.panel_width,
                       panels.panel_stride};
        for (i64 r = 0; r < rows.count; r++, some.data += panels.row_stride) {
            const i64 later = rows.at[least(r + rows_ahead, rows.count - 1)];
            move(some, tensor + rows.at[r], batch, part(columns, c, width), later - rows.at[r]);
        }
    }
}
