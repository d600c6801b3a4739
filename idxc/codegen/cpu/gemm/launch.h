// Starts the threads, and joins the chunks of long sums.

#ifdef _OPENMP
int omp_get_thread_num(void);
#define THREAD_NUMBER omp_get_thread_num()
#else
#define THREAD_NUMBER 0
#endif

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
    lower(problem, sums, stride, rows.end - rows.first, roles[N].size);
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
        for (int role = BATCH; role <= K; role++) worker->next[tensor][role].first = -1;
    }
    for (int tensor = A; tensor < TENSORS; tensor++)
        for (int role = BATCH; role <= K; role++) worker->tables[tensor][role].first = -1;
    worker->packed_b = (Packed){0};
    worker->ahead.count = worker->ahead.at = 0;
    for (i64 i = 0; i < STRIP_ROWS; i++)
        worker->a_rows[i] = K_PER_REAL * (cut->a_by_rows ? i * cut->row_stride[A] : i);
    return worker;
}

// A large result is usually fresh from the system, and slow to fault in 4 KiB at a time.
static void ask_for_huge_pages(void *memory, i64 bytes) {
#ifdef MADV_HUGEPAGE
    const i64 page = 2 << 20, at = (i64)memory, start = round_up(at, page);
    if (bytes >= 2 * page) madvise((void *)start, ((at + bytes) & -page) - start, MADV_HUGEPAGE);
#endif
}

typedef enum { DONE, NO_MEMORY, OVERFLOWED } Status;

OUTLINE Status multiply(Problem problem, int threads, bool may_lift) {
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
    const bool by_tiles = !by_dots && !schedule.by_lanes;
    const i64 samples = least(MOST_SAMPLES, roles[K].size ? work / WORK_PER_SAMPLE : 0);
    for (int tensor = A; may_lift && by_tiles && samples && tensor <= B; tensor++)
        problem.lifts[tensor] = has_subnormals(&problem, tensor, samples);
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
    const i64 partial_bytes = schedule.chunk_count * schedule.partial_size * REAL_BYTES;
    char *memory = malloc(LINE_BYTES + workers * worker_bytes + partial_bytes);
    if (!memory) return NO_MEMORY;
    char *aligned = memory + (-(uintptr_t)memory & (LINE_BYTES - 1));
    schedule.partials = (real *)(aligned + workers * worker_bytes);

    const bool lifts = problem.lifts[A] || problem.lifts[B];
    if (lifts && roles[N].size % LANES)  // or what lay in the rows' padding could overflow
        __builtin_memset(schedule.partials, 0, partial_bytes);

    const i64 results = roles[BATCH].size * roles[M].size * roles[N].size *
                        (problem.paired == K ? problem.segments : 1);
    ask_for_huge_pages(problem.data[C], results * (i64)sizeof(element));

    // The team keeps its size, since OpenMP would stop and restart the threads of a smaller one.
    i64 next_join = 0;
    Status status = DONE;
    Queue queues[workers + 1];
    for (i64 thread = 0; thread < workers; thread++) queues[thread].taken = 0;
    // Each thread takes the caller's floating-point mode, which may flush subnormals.
    fenv_t callers;
    fegetenv(&callers);
#pragma omp parallel num_threads(threads) if (workers > 1)
    {
        fenv_t own;
        fegetenv(&own), fesetenv(&callers);
        if (lifts) feclearexcept(FE_OVERFLOW);
        const i64 thread = THREAD_NUMBER;
        Worker *worker =
            thread < workers ? start_worker(aligned + thread * worker_bytes, cut) : NULL;
        if (worker) run_tasks(&problem, &schedule, worker, tasks, queues, thread, workers);
        if (joins) {
#pragma omp barrier
            for (i64 task;
                 worker && (task = __atomic_fetch_add(&next_join, 1, __ATOMIC_RELAXED)) < joins;)
                join_chunks(&problem, &schedule, worker, task);
        }
        if (lifts && fetestexcept(FE_OVERFLOW))
            __atomic_store_n(&status, OVERFLOWED, __ATOMIC_RELAXED);
        fesetenv(&own);
    }
    free(memory);
    return status;
}

static Status multiply_safely(Problem problem, int threads) {
    const Status status = multiply(problem, threads, !IS_HALF && SUBNORMALS_ARE_SLOW);
    return status == OVERFLOWED ? multiply(problem, threads, false) : status;
}
