// Vectors. Tensors hold `element`s and arithmetic is on `real`s. The few instructions that vector
// extensions cannot name are assembly, since <immintrin.h> would double the time of the build.

// The loops that matter are vectorised by hand. Optimising the rest harder only slows the build.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("O2", "no-tree-vectorize", "no-strict-aliasing", "fp-contract=off")
#endif

#include <fenv.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
#define EACH(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)

typedef int64_t i64;

#if defined(ELEMENT_F64)
typedef double real;
typedef uint64_t real_bits;
#define REAL_BYTES 8
#define X86(name) name "pd"
#define ARM(operand) "%" #operand ".2d"
#else
typedef float real;
typedef uint32_t real_bits;
#define REAL_BYTES 4
#define X86(name) name "ps"
#define ARM(operand) "%" #operand ".4s"
#endif

#if defined(ELEMENT_F16) || defined(ELEMENT_BF16)
#define IS_HALF 1
typedef uint16_t element;
#else
#define IS_HALF 0
typedef real element;
#endif

#if defined(__AVX512BW__) && defined(__AVX512VL__)
#define VECTOR_BYTES 64
#elif defined(__AVX2__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
#if VECTOR_BYTES == 64 || defined(__aarch64__)
#define REGISTERS 32
#else
#define REGISTERS 16
#endif
#define LANES (VECTOR_BYTES / REAL_BYTES)
#define LINE_BYTES 64

typedef real loose_real __attribute__((aligned(1), may_alias));
typedef real vector __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef real_bits bits __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));
typedef element elements
    __attribute__((vector_size(LANES * sizeof(element)), aligned(1), may_alias));

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 parts_of(i64 whole, i64 part) { return (whole + part - 1) / part; }
INLINE i64 round_up(i64 count, i64 unit) { return parts_of(count, unit) * unit; }

#define EACH_2(f, x, at) f(x, at), f(x, at + 1)
#define EACH_4(f, x, at) EACH_2(f, x, at), EACH_2(f, x, at + 2)
#define EACH_8(f, x, at) EACH_4(f, x, at), EACH_4(f, x, at + 4)
#if LANES == 16
#define EACH_LANE(f, x) EACH_8(f, x, 0), EACH_8(f, x, 8)
#elif LANES == 8
#define EACH_LANE(f, x) EACH_8(f, x, 0)
#elif LANES == 4
#define EACH_LANE(f, x) EACH_4(f, x, 0)
#else
#define EACH_LANE(f, x) EACH_2(f, x, 0)
#endif
#define SAME(x, lane) (x)
#define LANE(x, lane) (lane)

INLINE vector splat(real x) { return (vector){EACH_LANE(SAME, x)}; }

