// The schedule: which kernel, in which blocks, on which threads. Tasks share nothing, and a long
// sum is cut at places that only the problem decides, so the bits are the same on any thread count.

#ifdef _OPENMP
int omp_get_thread_num(void);
#define THREAD_NUMBER omp_get_thread_num()
#else
#define THREAD_NUMBER 0
#endif

#define MOST_DEPTH 256
#define MOST_ROWS 960
#define B_BLOCK_BYTES (VECTOR_BYTES * 6144)  // stays in L2, which is larger beside wider vectors
#define CACHED_BYTES (2 << 20)  // a problem this small is likely to be in a cache already
#define NEAR_BYTES 65536  // a block that spans no more is read where it lies
#define TINY_ELEMENTS 1024  // matrices this small go in groups, to share the cost of a block
#define GROUP_BYTES (1 << 20)
#define SHORTEST_CHUNK 1024  // of k, where a sum is shared between tasks
#define MOST_CHUNKS 64
#define PARTIAL_BYTES (4 << 20)
#define WORK_PER_THREAD 16384  // in multiply-adds of whole vectors

INLINE i64 even_part(i64 whole, i64 parts, i64 unit) { return round_up(most(parts_of(whole, parts), 1), unit); }

INLINE bool has_batch_innermost(const Problem *problem, int tensor) {
  const Role *batch = &problem->roles[BATCH];
  return inner_stride(batch, tensor) == 1 && batch->axes[batch->rank - 1].size >= FEWEST_TRANSPOSED;
}

// Estimated cycles for each matrix, by the two kernels.
static bool prefers_lanes(const Problem *problem) {
  const Role *roles = problem->roles;
  const i64 m = roles[M].size, n = roles[N].size, k = roles[K].size, sizes[3] = {m * k, k * n, m * n};
  if (problem->paired != NO_ROLE || !k || roles[BATCH].size < LANES) return false;
  if (most(sizes[A], most(sizes[B], sizes[C])) > TABLE_SIZE) return false;
  double by_lanes = 0.7 * round_up(m, SQUARE) * round_up(n, SQUARE) * (k + 2) / LANES;
  double by_tiles = 60 + (0.6 * k + 2) * m * parts_of(n, LANES);
  for (int tensor = A; tensor <= C; tensor++) {
    const bool is_innermost = has_batch_innermost(problem, tensor);
    by_lanes += (is_innermost ? 2.0 * sizes[tensor] : 5.0 * round_up(sizes[tensor], LANES)) / LANES;
    if (is_innermost) by_tiles += 5.0 * roles[ROW_ROLE[tensor]].size * parts_of(roles[COLUMN_ROLE[tensor]].size, LANES);
  }
  return by_lanes < by_tiles;
}

static bool prefers_dots(const Problem *problem) {
  const Role *roles = problem->roles;
  if (!is_uniform(&roles[K]) || inner_stride(&roles[K], A) != 1 || inner_stride(&roles[K], B) != 1) return false;
  const i64 m = parts_of(roles[M].size, problem->segments), n = roles[N].size, k = roles[K].size;
  const i64 thin = least(m, n), tiles = parts_of(most(m, n), DOT_ROWS);
  const double width = thin <= DOT_COLUMNS / 2 ? 1.4 * thin : round_up(thin, DOT_COLUMNS);
  const double by_dots = tiles * width * (0.6 * DOT_ROWS * parts_of(k, LANES) + 12);
  const double by_tiles = parts_of(n, LANES) * (5.0 * round_up(k, LANES) + (n > LANES ? 0.55 : 0.75) * m * k);
  return thin <= 16 && by_dots < by_tiles;
}

static Blocking block_dots(const Problem *problem) {
  return (Blocking){.batch = 64, .group = 1, .rows = MOST_ROWS, .columns = TABLE_SIZE};
}

static Blocking block_lanes(const Problem *problem) {
  Blocking cut = {.rows = problem->roles[M].size, .columns = problem->roles[N].size, .packs = {true, true, true}};
  i64 elements = 0;
  for (int tensor = A; tensor <= C; tensor++)
    elements += cut.matrix_stride[tensor] =
        (problem->roles[ROW_ROLE[tensor]].size * problem->roles[COLUMN_ROLE[tensor]].size) | 1;
  const i64 fewest = (has_batch_innermost(problem, A) || has_batch_innermost(problem, B) ? 4 : 1) * LINE_BYTES;
  cut.group = round_up(least(256, most(24576 / elements, fewest) / REAL_BYTES), LANES);
  return cut;
}

