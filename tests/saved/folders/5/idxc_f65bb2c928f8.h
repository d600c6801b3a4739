#include <fenv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define IDX_INLINE static inline __attribute__((always_inline, unused))
#define IDX_RARELY(condition) __builtin_expect(!!(condition), 0)

/* Places in a plan. The runtime builds again with int64_t for more than 2^31 of anything. */
#ifndef IDX_POSITION
#define IDX_POSITION int32_t
#endif
typedef IDX_POSITION idx_position;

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

/* The exponentials and logarithms in f64, by the methods of maths.h, and the f32 functions that
   need f64's precision. */

IDX_INLINE double idx_f64_from_bits(uint64_t bits) {
    union { uint64_t bits; double value; } word = {bits};
    return word.value;
}

IDX_INLINE uint64_t idx_f64_to_bits(double value) {
    union { double value; uint64_t bits; } word = {value};
    return word.bits;
}

/* log(2) in two parts. A product of the first and an exponent is exact. */
#define IDX_LOG2_HIGH 0x1.62e42feep-1
#define IDX_LOG2_LOW 0x1.a39ef35793c76p-33

IDX_INLINE double idx_expm1_near_zero_f64(double r) {
    double p = idx_fma_f64(r, 1.0 / 6227020800, 1.0 / 479001600);
    p = idx_fma_f64(r, p, 1.0 / 39916800);
    p = idx_fma_f64(r, p, 1.0 / 3628800);
    p = idx_fma_f64(r, p, 1.0 / 362880);
    p = idx_fma_f64(r, p, 1.0 / 40320);
    p = idx_fma_f64(r, p, 1.0 / 5040);
    p = idx_fma_f64(r, p, 1.0 / 720);
    p = idx_fma_f64(r, p, 1.0 / 120);
    p = idx_fma_f64(r, p, 1.0 / 24);
    p = idx_fma_f64(r, p, 1.0 / 6);
    p = idx_fma_f64(r, p, 0.5);
    return idx_fma_f64(r * r, p, r);
}

IDX_INLINE double idx_exp_f64(double x) {
    double clamped = idx_abs_f64(x) > 746.0 ? __builtin_copysign(746.0, x) : x;
    double shifted = idx_fma_f64(clamped, 1.4426950408889634, 0x1.8p52), n = shifted - 0x1.8p52;
    double r = idx_fma_f64(n, -IDX_LOG2_LOW, idx_fma_f64(n, -IDX_LOG2_HIGH, clamped));
    uint64_t biased = idx_f64_to_bits(shifted) - 0x4338000000000000u + 2046u, half = biased >> 1;
    double scaled = (1.0 + idx_expm1_near_zero_f64(r)) * idx_f64_from_bits(half << 52);
    return scaled * idx_f64_from_bits((biased - half) << 52);
}

IDX_INLINE double idx_expm1_f64(double x) {
    double near = __builtin_copysign(idx_expm1_near_zero_f64(x), x), far = idx_exp_f64(x) - 1.0;
    return idx_abs_f64(x) < 0.35 ? near : far;
}

IDX_INLINE double idx_tanh_f64(double x) {
    double size = idx_abs_f64(x), t = idx_expm1_f64(2.0 * (size > 20.0 ? 20.0 : size));
    return __builtin_copysign(t / (t + 2.0), x);
}

IDX_INLINE double idx_sigmoid_f64(double x) { return 1.0 / (1.0 + idx_exp_f64(-x)); }

