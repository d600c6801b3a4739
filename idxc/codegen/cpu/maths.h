/* The f32 functions are straight-line code: they vectorise, and give the same bits in a vector
   lane as in a scalar. The rarer functions come from the C library. */

#if defined(__FMA__) || defined(__ARM_FEATURE_FMA) || defined(__FP_FAST_FMA)
#define IDX_HAS_FMA
#define idx_fma_f32 __builtin_fmaf
#define idx_fma_f64 __builtin_fma
#else
#define idx_fma_f32(a, b, c) ((a) * (b) + (c))
#define idx_fma_f64(a, b, c) ((a) * (b) + (c))
#endif

#define idx_abs_f32 __builtin_fabsf
#define idx_abs_f64 __builtin_fabs

IDX_INLINE float idx_f16_to_f32(uint16_t half) {
    uint32_t size = half & 0x7fffu;
    uint32_t normal = (size << 13) + (size >= 0x7c00u ? 0x70000000u : 0x38000000u);
    uint32_t tiny = idx_f32_to_bits((float)(int32_t)size * 0x1p-24f);
    return idx_f32_from_bits((size < 0x400u ? tiny : normal) | (uint32_t)(half & 0x8000u) << 16);
}

IDX_INLINE uint16_t idx_f32_to_f16(float value) {
    uint32_t bits = idx_f32_to_bits(value), size = bits & 0x7fffffffu;
    uint32_t normal = (size - 0x38000000u + 0xfffu + ((size >> 13) & 1u)) >> 13;
    /* Beside 0.5 a float's last place is a subnormal half's, so the addition does the rounding. */
    uint32_t tiny = idx_f32_to_bits(idx_f32_from_bits(size) + 0.5f) - 0x3f000000u;
    uint32_t half = size < 0x38800000u ? tiny : normal < 0x7c00u ? normal : 0x7c00u;
    return (uint16_t)((size > 0x7f800000u ? 0x7e00u : half) | ((bits >> 16) & 0x8000u));
}

/* A minimax fit of exp(r) - 1, good to a rounding for |r| < 0.35. Its two halves overlap in time. */
IDX_INLINE float idx_expm1_near_zero(float r) {
    float z = r * r, high = idx_fma_f32(z, 0.0013882377f, idx_fma_f32(r, 0.00836727023f, 0.041667223f));
    return idx_fma_f32(z, idx_fma_f32(z, high, idx_fma_f32(r, 0.166665375f, 0.49999997f)), r);
}

/* exp(x) = 2^n (1 + the result). The low bits of `power` get n + bias. Nothing is clamped, which
   would lengthen the chain: each caller replaces its result where x is too large. */
IDX_INLINE float idx_exp_parts(float x, float bias, uint32_t *power) {
    float shifted = idx_fma_f32(x, 1.44269504f, 0x1.8p23f + bias), n = shifted - (0x1.8p23f + bias);
    *power = idx_f32_to_bits(shifted);
    return idx_expm1_near_zero(idx_fma_f32(n, -0x1.7f7d1cp-20f, idx_fma_f32(n, -0x1.62e4p-1f, x)));
}

/* 2^n (1 + rest), where `power` has n + 254. It is applied in two halves, so that it can overflow
   and underflow. */
IDX_INLINE float idx_exp_of_parts(uint32_t power, float rest) {
    uint32_t half = power >> 1 << 23;
    float scaled = idx_fma_f32(rest, idx_f32_from_bits(half), idx_f32_from_bits(half));
    return scaled * idx_f32_from_bits((power << 23) - half);
}

IDX_INLINE float idx_exp_f32(float x) {
    uint32_t power;
    float rest = idx_exp_parts(x, 254, &power), limit = x > 0.0f ? __builtin_inff() : 0.0f;
    float scaled = idx_exp_of_parts(power, rest);
    return idx_abs_f32(x) > 104.0f ? limit : scaled;
}

IDX_INLINE float idx_exp2_f32(float x) {
    float shifted = x + (0x1.8p23f + 254), n = shifted - (0x1.8p23f + 254);
    float scaled = idx_exp_of_parts(idx_f32_to_bits(shifted), idx_expm1_near_zero((x - n) * 0.693147181f));
    float limit = x > 0.0f ? __builtin_inff() : 0.0f;
    return idx_abs_f32(x) > 151.0f ? limit : scaled;
}

/* Half of it is formed first, since 2^n alone may overflow. */
IDX_INLINE float idx_expm1_f32(float x) {
    uint32_t power;
    float rest = idx_exp_parts(x, 126, &power), scale = idx_f32_from_bits(power << 23);
    float half = idx_fma_f32(rest, scale, scale - 0.5f), whole = half + half;
    whole = idx_abs_f32(x) < 0x1p-24f ? x : whole;
    whole = x > 89.0f ? __builtin_inff() : whole;
    return x < -18.0f ? -1.0f : whole;
}

