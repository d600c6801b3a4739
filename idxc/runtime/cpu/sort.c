/* `idx.argsort`. Elements become unsigned keys in the same order, and every sort of them is stable,
   so the result depends on neither the method nor the count of threads. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { SORT_F16, SORT_BF16, SORT_F32, SORT_F64, SORT_UI8, SORT_I8, SORT_I16, SORT_I32, SORT_I64 };
enum { SORT_NO_MEMORY = 1, SORT_HAS_TIES = 2 };
enum { MOST_RANKED = 96 };      /* up to here, comparing all pairs in vectors is quickest */
enum { LEAST_SORT_SHARE = 8192 }; /* elements that are worth a thread */
enum { MOST_DIGIT_BITS = 11, MOST_SORT_PARTS = 64 };

typedef struct {
    uint64_t *keys;
    int64_t *places;
} entries;

/* The magnitudes above `infinity` are NaNs. */
#define FLOAT_KEYS(T, infinity)                                                              \
    for (int64_t k = 0; k < count; ++k) {                                                    \
        const T bits = ((const T *)line)[k], sign = (T)1 << (8 * sizeof(T) - 1);             \
        const T size = bits & (sign - 1), key = bits & sign ? sign - size : sign + size;     \
        keys[k] = (uint64_t)(size > infinity ? (T)-1 : key) ^ flip;                          \
    }                                                                                        \
    break
#define INTEGER_KEYS(T)                                                                      \
    for (int64_t k = 0; k < count; ++k)                                                      \
        keys[k] = (uint64_t)(int64_t)((const T *)line)[k] ^ 1ull << 63 ^ flip;               \
    break

static void read_keys(const void *line, int type, int64_t count, uint64_t flip, uint64_t *restrict keys) {
    switch (type) {
    case SORT_F16: FLOAT_KEYS(uint16_t, 0x7c00);
    case SORT_BF16: FLOAT_KEYS(uint16_t, 0x7f80);
    case SORT_F32: FLOAT_KEYS(uint32_t, 0x7f800000);
    case SORT_F64: FLOAT_KEYS(uint64_t, 0x7ff0000000000000);
    case SORT_UI8: INTEGER_KEYS(uint8_t);
    case SORT_I8: INTEGER_KEYS(int8_t);
    case SORT_I16: INTEGER_KEYS(int16_t);
    case SORT_I32: INTEGER_KEYS(int32_t);
    default: INTEGER_KEYS(int64_t);
    }
}

static void rank_entries(entries from, entries to, int64_t count) {
    int64_t ranks[MOST_RANKED] = {0};
    const int64_t padded = (count + 7) / 8 * 8; /* the arrays have that room */
    for (int64_t other = 0; other < count; ++other) {
        const uint64_t key = from.keys[other];
        for (int64_t first = 0; first < padded; first += 8)
#pragma omp simd
            for (int64_t k = first; k < first + 8; ++k)
                ranks[k] += (key < from.keys[k]) | ((key == from.keys[k]) & (other < k));
    }
    for (int64_t k = 0; k < count; ++k) to.keys[ranks[k]] = from.keys[k], to.places[ranks[k]] = from.places[k];
}

typedef struct {
    entries from, to;
    uint64_t lowest;
    int64_t count, *starts; /* for each part and digit */
    int shift, bits, parts;
} radix_pass;

static void count_digits(const radix_pass *pass, int part) {
    int64_t *restrict counts = pass->starts + ((int64_t)part << pass->bits);
    const uint64_t mask = (1u << pass->bits) - 1, *keys = pass->from.keys;
    memset(counts, 0, (mask + 1) * sizeof *counts);
    for (int64_t k = pass->count * part / pass->parts, end = pass->count * (part + 1) / pass->parts; k < end; ++k)
        ++counts[(keys[k] - pass->lowest) >> pass->shift & mask];
}

static void move_by_digit(const radix_pass *given, int part) {
    const radix_pass pass = *given;
    int64_t *restrict next = pass.starts + ((int64_t)part << pass.bits);
    const uint64_t mask = (1u << pass.bits) - 1;
    for (int64_t k = pass.count * part / pass.parts, end = pass.count * (part + 1) / pass.parts; k < end; ++k) {
        const uint64_t key = pass.from.keys[k];
        const int64_t place = next[(key - pass.lowest) >> pass.shift & mask]++;
        pass.to.keys[place] = key, pass.to.places[place] = pass.from.places[k];
    }
}

static void for_each_part(void (*work)(const radix_pass *, int), const radix_pass *pass) {
    if (pass->parts == 1) return work(pass, 0);
#pragma omp parallel for num_threads(pass->parts)
    for (int part = 0; part < pass->parts; ++part) work(pass, part);
}

