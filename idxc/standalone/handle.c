/* What torch's runtime does for a compiled function, for a library: memory, plans, launches and
   errors. It follows plans.c and the header. EXPORT(f) is the library's name for f. */

#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#ifdef _OPENMP
#include <omp.h>
#endif

#define PUBLIC __attribute__((visibility("default")))
#define HELPER static __attribute__((noinline, unused))
#define TRY(call) do { const int status_ = (call); if (status_) return status_; } while (0)

enum { INDEX_FAILED = 1, MEMORY_FAILED = 3, MAX_THREADS = 1024 };
/* No machine can hold more, and below this no product of sizes overflows. */
#define MAX_BYTES 0x1p48

/* Blocks are kept between calls, since fresh pages cost more than the kernels that fill them. */
typedef struct block {
    struct block *next;
    char *data;
    int64_t bytes;
    int users, is_recent;
} block;

typedef struct {
    char *data;
    block *owner; /* none if the caller owns it */
} buffer;

/* As `idx_plan` in the kernels. */
typedef struct {
    int64_t order, offsets, longest, position_bytes;
    int32_t wraps;
    uint8_t pitch, carried;
} plan_words;

typedef struct {
    plan_words words;
    const char *origin;
    position *memory;
    int64_t room, entries, segments;
    int is_sorted; /* whether `memory` holds a whole plan for those counts */
} site;

typedef struct EXPORT(handle) {
    int threads, level;
    block *blocks;
    char message[512];
    site sites[SITE_COUNT + 1];
} handle;

typedef struct {
    int (*launch)(const int64_t *);
    const int64_t *(*last_error)(void);
} fused_kernel;

typedef int gemm_kernel(const int64_t *, void *, void *, void *, const void *, const void *, int,
                        int, void *);

/* What an error calls a member's index checks. */
typedef struct {
    int site;
    const char *const *origins;
} checks;

typedef struct {
    const char *name;
    const void *data;
    double count;
    int itemsize, is_result;
} parameter;

HELPER __attribute__((format(printf, 3, 4))) int fail(handle *h, int status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(h->message, sizeof h->message, format, values);
    va_end(values);
    return status;
}

HELPER int bad_index(handle *h, const char *origin, int64_t value, int64_t bound) {
    static const char *const prefixes[] = {VALUE_CHECKS};
    for (size_t k = 0; k < sizeof prefixes / sizeof *prefixes; ++k)
        if (!strncmp(origin, prefixes[k], strlen(prefixes[k])))
            return fail(h, STATUS_BAD_ARGUMENT, "%s", origin);
    return fail(h, STATUS_BAD_INDEX, "%s: index %" PRId64 " is out of range for an axis of size %" PRId64,
                origin, value, bound);
}

HELPER int no_memory(handle *h) { return fail(h, STATUS_NO_MEMORY, "out of memory"); }

HELPER int64_t quotient(int64_t a, int64_t b) { return b ? a / b - (a % b && (a < 0) != (b < 0)) : 0; }

/* The same, where it is only needed to tell that a size is too large. */
HELPER double rough_quotient(double a, double b) { return b ? a / b : 0; }

HELPER int check_size(handle *h, const char *name, int64_t value) {
    if (value >= 0 && value <= MAX_BYTES) return STATUS_OK;
    return fail(h, STATUS_BAD_ARGUMENT, "the size %s cannot be %" PRId64, name, value);
}

/* Of a size from data. `known` is the value that it must have, or -1. */
HELPER int check_count(handle *h, int64_t count, int64_t known, const char *origin) {
    if (count >= 0 && count <= MAX_BYTES && (known < 0 || known == count)) return STATUS_OK;
    return fail(h, STATUS_BAD_ARGUMENT, "%s: the data gives the size %" PRId64 ", which does not fit",
                origin, count);
}

HELPER int no_room(handle *h) {
    return fail(h, STATUS_BAD_ARGUMENT, "a result needs more room than it was given");
}

HELPER int check_bytes(handle *h, const double *bytes, int count) {
    for (int k = 0; k < count; ++k)
        if (!(bytes[k] <= MAX_BYTES && bytes[k] >= -MAX_BYTES))
            return fail(h, STATUS_BAD_ARGUMENT, "these sizes need an array of %.3g bytes", bytes[k]);
    return STATUS_OK;
}

