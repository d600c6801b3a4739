// Which blocks a task has, and which tasks a thread takes.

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

// A cut of the rows moves back to the start of a short segment, whose B is then packed only once.
static i64 cut_rows(const Problem *problem, const Schedule *schedule, i64 at) {
    if (at >= problem->roles[M].size) return at;
    const i64 segment = segment_at(problem, at), first = segment_start(problem, segment);
    return segment_start(problem, segment + 1) - first <= schedule->uncut_rows ? first : at;
}

// A task's blocks. What is `left` are rows if B has the segments, and otherwise segments.
typedef struct {
    Block block;
    Range left;
    i64 segment;
} Cursor;

OUTLINE Cursor start_task(const Problem *problem, const Schedule *schedule, i64 task) {
    const Role *roles = problem->roles;
    const Blocking *cut = &schedule->cut;
    Cursor cursor = {{.data = {problem->data[A], problem->data[B], problem->data[C]}}, {0, 1}};
    Range *of = cursor.block.of;
    // Tasks that follow each other share their B, or where that has the segments, their A.
    if (problem->paired == M)
        of[N] = take(&task, schedule->column_tasks, cut->columns, roles[N].size);
    of[M] = take(&task, schedule->row_tasks, cut->rows, roles[M].size);
    if (problem->paired != M)
        of[N] = take(&task, schedule->column_tasks, cut->columns, roles[N].size);
    of[BATCH] = take(&task, schedule->batch_tasks, schedule->batch_span, roles[BATCH].size);
    of[K] = (Range){0, roles[K].size};
    if (problem->paired == M) {
        cursor.left = (Range){cut_rows(problem, schedule, of[M].first),
                              cut_rows(problem, schedule, of[M].end)};
        cursor.segment = segment_at(problem, cursor.left.first);
    } else if (task < schedule->chunk_count) {
        of[K] = schedule->chunks[task].k;
        cursor.block.partial = schedule->partials + task * schedule->partial_size;
    } else {
        task -= schedule->chunk_count;
        cursor.left =
            take(&task, schedule->segment_tasks, schedule->segment_span, problem->segments);
    }
    return cursor;
}

// Moves on to the task's next block, if it has one.
OUTLINE bool advance(const Problem *problem, const Schedule *schedule, Cursor *cursor) {
    Block *block = &cursor->block;
    for (Range *left = &cursor->left; left->first < left->end;) {
        if (problem->paired == M) {
            const i64 segment = cursor->segment++;
            block->of[M] =
                (Range){left->first, least(segment_start(problem, segment + 1), left->end)};
            block->data[B] = problem->data[B] + segment * problem->segment_stride;
            left->first = block->of[M].end;
            if (block->of[M].end > block->of[M].first) return true;
            continue;
        }
        const i64 segment = left->first++;
        if (block->partial) return true;
        block->of[K] =
            (Range){segment_start(problem, segment), segment_start(problem, segment + 1)};
        block->data[C] = problem->data[C] + segment * problem->segment_stride;
        if (block->of[K].end - block->of[K].first <= schedule->chunk_length) return true;
    }
    return false;
}

// `end` is where the run of tasks that this one is in ends.
OUTLINE void run_task(const Problem *problem, const Schedule *schedule, Worker *worker, i64 task,
                      i64 end) {
    const Blocking *cut = &schedule->cut;
    Cursor cursor = start_task(problem, schedule, task);
    if (schedule->by_lanes) return multiply_small(problem, cut, worker, cursor.block.of[BATCH]);
    for (bool has_block = advance(problem, schedule, &cursor); has_block;) {
        Block block = cursor.block;
        bool has_next = has_block = advance(problem, schedule, &cursor);
        while (!has_next && (cut->lists[A] || cut->lists[B] || cut->lists[C]) && ++task < end) {
            cursor = start_task(problem, schedule, task);
            has_next = advance(problem, schedule, &cursor);
        }
        block.next = has_next ? &cursor.block : NULL;
        schedule->multiply(problem, cut, worker, &block);
    }
}

typedef struct {
    i64 taken;
} __attribute__((aligned(LINE_BYTES))) Queue;

// A thread starts on a run of tasks of its own, so that it knows what to prefetch. Then it helps.
static void run_tasks(const Problem *problem, const Schedule *schedule, Worker *worker, i64 tasks,
                      Queue *queues, i64 thread, i64 threads) {
    for (i64 turn = 0; turn < threads; turn++) {
        const i64 owner = (thread + turn) % threads, first = tasks * owner / threads,
                  end = tasks * (owner + 1) / threads;
        i64 *taken = &queues[owner].taken, task;
        while (first + __atomic_load_n(taken, __ATOMIC_RELAXED) < end &&
               (task = first + __atomic_fetch_add(taken, 1, __ATOMIC_RELAXED)) < end)
            run_task(problem, schedule, worker, task, end);
    }
}