/* In the base in which e and 2 have these logarithms, each in two parts. */
IDX_INLINE double idx_log_in_base_f64(double x, double e, double e_low, double two, double two_low) {
    const uint64_t one = 0x3ff0000000000000u, root_half = 0x3fe6a09e667f3bcdu;
    double lifted = x * 0x1p54;
    uint64_t bits = idx_f64_to_bits(x < 0x1p-1022 ? lifted : x) + (one - root_half);
    /* Few processors convert vectors of 64-bit integers, so the exponent goes into a mantissa. */
    double n = idx_f64_from_bits(bits >> 52 | 0x4330000000000000u) - (0x1p52 + 1023);
    n -= x < 0x1p-1022 ? 54.0 : 0.0;
    double f = idx_f64_from_bits((bits & 0xfffffffffffffu) + root_half) - 1.0;
    double s = f / (f + 2.0), z = s * s;
    double p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, 2.0 / 21, 2.0 / 19), 2.0 / 17), 2.0 / 15);
    p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, p, 2.0 / 13), 2.0 / 11), 2.0 / 9);
    p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, p, 2.0 / 7), 2.0 / 5), 2.0 / 3);
    double low = idx_fma_f64(s * e, idx_fma_f64(z, p, -f), idx_fma_f64(f, e_low, n * two_low));
    double finite = idx_fma_f64(n, two, idx_fma_f64(f, e, low));
    double special = x < 0.0 ? __builtin_nan("") : x;
    special = x == 0.0 ? -__builtin_inf() : special;
    return (x > 0.0) & (x < __builtin_inf()) ? finite : special;
}

IDX_INLINE double idx_log_f64(double x) { return idx_log_in_base_f64(x, 1, 0, IDX_LOG2_HIGH, IDX_LOG2_LOW); }

IDX_INLINE double idx_log2_f64(double x) {
    return idx_log_in_base_f64(x, 1.4426950408889634, 2.0355273740931033e-17, 1, 0);
}

IDX_INLINE double idx_log10_f64(double x) {
    return idx_log_in_base_f64(x, 0.4342944819032518, 1.098319650216765e-17, 0x1.34413508p-2, 1.1451100898021838e-10);
}

/* The second term is what the rounding of 1 + x lost. */
IDX_INLINE double idx_log1p_f64(double x) {
    double u = 1.0 + x, corrected = idx_log_f64(u) + (x - (u - 1.0)) / (u == 0.0 ? 1.0 : u);
    return (u == 1.0) | (x == __builtin_inf()) ? x : corrected;
}

/* The corners are those of C's powf. */
IDX_INLINE float idx_pow_f32(float x, float y) {
    float base = idx_abs_f32(x), size = (float)idx_exp_f64(y * idx_log_f64(base));
    size = (base == 1.0f) | (y == 0.0f) ? 1.0f : size;
    float of_whole = __builtin_rintf(0.5f * y) != 0.5f * y ? __builtin_copysignf(size, x) : size;
    float of_fraction = (x < 0.0f) & (x > -__builtin_inff()) ? __builtin_nanf("") : size;
    return __builtin_rintf(y) == y ? of_whole : of_fraction;
}

/* A Pade approximant, within an eighth of a turn of the nearest quarter. */
IDX_INLINE float idx_tan_f32(float x) {
    double turns = idx_turns(x), nearest = __builtin_rint(4 * turns);
    double r = idx_fma_f64(nearest, -0.25, turns) * 6.283185307179586, z = r * r;
    double odd = r * idx_fma_f64(z, idx_fma_f64(z, 21, -1260), 10395);
    double even = idx_fma_f64(z, idx_fma_f64(z, 210 - z, -4725), 10395);
    double above = idx_abs_f64(nearest) == 1.0 ? -even : odd, below = idx_abs_f64(nearest) == 1.0 ? odd : even;
    float tangent = (float)(above / below);
    return x == 0.0f ? x : tangent;
}

