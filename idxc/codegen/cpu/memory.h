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
