// Batched GEMM on f32, in any layout.

#include "idxc_dcfe4fe4e9dc.h"

typedef float Element;
typedef float Real;
IDX_DEVICE Real widen(Element x) { return x; }
IDX_DEVICE Element narrow(Real x) { return x; }
enum { HAS_BIAS = 0 };
enum { RANK = 2 };  // the axes of each role

// ---- C[batch, m, n] = the sum over k of A[batch, m, k] * B[batch, k, n], plus any bias ----

// The defaults serve every layout with no plan. The launcher sets all of these.
#ifndef IDX_TILE_M
#define IDX_TILE_M 64
#define IDX_TILE_N 64
#define IDX_BY_LANES 0
#define IDX_PAIRED NO_ROLE  // the role whose outermost axis holds a plan's entries
#define IDX_WIDE_PLAN 0     // whether a plan's numbers have 64 bits
#define IDX_A_ALONG_K 1     // whether adjacent threads read along k, and not along m or n
#define IDX_B_ALONG_K 0
#define IDX_A_PACK 1  // the elements of one access, in that direction; along n for C
#define IDX_B_PACK 1
#define IDX_C_PACK 1
#endif

enum { A, B, C, BIAS, TENSORS = BIAS + (int)HAS_BIAS };
enum { BATCH, M, N, K, NO_ROLE };
enum { THREADS = 256, TILE_M = IDX_TILE_M, TILE_N = IDX_TILE_N, TILE_K = 16, PAIRED = IDX_PAIRED };
// The words of the argument. Each axis has a size, and its stride in each tensor.
enum { AXIS_WORDS = 1 + TENSORS, PARTIALS = TENSORS, ORDER, KEYS, OFFSETS };
enum { SEGMENTS = OFFSETS + 1, SEGMENT_STRIDE, PER_ENTRY, CHUNK, WINDOWS, SIZES };
enum { AXES = SIZES + 4, WORDS = AXES + 4 * AXIS_WORDS * (int)RANK };
typedef const Words<WORDS>& Problem;

IDX_DEVICE i64 least(i64 a, i64 b) { return a < b ? a : b; }
IDX_DEVICE i64 parts_of(i64 whole, i64 part) { return (whole + part - 1) / part; }

// Takes the innermost coordinate off a flat position.
IDX_DEVICE i64 take(i64& position, i64 size) {
    if (size == 1) return 0;
    const i64 whole = position;
    position = (whole | size) >> 32 ? whole / size : (i64)((uint32_t)whole / (uint32_t)size);
    return whole - position * size;
}

IDX_DEVICE i64 plan_number(Problem p, int array, i64 at) {
    return IDX_WIDE_PLAN ? idx_read((const i64*)p.at[array] + at)
                         : idx_read((const int*)p.at[array] + at);
}

template <int ROLE, int TENSOR>
IDX_DEVICE i64 offset_of(Problem p, i64 at) {
    enum { FIRST = AXES + AXIS_WORDS * (int)RANK * ROLE };
    i64 offset = 0;
    IDX_EACH(inner, RANK - 1) {
        const int axis = FIRST + AXIS_WORDS * (RANK - 1 - inner);
        offset += take(at, p.at[axis]) * p.at[axis + 1 + TENSOR];
    }
    if (ROLE == (int)PAIRED) at = plan_number(p, ORDER, at);
    return offset + at * p.at[FIRST + 1 + TENSOR];
}

// A whole sum, as C holds it.
IDX_DEVICE Element finish(Problem p, Real sum, i64 batch, i64 m, i64 n) {
    if (!HAS_BIAS) return narrow(sum);
    const Element* bias = (const Element*)p.at[BIAS] + offset_of<BATCH, BIAS>(p, batch);
    bias += offset_of<M, BIAS>(p, m) + offset_of<N, BIAS>(p, n);
    return narrow(sum + widen(idx_read(bias)));
}

#if IDX_BY_LANES

