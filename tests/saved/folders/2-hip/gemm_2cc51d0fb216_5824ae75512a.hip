// Batched GEMM on f32, in any layout.

// ---- What differs between AMD's compiler and NVIDIA's ----

#if defined(__HIP__) && !defined(__HIPCC_RTC__)
#include <hip/hip_runtime.h>
#endif
#ifdef __clang__
#pragma clang fp contract(off)
#endif

// Macros, since the run-time compilers have no <stdint.h> but may define some of its names.
#define int8_t signed char
#define int16_t short
#define int32_t int
#define int64_t long long
#define uint8_t unsigned char
#define uint16_t unsigned short
#define uint32_t unsigned
#define uint64_t unsigned long long
typedef int64_t i64;

#define IDX_DEVICE static __device__ __forceinline__
#define IDX_INLINE [[maybe_unused]] IDX_DEVICE
#define IDX_UNROLL _Pragma("unroll")
#define IDX_EACH(i, count) IDX_UNROLL for (int i = 0; i < (count); ++i)

#ifndef IDX_WAVE
#if defined(__GFX9__)
#define IDX_WAVE 64
#elif defined(__AMDGCN_WAVEFRONT_SIZE__)
#define IDX_WAVE __AMDGCN_WAVEFRONT_SIZE__
#else
#define IDX_WAVE 32
#endif
#endif

// A kernel has one argument: 64-bit words, which hold addresses and numbers.
template <int COUNT> struct Words { i64 at[COUNT]; };

#if defined(__CUDACC__)
// Without the second bound, ptxas saves registers by waiting for each load before it issues the next.
#define IDX_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads, 1)
#define IDX_WORDS(count) const __grid_constant__ Words<count>
#define IDX_SHUFFLE_XOR(team, value, distance) __shfl_xor_sync((uint32_t)(team), value, distance)
#elif defined(__HIP__)
#define IDX_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define IDX_WORDS(count) const Words<count>
#define IDX_SHUFFLE_XOR(team, value, distance) ((void)(team), __shfl_xor(value, distance, IDX_WAVE))
#endif

/* Scalar helpers for C and HIP. The target defines IDX_INLINE and the fixed-width integers before
   this, and after it the f16 conversions and the maths functions, such as idx_exp_f32. */

IDX_INLINE float idx_f32_from_bits(uint32_t bits) {
    union { uint32_t bits; float value; } word = {bits};
    return word.value;
}

IDX_INLINE uint32_t idx_f32_to_bits(float value) {
    union { float value; uint32_t bits; } word = {value};
    return word.bits;
}

IDX_INLINE float idx_bf16_to_f32(uint16_t bits) { return idx_f32_from_bits((uint32_t)bits << 16); }

/* Rounds to nearest even. The carry would turn some NaNs into numbers, so they go apart. */
IDX_INLINE uint16_t idx_f32_to_bf16(float value) {
    uint32_t bits = idx_f32_to_bits(value);
    uint32_t rounded = bits + 0x7fffu + ((bits >> 16) & 1u);
    return (uint16_t)((value != value ? 0x7fc00000u : rounded) >> 16);
}

/* NaN propagates from either side. */
IDX_INLINE float idx_maximum_f32(float a, float b) { return (a > b) | (a != a) ? a : b; }
IDX_INLINE float idx_minimum_f32(float a, float b) { return (a < b) | (a != a) ? a : b; }
IDX_INLINE double idx_maximum_f64(double a, double b) { return (a > b) | (a != a) ? a : b; }
IDX_INLINE double idx_minimum_f64(double a, double b) { return (a < b) | (a != a) ? a : b; }

/* Floored, and safe from the two divisions that trap: by 0, and of the lowest integer by -1. */
IDX_INLINE int64_t idx_floordiv(int64_t a, int64_t b) {
    if (b > 0) return a >= 0 ? (int64_t)((uint64_t)a / (uint64_t)b) : ~(~a / b);
    if (b >= -1) return b == 0 ? 0 : (int64_t)(0 - (uint64_t)a);
    return a / b - (a % b > 0);
}

IDX_INLINE int64_t idx_rem(int64_t a, int64_t b) {
    return b == 0 ? 0 : (int64_t)((uint64_t)a - (uint64_t)idx_floordiv(a, b) * (uint64_t)b);
}

