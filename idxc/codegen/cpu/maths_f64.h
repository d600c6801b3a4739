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