// For small matrices, or a batch that is innermost: adjacent threads take adjacent matrices, and
// each thread holds a block of its matrix in registers.
IDX_KERNEL(THREADS) idx_gemm(IDX_WORDS(WORDS) p) {
    enum { LANES = 32, ROWS = TILE_M < 4 ? TILE_M : 4, COLUMNS = TILE_N < 8 ? TILE_N : 8 };
    const i64 rows = p.at[SIZES + M], columns = p.at[SIZES + N];
    i64 task = idx_block() * (THREADS / LANES) + threadIdx.x / LANES;
    const i64 n = take(task, parts_of(columns, COLUMNS)) * COLUMNS;
    const i64 m = take(task, parts_of(rows, ROWS)) * ROWS;
    const i64 batch = task * LANES + threadIdx.x % LANES;
    if (batch >= p.at[SIZES + BATCH]) return;

    const Element* a = (const Element*)p.at[A] + offset_of<BATCH, A>(p, batch);
    const Element* b = (const Element*)p.at[B] + offset_of<BATCH, B>(p, batch);
    i64 a_m[ROWS], b_n[COLUMNS];  // past an edge, the last row or column is repeated
    IDX_EACH(i, ROWS) a_m[i] = offset_of<M, A>(p, least(m + i, rows - 1));
    IDX_EACH(j, COLUMNS) b_n[j] = offset_of<N, B>(p, least(n + j, columns - 1));
    Real sums[ROWS][COLUMNS] = {};
    for (i64 k = 0; k < p.at[SIZES + K]; ++k) {
        const Element *a_k = a + offset_of<K, A>(p, k), *b_k = b + offset_of<K, B>(p, k);
        Real y[COLUMNS];
        IDX_EACH(j, COLUMNS) y[j] = widen(idx_read(b_k + b_n[j]));
        IDX_EACH(i, ROWS) {
            const Real x = widen(idx_read(a_k + a_m[i]));
            IDX_EACH(j, COLUMNS) sums[i][j] = idx_fma(x, y[j], sums[i][j]);
        }
    }
    Element* c = (Element*)p.at[C] + offset_of<BATCH, C>(p, batch);
    IDX_EACH(j, COLUMNS)
        if (n + j < columns) {
            Element* column = c + offset_of<N, C>(p, n + j);
            IDX_EACH(i, ROWS)
                if (m + i < rows)
                    idx_write(column + offset_of<M, C>(p, m + i),
                              finish(p, sums[i][j], batch, m + i, n + j));
        }
}

#else

// Threads stand in a 16 x 16 square. Each has runs of up to 4 rows and columns, 64 apart.
enum { ROWS = TILE_M / 16, COLUMNS = TILE_N / 16 };
template <int COUNT>
IDX_DEVICE int place(int thread, int i) {
    enum { RUN = COUNT < 4 ? COUNT : 4 };
    return i / RUN * 64 + thread * RUN + i % RUN;
}

// A block's work. The paired role, or else k, is cut into units: the first chunk of each segment,
// and then the later chunk that starts in each window.
struct Task {
    i64 batch, m, end_m, n, segment, window, start, stop;
};

template <bool JOINS>
IDX_DEVICE bool find_task(Problem p, Task& task) {
    i64 unit = idx_block();
    task.n = take(unit, parts_of(p.at[SIZES + N], TILE_N)) * TILE_N;
    task.m = (int)PAIRED == M ? 0 : take(unit, parts_of(p.at[SIZES + M], TILE_M)) * TILE_M;
    task.end_m = p.at[SIZES + M];
    task.batch = take(unit, p.at[SIZES + BATCH]);
    task.window = JOINS ? unit : unit - p.at[SEGMENTS];
    if (task.window >= p.at[WINDOWS]) return false;
    task.segment = task.start = 0, task.stop = p.at[SIZES + K];
    if ((int)PAIRED == NO_ROLE) return true;
    const i64 probe =
        JOINS ? least((unit + 1) * p.at[CHUNK], task.stop) - 1 : task.window * p.at[CHUNK];
    task.segment = task.window < 0 ? unit : plan_number(p, KEYS, probe / p.at[PER_ENTRY]);
    if (task.segment == p.at[SEGMENTS]) return false;  // the entries whose index was out of range
    task.start = plan_number(p, OFFSETS, task.segment) * p.at[PER_ENTRY];
    task.stop = plan_number(p, OFFSETS, task.segment + 1) * p.at[PER_ENTRY];
    return true;
}

