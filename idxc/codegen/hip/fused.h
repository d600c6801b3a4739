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
