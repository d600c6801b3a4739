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

// C's maths library, as both vendors provide it on the device.
#define OF_ONE(name) float name##f(float); double name(double);
#define OF_TWO(name) float name##f(float, float); double name(double, double);
OF_ONE(acos) OF_ONE(acosh) OF_ONE(asin) OF_ONE(asinh) OF_ONE(atan) OF_ONE(atanh) OF_ONE(cbrt)
OF_ONE(ceil) OF_ONE(cos) OF_ONE(cosh) OF_ONE(erf) OF_ONE(erfc) OF_ONE(exp) OF_ONE(exp2)
OF_ONE(expm1) OF_ONE(fabs) OF_ONE(floor) OF_ONE(lgamma) OF_ONE(log) OF_ONE(log10) OF_ONE(log1p)
OF_ONE(log2) OF_ONE(rint) OF_ONE(round) OF_ONE(sin) OF_ONE(sinh) OF_ONE(sqrt) OF_ONE(tan)
OF_ONE(tanh) OF_ONE(tgamma) OF_ONE(trunc)
OF_TWO(atan2) OF_TWO(copysign) OF_TWO(fmod) OF_TWO(hypot) OF_TWO(nextafter) OF_TWO(pow)
float fmaf(float, float, float);
double fma(double, double, double);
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