IDX_DEVICE Real* partial_sums(Problem p, const Task& task, i64 slot) {
    return (Real*)p.at[PARTIALS] +
           (slot * p.at[SIZES + BATCH] + task.batch) * p.at[SIZES + M] * p.at[SIZES + N];
}

IDX_DEVICE Element* result_of(Problem p, const Task& task) {
    const i64 segment = (int)PAIRED == K ? task.segment * p.at[SEGMENT_STRIDE] : 0;
    return (Element*)p.at[C] + segment + offset_of<BATCH, C>(p, task.batch);
}

// One operand's way into shared memory. Its next slab waits in registers while this one is used.
template <int TENSOR, int ROLE, int WIDTH, bool ALONG_K, int PACK>
struct Loader {
    enum { PACKS = WIDTH * TILE_K / PACK, TURNS = (PACKS + THREADS - 1) / THREADS };
    enum { ACROSS = (ALONG_K ? TILE_K : WIDTH) / PACK };
    typedef Real Slab[TILE_K][WIDTH + 4];
    const Element* lines[TURNS];  // null past the edge
    Pack<Element, PACK> waiting[TURNS];

    IDX_DEVICE int number(int turn) { return turn * THREADS + threadIdx.x; }
    IDX_DEVICE int line(int turn) {
        return ALONG_K ? number(turn) / ACROSS : threadIdx.x % ACROSS * PACK;
    }
    IDX_DEVICE int depth(int turn) {
        return ALONG_K ? threadIdx.x % ACROSS * PACK : number(turn) / ACROSS;
    }

    __device__ __forceinline__ Loader(Problem p, const Element* matrix, i64 first, i64 end) {
        IDX_EACH(turn, TURNS) {
            const bool is_inside = number(turn) < PACKS && first + line(turn) < end;
            lines[turn] =
                is_inside ? matrix + offset_of<ROLE, TENSOR>(p, first + line(turn)) : nullptr;
        }
    }
    __device__ __forceinline__ void fetch(Problem p, i64 k, i64 end_k) {
        IDX_EACH(turn, TURNS) {
            const i64 at = k + depth(turn);
            const bool is_inside = lines[turn] && at < end_k;
            const i64 offset = is_inside ? offset_of<K, TENSOR>(p, at) : 0;
            waiting[turn] = idx_read_pack<PACK>(lines[turn] + offset, is_inside);
        }
    }
    __device__ __forceinline__ void share(Slab& slab) const {
        IDX_EACH(turn, TURNS)
            if (number(turn) < PACKS)
                IDX_EACH(i, PACK)
                    slab[depth(turn) + i * ALONG_K][line(turn) + i * !ALONG_K] =
                        widen(waiting[turn][i]);
    }
};
typedef Loader<A, M, TILE_M, IDX_A_ALONG_K, IDX_A_PACK> LoaderA;
typedef Loader<B, N, TILE_N, IDX_B_ALONG_K, IDX_B_PACK> LoaderB;

