// Subnormals. Intel's processors take about 150 cycles to multiply one, and a Gaussian basis has
// some in every row. So an operand that has them is lifted by a power of two as it is packed, which
// is exact, and the result is lowered again. If that overflows, the product is done without.

#ifndef SUBNORMALS_ARE_SLOW
#ifdef __x86_64__
#define SUBNORMALS_ARE_SLOW __builtin_cpu_is("intel")
#else
#define SUBNORMALS_ARE_SLOW 0
#endif
#endif

#if REAL_BYTES == 4
#define SMALLEST_NORMAL 0x1p-126f
#define LIFT 0x1p48f  // enough for the products to be normal too
#else
#define SMALLEST_NORMAL 0x1p-1022
#define LIFT 0x1p104
#endif
#define MOST_SAMPLES 64
#define WORK_PER_SAMPLE 32768  // in multiply-adds of whole vectors

INLINE bits is_tiny(vector x) { return (bits)((x < SMALLEST_NORMAL) & (x > -SMALLEST_NORMAL)); }

// Looks at short runs, in places that only the layout decides.
OUTLINE bool has_subnormals(const Problem *problem, int tensor, i64 samples) {
    const int roles[3] = {BATCH, ROW_ROLE[tensor], COLUMN_ROLE[tensor]};
    bits found = {0};
    for (uint32_t random = 1; samples > 0; samples--) {
        i64 start = 0, run = 1;
        for (int i = 0; i < 3; i++) {
            const Role *role = &problem->roles[roles[i]];
            for (const Axis *axis = role->axes; axis < role->axes + role->rank; axis++) {
                i64 span = 1;
                if (axis->stride[tensor] == 1 && run == 1) run = span = least(LANES, axis->size);
                random = random * 1664525 + 1013904223;
                start += (i64)(random * 0x1p-32 * (axis->size - span + 1)) * axis->stride[tensor];
            }
        }
        const vector x = load_first(problem->data[tensor] + start, run);
        found |= is_tiny(x) & (bits)(x != 0);
    }
    real_bits any = 0;
    EACH(lane, LANES) any |= found[lane];
    return any;
}

// A subnormal's digits go under a normal exponent, whose leading 1 is then taken away.
OUTLINE void lift(real *block, i64 row_stride, i64 rows, i64 columns) {
    const bits exponent = (bits)splat(SMALLEST_NORMAL * LIFT), sign = (bits)splat(-0.0f);
    for (i64 r = 0; r < rows; r++, block += row_stride) {
        for (i64 c = 0; c < columns; c += LANES) {
            const bits x = *(bits *)(block + c), tiny = is_tiny((vector)x);
            const vector small = (vector)((x & tiny) | exponent) - (vector)((x & sign) | exponent);
            *(bits *)(block + c) = choose(tiny, (bits)small, (bits)((vector)(x & ~tiny) * LIFT));
        }
    }
}

OUTLINE void lower(const Problem *problem, real *block, i64 row_stride, i64 rows, i64 columns) {
    const real factor = (problem->lifts[A] ? 1 / LIFT : 1) * (problem->lifts[B] ? 1 / LIFT : 1);
    for (i64 r = 0; factor != 1 && r < rows; r++, block += row_stride)
        for (i64 c = 0; c < columns; c += LANES) *(vector *)(block + c) *= factor;
}