// A stride of an odd number of cache lines spreads over every set of the cache.
INLINE i64 odd_lines(i64 count) {
  const i64 line = LINE_BYTES / REAL_BYTES;
  return (parts_of(count, line) | 1) * line;
}

// Whether the blocks of a tensor's matrices follow each other in memory, as the hardware prefetches.
static bool is_sequential(const Problem *problem, int tensor) {
  const Role *rows = &problem->roles[ROW_ROLE[tensor]], *columns = &problem->roles[COLUMN_ROLE[tensor]];
  if (!is_uniform(rows) || !is_uniform(columns)) return false;
  const i64 down = inner_stride(rows, tensor), across = inner_stride(columns, tensor);
  return most(down, across) <= least(MOST_DEPTH, down > across ? columns->size : rows->size);
}

static Blocking block_tiles(const Problem *problem) {
  const Role *roles = problem->roles;
  const i64 m = roles[M].size, n = roles[N].size, k = roles[K].size;
  Blocking cut = {.batch = 64, .group = 1};
  bool across[3];
  for (int tensor = A; tensor <= C; tensor++)
    if ((across[tensor] = has_batch_innermost(problem, tensor))) cut.group = LINE_BYTES / REAL_BYTES;
  const i64 a_step = inner_stride(&roles[K], A), b_step = inner_stride(&roles[K], B);
  const double elements = (double)m * k + (double)k * n + (double)m * n;
  const bool is_large = roles[BATCH].size * elements * sizeof(element) > CACHED_BYTES;
  if (elements < TINY_ELEMENTS && roles[BATCH].size > 1) cut.group = LINE_BYTES / REAL_BYTES;
  // With few rows there is no arithmetic to hide behind, so B is read in long runs, a few at a time.
  const bool streams_b = is_large && m <= 16 && is_uniform(&roles[K]) && inner_stride(&roles[N], B) == 1 &&
                         n > 2 * TILE_WIDTH && problem->paired == NO_ROLE;
  const i64 deepest = streams_b ? 16 : cut.group > 1 ? MOST_DEPTH / 2 : MOST_DEPTH;
  cut.depth = problem->paired == K ? deepest / 2 : even_part(k, most(parts_of(k, deepest), 1), LANES);

  const bool reads_k = !IS_HALF && is_uniform(&roles[K]);
  const i64 near = NEAR_BYTES / REAL_BYTES / cut.depth;
  cut.packs[A] = !reads_k || across[A] || (a_step > most(near, 4) && (m > TILE_ROWS || n > TILE_WIDTH));
  if (K_PER_REAL > 1 && is_uniform(&roles[K]) && a_step == 1 && k % 2 == 0) cut.packs[A] = false;
  cut.may_read_b = reads_k && is_uniform(&roles[N]) && inner_stride(&roles[N], B) == 1 && n % LANES == 0;
  cut.packs[B] = !cut.may_read_b || b_step > most(near, TILE_WIDTH);
  cut.packs[C] = IS_HALF || across[C] || !is_uniform(&roles[N]) || (n > 1 && inner_stride(&roles[N], C) != 1);
  cut.a_by_rows = across[A] ? (k >= LANES && a_step < inner_stride(&roles[M], A)) || m < least(k, LANES)
                            : a_step == 1 || inner_stride(&roles[M], A) != 1;

  const i64 bytes = cut.group > 1 ? GROUP_BYTES / cut.group : B_BLOCK_BYTES;
  const i64 widest = least(512, most(bytes / REAL_BYTES / cut.depth / TILE_WIDTH, 1) * TILE_WIDTH);
  cut.columns = even_part(n, parts_of(n, widest), TILE_WIDTH);
  i64 tallest = MOST_ROWS;
  if (cut.packs[C] && k > cut.depth)  // its sums wait in scratch between passes
    tallest = least(tallest, round_up(most(GROUP_BYTES / REAL_BYTES / cut.group / cut.columns, 1), STRIP_ROWS));
  cut.rows = even_part(m, most(parts_of(m, tallest), 1), TILE_ROWS);

  const bool waits_for_memory = (double)m * n * k < 8 * elements;
  for (int tensor = A; tensor <= C; tensor++)
    cut.lists[tensor] = is_large && cut.group == 1 && !(waits_for_memory && is_sequential(problem, tensor));
  if (streams_b) cut.lists[B] = cut.may_read_b = false, cut.packs[B] = true, cut.b_ahead = cut.depth / 2 * b_step;

  const i64 width = round_up(least(cut.columns, n), LANES), strip = least(STRIP_ROWS, round_up(m, LANES));
  cut.row_stride[A] = cut.a_by_rows ? odd_lines(cut.depth) : strip;
  cut.row_stride[B] = least(TILE_WIDTH, width);
  cut.row_stride[C] = odd_lines(width);
  cut.matrix_stride[A] = odd_lines(cut.row_stride[A] * (cut.a_by_rows ? strip : cut.depth));
  cut.matrix_stride[B] = odd_lines(round_up(width, cut.row_stride[B]) * cut.depth);
  cut.matrix_stride[C] = odd_lines(cut.row_stride[C] * (k > cut.depth ? cut.rows : strip));
  return cut;
}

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
    const i64 first = segment_start(problem, segment), end = segment_start(problem, segment + 1);
    if (end - first > length)
      for (i64 k = first; k < end; k += length)
        schedule->chunks[schedule->chunk_count++] = (Chunk){segment, {k, least(k + length, end)}};
  }
}