INLINE vector multiply_add(vector a, vector b, vector sum) {
#if defined(__FMA__)
    __asm__(X86("vfmadd231") " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(__aarch64__)
    __asm__("fmla " ARM(0) ", " ARM(1) ", " ARM(2) : "+w"(sum) : "w"(a), "w"(b));
#else
    sum += a * b;
#endif
    return sum;
}

// With an instruction for dot products of two bf16s, a tile takes two steps of k in each `real`.
#if defined(ELEMENT_BF16) && defined(__AVX512BF16__) && VECTOR_BYTES == 64
#define K_PER_REAL 2
INLINE vector tile_multiply_add(vector a, vector b, vector sum) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
#define K_PER_REAL 1
#define tile_multiply_add multiply_add
#endif

INLINE bits choose(bits mask, bits yes, bits no) { return (mask & yes) | (~mask & no); }

#if defined(ELEMENT_BF16)
INLINE vector widen(elements x) {
#if VECTOR_BYTES > 16
    bits wide;
    __asm__("vpmovzxwd %1, %0" : "=v"(wide) : "vm"(x));
#else
    bits wide = __builtin_convertvector(x, bits);
#endif
    return (vector)(wide << 16);
}
INLINE elements narrow(vector x) {
    bits rounded = (bits)x + 0x7fff + (((bits)x >> 16) & 1);
    return __builtin_convertvector(choose((bits)(x == x), rounded, (bits)x | 0x400000) >> 16,
                                   elements);
}
#elif defined(ELEMENT_F16) && defined(__F16C__) && VECTOR_BYTES > 16
INLINE vector widen(elements x) {
    vector wide;
    __asm__("vcvtph2ps %1, %0" : "=v"(wide) : "vm"(x));
    return wide;
}
INLINE elements narrow(vector x) {
    elements half;
    __asm__("vcvtps2ph $0, %1, %0" : "=v"(half) : "v"(x));
    return half;
}
#elif defined(ELEMENT_F16)
INLINE vector widen(elements x) {
    bits half = __builtin_convertvector(x, bits), size = half & 0x7fff;
    bits normal = (size << 13) +
                  choose((bits)(size >= 0x7c00), (bits){0} + (224 << 23), (bits){0} + (112 << 23));
    bits tiny = (bits)((vector)(size | 0x3f000000) - 0.5f);
    return (vector)(choose((bits)(size < 0x400), tiny, normal) | (half & 0x8000) << 16);
}
INLINE elements narrow(vector x) {
    bits size = (bits)x & 0x7fffffff;
    bits normal = (size - (112 << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
    bits tiny =
        (bits)((vector)size + 0.5f) - 0x3f000000;  // the addition rounds to a multiple of 2^-24
    bits huge = ((bits)(size > 0x7f800000) & 0x200) | 0x7c00;
    bits half =
        choose((bits)(size >= 0x47800000), huge, choose((bits)(size < 0x38800000), tiny, normal));
    return __builtin_convertvector(half | ((bits)x >> 16 & 0x8000), elements);
}
#else
#define widen(x) (x)
#define narrow(x) (x)
#endif

INLINE vector load(const element *from) { return widen(*(const elements *)from); }
INLINE void store(element *to, vector x) { *(elements *)to = narrow(x); }

// The first `count` lanes. The others load as zero, and their memory is not touched.
#if VECTOR_BYTES == 64
#if IS_HALF
#define MASKED_MOVE "vmovdqu16"
#else
#define MASKED_MOVE X86("vmovu")
#endif
INLINE uint16_t first_lanes(i64 count) { return (uint16_t)((1u << count) - 1); }
INLINE vector load_first(const element *from, i64 count) {
    elements x;
    __asm__(MASKED_MOVE " %1, %0%{%2%}%{z%}"
            : "=v"(x)
            : "m"(*(const elements *)from), "Yk"(first_lanes(count)));
    return widen(x);
}
INLINE void store_first(element *to, vector x, i64 count) {
    __asm__(MASKED_MOVE " %1, %0%{%2%}"
            : "+m"(*(elements *)to)
            : "v"(narrow(x)), "Yk"(first_lanes(count)));
}
#elif VECTOR_BYTES == 32 && !IS_HALF
INLINE bits first_lanes(i64 count) { return (bits)((bits){EACH_LANE(LANE, 0)} < (real_bits)count); }
INLINE vector load_first(const element *from, i64 count) {
    vector x;
    __asm__(X86("vmaskmov") " %1, %2, %0"
            : "=x"(x)
            : "m"(*(const vector *)from), "x"(first_lanes(count)));
    return x;
}
INLINE void store_first(element *to, vector x, i64 count) {
    if (count == LANES) store(to, x);  // a masked store is slow on some processors
    else
        __asm__(X86("vmaskmov") " %1, %2, %0"
                : "+m"(*(vector *)to)
                : "x"(x), "x"(first_lanes(count)));
}
#else
OUTLINE void copy_few(element *to, const element *from, i64 count) {
    EACH(lane, LANES)
        if (lane < count) to[lane] = from[lane];
}
INLINE vector load_first(const element *from, i64 count) {
    if (count == LANES) return load(from);
    element some[LANES] = {0};
    copy_few(some, from, count);
    return load(some);
}
INLINE void store_first(element *to, vector x, i64 count) {
    element all[LANES];
    store(count == LANES ? to : all, x);
    if (count < LANES) copy_few(to, all, count);
}
#endif

#if defined(__clang__) || __GNUC__ >= 12
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (bits){__VA_ARGS__})
#endif
#define UPPER(d, lane) ((lane) & (d) ? LANES + (lane) - (d) : (lane))
#define LOWER(d, lane) ((lane) & (d) ? LANES + (lane) : (lane) + (d))
#define SWAP_BLOCKS(rows, d)                                  \
    EACH(r, LANES)                                            \
        if (!(r & d)) {                                       \
            vector a = rows[r], b = rows[r | d];              \
            rows[r] = SHUFFLE(a, b, EACH_LANE(UPPER, d));     \
            rows[r | d] = SHUFFLE(a, b, EACH_LANE(LOWER, d)); \
        }

// Swaps the off-diagonal quarters of every square of side 2, then 4, and so on.
INLINE void transpose(vector rows[LANES]) {
    SWAP_BLOCKS(rows, 1)
#if LANES > 2
    SWAP_BLOCKS(rows, 2)
#endif
#if LANES > 4
    SWAP_BLOCKS(rows, 4)
#endif
#if LANES > 8
    SWAP_BLOCKS(rows, 8)
#endif
}