/* Taylor's series for the angle to the nearest axis or diagonal. The corners are those of C's. */
IDX_INLINE float idx_atan2_f32(float y, float x) {
    const double pi = 3.141592653589793, along = idx_abs_f32(x), across = idx_abs_f32(y);
    double small = along < across ? along : across, large = along < across ? across : along;
    large = large > 0x1p900 ? 0x1p900 : large + 0x1p-900, small = small > 0x1p900 ? 0x1p900 : small;
    double diagonal = small > 0.41421356 * large ? 1.0 : 0.0;
    double t = (small - diagonal * large) / (large + diagonal * small), z = t * t;
    double p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, -1.0 / 19, 1.0 / 17), -1.0 / 15), 1.0 / 13);
    p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, p, -1.0 / 11), 1.0 / 9), -1.0 / 7);
    p = idx_fma_f64(z, idx_fma_f64(z, idx_fma_f64(z, p, 1.0 / 5), -1.0 / 3), 1.0);
    double angle = idx_fma_f64(t, p, diagonal * (pi / 4)), steep = pi / 2 - angle;
    angle = along < across ? steep : angle;
    double left = pi - angle;
    return __builtin_copysignf((float)(__builtin_copysign(1.0, x) < 0.0 ? left : angle), y);
}

/* For a constant power below 64 in size, which leaves only a few products. */
IDX_INLINE float idx_whole_pow_f32(float x, int power) {
    double product = 1.0, square = x;
#pragma GCC unroll 6
    for (int bit = 0; bit < 6; ++bit, square *= square)
        if (__builtin_abs(power) >> bit & 1) product *= square;
    return (float)(power < 0 ? 1.0 / product : product);
}

/* A least-squares fit of (x + 3) exp(x^2) erfc(x) in t, up to where a float underflows. */
IDX_INLINE float idx_erfc_f32(float x) {
    double size = idx_abs_f32(x) > 10.5f ? 10.5f : idx_abs_f32(x);
    double scale = 1.0 / (size + 3.0), t = (size - 3.0) * scale;
    double p = -0.000326256372139;
    p = idx_fma_f64(t, p, -0.000483571543);
    p = idx_fma_f64(t, p, 0.00308213727671);
    p = idx_fma_f64(t, p, -0.00122546353827);
    p = idx_fma_f64(t, p, -0.0268405701241);
    p = idx_fma_f64(t, p, 0.119528719163);
    p = idx_fma_f64(t, p, -0.310465899147);
    p = idx_fma_f64(t, p, 0.590228330799);
    p = idx_fma_f64(t, p, -0.883394491141);
    p = idx_fma_f64(t, p, 1.07400690738);
    double tail = p * scale * idx_exp_f64(-size * size), rest = 2.0 - tail;
    return (float)(x < 0.0f ? rest : tail);
}

#ifdef IDX_HAS_FMA
/* Long division, 48 bits of the quotient at a time. Each remainder is exact, though a digit may be
   one too large or too small. */
IDX_INLINE float idx_fmod_f32(float x, float y) {
    const double size = idx_abs_f32(x), unit = idx_abs_f32(y), inverse = 1.0 / unit;
    double rest = size, scale = 0x1p240;
#pragma GCC unroll 5
    for (int step = 0; step < 5; ++step, scale *= 0x1p-48)
        rest = idx_fma_f64(-__builtin_rint(rest * (inverse / scale)), unit * scale, rest);
    rest = idx_fma_f64(-__builtin_rint(rest * inverse), unit, rest);
    double lifted = rest + unit;
    return __builtin_copysignf((float)(size < unit ? size : rest < 0.0 ? lifted : rest), x);
}
#else
#define idx_fmod_f32 __builtin_fmodf
#endif

/* Hints to the memory system. None of them changes a result. */

/* The address is worked out as an integer, since an unchecked index may put it anywhere. */
#define idx_prefetch(base, offset, bytes)                                                 \
    _Pragma("GCC unroll 8") for (int line = 0; line < (bytes); line += 64)                \
        __builtin_prefetch((const void *)((uintptr_t)(base) + (offset) * sizeof *(base) + line))

#if defined(__AVX512F__)
typedef float idx_register __attribute__((vector_size(64)));
#elif defined(__AVX__)
typedef float idx_register __attribute__((vector_size(32)));
#else
typedef float idx_register __attribute__((vector_size(16)));
#endif

#ifndef IDX_SPARE_REGISTERS
#if defined(__AVX512F__) || defined(__aarch64__)
#define IDX_SPARE_REGISTERS 24
#else
#define IDX_SPARE_REGISTERS 12
#endif
#endif

