// The schedule: which blocks go to which thread. Tasks share nothing, and a long
// sum is cut at places that only the problem decides, so the bits are the same on any thread count.

#define SHORTEST_CHUNK 1024  // of k, where a sum is shared between tasks
#define MOST_CHUNKS 64
#define PARTIAL_BYTES (4 << 20)
#define WORK_PER_THREAD 16384  // in multiply-adds of whole vectors

// Part of a segment that is too long for one task.
typedef struct {
    i64 segment;
    Range k;
} Chunk;

typedef struct {
    bool by_lanes;
    void (*multiply)(const Problem *, const Blocking *, Worker *, const Block *);
    Blocking cut;
    i64 batch_span, segment_span;  // how many go to one task
    i64 uncut_rows;                // the longest segment that tasks do not share
    i64 batch_tasks, row_tasks, column_tasks, segment_tasks;
    i64 chunk_length, chunk_count, partial_size;
    Chunk chunks[2 * MOST_CHUNKS];
    real *partials;
} Schedule;

// Cuts long sums with few results into chunks. Other problems have tasks enough without.
static void cut_sums(const Problem *problem, Schedule *schedule) {
    const Role *roles = problem->roles;
    schedule->partial_size = roles[BATCH].size * roles[M].size * partial_row_stride(problem);
    schedule->chunk_length = INT64_MAX, schedule->chunk_count = 0;
    if (schedule->by_lanes || problem->paired == M || roles[K].size <= SHORTEST_CHUNK) return;
    const i64 chunks = least(MOST_CHUNKS, PARTIAL_BYTES / REAL_BYTES / schedule->partial_size);
    if (chunks < 16) return;
    const i64 length = most(SHORTEST_CHUNK, even_part(roles[K].size, chunks, MOST_DEPTH));
    schedule->chunk_length = length;
    for (i64 segment = 0; segment < problem->segments; segment++) {
        const i64 first = segment_start(problem, segment),
                  end = segment_start(problem, segment + 1);
        if (end - first > length)
            for (i64 k = first; k < end; k += length)
                schedule->chunks[schedule->chunk_count++] =
                    (Chunk){segment, {k, least(k + length, end)}};
    }
}

// Shrinks the blocks until the threads have equal shares, or enough tasks to even out by
// themselves.
static void share_out(const Problem *problem, Schedule *schedule, i64 threads) {
    const Role *roles = problem->roles;
    Blocking *cut = &schedule->cut;
    const i64 m = roles[M].size, n = roles[N].size, wanted = threads > 1 ? 8 * threads : 1;
    schedule->batch_span = even_part(roles[BATCH].size, wanted, cut->group);
    schedule->batch_tasks = parts_of(roles[BATCH].size, schedule->batch_span);
    const i64 segments =
        problem->paired == K ? problem->segments : problem->paired == M || !schedule->chunk_count;
    schedule->segment_span = even_part(segments, 8 * wanted, 1);
    schedule->segment_tasks = parts_of(segments, schedule->segment_span);
    schedule->uncut_rows = least(cut->rows, m / (2 * threads));  // scratch holds no more
    i64 longest = 1;  // a hot segment leaves fewer tasks worth counting
    for (i64 segment = 0; problem->paired != M && segment < problem->segments; segment++)
        longest =
            most(longest, segment_start(problem, segment + 1) - segment_start(problem, segment));
    const i64 sums =
        problem->paired == M ? 1 : parts_of(roles[K].size, least(longest, schedule->chunk_length));
    const i64 others = schedule->batch_tasks * most(sums, 1);
    for (;;) {
        schedule->row_tasks = parts_of(m, cut->rows),
        schedule->column_tasks = parts_of(n, cut->columns);
        const i64 tasks = others * schedule->row_tasks * schedule->column_tasks;
        const bool is_even =
            problem->paired == NO_ROLE && 8 * tasks >= 7 * round_up(tasks, threads);
        if (schedule->by_lanes || tasks >= wanted) return;
        const i64 fewer_rows =
            least(cut->rows - TILE_ROWS, even_part(m, schedule->row_tasks + 1, TILE_ROWS));
        // More tasks along m cost nothing where each thread packs one B for all of its own.
        if (roles[K].size <= cut->depth && others == 1 && cut->rows > STRIP_ROWS) {
            cut->rows = fewer_rows;
            continue;
        }
        if (is_even) return;
        if (cut->columns > TILE_WIDTH && cut->columns >= cut->rows)
            cut->columns = least(cut->columns - TILE_WIDTH,
                                 even_part(n, schedule->column_tasks + 1, TILE_WIDTH));
        else if (cut->rows > 4 * TILE_ROWS) cut->rows = fewer_rows;
        else return;
    }
}
