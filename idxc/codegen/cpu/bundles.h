/* Four rows that share an index are transposed, so that each entry moves one vector. */

_Static_assert(IDX_BUNDLE == 4, "a bundle is transposed as four vectors of four");

typedef uint32_t idx_quad __attribute__((vector_size(16), aligned(4)));

#ifdef __clang__
#define IDX_SHUFFLE __builtin_shufflevector
#else
#define IDX_SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (idx_quad){__VA_ARGS__})
#endif

IDX_INLINE void idx_transpose(idx_quad *q) {
    const idx_quad a = IDX_SHUFFLE(q[0], q[1], 0, 4, 1, 5), b = IDX_SHUFFLE(q[0], q[1], 2, 6, 3, 7);
    const idx_quad c = IDX_SHUFFLE(q[2], q[3], 0, 4, 1, 5), d = IDX_SHUFFLE(q[2], q[3], 2, 6, 3, 7);
    q[0] = IDX_SHUFFLE(a, c, 0, 1, 4, 5), q[1] = IDX_SHUFFLE(a, c, 2, 3, 6, 7);
    q[2] = IDX_SHUFFLE(b, d, 0, 1, 4, 5), q[3] = IDX_SHUFFLE(b, d, 2, 3, 6, 7);
}

#define IDX_EACH_ROW _Pragma("GCC unroll 4") for (int j = 0; j < IDX_BUNDLE; ++j)

/* zipped[k][j] = rows[j][k], for elements of `size` bytes. */
IDX_INLINE void idx_zip(void *zipped, const void *const *rows, int64_t count, int size) {
    const char *const from[] = {rows[0], rows[1], rows[2], rows[3]};
    int64_t k = 0;
    for (idx_quad q[IDX_BUNDLE]; size == 4 && k + 4 <= count; k += 4) {
        IDX_EACH_ROW q[j] = *(const idx_quad *)(from[j] + k * 4);
        idx_transpose(q);
        IDX_EACH_ROW ((idx_quad *)zipped)[k + j] = q[j];
    }
    for (; k < count; ++k)
        IDX_EACH_ROW memcpy((char *)zipped + (k * IDX_BUNDLE + j) * size, from[j] + k * size, size);
}

/* rows[j][k] = zipped[keys[k]][j], or with no keys zipped[k][j]. Each row has room for a block. */
IDX_INLINE void idx_unzip(void *rows, const void *zipped, const int32_t *keys, int64_t count, int size) {
    char *const to = rows;
    int64_t k = 0;
    for (idx_quad q[IDX_BUNDLE]; size == 4 && k + 4 <= count; k += 4) {
        IDX_EACH_ROW q[j] = ((const idx_quad *)zipped)[keys ? keys[k + j] : k + j];
        idx_transpose(q);
        IDX_EACH_ROW *(idx_quad *)(to + (j * IDX_BUNDLE_BLOCK + k) * 4) = q[j];
    }
    for (; k < count; ++k) {
        const char *const from = (const char *)zipped + (keys ? keys[k] : k) * IDX_BUNDLE * size;
        IDX_EACH_ROW memcpy(to + (j * IDX_BUNDLE_BLOCK + k) * size, from + j * size, size);
    }
}

/* Says where each entry is added up: in its segment's cell, but each chunk of a long segment has a
   cell of its own. Those follow the segments', in order. Returns the count of cells. */
static __attribute__((noinline, unused)) int64_t idx_number_cells(const idx_plan *plan, int64_t entries,
                                                                  int64_t segments, int64_t chunk,
                                                                  idx_position *restrict cell) {
    const idx_position *order = (const idx_position *)plan->order, *keys = order - entries;
    const idx_position *offsets = (const idx_position *)plan->offsets;
    int64_t count = segments;
    for (int64_t e = 0; e < entries; ++e) cell[e] = keys[e] + (keys[e] < 0 ? (idx_position)segments : 0);
    for (int64_t s = 0; plan->longest > chunk && s < segments; ++s) {
        const int64_t begin = offsets[s], end = offsets[s + 1];
        for (int64_t low = begin; end - begin > chunk && low < end; low += chunk, ++count)
            for (int64_t place = low; place < idx_min(low + chunk, end); ++place)
                cell[order[place * plan->pitch]] = (idx_position)count;
    }
    return count;
}
