/* Plans of only the occupied segments, by a stable radix sort. This follows plans.c in one file. */

enum { MAX_DIGIT_BITS = 11, BUCKETS = 1 << MAX_DIGIT_BITS, TOO_WIDE = WIDE_PAYLOAD };

/* `memory` is a plan's, and its copy of the index gets each entry's segment. `rows` gets the
   distinct ids. With `leaders` it gets every entry's id, and that the first entry with the id. */
typedef struct {
    int64_t index, entries, bound, wrap, memory, rows, leaders;
    int64_t status, segments, longest; /* results; with a bad index, `longest` is that index */
} occupation;

static int bits_of(int64_t count) { return count > 1 ? 64 - __builtin_clzll(count - 1) : 0; }

#define EACH_PART _Pragma("omp parallel for num_threads(threads) if (parts > 1)") \
    for (int64_t part = 0; part < parts; ++part)
#define EACH_ENTRY \
    for (int64_t e = share(entries, part, parts), end = share(entries, part + 1, parts); e < end; ++e)

/* A word holds an id above its entry's number. Returns the buffer that the sorted words are in. */
static uint64_t *sort_words(uint64_t *words, uint64_t *spare, int64_t entries, int low, int bits,
                            position (*counts)[BUCKETS], int64_t parts, int threads) {
    const int passes = (bits + MAX_DIGIT_BITS - 1) / MAX_DIGIT_BITS;
    const int width = passes ? (bits + passes - 1) / passes : 0, buckets = 1 << width;
    for (int shift = low; shift < low + bits; shift += width) {
        const uint64_t *restrict from = words;
        uint64_t *restrict to = spare;
        EACH_PART {
            position *restrict own = memset(counts[part], 0, buckets * sizeof(position));
            EACH_ENTRY ++own[from[e] >> shift & (buckets - 1)];
        }
        position next = 0;
        for (int digit = 0; digit < buckets; ++digit)
            for (int64_t part = 0; part < parts; ++part) {
                const position count = counts[part][digit];
                counts[part][digit] = next, next += count;
            }
        EACH_PART {
            position *restrict own = counts[part];
            EACH_ENTRY to[own[from[e] >> shift & (buckets - 1)]++] = from[e];
        }
        spare = words, words = to;
    }
    return words;
}

static void list_segments(occupation *job, const uint64_t *restrict words, int low, int64_t parts,
                          int threads) {
    const int64_t entries = job->entries;
    position *restrict keys = (position *)job->memory, *restrict order = keys + entries;
    position *restrict offsets = order + entries + PADDING;
    int64_t *restrict rows = (int64_t *)job->rows, firsts[parts + 1];
#define STARTS(e) (!(e) || (words[e] ^ words[(e) - 1]) >> low)
    firsts[0] = 0;
    EACH_PART {
        int64_t count = 0;
        if (part + 1 < parts) EACH_ENTRY count += STARTS(e);
        firsts[part + 1] = count;
    }
    for (int64_t part = 1; part < parts; ++part) firsts[part] += firsts[part - 1];
    EACH_PART {
        int64_t next = firsts[part];
        position unused;
        EACH_ENTRY { /* with no branch, as skewed ids would mispredict it */
            const int starts = STARTS(e);
            *(starts ? offsets + next : &unused) = (position)e;
            next += starts;
            order[e] = (position)(words[e] & ((1ull << low) - 1));
            keys[order[e]] = (position)(next - 1);
        }
        if (part + 1 == parts) job->segments = next;
    }
    offsets[job->segments] = (position)entries;
    memset(order + entries, 0, PADDING * sizeof *order);
    position longest = 0;
    for (int64_t s = 0; s < job->segments; ++s) {
        rows[s] = (int64_t)(words[offsets[s]] >> low);
        longest = offsets[s + 1] - offsets[s] > longest ? offsets[s + 1] - offsets[s] : longest;
    }
    job->longest = longest;
    if (job->leaders) EACH_PART EACH_ENTRY {
        ((int64_t *)job->leaders)[e] = order[offsets[keys[e]]];
        rows[e] = (int64_t)(words[offsets[keys[e]]] >> low);
    }
}

static void occupy_one(occupation *job, int threads) {
    const int64_t entries = job->entries, bound = job->bound, floor = job->wrap ? -bound : 0;
    const int64_t parts = smaller(threads, entries / (4 * MIN_SHARE) + 1);
    const int64_t *restrict ids = (const int64_t *)job->index;
    const int low = bits_of(entries), bits = bits_of(bound);
    uint64_t *words = malloc(2 * entries * sizeof *words + parts * BUCKETS * sizeof(position));
    job->status = !words ? NO_MEMORY : low + bits > 64 ? TOO_WIDE : DONE;
    if (job->status == DONE) {
        int is_bad[parts];
        EACH_PART {
            int64_t outside = 0;
            EACH_ENTRY {
                outside |= (ids[e] < floor) | (ids[e] >= bound);
                words[e] = (uint64_t)(ids[e] + (ids[e] < 0 ? bound : 0)) << low | (uint64_t)e;
            }
            is_bad[part] = outside != 0;
        }
        for (int64_t part = 0; part < parts; ++part)
            if (is_bad[part]) EACH_ENTRY
                if (job->status == DONE && (ids[e] < floor || ids[e] >= bound))
                    job->status = BAD_INDEX, job->longest = ids[e];
    }
    if (job->status == DONE) {
        void *counts = words + 2 * entries;
        const uint64_t *sorted =
            sort_words(words, words + entries, entries, low, bits, counts, parts, threads);
        list_segments(job, sorted, low, parts, threads);
    }
    free(words);
}

/* Large indices are each shared among the threads, and small ones go one to a thread. */
void idx_occupy(occupation *jobs, int count, int threads) {
    int64_t total = 0, small = 0;
    for (int k = 0; k < count; ++k) total += jobs[k].entries;
    const int64_t large = total < MIN_SHARE ? 0 : total / threads + total / (4 * threads);
    for (int k = 0; k < count; ++k) {
        if (threads == 1 || jobs[k].entries >= large) occupy_one(&jobs[k], threads);
        else ++small;
    }
    if (!small) return;
#pragma omp parallel for num_threads(threads) schedule(dynamic, 1)
    for (int k = 0; k < count; ++k)
        if (jobs[k].entries < large) occupy_one(&jobs[k], 1);
}