IDX_KERNEL(THREADS) idx_gemm(IDX_WORDS(WORDS) p) {
    struct alignas(16) Slabs {
        LoaderA::Slab a;
        LoaderB::Slab b;
    };
    __shared__ Slabs slabs;
    Task task;
    if (!find_task<false>(p, task)) return;
    const i64 chunk = p.at[CHUNK], columns = p.at[SIZES + N];
    i64 k = task.start;
    if (task.window >= 0) {
        k += parts_of(task.window * chunk - task.start, chunk) * chunk;
        if (k == task.start || k >= task.stop) return;
    }
    i64 end_k = least(k + chunk, task.stop);
    const Element* b = (const Element*)p.at[B] + offset_of<BATCH, B>(p, task.batch);
    if ((int)PAIRED == M) {
        if (k == end_k) return;
        task.m = k, task.end_m = end_k, k = 0, end_k = p.at[SIZES + K];
        b += task.segment * p.at[SEGMENT_STRIDE];
    }

    LoaderA loader_a(p, (const Element*)p.at[A] + offset_of<BATCH, A>(p, task.batch), task.m,
                     task.end_m);
    LoaderB loader_b(p, b, task.n, columns);
    const int down = threadIdx.x / 16, across = threadIdx.x % 16;
    Real sums[ROWS][COLUMNS] = {};
    loader_a.fetch(p, k, end_k), loader_b.fetch(p, k, end_k);
    for (; k < end_k; k += TILE_K) {
        loader_a.share(slabs.a), loader_b.share(slabs.b);
        __syncthreads();
        loader_a.fetch(p, k + TILE_K, end_k), loader_b.fetch(p, k + TILE_K, end_k);
#pragma unroll 4
        for (int step = 0; step < TILE_K; ++step) {
            Real y[COLUMNS];
            IDX_EACH(j, COLUMNS) y[j] = slabs.b[step][place<COLUMNS>(across, j)];
            IDX_EACH(i, ROWS) {
                const Real x = slabs.a[step][place<ROWS>(down, i)];
                IDX_EACH(j, COLUMNS) sums[i][j] = idx_fma(x, y[j], sums[i][j]);
            }
        }
        __syncthreads();
    }

    const bool is_partial = (int)PAIRED != M && task.stop - task.start > chunk;
    Real* partial =
        partial_sums(p, task, task.window >= 0 ? 2 * task.window + 1 : 2 * (task.start / chunk));
    Element* c = result_of(p, task);
    IDX_EACH(i, ROWS) {
        const i64 m = task.m + place<ROWS>(down, i);
        if (m >= task.end_m) continue;
        Element* row = c + offset_of<M, C>(p, m);
        IDX_EACH(run, COLUMNS / IDX_C_PACK) {
            const i64 n = task.n + place<COLUMNS>(across, run * IDX_C_PACK);
            if (n >= columns) continue;
            const Real* own = &sums[i][run * IDX_C_PACK];
            if (is_partial) {
                IDX_EACH(j, IDX_C_PACK) idx_write(partial + m * columns + n + j, own[j]);
            } else {
                Pack<Element, IDX_C_PACK> pack;
                IDX_EACH(j, IDX_C_PACK) pack[j] = finish(p, own[j], task.batch, m, n + j);
                idx_write_pack(row + offset_of<N, C>(p, n), pack);
            }
        }
    }
}

// Adds up, in order, the chunks of the long segment that starts in a window.
IDX_KERNEL(THREADS) idx_gemm_join(IDX_WORDS(WORDS) p) {
    Task task;
    if (!find_task<true>(p, task)) return;
    const i64 chunks = parts_of(task.stop - task.start, p.at[CHUNK]), columns = p.at[SIZES + N];
    if (chunks < 2 || task.start < task.window * p.at[CHUNK]) return;
    for (int at = threadIdx.x; at < TILE_M * TILE_N; at += THREADS) {
        const i64 m = task.m + at / TILE_N, n = task.n + at % TILE_N;
        if (m >= task.end_m || n >= columns) continue;
        Real sum = idx_read(partial_sums(p, task, 2 * task.window) + m * columns + n);
        for (i64 later = 1; later < chunks; ++later)
            sum += idx_read(partial_sums(p, task, 2 * (task.window + later) + 1) + m * columns + n);
        idx_write(result_of(p, task) + offset_of<M, C>(p, m) + offset_of<N, C>(p, n),
                  finish(p, sum, task.batch, m, n));
    }
}

#endif

