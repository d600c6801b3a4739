// ---- The schedule with atomics ----

#if defined(__CUDACC__)
#define IDX_ADD(T, type, constraint)                                                   \
    IDX_INLINE void idx_add(T* at, T value) {                                          \
        asm volatile("red.global.add." type " [%0], %1;" :: "l"(at), constraint(value)); \
    }
IDX_ADD(float, "f32", "f") IDX_ADD(double, "f64", "d")
IDX_ADD(int32_t, "s32", "r") IDX_ADD(int64_t, "u64", "l")
#else
// On floats the plain atomicAdd is a compare-and-swap loop.
IDX_INLINE void idx_add(float* at, float value) { unsafeAtomicAdd(at, value); }
IDX_INLINE void idx_add(double* at, double value) { unsafeAtomicAdd(at, value); }
IDX_INLINE void idx_add(int32_t* at, int32_t value) { atomicAdd(at, value); }
IDX_INLINE void idx_add(int64_t* at, int64_t value) { atomicAdd((uint64_t*)at, (uint64_t)value); }
#endif

template <int N, class T> IDX_DEVICE void idx_add_pack(T* at, Pack<T, N> pack) {
    IDX_EACH(v, N) idx_add(at + v, pack[v]);
}

#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1201
IDX_INLINE void idx_add_pack(float* at, Pack<float, 4> p) {
    asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
                 :: "l"(at), "f"(p[0]), "f"(p[1]), "f"(p[2]), "f"(p[3]));
}
#endif

template <int N, class T>
IDX_DEVICE void idx_accumulate(T* at, Pack<T, N> pack, i64 step, bool is_packed, bool wanted) {
    if (!wanted) return;
    if (is_packed) return idx_add_pack(at, pack);
    IDX_EACH(v, N) idx_add(at + v * step, pack[v]);
}

template <int N, class T>
IDX_DEVICE void idx_accumulate(T* at, Pack<T, N> pack, i64 step, Pack<bool, N> wanted) {
    if (idx_can_pack(at, step, wanted)) return idx_add_pack(at, pack);
    IDX_EACH(v, N) if (wanted[v]) idx_add(at + v * step, pack[v]);
}