static void share_out(const Problem *problem, Schedule *schedule, i64 threads) {
  const Role *roles = problem->roles;
  Blocking *cut = &schedule->cut;
  const i64 m = roles[M].size, n = roles[N].size, wanted = threads > 1 ? 8 * threads : 1;
  schedule->batch_span = even_part(roles[BATCH].size, wanted, cut->group);
  schedule->batch_tasks = parts_of(roles[BATCH].size, schedule->batch_span);
  const i64 segments = problem->paired == K ? problem->segments : problem->paired == M || !schedule->chunk_count;
  schedule->segment_span = even_part(segments, 8 * wanted, 1);
  schedule->segment_tasks = parts_of(segments, schedule->segment_span);
  i64 longest = 1;  // a hot segment leaves fewer tasks worth counting
  for (i64 segment = 0; problem->paired != M && segment < problem->segments; segment++)
    longest = most(longest, segment_start(problem, segment + 1) - segment_start(problem, segment));
  const i64 sums = problem->paired == M ? 1 : parts_of(roles[K].size, least(longest, schedule->chunk_length));
  const i64 others = schedule->batch_tasks * most(sums, 1);
  for (;;) {
    schedule->row_tasks = parts_of(m, cut->rows), schedule->column_tasks = parts_of(n, cut->columns);
    const i64 tasks = others * schedule->row_tasks * schedule->column_tasks;
    const bool is_even = problem->paired == NO_ROLE && 8 * tasks >= 7 * round_up(tasks, threads);
    if (schedule->by_lanes || tasks >= wanted || is_even) return;
    if (cut->columns > TILE_WIDTH && cut->columns >= cut->rows)
      cut->columns = least(cut->columns - TILE_WIDTH, even_part(n, schedule->column_tasks + 1, TILE_WIDTH));
    else if (cut->rows > 4 * TILE_ROWS)
      cut->rows = least(cut->rows - TILE_ROWS, even_part(m, schedule->row_tasks + 1, TILE_ROWS));
    else
      return;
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
    const Range segments = take(&task, schedule->segment_tasks, schedule->segment_span, problem->segments);
    for (i64 segment = segments.first; segment < segments.end; segment++) {
      block.of[K] = (Range){segment_start(problem, segment), segment_start(problem, segment + 1)};
      block.data[C] = problem->data[C] + segment * problem->segment_stride;
      if (block.of[K].end - block.of[K].first <= schedule->chunk_length) schedule->multiply(problem, cut, worker, &block);
    }
  }
}

