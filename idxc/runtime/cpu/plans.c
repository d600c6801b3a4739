/* Plans on the CPU: a stable, parallel counting sort, and the test that an index is unchanged. */

#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifndef IDX_POSITION
#define IDX_POSITION int32_t
#endif
typedef IDX_POSITION position;

enum { DONE, BAD_INDEX, NO_MEMORY, WIDE_PAYLOAD };
enum { U8, I8, I16, I32, I64 };
enum { PADDING = 64, BLOCK = 2048, SAMPLES = 64, MIN_SHARE = 8192, AHEAD = 16, MAX_COLUMNS = 4 };

/* Runs the statement with `values` pointing at the index in its own type. */
#define WITH_INDEX(address, type, ...)                                                  \
    switch (type) {                                                                     \
    case U8: { const uint8_t *values = (const uint8_t *)(address); __VA_ARGS__ } break; \
    case I8: { const int8_t *values = (const int8_t *)(address); __VA_ARGS__ } break;   \
    case I16: { const int16_t *values = (const int16_t *)(address); __VA_ARGS__ } break; \
    case I32: { const int32_t *values = (const int32_t *)(address); __VA_ARGS__ } break; \
    default: { const int64_t *values = (const int64_t *)(address); __VA_ARGS__ }        \
    }

/* `memory` holds a copy of each column of payload, a copy of the index, the order with its padding,
   and the offsets. Each place in the order has a word for its entry, and one for each column. */
typedef struct {
    int64_t index, type, entries, segments, wrap, memory, columns;
    struct { int64_t address, type; } payload[MAX_COLUMNS];
    int64_t status, longest, lowest; /* results; with a bad index, `lowest` is that index */
} request;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static int64_t share(int64_t total, int64_t part, int64_t parts) {
    return total / parts * part + smaller(part, total % parts);
}

static int64_t read_index(int64_t address, int64_t type, int64_t at) {
    WITH_INDEX(address, type, return values[at];)
}

/* Tells most indices apart at a glance. It proves nothing. */
int64_t idx_fingerprint(int64_t index, int64_t type, int64_t entries) {
    uint64_t hash = 0;
    const int64_t count = smaller(entries, SAMPLES);
    for (int64_t k = 0; k < count; ++k) {
        int64_t at = count == entries ? k : (entries - 1) * k / (SAMPLES - 1);
        hash = (hash ^ hash >> 29 ^ (uint64_t)read_index(index, type, at)) * 0x9e3779b97f4a7c15u;
    }
    return (int64_t)hash;
}

static int differs(int64_t index, int64_t type, const position *keys, int64_t from, int64_t to) {
    int64_t difference = 0;
    WITH_INDEX(index, type, for (int64_t e = from; e < to; ++e) difference |= values[e] ^ keys[e];)
    return difference != 0;
}

int idx_is_unchanged(int64_t index, int64_t type, int64_t entries, const position *keys,
                     int threads) {
    if (threads == 1 || entries < 4 * MIN_SHARE) return !differs(index, type, keys, 0, entries);
    int changed = 0;
#pragma omp parallel for num_threads(threads) reduction(| : changed)
    for (int part = 0; part < threads; ++part)
        changed |= differs(index, type, keys, share(entries, part, threads),
                           share(entries, part + 1, threads));
    return !changed;
}

/* One share of the entries, and of the segments. */
typedef struct {
    position *counts; /* of this share's entries in each segment; later, where the next one goes */
    int64_t lowest, bad_at, total, longest;
    int64_t lost; /* the bits of payload that a word could not hold */
} tally;

typedef struct {
    request *job;
    position *copies, *keys, *order, *offsets;
    tally *tallies;
    int64_t counters, rangers; /* how many shares the entries, and the segments, are cut into */
} sorting;

static void count_entries(const sorting *sort, int64_t part) {
    const request *job = sort->job;
    const int64_t segments = job->segments, floor = job->wrap ? -segments : 0;
    const int64_t last = share(job->entries, part + 1, sort->counters);
    tally *own = &sort->tallies[part];
    position *restrict keys = sort->keys, *restrict counts = own->counts;
    memset(counts, 0, segments * sizeof *counts);
    for (int64_t from = share(job->entries, part, sort->counters); from < last; from += BLOCK) {
        const int64_t to = smaller(from + BLOCK, last);
        int64_t low = 0, high = -1;
        WITH_INDEX(job->index, job->type, for (int64_t e = from; e < to; ++e) {
            const int64_t value = values[e];
            keys[e] = (position)value;
            low = value < low ? value : low;
            high = value > high ? value : high;
        })
        if (low < floor || high >= segments) {
            own->bad_at = from;
            own->lowest = high >= segments ? high : low;
            return;
        }
        own->lowest = smaller(own->lowest, low);
        if (low < 0)
            for (int64_t e = from; e < to; ++e) ++counts[keys[e] + (keys[e] < 0 ? segments : 0)];
        else
            for (int64_t e = from; e < to; ++e) ++counts[keys[e]];
    }
}