HELPER int check_pointers(handle *h, const parameter *all, int count) {
    for (const parameter *p = all; p < all + count; ++p) {
        const uintptr_t start = (uintptr_t)p->data;
        if (p->count <= 0 || (p->is_result && !start)) continue;
        if (!start || start % p->itemsize)
            return fail(h, STATUS_BAD_ARGUMENT, "%s is %s", p->name, start ? "misaligned" : "NULL");
        for (const parameter *q = all; p->is_result && q < p; ++q) {
            const uintptr_t other = (uintptr_t)q->data;
            if (other && q->count > 0 && other < start + (uintptr_t)p->count * p->itemsize &&
                start < other + (uintptr_t)q->count * q->itemsize)
                return fail(h, STATUS_BAD_ARGUMENT, "%s overlaps %s", p->name, q->name);
        }
    }
    return STATUS_OK;
}

/* `given` is the caller's room for a result, and `spare` a buffer that may be written over. */
HELPER int allocate(handle *h, buffer *made, int64_t bytes, void *given, const buffer *spare) {
    if (given) return *made = (buffer){given, 0}, STATUS_OK;
    block *best = spare && spare->owner && spare->owner->users == 1 ? spare->owner : 0;
#ifndef __SANITIZE_ADDRESS__ /* which can only see an overrun of a block that fits exactly */
    for (block *b = best ? 0 : h->blocks; b; b = b->next)
        if (!b->users && b->bytes >= bytes && b->bytes <= 2 * bytes + 64 &&
            (!best || b->bytes < best->bytes))
            best = b;
    bytes += bytes / 16; /* a neighbour list changes its length a little on each step */
#endif
    if (!best) {
        void *data;
        if (!(best = malloc(sizeof *best))) return no_memory(h);
        if (posix_memalign(&data, 64, bytes ? bytes : 1)) return free(best), no_memory(h);
        *best = (block){h->blocks, data, bytes, 0, 0};
        h->blocks = best;
    }
    ++best->users, best->is_recent = 1;
    return *made = (buffer){best->data, best}, STATUS_OK;
}

HELPER void release(const buffer *done) {
    if (done->owner) --done->owner->users;
}

/* Frees the blocks that the call has not used, and makes the rest available. */
HELPER int end_call(handle *h, int status) {
    for (block **link = &h->blocks, *b; (b = *link);) {
        if (b->is_recent) b->users = b->is_recent = 0, link = &b->next;
        else *link = b->next, free(b->data), free(b);
    }
    return status;
}

/* A view's elements in order, copied only if they have to be. `view` has its offset, and then each
   axis's size and stride. */
HELPER int make_dense(handle *h, buffer *made, const buffer *source, int itemsize, int rank,
                      const int64_t *view) {
    const int64_t *axes = view + 1;
    int64_t count = 1, run = 1;
    for (int a = rank - 1; a >= 0; count *= axes[2 * a--])
        if (run == count && (axes[2 * a] == 1 || axes[2 * a + 1] == run)) run *= axes[2 * a];
    if (run == count || !count) {
        if (source->owner) ++source->owner->users;
        return *made = (buffer){source->data + view[0] * itemsize, source->owner}, STATUS_OK;
    }
    TRY(allocate(h, made, count * itemsize, 0, 0));
#pragma omp parallel for num_threads(h->threads) if (count > 4 * MIN_SHARE)
    for (int64_t first = 0; first < count; first += run) {
        int64_t at = view[0];
        for (int64_t a = rank - 1, rest = first; a >= 0; rest /= axes[2 * a--])
            at += rest % axes[2 * a] * axes[2 * a + 1];
        memcpy(made->data + first * itemsize, source->data + at * itemsize, run * itemsize);
    }
    return STATUS_OK;
}

HELPER int segment_ids(handle *h, const buffer *ids, int64_t entries, const buffer *given, int type,
                       int64_t count, const char *origin) {
    if (!count) return fail(h, STATUS_BAD_ARGUMENT, "%s: there must be at least one offset", origin);
    buffer wide;
    TRY(allocate(h, &wide, count * 8, 0, 0));
    int64_t *offsets = (int64_t *)wide.data;
    for (int64_t k = 0; k < count; ++k) offsets[k] = read_index((int64_t)given->data, type, k);
    const int64_t wrong = idx_segment_ids(offsets, count - 1, (int64_t *)ids->data, entries, h->threads);
    release(&wide);
    if (wrong < 0) return STATUS_OK;
    return fail(h, STATUS_BAD_ARGUMENT,
                "%s: offsets must start at 0, never decrease, and end at %" PRId64 ", but offset %" PRId64
                " is %" PRId64, origin, entries, wrong, offsets[wrong]);
}