/* Compilers leave an array of sums in memory from one entry to the next. Copied to vector variables
   after each entry, and back before the next, it stays in registers and the copies vanish. They do
   only if no vector is wider than the `bytes` that the innermost loop adds at a time. */
#define IDX_HELD(bytes) \
    float __attribute__((vector_size(bytes < sizeof(idx_register) ? bytes : sizeof(idx_register))))
#define IDX_EACH_HELD(held, sums, sharers) _Pragma("GCC unroll 24") \
    for (int vector = 0; vector < idx_min(sizeof sums / sizeof *held, IDX_SPARE_REGISTERS / (sharers)); ++vector)
#define idx_hold(held, sums, sharers) IDX_EACH_HELD(held, sums, sharers) held[vector] = ((typeof(*held) *)sums)[vector]
#define idx_release(held, sums, sharers) IDX_EACH_HELD(held, sums, sharers) ((typeof(*held) *)sums)[vector] = held[vector]

#ifndef IDX_CACHE_SHARE
#define IDX_CACHE_SHARE (4 << 20) /* bytes, for each thread */
#endif

/* Output this large has pushed its own start out of the caches before anyone reads it. The size
   that the system reports is no guide: it counts cache that other cores and machines are using. */
IDX_INLINE int idx_outgrows_cache(int64_t bytes, int64_t threads) {
    return bytes >= (threads > 2 ? threads : 2) * IDX_CACHE_SHARE;
}

/* A large output is usually fresh from the system, and faulting it in 4 KiB at a time costs more
   than filling it. */
IDX_INLINE void idx_ask_for_huge_pages(int64_t address, int64_t bytes) {
#ifdef MADV_HUGEPAGE
    const int64_t page = 2 << 20, start = (address + page - 1) & -page, end = (address + bytes) & -page;
    if (bytes >= 2 * page) madvise((void *)start, end - start, MADV_HUGEPAGE);
#endif
}

/* In assembly, because including immintrin.h would double the time of every build. */
IDX_INLINE void idx_stream_lines(char *to, const char *from, size_t bytes) {
#if defined(__AVX__) && !defined(__SANITIZE_ADDRESS__)
    for (size_t done = 0; done < bytes; done += sizeof(idx_register)) {
        idx_register vector;
        memcpy(&vector, from + done, sizeof vector);
        __asm__("vmovntps %1, %0" : "=m"(*(idx_register *)(to + done)) : "v"(vector));
    }
#else
    memcpy(to, from, bytes);
#endif
}

static __attribute__((noinline, unused)) void idx_stream_ragged(char *to, const char *from,
                                                                size_t bytes) {
    /* A short run shares most of its lines with its neighbours, and is best left to the cache. */
    const size_t head = bytes < 1024 ? bytes : -(uintptr_t)to % 64, lines = (bytes - head) / 64 * 64;
    memcpy(to, from, head);
    idx_stream_lines(to + head, from + head, lines);
    memcpy(to + head + lines, from + head + lines, bytes - head - lines);
}

/* Copies to memory, past the caches. */
IDX_INLINE void idx_stream(void *to, const void *from, size_t bytes) {
    if (((uintptr_t)to | bytes) % 64) idx_stream_ragged(to, from, bytes);
    else idx_stream_lines(to, from, bytes);
}

IDX_INLINE void idx_end_streaming(void) {
#ifdef __AVX__
    __asm__ volatile("sfence" ::: "memory");
#endif
}

/* Sharing a launch among threads. Sums are cut at fixed places, so how the work is shared has no
   effect on any result. */

enum { IDX_DONE, IDX_BAD_INDEX, IDX_OTHER_LAYOUT, IDX_NO_MEMORY };
enum { IDX_TASKS_PER_THREAD = 8 };
#ifndef IDX_MIN_TASK_WORK
#define IDX_MIN_TASK_WORK 16384
#endif