// ---- Maths ----

#define IDX_MATHS(name)                                            \
    IDX_INLINE float idx_##name##_f32(float x) { return name##f(x); } \
    IDX_INLINE double idx_##name##_f64(double x) { return name(x); }
IDX_MATHS(floor) IDX_MATHS(sqrt) IDX_MATHS(exp) IDX_MATHS(expm1) IDX_MATHS(log) IDX_MATHS(log1p)
IDX_MATHS(tanh) IDX_MATHS(sin) IDX_MATHS(cos) IDX_MATHS(erf)
IDX_INLINE float idx_abs_f32(float x) { return fabsf(x); }
IDX_INLINE double idx_abs_f64(double x) { return fabs(x); }
IDX_INLINE float idx_pow_f32(float x, float y) { return powf(x, y); }
IDX_INLINE double idx_pow_f64(double x, double y) { return pow(x, y); }
IDX_INLINE float idx_sigmoid_f32(float x) { return 1.0f / (1.0f + expf(-x)); }
IDX_INLINE double idx_sigmoid_f64(double x) { return 1.0 / (1.0 + exp(-x)); }
IDX_INLINE float idx_fma(float a, float b, float c) { return fmaf(a, b, c); }
IDX_INLINE double idx_fma(double a, double b, double c) { return fma(a, b, c); }

