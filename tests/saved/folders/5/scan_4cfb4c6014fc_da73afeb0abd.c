// Running sums of f32 along the middle of three axes, from its first element.
#include "idxc_f65bb2c928f8.h"

typedef float Element;
typedef double Sum;
IDX_INLINE Sum widen(Element x) { return (double)x; }
IDX_INLINE Element narrow(Sum x) { return (float)x; }
enum { IS_REVERSED = 0 };

#if 0 && defined(__FLT16_MAX__) && (defined(__F16C__) || defined(__aarch64__))
/* The usual conversions are written to be vectorised. For one element an instruction is quicker. */
typedef union { Element bits; _Float16 value; } Half;
#define widen_one(x) (Sum)(Half){.bits = x}.value
#define narrow_one(x) (Half){.value = (_Float16)(x)}.bits
#else
#define widen_one widen
#define narrow_one narrow
#endif

/* A line is one position of the outer and the inner axis. Threads share out whole lines, and each
   is summed in order. So the bits are eager's, for any thread count. */

enum { OUTER, ALONG, INNER };
enum { TOGETHER = 4 };              /* lines whose additions overlap, each in a register */
enum { STRIP = 16, WIDEST = 1024 }; /* adjacent lines: the fewest to share out, and the most to sum */
enum { VECTOR_BYTES = 32 };

typedef struct {
    int64_t offset, strides[3];
} Layout;

typedef struct {
    Layout from, to;
    int64_t sizes[3];
} Scan;

/* The start of a line in one tensor, and the ways on from there. */
typedef struct {
    Element *line;
    int64_t along, inner, wrap; /* the last leads from the end of the inner axis to its next start */
} Cursor;

IDX_INLINE Cursor cursor_at(int64_t address, const Layout *layout, const int64_t *sizes, int64_t line) {
    const int64_t *strides = layout->strides;
    int64_t at = layout->offset + (IS_REVERSED ? sizes[ALONG] - 1 : 0) * strides[ALONG];
    at += line / sizes[INNER] * strides[OUTER] + line % sizes[INNER] * strides[INNER];
    return (Cursor){(Element *)address + at, IS_REVERSED ? -strides[ALONG] : strides[ALONG],
                    strides[INNER], strides[OUTER] - sizes[INNER] * strides[INNER]};
}

/* Moves on by `count` lines. `ahead` are left before the inner axis, of `width`, ends. */
IDX_INLINE void advance(Cursor *from, Cursor *to, int64_t *ahead, int64_t width, int64_t count) {
    from->line += count * from->inner, to->line += count * to->inner;
    if ((*ahead -= count) == 0) *ahead = width, from->line += from->wrap, to->line += to->wrap;
}

/* Vectors run across the lines. */
static void sum_adjacent(Cursor from, Cursor to, int64_t length, int64_t count) {
    Sum sums[WIDEST];
    memset(sums, 0, count * sizeof(Sum));
    for (int64_t at = 0; at < length; ++at) {
        const Element *restrict terms = from.line + at * from.along;
        Element *restrict results = to.line + at * to.along;
#pragma omp simd
        for (int64_t n = 0; n < count; ++n) results[n] = narrow(sums[n] += widen(terms[n]));
    }
}

IDX_INLINE void sum_apart(Cursor *from, Cursor *to, int64_t *ahead, int64_t width, int64_t length,
                          int count) {
    Element *terms[TOGETHER], *results[TOGETHER];
    Sum sums[TOGETHER] = {0};
#pragma GCC unroll 4
    for (int n = 0; n < count; ++n) {
        terms[n] = from->line, results[n] = to->line;
        advance(from, to, ahead, width, 1);
    }
    for (int64_t at = 0; at < length; ++at) {
#pragma GCC unroll 4
        for (int n = 0; n < count; ++n) {
            sums[n] += widen_one(terms[n][at * from->along]);
            results[n][at * to->along] = narrow_one(sums[n]);
        }
    }
}

static void run(const idx_call *call, int64_t part, int64_t parts) {
    const Scan *scan = (const Scan *)call->numbers;
    const int64_t length = scan->sizes[ALONG], width = scan->sizes[INNER];
    const int are_adjacent = width * sizeof(Element) >= VECTOR_BYTES &&
                             scan->from.strides[INNER] == 1 && scan->to.strides[INNER] == 1;
    const int64_t lines = scan->sizes[OUTER] * width, unit = are_adjacent ? STRIP : 1;
    const int64_t units = idx_ceil_div(lines, unit), first = unit * idx_share(units, part, parts);
    int64_t left = idx_min(unit * idx_share(units, part + 1, parts), lines) - first;
    int64_t ahead = width - first % width;
    Cursor from = cursor_at(call->pointers[0], &scan->from, scan->sizes, first);
    Cursor to = cursor_at(call->pointers[1], &scan->to, scan->sizes, first);
    while (are_adjacent && left > 0) {
        const int64_t count = idx_min(idx_min(left, ahead), WIDEST);
        sum_adjacent(from, to, length, count);
        advance(&from, &to, &ahead, width, count), left -= count;
    }
    for (; left >= TOGETHER; left -= TOGETHER) sum_apart(&from, &to, &ahead, width, length, TOGETHER);
    for (; left >= 2; left -= 2) sum_apart(&from, &to, &ahead, width, length, 2);
    if (left == 1) sum_apart(&from, &to, &ahead, width, length, 1);
}

static int measure(idx_call *call) {
    const int64_t *sizes = ((const Scan *)call->numbers)->sizes;
    call->work = sizes[OUTER] * sizes[ALONG] * sizes[INNER];
    call->most_tasks = idx_min(sizes[OUTER] * sizes[INNER], call->threads);
    idx_note_output(call, 1, call->work * sizeof(Element));
    return 1;
}

int idx_launch(const int64_t *arguments) {
    static const idx_kernel kernel = {measure, run, 0};
    static const idx_member member = {&kernel, 1, 3, 0};
    return idx_run_members(&member, 1, arguments);
}

