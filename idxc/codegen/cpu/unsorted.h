/* For kernels that run with no sort. */

enum { IDX_PICKS = 1024 };

/* Of a block of entries, those in one thread's segments. Both are counted from their first. */
typedef struct {
    _Alignas(64) uint32_t cell[IDX_PICKS + 16], entry[IDX_PICKS + 16];
} idx_picks;

#if defined(__AVX2__) && !defined(__AVX512F__)
/* For each byte, the positions of its set bits, four bits to a position. No code fills this in, as
   a library would run that on loading, even on a processor that lacks these instructions. */
#define IDX_BIT(m, b) ((m) >> b & 1u) * b << 4 * __builtin_popcount((m) % (1 << b))
#define IDX_1(m) \
    IDX_BIT(m, 1) | IDX_BIT(m, 2) | IDX_BIT(m, 3) | IDX_BIT(m, 4) | IDX_BIT(m, 5) | IDX_BIT(m, 6) | IDX_BIT(m, 7)
#define IDX_4(m) IDX_1(m), IDX_1(m + 1), IDX_1(m + 2), IDX_1(m + 3)
#define IDX_16(m) IDX_4(m), IDX_4(m + 4), IDX_4(m + 8), IDX_4(m + 12)
#define IDX_64(m) IDX_16(m), IDX_16(m + 16), IDX_16(m + 32), IDX_16(m + 48)
static const uint32_t idx_set_bits[256] = {IDX_64(0), IDX_64(64), IDX_64(128), IDX_64(192)};
#endif

#define IDX_READ_INDEX(type)                                                         \
    for (int k = 0; k < count; ++k) {                                                \
        const int64_t value = ((const type *)call->plan->order)[from + k];           \
        const int64_t segment = value + (value < 0 ? lift : 0);                      \
        bad |= (uint64_t)segment >= (uint64_t)segments;                              \
        picks->cell[k] = (uint32_t)(segment - first), picks->entry[k] = (uint32_t)k; \
    }

/* Returns how many were picked, or -1 for a bad index. No branch depends on who owns an entry. */
static __attribute__((noinline)) int idx_pick(const idx_call *call, int64_t from, int64_t to,
                                              int64_t segments, int64_t first, int64_t owned,
                                              idx_picks *restrict picks) {
    const int count = (int)(to - from), is_wide = call->plan->position_bytes == 8;
    const int64_t lift = call->plan->wraps ? segments : 0;
    int64_t bad = 0;
    if (is_wide) IDX_READ_INDEX(int64_t) else IDX_READ_INDEX(int32_t)
    for (int64_t e = from; bad && e < to; ++e) {
        const int64_t value = is_wide ? ((const int64_t *)call->plan->order)[e]
                                      : ((const int32_t *)call->plan->order)[e];
        if (value < -lift || value >= segments) return idx_fail(call, -1, value, segments), -1;
    }
    if (owned == segments) return count;
    int picked = 0, k = 0;
#ifdef __AVX512F__
    typedef uint32_t words __attribute__((vector_size(64)));
    const words limit = (words){0} + (uint32_t)owned;
    for (; k + 16 <= count; k += 16) {
        words cell = *(const words *)(picks->cell + k), entry = *(const words *)(picks->entry + k);
        unsigned mask;
        __asm__("vpcmpud $1, %3, %0, %%k1\n vpcompressd %0, %0 %{%%k1%}\n"
                "vpcompressd %1, %1 %{%%k1%}\n kmovw %%k1, %2"
                : "+v"(cell), "+v"(entry), "=r"(mask) : "v"(limit) : "k1");
        memcpy(picks->cell + picked, &cell, 64);
        memcpy(picks->entry + picked, &entry, 64);
        picked += __builtin_popcount(mask);
    }
#elif defined(__AVX2__)
    typedef uint32_t words __attribute__((vector_size(32)));
    const words limit = (words){0} + (uint32_t)owned, lanes = {0, 1, 2, 3, 4, 5, 6, 7};
    for (; k + 8 <= count; k += 8) {
        words cell = *(const words *)(picks->cell + k);
        unsigned mask;
        __asm__("vmovmskps %1, %0" : "=r"(mask) : "x"(cell < limit));
        const words chosen = ((words){0} + idx_set_bits[mask]) >> 4 * lanes & 7, entry = chosen + (uint32_t)k;
        __asm__("vpermd %0, %1, %0" : "+x"(cell) : "x"(chosen));
        memcpy(picks->cell + picked, &cell, 32);
        memcpy(picks->entry + picked, &entry, 32);
        picked += __builtin_popcount(mask);
    }
#endif
    for (; k < count; ++k) {
        const uint32_t cell = picks->cell[k];
        picks->cell[picked] = cell, picks->entry[picked] = (uint32_t)k;
        picked += cell < (uint32_t)owned;
    }
    return picked;
}