/* It sorts only an index that differs from the last one at this site. */
HELPER int make_plan(handle *h, int number, const buffer *index, int type, int64_t entries,
                     int64_t segments, int wrap, int can_skip_sort, const char *origin) {
    site *s = &h->sites[number];
    const int64_t address = (int64_t)index->data;
    s->origin = origin;
    if (entries > MAX_NARROW || segments > MAX_NARROW)
        return fail(h, STATUS_BAD_ARGUMENT, "%s: a library takes up to %d entries and segments", origin,
                    MAX_NARROW);
    if (can_skip_sort && type >= I32 && h->threads <= MAX_UNSORTED_THREADS) {
        s->words = (plan_words){address, 0, 0, type == I32 ? 4 : 8, wrap, 1, 0};
        return STATUS_OK;
    }
    if (s->is_sorted && s->entries == entries && s->segments == segments &&
        idx_is_unchanged(address, type, entries, s->memory, h->threads))
        return STATUS_OK;
    const int64_t room = 2 * entries + PADDING + segments + 1;
    s->is_sorted = 0, s->entries = entries, s->segments = segments;
    if (room > s->room) {
        free(s->memory);
        s->room = (s->memory = malloc(room * sizeof(position))) ? room : 0;
        if (!s->memory) return no_memory(h);
    }
    request job = {address, type, entries, segments, wrap, (int64_t)s->memory};
    idx_sort(&job, 1, h->threads);
    if (job.status == BAD_INDEX) return bad_index(h, origin, job.lowest, segments);
    if (job.status != DONE) return no_memory(h);
    s->words = (plan_words){(int64_t)(s->memory + entries), (int64_t)(s->memory + 2 * entries + PADDING),
                            job.longest, sizeof(position), job.lowest < 0, 1, 0};
    s->is_sorted = 1;
    return STATUS_OK;
}

/* `words` has room for the plans after its first `count`. */
HELPER int launch(handle *h, const fused_kernel *levels, int64_t *words, int count,
                  const checks *members, int member_count) {
    for (int m = 0; m < member_count; ++m)
        if (members[m].site >= 0)
            memcpy(words + count, &h->sites[members[m].site].words, 8 * PLAN_WORDS), count += PLAN_WORDS;
    const int status = levels[h->level].launch(words);
    if (status == MEMORY_FAILED) return no_memory(h);
    if (status != INDEX_FAILED)
        return status ? fail(h, STATUS_BAD_ARGUMENT, "a kernel refused its strides") : STATUS_OK;
    const int64_t *error = levels[h->level].last_error();
    const checks *member = &members[error[1]];
    return bad_index(h, error[2] < 0 ? h->sites[member->site].origin : member->origins[error[2]], error[3],
                     error[4]);
}

/* The tensors are A, B, C and any bias. */
HELPER int multiply(handle *h, gemm_kernel *const *levels, const int64_t *layout,
                    char *const *tensors, int number) {
    const plan_words plan = number < 0 ? (plan_words){0} : h->sites[number].words;
    const int failed = levels[h->level](layout, tensors[0], tensors[1], tensors[2],
                                        (void *)plan.order, (void *)plan.offsets, 0, h->threads,
                                        tensors[3]);
    return failed ? no_memory(h) : STATUS_OK;
}

PUBLIC handle *EXPORT(create)(int threads) {
    handle *h = calloc(1, sizeof *h);
    if (!h) return 0;
    h->threads = 1;
#ifdef _OPENMP
    h->threads = smaller(threads > 0 ? threads : omp_get_max_threads(), MAX_THREADS);
#endif
    while (!can_run(h->level)) ++h->level;
    return h;
}

PUBLIC void EXPORT(destroy)(handle *h) {
    if (!h) return;
    end_call(h, STATUS_OK); /* between calls no block is recent */
    for (int k = 0; k < SITE_COUNT; ++k) free(h->sites[k].memory);
    free(h);
}

PUBLIC const char *EXPORT(message)(const handle *h) { return h ? h->message : "the handle is NULL"; }

PUBLIC const char *EXPORT(instructions)(const handle *h) { return h ? LEVELS[h->level] : ""; }

PUBLIC EXPORT(status) EXPORT(use_instructions)(handle *h, const char *name) {
    if (!h) return STATUS_BAD_ARGUMENT;
    h->message[0] = 0;
    for (int level = 0; name && level < (int)(sizeof LEVELS / sizeof *LEVELS); ++level)
        if (!strcmp(name, LEVELS[level]) && can_run(level)) return h->level = level, STATUS_OK;
    return fail(h, STATUS_BAD_ARGUMENT, "the library or the machine lacks the instructions \"%s\"",
                name ? name : "");
}
