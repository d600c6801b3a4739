#define IDX_USUAL_THREADS 256
#define IDX_FEW 64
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
#define IDX_STOPS_AT_ONCE 1
#elif defined(__HIP__)
#define IDX_KERNEL(threads) extern "C" __global__ void __launch_bounds__(threads)
#define IDX_WORDS(count) const Words<count>
#define IDX_SHUFFLE_XOR(team, value, distance) ((void)(team), __shfl_xor(value, distance, IDX_WAVE))
#define IDX_STOPS_AT_ONCE 0
#define IDX_TRAP() __builtin_trap()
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

IDX_INLINE uint32_t idx_mix(uint32_t word) {
    word = (word ^ word >> 16) * 0x7feb352du;
    word = (word ^ word >> 15) * 0x846ca68bu;
    return word ^ word >> 16;
}

/* As dialects/random_bits.py. It multiplies only 32 bits, so that a loop can vectorise. */
IDX_INLINE int32_t idx_random(int64_t key, int64_t position) {
    uint32_t low = (uint32_t)key, second = (uint32_t)((uint64_t)key >> 32) + low * 0x9e3779b1u;
    uint32_t word = idx_mix((uint32_t)position + low);
    return (int32_t)(idx_mix((word ^ (uint32_t)((uint64_t)position >> 32)) + second) >> 1);
}

// ---- Maths ----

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
#ifdef IDX_IN_PLACE  // the read-only cache is only for what the kernel never writes
template <class T> IDX_DEVICE T idx_read(const T* at) { return *at; }
#else
template <class T> IDX_DEVICE T idx_read(const T* at) { return __ldg(at); }
#endif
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

// ---- Errors ----

// Every later call on this GPU fails, so no result can be read. The host sees earlier stores first.
IDX_INLINE void idx_stop_device() {
#ifdef __CUDACC__
    asm volatile("membar.sys; trap;");
#else
    IDX_TRAP();
#endif
}

// Tells the host, which owns the page, with plain stores. On AMD's GPUs a later kernel stops the
// device, once the host has had time to print this.
IDX_INLINE void idx_report(i64 page, i64 site, i64 value, i64 bound) {
    i64* errors = (i64*)page;
    idx_write(errors + site, value);
    idx_write(errors + site + 1, bound + 1);
    idx_write(errors, (i64)1);
    if (IDX_STOPS_AT_ONCE) idx_stop_device();
}

// ---- What fused kernels share ----

// The host sets bit k where the k-th packed access meets a stride or an alignment that rules it
// out. That access then goes element by element, and the results are the same.
#ifndef IDX_UNPACKED
#define IDX_UNPACKED 0
#endif
#define IDX_PACKED(k) (!((uint64_t)(IDX_UNPACKED) >> (k) & 1))

// Addresses always have 64 bits. Unless the host sets this, every size, stride and thread number
// fits in 32, and saying so makes a step of an address one instruction instead of four.
#ifndef IDX_WIDE_NUMBERS
#define IDX_WIDE_NUMBERS 0
#endif
IDX_INLINE i64 idx_number(i64 value) { return IDX_WIDE_NUMBERS ? value : (uint32_t)value; }

// The host may choose another for `idx_main`, whose teams never pass a wave.
#ifndef IDX_THREADS
#define IDX_THREADS IDX_USUAL_THREADS
#endif
IDX_INLINE i64 idx_thread(i64 block) { return idx_number(block * IDX_THREADS + threadIdx.x); }

// The words begin with these. A directory follows, with a word for each task, and then the tasks.
enum { IDX_ERRORS, IDX_SCRATCH, IDX_BLOCKS, IDX_TASKS, IDX_DIRECTORY };

struct Task { int part; const i64* words; i64 block; };

// A directory word holds a task's first block (32 bits), its part (16) and where it starts (16).
IDX_INLINE Task idx_find_task(const i64* header, i64 block) {
    int low = 0;
    for (int high = header[IDX_TASKS]; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (header[IDX_DIRECTORY + middle] >> 32 <= block) low = middle; else high = middle;
    }
    const i64 word = header[IDX_DIRECTORY + low];
    return {(int)(word >> 16 & 0xffff), header + (word & 0xffff), block - (word >> 32)};
}