// Adds up, in order, one strip of the chunks that start at `chunk`, if a segment starts there.
OUTLINE void join_chunks(const Problem *problem, const Schedule *schedule, Worker *worker, i64 task) {
  const Role *roles = problem->roles;
  const Range rows = take(&task, parts_of(roles[M].size, STRIP_ROWS), STRIP_ROWS, roles[M].size);
  const i64 batch = take(&task, roles[BATCH].size, 1, roles[BATCH].size).first, chunk = task;
  const i64 segment = schedule->chunks[chunk].segment, stride = partial_row_stride(problem);
  if (chunk > 0 && schedule->chunks[chunk - 1].segment == segment) return;
  real *sums = schedule->partials + chunk * schedule->partial_size + (batch * roles[M].size + rows.first) * stride;
  for (i64 next = 1; chunk + next < schedule->chunk_count && schedule->chunks[chunk + next].segment == segment; next++)
    for (i64 i = 0; i < (rows.end - rows.first) * stride; i += LANES)
      *(vector *)(sums + i) += *(vector *)(sums + next * schedule->partial_size + i);
  element *result = problem->data[C] + segment * problem->segment_stride;
  result += offsets_of(worker, problem, C, BATCH, batch, 1).at[0];
  for (i64 n = 0; n < roles[N].size; n += TABLE_SIZE)
    unpack(plain_rows(sums + n, stride), result, offsets_of(worker, problem, C, M, rows.first, rows.end - rows.first),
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
  for (i64 i = 0; i < STRIP_ROWS; i++) worker->a_rows[i] = K_PER_REAL * (cut->a_by_rows ? i * cut->row_stride[A] : i);
  return worker;
}

// `layout` holds the three tensors' offsets, the paired role, the count and stride of the segments,
// each role's rank, and then the axes. C must have an element. Returns 1 if memory has run out.
int idxc_gemm(const i64 *layout, element *a, element *b, element *c, const void *order, const void *starts,
              int is_wide, int threads) {
  const Plan plan = {order, starts, is_wide};
  Problem problem = {.data = {a + layout[A], b + layout[B], c + layout[C]},
                     .paired = (int)layout[3], .segments = layout[4], .segment_stride = layout[5]};
  const Axis *axis = (const Axis *)(layout + 10);
  for (int role = BATCH; role <= K; role++) {
    problem.roles[role] = (Role){axis, layout[6 + role], 1, role == problem.paired ? &plan : NULL};
    for (i64 i = 0; i < layout[6 + role]; i++) problem.roles[role].size *= axis++->size;
  }
  const Role *roles = problem.roles;
  const double depth = roles[K].size + 4.0 * (problem.paired == K ? problem.segments : 1);
  const double work = depth * roles[BATCH].size * (roles[M].size + 4) * parts_of(roles[N].size, LANES);
  const i64 busy = work < (double)threads * WORK_PER_THREAD ? most((i64)(work / WORK_PER_THREAD), 1) : threads;

  Schedule schedule;
  const bool by_dots = roles[K].size >= 2 * LANES && prefers_dots(&problem);
  schedule.by_lanes = !by_dots && prefers_lanes(&problem);
  schedule.multiply = by_dots ? multiply_dots : multiply_block;
  schedule.cut = (by_dots ? block_dots : schedule.by_lanes ? block_lanes : block_tiles)(&problem);
  cut_sums(&problem, &schedule);
  share_out(&problem, &schedule, busy);
  const Blocking *cut = &schedule.cut;
  const i64 tasks = schedule.batch_tasks * schedule.row_tasks * schedule.column_tasks *
                    (schedule.chunk_count + schedule.segment_tasks);
  const i64 joins = schedule.chunk_count * roles[BATCH].size * parts_of(roles[M].size, STRIP_ROWS);

  i64 worker_bytes = round_up(sizeof(Worker), LINE_BYTES);
  for (int tensor = A; tensor <= C; tensor++)
    worker_bytes += cut->packs[tensor] * cut->group * cut->matrix_stride[tensor] * REAL_BYTES;
  const i64 workers = least(busy, most(tasks, joins));
  char *memory = malloc(LINE_BYTES + workers * worker_bytes + schedule.chunk_count * schedule.partial_size * REAL_BYTES);
  if (!memory) return 1;
  char *aligned = memory + (-(uintptr_t)memory & (LINE_BYTES - 1));
  schedule.partials = (real *)(aligned + workers * worker_bytes);

  // The team keeps its size, since OpenMP would stop and restart the threads of a smaller one.
  i64 next_task = 0, next_join = 0;
#pragma omp parallel num_threads(threads) if (workers > 1)
  {
    const i64 thread = THREAD_NUMBER;
    Worker *worker = thread < workers ? start_worker(aligned + thread * worker_bytes, cut) : NULL;
    for (i64 task; worker && (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < tasks;)
      run_task(&problem, &schedule, worker, task);
    if (joins) {
#pragma omp barrier
      for (i64 task; worker && (task = __atomic_fetch_add(&next_join, 1, __ATOMIC_RELAXED)) < joins;)
        join_chunks(&problem, &schedule, worker, task);
    }
  }
  free(memory);
  return 0;
}