#ifdef __CUDACC__
IDX_INLINE float idx_f16_to_f32(uint16_t bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}
IDX_INLINE uint16_t idx_f32_to_f16(float value) {
    uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#else
IDX_INLINE float idx_f16_to_f32(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
IDX_INLINE uint16_t idx_f32_to_f16(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
#endif

// ---- Memory ----

template <class T, int N> struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
    T item[N];
    __device__ __forceinline__ T& operator[](int i) { return item[i]; }
    __device__ __forceinline__ const T& operator[](int i) const { return item[i]; }
};

// What one instruction moves.
template <int BYTES> struct Access { typedef uint4 Type; };
template <> struct Access<8> { typedef uint2 Type; };
template <> struct Access<4> { typedef uint32_t Type; };
template <> struct Access<2> { typedef uint16_t Type; };
template <> struct Access<1> { typedef uint8_t Type; };

// Addresses arrive as integers, so the compiler has to be told that they are in global memory.
#if defined(__AMDGCN__)
template <class T> struct Native { typedef T Type; };
template <> struct Native<uint4> { typedef uint32_t Type __attribute__((ext_vector_type(4))); };
template <> struct Native<uint2> { typedef uint32_t Type __attribute__((ext_vector_type(2))); };
#define IDX_GLOBAL(T, at) ((__attribute__((address_space(1))) typename Native<T>::Type*)(i64)(at))
template <class T> IDX_DEVICE T idx_read(const T* at) {
    union Bits { typename Native<T>::Type native; T value; __device__ Bits() {} } bits;
    bits.native = *IDX_GLOBAL(T, at);
    return bits.value;
}
template <class T> IDX_DEVICE void idx_write(T* at, T value) {
    *IDX_GLOBAL(T, at) = *(typename Native<T>::Type*)&value;
}
#elif defined(__CUDACC__)
template <class T> IDX_DEVICE T idx_read(const T* at) { return __ldg(at); }
// In PTX, since assuming __isGlobal(at) makes NVRTC 13.0 fail on some stores of bytes.
#define IDX_WRITE(T, instruction, ...) \
    IDX_INLINE void idx_write(T* at, T x) { asm volatile("st.global" instruction :: "l"(at), __VA_ARGS__); }
IDX_WRITE(int8_t, ".b8 [%0], %1;", "r"((int)x)) IDX_WRITE(uint8_t, ".b8 [%0], %1;", "r"((int)x))
IDX_WRITE(int16_t, ".b16 [%0], %1;", "h"(x)) IDX_WRITE(uint16_t, ".b16 [%0], %1;", "h"(x))
IDX_WRITE(int32_t, ".b32 [%0], %1;", "r"(x)) IDX_WRITE(uint32_t, ".b32 [%0], %1;", "r"(x))
IDX_WRITE(float, ".f32 [%0], %1;", "f"(x)) IDX_WRITE(double, ".f64 [%0], %1;", "d"(x))
IDX_WRITE(int64_t, ".b64 [%0], %1;", "l"(x))
IDX_WRITE(uint2, ".v2.b32 [%0], {%1, %2};", "r"(x.x), "r"(x.y))
IDX_WRITE(uint4, ".v4.b32 [%0], {%1, %2, %3, %4};", "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w))
#else
template <class T> IDX_DEVICE T idx_read(const T* at) { return *at; }
template <class T> IDX_DEVICE void idx_write(T* at, T value) { *at = value; }
#endif

template <class T> IDX_DEVICE T idx_read_if(bool wanted, const T* at) {
    return wanted ? idx_read(at) : (T)0;
}

template <class T, int N> union Moved {
    typedef typename Access<N * sizeof(T)>::Type Unit;
    enum { UNITS = N * sizeof(T) / sizeof(Unit) };
    Unit units[UNITS];
    Pack<T, N> pack;
    __device__ __forceinline__ Moved() {}
};

template <int N, class T> IDX_DEVICE Pack<T, N> idx_read_pack(const T* at, bool wanted = true) {
    typedef typename Moved<T, N>::Unit Unit;
    Moved<T, N> moved;
    IDX_EACH(i, moved.UNITS) moved.units[i] = wanted ? idx_read((const Unit*)at + i) : Unit{};
    return moved.pack;
}

template <int N, class T> IDX_DEVICE void idx_write_pack(T* at, Pack<T, N> pack) {
    Moved<T, N> moved;
    moved.pack = pack;
    IDX_EACH(i, moved.UNITS) idx_write((typename Moved<T, N>::Unit*)at + i, moved.units[i]);
}

// ---- Threads ----

// A grid gets a second dimension, and with it some spare blocks, when one would be too long.
IDX_INLINE i64 idx_block() { return (i64)blockIdx.y * gridDim.x + blockIdx.x; }

// Swaps values within a team of adjacent lanes: a power of two, and never more than 32, so that
// nothing depends on the wave's width. Other teams of the wave need not be here.
template <class T> IDX_DEVICE T idx_shuffle_xor(T value, int distance, int lanes) {
    const uint64_t team = ((1ull << lanes) - 1) << (threadIdx.x % IDX_WAVE & -lanes);
    return (T)IDX_SHUFFLE_XOR(team, +value, distance);
}

typedef float Element;
typedef float Real;
IDX_DEVICE Real widen(Element x) { return x; }
IDX_DEVICE Element narrow(Real x) { return x; }
enum { RANK = 2 };  // the axes of each role

// ---- C[batch, m, n] = the sum over k of A[batch, m, k] * B[batch, k, n] ----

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

enum { A, B, C };
enum { BATCH, M, N, K, NO_ROLE };
enum { THREADS = 256, TILE_M = IDX_TILE_M, TILE_N = IDX_TILE_N, TILE_K = 16, PAIRED = IDX_PAIRED };
// The words of the argument. Each axis has a size, and its strides in A, B and C.
enum { PARTIALS = 3, ORDER, KEYS, OFFSETS };
enum { SEGMENTS = OFFSETS + 1, SEGMENT_STRIDE, PER_ENTRY, CHUNK, WINDOWS, SIZES };
enum { AXES = SIZES + 4, WORDS = AXES + 16 * RANK };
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
    enum { FIRST = AXES + 4 * RANK * ROLE };
    i64 offset = 0;
    IDX_EACH(inner, RANK - 1) {
        const int axis = FIRST + 4 * (RANK - 1 - inner);
        offset += take(at, p.at[axis]) * p.at[axis + 1 + TENSOR];
    }
    if (ROLE == (int)PAIRED) at = plan_number(p, ORDER, at);
    return offset + at * p.at[FIRST + 1 + TENSOR];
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
                if (m + i < rows) idx_write(column + offset_of<M, C>(p, m + i), narrow(sums[i][j]));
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
                IDX_EACH(j, IDX_C_PACK) pack[j] = narrow(own[j]);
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
        idx_write(result_of(p, task) + offset_of<M, C>(p, m) + offset_of<N, C>(p, n), narrow(sum));
    }
}

#endif