// Takes the fastest digit off a number.
IDX_INLINE i64 idx_take(i64& number, i64 base) {
    const i64 rest = IDX_WIDE_NUMBERS ? (uint64_t)number / base : (uint32_t)number / (uint32_t)base;
    const i64 digit = idx_number(number - rest * base);
    number = rest;
    return digit;
}

// Division of positions and sizes, which are never negative unless the numbers are wide.
IDX_INLINE i64 idx_position_floordiv(i64 a, i64 b) {
    if (IDX_WIDE_NUMBERS) return idx_floordiv(a, b);
    return (b ? (uint32_t)a : 0) / (b ? (uint32_t)b : 1);
}

IDX_INLINE i64 idx_position_rem(i64 a, i64 b) {
    if (IDX_WIDE_NUMBERS) return idx_rem(a, b);
    return (b ? (uint32_t)a : 0) % (b ? (uint32_t)b : 1);
}

// Whether an index is in range. One that is not becomes 0, and is reported.
IDX_INLINE bool idx_check(i64& checked, i64 index, i64 bound, bool wrap, bool wanted,
                          const i64* header, i64 site) {
    const i64 wrapped = wrap && index < 0 ? index + bound : index;
    const bool is_inside = (uint64_t)wrapped < (uint64_t)bound;
    checked = idx_number(wanted && is_inside ? wrapped : 0);
    if (__builtin_expect(wanted && !is_inside, 0)) idx_report(header[IDX_ERRORS], site, index, bound);
    return is_inside;
}

template <int N, class T> IDX_DEVICE bool idx_can_pack(const T* at, i64 step, Pack<bool, N> wanted) {
    bool can = step == 1 && (uint64_t)at % alignof(Pack<T, N>) == 0;
    IDX_EACH(v, N) can &= wanted[v];
    return can;
}

// N elements, `step` apart: as one pack if `is_packed`, and else one by one.
template <int N, class T>
IDX_DEVICE Pack<T, N> idx_load(const T* at, i64 step, bool is_packed, bool wanted) {
    if (is_packed) return idx_read_pack<N>(at, wanted);
    Pack<T, N> pack;
    IDX_EACH(v, N) pack[v] = idx_read_if(wanted, at + v * step);
    return pack;
}

// The same, where only the thread can tell: at the ragged end of a row, say.
template <int N, class T> IDX_DEVICE Pack<T, N> idx_load(const T* at, i64 step, Pack<bool, N> wanted) {
    if (idx_can_pack(at, step, wanted)) return idx_read_pack<N>(at);
    Pack<T, N> pack;
    IDX_EACH(v, N) pack[v] = idx_read_if(wanted[v], at + v * step);
    return pack;
}

template <int N, class T>
IDX_DEVICE void idx_store(T* at, Pack<T, N> pack, i64 step, bool is_packed, bool wanted) {
    if (!wanted) return;
    if (is_packed) return idx_write_pack(at, pack);
    IDX_EACH(v, N) idx_write(at + v * step, pack[v]);
}

template <int N, class T>
IDX_DEVICE void idx_store(T* at, Pack<T, N> pack, i64 step, Pack<bool, N> wanted) {
    if (idx_can_pack(at, step, wanted)) return idx_write_pack(at, pack);
    IDX_EACH(v, N) if (wanted[v]) idx_write(at + v * step, pack[v]);
}

// Combines a value over a team. Every lane gets the same bits.
template <class T, class Combine> IDX_DEVICE T idx_fold(T value, int lanes, Combine combine) {
    IDX_UNROLL for (int distance = 16; distance; distance /= 2)
        if (distance < lanes) value = combine(value, idx_shuffle_xor(value, distance, lanes));
    return value;
}