/* `order` and `offsets` are addresses, and a copy of the index lies just before the order. With no
   offsets nothing is sorted, and `order` is the index itself. */
typedef struct {
    int64_t order, offsets, longest, position_bytes;
    int32_t wraps; /* the index may hold negative values */
    /* Each place in the order has `pitch` words: its entry, and then that entry's payload. */
    uint8_t pitch, carried; /* the second has a bit for each column that is there */
} idx_plan;

/* Which word of a place holds a column, or 0 if it must be read from its tensor. */
IDX_INLINE int idx_word_of(const idx_plan *plan, int column) {
    return plan->carried >> column & 1 ? __builtin_popcount(plan->carried & ((2 << column) - 1)) : 0;
}

typedef struct {
    int64_t failed, member, origin, value, bound;
} idx_error;

typedef struct idx_call idx_call;

typedef struct {
    /* Sets the work, and the bytes of output and of partial sums. Returns 0 if the layout is not
       the one compiled for. */
    int (*measure)(idx_call *call);
    void (*run)(const idx_call *call, int64_t part, int64_t parts);
    /* Combines the chunks of long sums, once every part has run. */
    void (*finish)(const idx_call *call, int64_t part, int64_t parts);
} idx_kernel;

typedef struct {
    const idx_kernel *kernel;
    int first_pointer, first_number, first_plan;
} idx_member;

struct idx_call {
    const idx_kernel *kernel;
    const int64_t *pointers, *numbers;
    const idx_plan *plan;
    int64_t member, work, output_bytes, partial_bytes, most_tasks, first_task, tasks;
    int threads, streams;
    char *partials;
    idx_error *error;
};

static _Thread_local idx_error idx_last;

const idx_error *idx_last_error(void) { return &idx_last; }

static __attribute__((cold, noinline, unused)) void idx_fail(const idx_call *call, int64_t origin,
                                                             int64_t value, int64_t bound) {
#pragma omp critical(idx_failure)
    if (!call->error->failed) *call->error = (idx_error){IDX_BAD_INDEX, call->member, origin, value, bound};
}

static __attribute__((unused)) void idx_free(const void *variable) { free(*(void *const *)variable); }

#define IDX_FREED_ON_RETURN __attribute__((cleanup(idx_free)))

static __attribute__((unused)) void *idx_scratch(const idx_call *call, int64_t count, size_t size) {
    void *memory = aligned_alloc(64, (count * size / 64 + 1) * 64);
    if (!memory) {
#pragma omp critical(idx_failure)
        call->error->failed = IDX_NO_MEMORY;
    }
    return memory;
}

IDX_INLINE void idx_note_output(idx_call *call, int buffer, int64_t bytes) {
    call->output_bytes += bytes;
    idx_ask_for_huge_pages(call->pointers[buffer], bytes);
}

IDX_INLINE int64_t idx_min(int64_t a, int64_t b) { return a < b ? a : b; }

IDX_INLINE int64_t idx_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

/* Where one of `parts` near-equal shares of `total` starts. */
IDX_INLINE int64_t idx_share(int64_t total, int64_t part, int64_t parts) {
    return total / parts * part + idx_min(part, total % parts);
}

/* The last segment s with offsets[s] + weight * s <= place, or else 0. */
IDX_INLINE int64_t idx_find_segment(const idx_position *offsets, int64_t segments, int64_t weight,
                                    int64_t place) {
    int64_t low = 0, high = segments;
    while (high - low > 1) {
        int64_t middle = low + (high - low) / 2;
        if (offsets[middle] + weight * middle <= place) low = middle; else high = middle;
    }
    return low;
}

/* Where the chunk that starts at `place` keeps its result. In each stretch of `chunk` places, at
   most one long segment goes on and at most one begins. */
IDX_INLINE int64_t idx_slot(int64_t place, int64_t begin, int64_t chunk) {
    return place / chunk * 2 + (place == begin);
}