static void total_segments(const sorting *sort, int64_t part) {
    const int64_t from = share(sort->job->segments, part, sort->rangers);
    const int64_t to = share(sort->job->segments, part + 1, sort->rangers);
    position total = 0;
    for (int64_t c = 0; c < sort->counters; ++c)
        for (int64_t s = from; s < to; ++s) total += sort->tallies[c].counts[s];
    sort->tallies[part].total = total;
}

static void place_segments(const sorting *sort, int64_t part) {
    const int64_t last = share(sort->job->segments, part + 1, sort->rangers);
    position next = 0, longest = 0, cursors[BLOCK];
    for (int64_t earlier = 0; earlier < part; ++earlier) next += sort->tallies[earlier].total;
    for (int64_t from = share(sort->job->segments, part, sort->rangers); from < last; from += BLOCK) {
        const int64_t count = smaller(BLOCK, last - from);
        memcpy(cursors, sort->tallies[0].counts + from, count * sizeof *cursors);
        for (int64_t c = 1; c < sort->counters; ++c)
            for (int64_t s = 0; s < count; ++s) cursors[s] += sort->tallies[c].counts[from + s];
        for (int64_t s = 0; s < count; ++s) longest = cursors[s] > longest ? cursors[s] : longest;
        position *restrict offsets = sort->offsets + from;
        for (int64_t s = 0; s < count; ++s) offsets[s] = next, next += cursors[s];
        memcpy(cursors, offsets, count * sizeof *cursors);
        for (int64_t c = 0; c < sort->counters; ++c) {
            position *restrict counts = sort->tallies[c].counts + from;
            for (int64_t s = 0; s < count; ++s) {
                const position own = counts[s];
                counts[s] = cursors[s];
                cursors[s] += own;
            }
        }
    }
    sort->tallies[part].longest = longest;
}

static void copy_payload(const sorting *sort, tally *own, int64_t from, int64_t to) {
    const request *job = sort->job;
    for (int64_t c = 0; c < job->columns; ++c) {
        position *restrict copy = sort->copies + c * job->entries;
        int64_t lost = 0;
        WITH_INDEX(job->payload[c].address, job->payload[c].type, for (int64_t e = from; e < to; ++e) {
            copy[e] = (position)values[e];
            lost |= values[e] ^ copy[e];
        })
        own->lost |= lost;
    }
}

/* Inlined for each count of columns. */
static inline __attribute__((always_inline)) void place_block(const sorting *sort, const tally *own,
                                                              int64_t e, int64_t to, int columns) {
    const int64_t entries = sort->job->entries, segments = sort->job->segments;
    const position *restrict keys = sort->keys, *restrict copies = sort->copies;
    position *restrict cursors = own->counts, *restrict order = sort->order;
#define PLACE(segment)                                                             \
    do {                                                                           \
        position *record = order + (int64_t)cursors[segment]++ * (1 + columns);    \
        record[0] = (position)e;                                                   \
        for (int c = 0; c < columns; ++c) record[1 + c] = copies[c * entries + e]; \
    } while (0)
    if (own->lowest >= 0) {
        if (entries > 16 * MIN_SHARE) /* beyond the near caches, each write is a miss */
            for (; e + 2 * AHEAD < to; ++e) {
                __builtin_prefetch(cursors + keys[e + 2 * AHEAD], 1);
                __builtin_prefetch(order + (int64_t)cursors[keys[e + AHEAD]] * (1 + columns) + columns, 1);
                PLACE(keys[e]);
            }
        for (; e < to; ++e) PLACE(keys[e]);
    }
    for (; e < to; ++e) PLACE(keys[e] + (keys[e] < 0 ? segments : 0));
}

static void place_entries(const sorting *sort, int64_t part) {
    const int64_t entries = sort->job->entries, last = share(entries, part + 1, sort->counters);
    tally *own = &sort->tallies[part];
    for (int64_t from = share(entries, part, sort->counters); from < last; from += 4 * BLOCK) {
        const int64_t to = smaller(from + 4 * BLOCK, last);
        copy_payload(sort, own, from, to);
        switch (sort->job->columns) {
        case 0: place_block(sort, own, from, to, 0); break;
        case 1: place_block(sort, own, from, to, 1); break;
        case 2: place_block(sort, own, from, to, 2); break;
        default: place_block(sort, own, from, to, (int)sort->job->columns);
        }
    }
}