// ---- The sorted schedule ----
//
// A segment of n entries has max(1, n / CHUNK) chunks, counted from its start, and the last takes
// the remainder. A thread adds up a chunk in registers, in order. A segment with one chunk is then
// finished. A hot one has more: each leaves a partial result, and the fix-up pass combines them.
//
// No list of hot segments is needed. Cut the sorted positions into windows of CHUNK. A chunk of a
// hot segment is at least that long, so it covers the last position of the window that it starts
// in, and no other starts there. The key at that position names it, and the window is its slot.

#ifndef IDX_WIDE_PLANS
#define IDX_WIDE_PLANS 0
#endif

struct Plan {
    i64 order, keys, offsets;  // addresses
    i64 segments;
};

IDX_INLINE i64 idx_plan_at(i64 array, i64 position, bool wanted = true) {
    if (IDX_WIDE_PLANS) return idx_read_if(wanted, (const i64*)array + position);
    return idx_read_if(wanted, (const uint32_t*)array + position);
}

IDX_INLINE i64 idx_segment_size(const Plan& plan, i64 segment) {
    return idx_plan_at(plan.offsets, segment + 1) - idx_plan_at(plan.offsets, segment);
}

// The positions from `begin` to `end`, in a segment of so many chunks. With no chunks, no work.
struct Run { i64 segment, begin, end, chunks; };

IDX_INLINE Run idx_whole(i64 segment, i64 begin, i64 end, i64 chunk) {
    return {segment, begin, end, end - begin < 2 * chunk ? 1 : (i64)((uint64_t)(end - begin) / chunk)};
}

IDX_INLINE Run idx_chunk_of(Run whole, i64 number, i64 chunk) {
    const i64 begin = whole.begin + number * chunk;
    return {whole.segment, begin, number + 1 == whole.chunks ? whole.end : begin + chunk, whole.chunks};
}

IDX_INLINE Run idx_segment(const Plan& plan, i64 segment, i64 chunk) {
    const i64 begin = idx_plan_at(plan.offsets, segment);
    return idx_whole(segment, begin, idx_plan_at(plan.offsets, segment + 1), chunk);
}

// An entry with a bad index has a key past the last segment.
IDX_INLINE Run idx_segment_at(const Plan& plan, i64 position, i64 chunk) {
    const i64 segment = idx_plan_at(plan.keys, position);
    return segment < plan.segments ? idx_segment(plan, segment, chunk) : Run{};
}

// The segment, unless it is hot.
IDX_INLINE Run idx_short_segment(const Plan& plan, i64 segment, i64 chunk) {
    const Run whole = idx_segment(plan, segment, chunk);
    return whole.chunks == 1 ? whole : Run{};
}

// The chunk of a hot segment that starts in this window.
IDX_INLINE Run idx_hot_chunk(const Plan& plan, i64 window, i64 chunk) {
    const Run whole = idx_segment_at(plan, (window + 1) * chunk - 1, chunk);
    const i64 number = window - (uint64_t)whole.begin / chunk;
    return whole.chunks > 1 && number < whole.chunks ? idx_chunk_of(whole, number, chunk) : Run{};
}

// In the fix-up pass one thread combines up to IDX_FEW partial results, and a team combines more.
// The hot segment that starts in this window. For teams, windows are IDX_FEW chunks long.
IDX_INLINE Run idx_hot_segment(const Plan& plan, i64 window, i64 chunk, bool for_team) {
    const i64 length = for_team ? IDX_FEW * chunk : chunk;
    const Run whole = idx_segment_at(plan, (window + 1) * length - 1, chunk);
    const bool is_mine = whole.chunks > 1 && (whole.chunks > IDX_FEW) == for_team;
    return is_mine && whole.begin >= window * length ? whole : Run{};
}

// Combines a value over the whole block, for its first lane.
template <class T, class Combine> IDX_DEVICE T idx_fold_block(T value, Combine combine) {
    __shared__ T teams[IDX_THREADS / 32];
    value = idx_fold(value, 32, combine);
    __syncthreads();
    if (threadIdx.x % 32 == 0) teams[threadIdx.x / 32] = value;
    __syncthreads();
    return idx_fold(teams[threadIdx.x % (IDX_THREADS / 32)], IDX_THREADS / 32, combine);
}