IDX_INLINE float idx_tanh_f32(float x) {
    uint32_t power;
    float size = idx_abs_f32(x), rest = idx_exp_parts(size + size, 127, &power);
    float scale = idx_f32_from_bits(power << 23), t = idx_fma_f32(rest, scale, scale - 1.0f);
    float ratio = t / (t + 2.0f);
    ratio = size < 0x1p-12f ? size : ratio;
    return __builtin_copysignf(size > 10.0f ? 1.0f : ratio, x);
}

/* exp(|x|) / 2, which overflows only when the hyperbolic functions do. */
IDX_INLINE float idx_half_exp(float x) {
    uint32_t power;
    float size = idx_abs_f32(x), rest = idx_exp_parts(size, 253, &power);
    float half = idx_exp_of_parts(power, rest);
    return size > 104.0f ? __builtin_inff() : half;
}

IDX_INLINE float idx_cosh_f32(float x) {
    float half = idx_half_exp(x);
    return half + 0.25f / half;
}

/* Below 1 the difference would cancel, so Taylor's series takes over. */
IDX_INLINE float idx_sinh_f32(float x) {
    float half = idx_half_exp(x), size = idx_abs_f32(x), z = x * x;
    float p = idx_fma_f32(z, idx_fma_f32(z, 1.0f / 39916800, 1.0f / 362880), 1.0f / 5040);
    p = idx_fma_f32(z, idx_fma_f32(z, p, 1.0f / 120), 1.0f / 6);
    float near = idx_fma_f32(size * z, p, size), far = half - 0.25f / half;
    return __builtin_copysignf(size < 1.0f ? near : far, x);
}

/* The squares cannot overflow in f64. An infinity wins over a NaN. */
IDX_INLINE float idx_hypot_f32(float x, float y) {
    float length = (float)__builtin_sqrt((double)x * x + (double)y * y), far = __builtin_inff();
    return (idx_abs_f32(x) == far) | (idx_abs_f32(y) == far) ? far : length;
}

IDX_INLINE float idx_sigmoid_f32(float x) {
    uint32_t power;
    float rest = idx_exp_parts(-x, 127, &power), scale = idx_f32_from_bits(power << 23);
    float ratio = 1.0f / idx_fma_f32(rest, scale, scale + 1.0f), limit = x > 0.0f ? 1.0f : 0.0f;
    return idx_abs_f32(x) > 87.5f ? limit : ratio;
}

/* log(1 + f) = 2 atanh(s) = f + s * (the result), for a small f and s = f / (f + 2). The rounding
   of s then touches only the lesser term. */
IDX_INLINE float idx_log_tail(float f, float s) {
    float z = s * s;
    float p = idx_fma_f32(z, idx_fma_f32(z, idx_fma_f32(z, 2.0f / 9, 2.0f / 7), 2.0f / 5), 2.0f / 3);
    return idx_fma_f32(z, p, -f);
}

/* log(2^n (1 + f)) */
IDX_INLINE float idx_log_of_parts(float n, float f) {
    float s = f / (f + 2.0f);
    return idx_fma_f32(n, 0.693147181f, idx_fma_f32(s, idx_log_tail(f, s), f));
}

/* Gives f, where x = 2^n (1 + f). */
IDX_INLINE float idx_log_parts(float x, float *n) {
    float lifted = x * 0x1p24f;
    uint32_t bits = idx_f32_to_bits(x < 0x1p-126f ? lifted : x) - 0x3f3504f3u;
    *n = (float)((int32_t)bits >> 23) - (x < 0x1p-126f ? 24.0f : 0.0f);
    return idx_f32_from_bits((bits & 0x7fffffu) + 0x3f3504f3u) - 1.0f;
}

IDX_INLINE float idx_log_with_corners(float x, float finite) {
    float special = x < 0.0f ? __builtin_nanf("") : x;
    special = x == 0.0f ? -__builtin_inff() : special;
    return (x > 0.0f) & (x < __builtin_inff()) ? finite : special;
}

IDX_INLINE float idx_log_f32(float x) {
    float n, f = idx_log_parts(x, &n);
    return idx_log_with_corners(x, idx_log_of_parts(n, f));
}

/* In another base, given the logarithms of e and of 2 in two parts each. Those make it exact at the
   base's powers. */
IDX_INLINE float idx_log_in_base(float x, float e, float e_low, float two, float two_low) {
    float n, f = idx_log_parts(x, &n), s = f / (f + 2.0f);
    float low = idx_fma_f32(s * e, idx_log_tail(f, s), idx_fma_f32(f, e_low, n * two_low));
    return idx_log_with_corners(x, idx_fma_f32(n, two, idx_fma_f32(f, e, low)));
}

IDX_INLINE float idx_log2_f32(float x) { return idx_log_in_base(x, 1.442695f, 1.925963e-08f, 1.0f, 0.0f); }

