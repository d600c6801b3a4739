// The schedule: which blocks go to which thread. Tasks share nothing, and a long
// sum is cut at places that only the problem decides, so the bits are the same on any thread count.

#ifdef _OPENMP
int omp_get_thread_num(void);
#define THREAD_NUMBER omp_get_thread_num()
#else
#define THREAD_NUMBER 0
#endif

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
        if (schedule->by_lanes || tasks >= wanted || is_even) return;
        if (cut->columns > TILE_WIDTH && cut->columns >= cut->rows)
            cut->columns = least(cut->columns - TILE_WIDTH,
                                 even_part(n, schedule->column_tasks + 1, TILE_WIDTH));
        else if (cut->rows > 4 * TILE_ROWS)
            cut->rows =
                least(cut->rows - TILE_ROWS, even_part(m, schedule->row_tasks + 1, TILE_ROWS));
        else return;
    }
}

INLINE Range take(i64 *task, i64 tasks, i64 span, i64 size) {
    const i64 first = *task % tasks * span;
    *task /= tasks;
    return (Range){first, least(first + span, size)};
}

// The segment that holds a position of the paired role.
static i64 segment_at(const Problem *problem, i64 at) {
    i64 low = 0, high = problem->segments;
    while (high - low > 1) {
        const i64 middle = (low + high) / 2;
        if (segment_start(problem, middle) <= at) low = middle;
        else high = middle;
    }
    return low;
}

OUTLINE void run_task(const Problem *problem, const Schedule *schedule, Worker *worker, i64 task) {
    const Role *roles = problem->roles;
    const Blocking *cut = &schedule->cut;
    Block block = {.data = {problem->data[A], problem->data[B], problem->data[C]}};
    block.of[M] = take(&task, schedule->row_tasks, cut->rows, roles[M].size);
    block.of[N] = take(&task, schedule->column_tasks, cut->columns, roles[N].size);
    block.of[BATCH] = take(&task, schedule->batch_tasks, schedule->batch_span, roles[BATCH].size);
    block.of[K] = (Range){0, roles[K].size};
    if (schedule->by_lanes) {
        multiply_small(problem, cut, worker, block.of[BATCH]);
    } else if (problem->paired == M) {
        const Range rows = block.of[M];
        for (i64 at = rows.first, segment = segment_at(problem, at); at < rows.end; segment++) {
            block.of[M] = (Range){at, least(segment_start(problem, segment + 1), rows.end)};
            block.data[B] = problem->data[B] + segment * problem->segment_stride;
            if (block.of[M].end > at) schedule->multiply(problem, cut, worker, &block);
            at = block.of[M].end;
        }
    } else if (task < schedule->chunk_count) {
        block.of[K] = schedule->chunks[task].k;
        block.partial = schedule->partials + task * schedule->partial_size;
        schedule->multiply(problem, cut, worker, &block);
    } else {
        task -= schedule->chunk_count;
        const Range segments =
            take(&task, schedule->segment_tasks, schedule->segment_span, problem->segments);
        for (i64 segment = segments.first; segment < segments.end; segment++) {
            block.of[K] =
                (Range){segment_start(problem, segment), segment_start(problem, segment + 1)};
            block.data[C] = problem->data[C] + segment * problem->segment_stride;
            if (block.of[K].end - block.of[K].first <= schedule->chunk_length)
                schedule->multiply(problem, cut, worker, &block);
        }
    }
}

// Adds up, in order, one strip of the chunks that start at `chunk`, if a segment starts there.
OUTLINE void join_chunks(const Problem *problem, const Schedule *schedule, Worker *worker,
                         i64 task) {
    const Role *roles = problem->roles;
    const Range rows = take(&task, parts_of(roles[M].size, STRIP_ROWS), STRIP_ROWS, roles[M].size);
    const i64 batch = take(&task, roles[BATCH].size, 1, roles[BATCH].size).first, chunk = task;
    const i64 segment = schedule->chunks[chunk].segment, stride = partial_row_stride(problem);
    if (chunk > 0 && schedule->chunks[chunk - 1].segment == segment) return;
    real *sums = schedule->partials + chunk * schedule->partial_size +
                 (batch * roles[M].size + rows.first) * stride;
    for (i64 next = 1;
         chunk + next < schedule->chunk_count && schedule->chunks[chunk + next].segment == segment;
         next++)
        for (i64 i = 0; i < (rows.end - rows.first) * stride; i += LANES)
            *(vector *)(sums + i) += *(vector *)(sums + next * schedule->partial_size + i);
    element *result = problem->data[C] + segment * problem->segment_stride;
    result += offsets_of(worker, problem, C, BATCH, batch, 1).at[0];
    for (i64 n = 0; n < roles[N].size; n += TABLE_SIZE)
        unpack(plain_rows(sums + n, stride), result,
               offsets_of(worker, problem, C, M, rows.first, rows.end - rows.first),
               offsets_of(worker, problem, C, N, n, least(TABLE_SIZE, roles[N].size - n)), 0);
}

