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