IDX_INLINE float idx_log10_f32(float x) {
    return idx_log_in_base(x, 0.4342945f, -1.010305e-08f, 0x1.344p-2f, 4.605039e-06f);
}

/* The rounded 1 + x gives only n, and f comes from x itself. 2^-n could be subnormal: 4 times it is not. */
IDX_INLINE float idx_log1p_f32(float x) {
    float u = 1.0f + x;
    uint32_t power = (idx_f32_to_bits(u) - 0x3f3504f3u) & 0xff800000u;
    float scale = idx_f32_from_bits(0x40800000u - power);
    float felt = u != 1.0f ? x : 0.0f; /* or the series would underflow, which is slow */
    float f = idx_fma_f32(0.25f * felt, scale, idx_fma_f32(0.25f, scale, -1.0f));
    float finite = idx_log_of_parts((float)((int32_t)power >> 23), f);
    float special = idx_f32_from_bits(idx_f32_to_bits(u == 0.0f ? -__builtin_inff() : x) | -(uint32_t)(u < 0.0f));
    return (u > 0.0f) & (u != 1.0f) & (u < __builtin_inff()) ? finite : special;
}

IDX_INLINE double idx_fraction(double x) { return x - __builtin_rint(x); }

/* x / 2 pi, less the nearest integer. The constant comes in pieces of 29 bits, so that each product
   is exact, and there are enough of them for the largest float. */
IDX_INLINE double idx_turns(double x) {
    double turns = idx_fraction(x * 0x1.45f306dp-3);
    turns += idx_fraction(x * 0x1.9391054p-32);
    turns += idx_fraction(x * 0x1.4fe13abp-61);
    turns += idx_fraction(x * 0x1.d1f534dp-90);
    turns += idx_fraction(x * 0x1.b81b6c5p-119);
    turns += idx_fraction(x * 0x1.5993c4p-150);
    return idx_fraction(turns);
}

/* The sine of so many turns and `quarters` more quarter turns. Within an eighth of a turn of the
   nearest quarter it is Taylor's series for a sine or a cosine, so it is exact at 0 and at 1. */
IDX_INLINE float idx_sin_of_turns(double turns, float quarters) {
    double nearest = __builtin_rint(4 * turns);
    float x = (float)(idx_fma_f64(nearest, -0.25, turns) * 6.283185307179586), z = x * x;
    uint32_t quadrant = idx_f32_to_bits((float)nearest + (0x1.8p23f + quarters));
    float odd = idx_fma_f32(z, 1.0f / 362880, -1.0f / 5040);
    odd = idx_fma_f32(z, idx_fma_f32(z, odd, 1.0f / 120), -1.0f / 6);
    float even = idx_fma_f32(z, idx_fma_f32(z, -1.0f / 3628800, 1.0f / 40320), -1.0f / 720);
    even = idx_fma_f32(z, idx_fma_f32(z, even, 1.0f / 24), -0.5f);
    float sine = idx_fma_f32(x * z, odd, x), cosine = idx_fma_f32(z, even, 1.0f);
    return idx_f32_from_bits(idx_f32_to_bits(quadrant & 1 ? cosine : sine) ^ quadrant >> 1 << 31);
}

IDX_INLINE float idx_sin_f32(float x) {
    float sine = idx_sin_of_turns(idx_turns(x), 0);
    return x == 0.0f ? x : sine;
}

IDX_INLINE float idx_cos_f32(float x) { return idx_sin_of_turns(idx_turns(x), 1); }

/* Least-squares fits: of erf(x) / x in x^2 below 1, and of log(erfc(x)) in x - 1 from 1 to 4. */
IDX_INLINE float idx_erf_f32(float x) {
    float size = idx_abs_f32(x), z = x * x, t = (size > 4.0f ? 4.0f : size) - 1.0f;
    float near = 7.88249711e-05f;
    near = idx_fma_f32(z, near, -0.000801885499f);
    near = idx_fma_f32(z, near, 0.00518931194f);
    near = idx_fma_f32(z, near, -0.0268543288f);
    near = idx_fma_f32(z, near, 0.112835975f);
    near = idx_fma_f32(z, near, -0.376126269f);
    near = idx_fma_f32(z, near, 0.12837917f); /* the 1 that is left is added last */
    float far = 0.000154331755f;
    far = idx_fma_f32(t, far, -0.00171417514f);
    far = idx_fma_f32(t, far, 0.00975009884f);
    far = idx_fma_f32(t, far, -0.0414249225f);
    far = idx_fma_f32(t, far, -0.843135298f);
    far = idx_fma_f32(t, far, -2.63896555f);
    far = idx_fma_f32(t, far, -1.84960553f);
    near = idx_fma_f32(x, near, x);
    far = __builtin_copysignf(1.0f - idx_exp_f32(far), x);
    return size < 1.0f ? near : far;
}