static Worker *start_worker(char *memory, const Blocking *cut) {
    Worker *worker = (Worker *)memory;
    real *scratch = (real *)(memory + round_up(sizeof(Worker), LINE_BYTES));
    for (int tensor = A; tensor <= C; tensor++) {
        worker->scratch[tensor] = scratch;
        scratch += cut->packs[tensor] * cut->group * cut->matrix_stride[tensor];
        for (int role = BATCH; role <= K; role++) worker->tables[tensor][role].first = -1;
        worker->next_batch[tensor].first = -1;
    }
    worker->next_k[A].first = worker->next_k[B].first = -1;
    worker->ahead.count = worker->ahead.at = 0;
    for (i64 i = 0; i < STRIP_ROWS; i++)
        worker->a_rows[i] = K_PER_REAL * (cut->a_by_rows ? i * cut->row_stride[A] : i);
    return worker;
}

// `layout` holds the three tensors' offsets, the paired role, the count and stride of the segments,
// each role's rank, and then the axes. C must have an element. Returns 1 if memory has run out.
int idxc_gemm(const i64 *layout, element *a, element *b, element *c, const void *order,
              const void *starts, int is_wide, int threads) {
    const Plan plan = {order, starts, is_wide};
    Problem problem = {.data = {a + layout[A], b + layout[B], c + layout[C]},
                       .paired = (int)layout[3],
                       .segments = layout[4],
                       .segment_stride = layout[5]};
    const Axis *axis = (const Axis *)(layout + 10);
    for (int role = BATCH; role <= K; role++) {
        problem.roles[role] =
            (Role){axis, layout[6 + role], 1, role == problem.paired ? &plan : NULL};
        for (i64 i = 0; i < layout[6 + role]; i++) problem.roles[role].size *= axis++->size;
    }
    const Role *roles = problem.roles;
    const double depth = roles[K].size + 4.0 * (problem.paired == K ? problem.segments : 1);
    const double work =
        depth * roles[BATCH].size * (roles[M].size + 4) * parts_of(roles[N].size, LANES);
    const i64 busy =
        work < (double)threads * WORK_PER_THREAD ? most((i64)(work / WORK_PER_THREAD), 1) : threads;

    Schedule schedule;
    const bool by_dots = roles[K].size >= 2 * LANES && prefers_dots(&problem);
    schedule.by_lanes = !by_dots && prefers_lanes(&problem);
    schedule.multiply = by_dots ? multiply_dots : multiply_block;
    schedule.cut = by_dots             ? DOT_BLOCKS
                   : schedule.by_lanes ? block_lanes(&problem)
                                       : block_tiles(&problem);
    cut_sums(&problem, &schedule);
    share_out(&problem, &schedule, busy);
    const Blocking *cut = &schedule.cut;
    const i64 tasks = schedule.batch_tasks * schedule.row_tasks * schedule.column_tasks *
                      (schedule.chunk_count + schedule.segment_tasks);
    const i64 joins =
        schedule.chunk_count * roles[BATCH].size * parts_of(roles[M].size, STRIP_ROWS);

    i64 worker_bytes = round_up(sizeof(Worker), LINE_BYTES);
    for (int tensor = A; tensor <= C; tensor++)
        worker_bytes += cut->packs[tensor] * cut->group * cut->matrix_stride[tensor] * REAL_BYTES;
    const i64 workers = least(busy, most(tasks, joins));
    char *memory = malloc(LINE_BYTES + workers * worker_bytes +
                          schedule.chunk_count * schedule.partial_size * REAL_BYTES);
    if (!memory) return 1;
    char *aligned = memory + (-(uintptr_t)memory & (LINE_BYTES - 1));
    schedule.partials = (real *)(aligned + workers * worker_bytes);

    // The team keeps its size, since OpenMP would stop and restart the threads of a smaller one.
    i64 next_task = 0, next_join = 0;
#pragma omp parallel num_threads(threads) if (workers > 1)
    {
        const i64 thread = THREAD_NUMBER;
        Worker *worker =
            thread < workers ? start_worker(aligned + thread * worker_bytes, cut) : NULL;
        for (i64 task;
             worker && (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < tasks;)
            run_task(&problem, &schedule, worker, task);
        if (joins) {
#pragma omp barrier
            for (i64 task;
                 worker && (task = __atomic_fetch_add(&next_join, 1, __ATOMIC_RELAXED)) < joins;)
                join_chunks(&problem, &schedule, worker, task);
        }
    }
    free(memory);
    return 0;
}
