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