/* Chunks are merged by compensated summation, so a sum's error does not grow with their count. What
   was lost is NaN once the total is not finite, and then counts for nothing. */
#define IDX_MERGING(T, name)                                        \
    IDX_INLINE T idx_merge_##name(T total, T chunk, T *lost) {      \
        const T sum = total + chunk, taken = sum - total;           \
        *lost += (total - (sum - taken)) + (chunk - taken);         \
        return sum;                                                 \
    }                                                               \
    IDX_INLINE T idx_settle_##name(T total, T lost) { return lost == lost ? total + lost : total; }
IDX_MERGING(float, f32)
IDX_MERGING(double, f64)

static void idx_run_task(const idx_call *call, int64_t task, int finishing) {
    while (task >= call->first_task + call->tasks) ++call;
    if (!finishing) call->kernel->run(call, task - call->first_task, call->tasks);
    else if (call->partial_bytes) call->kernel->finish(call, task - call->first_task, call->tasks);
    if (call->streams) idx_end_streaming();
}

/* Each thread takes the caller's floating-point mode, which may flush subnormals. */
static void idx_share_tasks(const idx_call *calls, int64_t tasks, int finishing) {
    fenv_t callers;
    fegetenv(&callers);
#pragma omp parallel num_threads(calls->threads)
    {
        fenv_t own;
        fegetenv(&own), fesetenv(&callers);
#pragma omp for schedule(dynamic, 1) nowait
        for (int64_t task = 0; task < tasks; ++task) idx_run_task(calls, task, finishing);
        fesetenv(&own);
    }
}

static __attribute__((noinline)) int idx_run_members(const idx_member *members, int count,
                                                     const int64_t *arguments) {
    const int threads = (int)arguments[0];
    idx_error error = {0};
    idx_call calls[count];
    int64_t work = 0, tasks = 0, output_bytes = 0, partial_bytes = 0;
    for (int m = 0; m < count; ++m) {
        calls[m] = (idx_call){.kernel = members[m].kernel, .member = m, .error = &error,
                              .threads = threads, .most_tasks = INT64_MAX,
                              .pointers = arguments + members[m].first_pointer,
                              .numbers = arguments + members[m].first_number,
                              .plan = (const idx_plan *)(arguments + members[m].first_plan)};
        if (!calls[m].kernel->measure(&calls[m])) return IDX_OTHER_LAYOUT;
        work += calls[m].work;
        output_bytes += calls[m].output_bytes;
        partial_bytes += idx_ceil_div(calls[m].partial_bytes, 64) * 64;
    }
    char *const partials = partial_bytes ? aligned_alloc(64, partial_bytes) : 0;
    if (partial_bytes && !partials) return IDX_NO_MEMORY;
    const int is_parallel = threads > 1 && work > 2 * IDX_MIN_TASK_WORK;
    int64_t task_work = is_parallel ? idx_ceil_div(work, threads * IDX_TASKS_PER_THREAD) : work + 1;
    if (task_work < IDX_MIN_TASK_WORK) task_work = IDX_MIN_TASK_WORK;
    for (int64_t m = 0, used = 0; m < count; ++m) {
        calls[m].first_task = tasks;
        tasks += calls[m].tasks = idx_min(idx_ceil_div(calls[m].work, task_work), calls[m].most_tasks);
        calls[m].streams = idx_outgrows_cache(output_bytes, threads);
        calls[m].partials = partials ? partials + used : 0;
        used += idx_ceil_div(calls[m].partial_bytes, 64) * 64;
    }
    for (int finishing = 0; finishing <= (partials != 0) && !error.failed; ++finishing) {
        if (is_parallel) idx_share_tasks(calls, tasks, finishing);
        else for (int64_t task = 0; task < tasks; ++task) idx_run_task(calls, task, finishing);
    }
    free(partials);
    if (!error.failed) return IDX_DONE;
    idx_last = error;
    return (int)error.failed;
}

_Static_assert(sizeof(idx_plan) == 8 * 5, "as the host passes it");