/* Gives whichever of the two now holds the entries, in order. */
static entries sort_entries(entries from, entries spare, int64_t count, int64_t *starts, int threads) {
    if (count <= MOST_RANKED) return rank_entries(from, spare, count), spare;
    uint64_t lowest = -1, highest = 0;
    for (int64_t k = 0; k < count; ++k) {
        lowest = from.keys[k] < lowest ? from.keys[k] : lowest;
        highest = from.keys[k] > highest ? from.keys[k] : highest;
    }
    if (lowest == highest) return from;
    const int width = 64 - __builtin_clzll(highest - lowest), most = count < 2048 ? 8 : MOST_DIGIT_BITS;
    const int passes = (width + most - 1) / most;
    radix_pass pass = {from, spare, lowest, count, starts, 0, (width + passes - 1) / passes, threads};
    if (count < (int64_t)threads * LEAST_SORT_SHARE) pass.parts = count / LEAST_SORT_SHARE + (count < LEAST_SORT_SHARE);
    for (; pass.shift < width; pass.shift += pass.bits) {
        for_each_part(count_digits, &pass);
        for (int64_t digit = 0, total = 0; digit < 1 << pass.bits; ++digit)
            for (int64_t at = digit; at < pass.parts << pass.bits; at += 1 << pass.bits) {
                const int64_t own = starts[at];
                starts[at] = total, total += own;
            }
        for_each_part(move_by_digit, &pass);
        const entries sorted = pass.to;
        pass.to = pass.from, pass.from = sorted;
    }
    return pass.from;
}

/* A key that at least `kept` are no larger than, and few more. The keys are dealt into `groups`,
   and it is the least key of the group that comes `kept`th. */
static uint64_t cut_off(const uint64_t *keys, int64_t length, int64_t kept, int64_t groups, entries spare,
                        int64_t *starts) {
    uint64_t *restrict least = spare.keys;
    memcpy(least, keys, groups * sizeof *least);
    for (int64_t first = groups; first + groups <= length; first += groups)
        for (int64_t k = 0; k < groups; ++k) least[k] = keys[first + k] < least[k] ? keys[first + k] : least[k];
    const entries upper = {spare.keys + groups, spare.places + groups};
    return sort_entries(spare, upper, groups, starts, 1).keys[kept - 1];
}

typedef struct {
    const char *source;
    int64_t *result, length, kept;
    uint8_t *tied;
    int type, itemsize, is_descending;
} sort_job;

static int sort_lines(const sort_job *job, int64_t first, int64_t end, int threads) {
    const int64_t length = job->length, room = (length + 7) / 8 * 8;
    const int64_t groups = length >= 1024 && job->kept < 16 ? 32 : (job->kept + 3) / 4 * 8;
    const int64_t digits = length > MOST_RANKED ? (int64_t)threads << MOST_DIGIT_BITS : 0;
    int64_t *const memory = malloc((4 * room + digits) * sizeof *memory), *const starts = memory + 4 * room;
    int status = 0;
    if (!memory) return SORT_NO_MEMORY;
    const entries all = {(uint64_t *)memory, memory + room}, spare = {all.keys + 2 * room, all.places + 2 * room};
    for (int64_t line = first; line < end; ++line) {
        read_keys(job->source + line * length * job->itemsize, job->type, length, -(uint64_t)job->is_descending, all.keys);
        int64_t count = length;
        if (length >= 3 * groups) {
            const uint64_t last = cut_off(all.keys, length, job->kept, groups, spare, starts);
            count = 0;
            for (int64_t k = 0; k < length; ++k) all.places[count] = k, count += all.keys[k] <= last;
            for (int64_t k = 0; k < count; ++k) all.keys[k] = all.keys[all.places[k]];
        } else {
            for (int64_t k = 0; k < length; ++k) all.places[k] = k;
        }
        const entries sorted = sort_entries(all, spare, count, starts, threads);
        memcpy(job->result + line * job->kept, sorted.places, job->kept * sizeof *job->result);
        if (!job->tied) continue;
        int is_tied = 0;
        for (int64_t k = 1; k <= job->kept && k < count; ++k) is_tied |= sorted.keys[k] == sorted.keys[k - 1];
        job->tied[line] = is_tied, status |= is_tied * SORT_HAS_TIES;
    }
    free(memory);
    return status;
}

/* The arrays are dense. `tied`, if given, marks each line in which a kept element equals another. */
int idx_argsort(const void *source, int64_t *result, uint8_t *tied, int64_t lines, int64_t length,
                int64_t kept, int type, int is_descending, int threads) {
    static const int ITEMSIZES[] = {2, 2, 4, 8, 1, 1, 2, 4, 8};
    const sort_job job = {source, result, length, kept, tied, type, ITEMSIZES[type], is_descending};
    if (!lines || !kept) return 0;
    if (threads > MOST_SORT_PARTS) threads = MOST_SORT_PARTS;
    int64_t parts = lines * length / (LEAST_SORT_SHARE / 4);
    parts = parts < threads ? parts : threads;
    /* Threads share out the lines, or else each long line. */
    if (parts < 2 || (lines < threads && length > lines * LEAST_SORT_SHARE)) return sort_lines(&job, 0, lines, threads);
    int status = 0;
#pragma omp parallel for num_threads(parts) reduction(| : status)
    for (int64_t part = 0; part < parts; ++part)
        status |= sort_lines(&job, lines * part / parts, lines * (part + 1) / parts, 1);
    return status;
}