/* Scattered writes to a large plan would miss the TLB each time, and fault in 4 KiB at a time. */
static void ask_for_huge_pages(const void *from, const void *to) {
#ifdef MADV_HUGEPAGE
    const intptr_t page = 2 << 20, start = ((intptr_t)from + page - 1) & -page, end = (intptr_t)to & -page;
    if (end > start + page) madvise((void *)start, end - start, MADV_HUGEPAGE);
#endif
}

static void each_part(void (*step)(const sorting *, int64_t), const sorting *sort, int64_t parts,
                      int threads) {
    if (parts == 1) {
        step(sort, 0);
        return;
    }
#pragma omp parallel for num_threads(threads) schedule(static, 1)
    for (int64_t part = 0; part < parts; ++part) step(sort, part);
}

static void sort_one(request *job, int threads) {
    const int64_t entries = job->entries, segments = job->segments;
    const int64_t words = 1 + job->columns;
    position *copies = (position *)job->memory, *keys = copies + job->columns * entries;
    /* Each share counts every segment, so there are only as many as keeps that near the entries. */
    int64_t counters = smaller(smaller(threads, entries / MIN_SHARE), 4 * entries / (segments + 1));
    int64_t rangers = smaller(threads, segments * (counters + 1) / (4 * MIN_SHARE));
    tally tallies[threads];
    sorting sort = {job, copies, keys, keys + entries, keys + entries + (entries + PADDING) * words,
                    tallies, counters > 1 ? counters : 1, rangers > 1 ? rangers : 1};
    ask_for_huge_pages(copies, sort.offsets);
    const int64_t pitch = segments + 16;
    position *counts = malloc(sort.counters * pitch * sizeof *counts);
    job->status = counts ? DONE : NO_MEMORY;
    if (!counts) return;
    for (int64_t part = 0; part < threads; ++part)
        tallies[part] = (tally){part < sort.counters ? counts + part * pitch : 0, 0, -1, 0, 0, 0};
    each_part(count_entries, &sort, sort.counters, threads);
    for (int64_t part = 0; part < sort.counters && job->status == DONE; ++part) {
        job->lowest = smaller(job->lowest, tallies[part].lowest);
        if (tallies[part].bad_at >= 0) job->status = BAD_INDEX, job->lowest = tallies[part].lowest;
    }
    if (job->status == DONE) {
        if (sort.rangers > 1) each_part(total_segments, &sort, sort.rangers, threads);
        each_part(place_segments, &sort, sort.rangers, threads);
        each_part(place_entries, &sort, sort.counters, threads);
        sort.offsets[segments] = (position)entries;
        /* Kernels look ahead into the padding. */
        memset(sort.order + entries * words, 0, PADDING * words * sizeof *keys);
        for (int64_t part = 0; part < threads; ++part) {
            if (tallies[part].longest > job->longest) job->longest = tallies[part].longest;
            if (tallies[part].lost) job->status = WIDE_PAYLOAD;
        }
    }
    free(counts);
}

/* Large indices are each shared among the threads, and small ones go one to a thread. */
void idx_sort(request *jobs, int count, int threads) {
    int64_t total = 0;
    for (int k = 0; k < count; ++k) total += jobs[k].entries + jobs[k].segments;
    const int64_t large = total < MIN_SHARE ? 0 : total / threads + total / (4 * threads);
    int small = 0;
    for (int k = 0; k < count; ++k) {
        if (threads == 1 || jobs[k].entries + jobs[k].segments >= large) sort_one(&jobs[k], threads);
        else ++small;
    }
    if (!small) return;
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1)
    for (int k = 0; k < count; ++k)
        if (jobs[k].entries + jobs[k].segments < large) sort_one(&jobs[k], 1);
}

/* Returns the first place where the offsets are wrong, or else fills `ids` and returns -1. */
int64_t idx_segment_ids(const int64_t *offsets, int64_t segments, int64_t *ids, int64_t entries,
                        int threads) {
    if (offsets[0] != 0) return 0;
    for (int64_t s = 0; s < segments; ++s)
        if (offsets[s + 1] < offsets[s] || offsets[s + 1] > entries) return s + 1;
    if (offsets[segments] != entries) return segments;
#pragma omp parallel for num_threads(threads) if (threads > 1 && entries > 4 * MIN_SHARE)
    for (int64_t s = 0; s < segments; ++s)
        for (int64_t e = offsets[s]; e < offsets[s + 1]; ++e) ids[e] = s;
    return -1;
}
