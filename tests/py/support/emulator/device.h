// What a .hip file finds when the emulator builds it: the device's API, as plain C++.
// It includes no system header, since a test builds hundreds of kernels.

struct Index { unsigned x, y, z; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };

extern "C" {
extern Index threadIdx, blockIdx, blockDim, gridDim;
// Run-time choices here, so that one build serves them all.
extern int emulator_wave, emulator_stops_at_once;
extern unsigned long long emulator_unpacked, emulator_wide_numbers, emulator_wide_plans;
void __syncthreads();
unsigned long long emulator_shuffle_xor(unsigned long long team, unsigned long long bits, int distance);
void emulator_note_atomic();
void emulator_trap();
void emulator_sleep(int);

#define EMULATOR_MATHS(name) float name##f(float); double name(double);
EMULATOR_MATHS(floor) EMULATOR_MATHS(sqrt) EMULATOR_MATHS(exp) EMULATOR_MATHS(expm1)
EMULATOR_MATHS(log) EMULATOR_MATHS(log1p) EMULATOR_MATHS(tanh) EMULATOR_MATHS(sin)
EMULATOR_MATHS(cos) EMULATOR_MATHS(erf) EMULATOR_MATHS(erfc) EMULATOR_MATHS(fabs)
EMULATOR_MATHS(asinh) EMULATOR_MATHS(acosh)
float hypotf(float, float);
float powf(float, float), fmodf(float, float), copysignf(float, float), fmaf(float, float, float);
double pow(double, double), fmod(double, double), copysign(double, double);
double hypot(double, double), fma(double, double, double);
}

#ifndef EMULATOR_ITSELF
#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static  // blocks run one after another
#define unsafeAtomicAdd atomicAdd
#define __builtin_amdgcn_s_sleep emulator_sleep

#define IDX_WAVE emulator_wave
#define IDX_UNPACKED emulator_unpacked
#define IDX_WIDE_NUMBERS emulator_wide_numbers
#define IDX_WIDE_PLANS emulator_wide_plans
#define IDX_KERNEL(threads) extern "C" void
#define IDX_WORDS(count) const Words<count>&
#define IDX_SHUFFLE_XOR shuffle_xor
#define IDX_STOPS_AT_ONCE emulator_stops_at_once
#define IDX_TRAP emulator_trap

template <class T> T shuffle_xor(unsigned long long team, T value, int distance) {
    union { unsigned long long bits; T value; } word = {0};
    word.value = value;
    word.bits = emulator_shuffle_xor(team, word.bits, distance);
    return word.value;
}

template <class T> void atomicAdd(T* at, T value) {
    emulator_note_atomic();
    *at += value;
}
#endif
