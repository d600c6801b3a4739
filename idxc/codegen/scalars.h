/* Scalar helpers for C and HIP. The target defines IDX_INLINE and the fixed-width integers before
   this, and after it the f16 conversions and the maths functions, such as idx_exp_f32. */

IDX_INLINE float idx_f32_from_bits(uint32_t bits) {
    union { uint32_t bits; float value; } word = {bits};
    return word.value;
}

IDX_INLINE uint32_t idx_f32_to_bits(float value) {
    union { float value; uint32_t bits; } word = {value};
    return word.bits;
}

IDX_INLINE float idx_bf16_to_f32(uint16_t bits) { return idx_f32_from_bits((uint32_t)bits << 16); }

/* Rounds to nearest even. The carry would turn some NaNs into numbers, so they go apart. */
IDX_INLINE uint16_t idx_f32_to_bf16(float value) {
    uint32_t bits = idx_f32_to_bits(value);
    uint32_t rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
    return (uint16_t)((value != value ? 0x7fc00000u : rounded) >> 16);
}

/* NaN propagates from either side. */
IDX_INLINE float idx_maximum_f32(float a, float b) { return (a > b) | (a != a) ? a : b; }
IDX_INLINE float idx_minimum_f32(float a, float b) { return (a < b) | (a != a) ? a : b; }
IDX_INLINE double idx_maximum_f64(double a, double b) { return (a > b) | (a != a) ? a : b; }
IDX_INLINE double idx_minimum_f64(double a, double b) { return (a < b) | (a != a) ? a : b; }

/* Floored, and safe from the two divisions that trap: by 0, and of the lowest integer by -1. */
IDX_INLINE int64_t idx_floordiv(int64_t a, int64_t b) {
    if (b > 0) return a >= 0 ? (int64_t)((uint64_t)a / (uint64_t)b) : ~(~a / b);
    if (b >= -1) return b == 0 ? 0 : (int64_t)(0 - (uint64_t)a);
    return a / b - (a % b > 0);
}

IDX_INLINE int64_t idx_rem(int64_t a, int64_t b) {
    return b == 0 ? 0 : (int64_t)((uint64_t)a - (uint64_t)idx_floordiv(a, b) * (uint64_t)b);
}

IDX_INLINE uint32_t idx_mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x7feb352du;
    word = (word ^ word >> 15) * 0x846ca68bu;
    return word ^ word >> 16;
}

/* As dialects/random_bits.py. It multiplies only 32 bits, so that a loop can vectorise. */
IDX_INLINE int32_t idx_random(int64_t key, int64_t position) {
    uint32_t low = (uint32_t)key, second = (uint32_t)((uint64_t)key >> 32) + low * 0x9e3779b1u;
    uint32_t word = idx_mix((uint32_t)position + low);
    return (int32_t)(idx_mix((word ^ (uint32_t)((uint64_t)position >> 32)) + second) >> 1);
}
