// ---- The kernels that `GpuDriver` asks for ----
//
// idxc/runtime/gpu/slots.py says what their words mean. The driver defines that file's constants.

enum { THREADS = 256 };

// `kind` is an integer type's size in bytes, or 0 for unsigned bytes. These accesses are plain,
// since `idx_read` may not see what its own kernel has written.
IDX_INLINE i64 integer_at(i64 array, i64 position, i64 kind) {
    return kind == 8   ? ((const i64*)array)[position]
           : kind == 4 ? ((const int*)array)[position]
           : kind == 2 ? ((const short*)array)[position]
           : kind == 1 ? ((const signed char*)array)[position]
                       : ((const unsigned char*)array)[position];
}

// A plan's array, of 4 or 8 bytes to an item.
struct Array {
    i64 address, kind;
    __device__ i64 operator[](i64 at) const {
        return kind == 8 ? ((const i64*)address)[at] : ((const int*)address)[at];
    }
    __device__ void set(i64 at, i64 value) const {
        if (kind == 8) ((i64*)address)[at] = value; else ((int*)address)[at] = value;
    }
};

// The words of this block's slot, and its number among that slot's blocks. A grid of two
// dimensions has spare blocks, whose number is -1. A null pointer for those would make AMD's
// compiler copy all the words to each thread's stack.
struct Share { const i64* words; i64 block; };

IDX_INLINE Share find_slot(const i64* words, int length) {
    const i64 block = idx_block();
    int at = 0;
    i64 start = 0;
    for (; at < (MAX_SLOTS - 1) * length && block >= words[at + length - 1]; at += length)
        start = words[at + length - 1];
    return {words + at, block < words[at + length - 1] ? block - start : -1};
}

IDX_KERNEL(THREADS) idx_check_keys(IDX_WORDS(3 + MAX_SLOTS * CHECK_WORDS) words) {
    enum { ITEMS = CHECK_BLOCK / THREADS };
    const i64 index_kind = words.at[0], verify = words.at[2];
    const auto [own, block] = find_slot(words.at + 3, CHECK_WORDS);
    if (block < 0) return;
    const Array keys = {own[CHECK_KEYS], words.at[1]};
    const i64 count = own[CHECK_COUNT], segments = own[CHECK_SEGMENTS];
    const i64 first = block * CHECK_BLOCK + threadIdx.x;
    i64 values[ITEMS], kept[ITEMS];
    IDX_EACH(n, ITEMS) {
        const i64 entry = first + n * THREADS < count ? first + n * THREADS : count - 1;
        values[n] = integer_at(own[CHECK_INDEX], entry * own[CHECK_STRIDE], index_kind);
        kept[n] = verify ? keys[entry] : -1;
    }
    IDX_EACH(n, ITEMS) {
        const i64 entry = first + n * THREADS, value = values[n];
        if (entry >= count) return;
        const bool is_bad = value < own[CHECK_LOWEST] || value >= segments;
        const i64 key = is_bad ? segments : value < 0 ? value + segments : value;
        if (key != kept[n]) {
            keys.set(entry, key);
            if (verify) *(i64*)own[CHECK_STATE] = own[CHECK_TICKET];
        }
        if (is_bad) idx_report(own[CHECK_ERRORS], own[CHECK_SITE], value, segments);
    }
}

// The sum of `value` over the threads before this one, and over the whole block.
struct Sums { i64 before, all; };

IDX_INLINE Sums scan_block(i64 value) {
    enum { TEAM = 16 };
    __shared__ i64 values[THREADS], teams[THREADS / TEAM];
    const int thread = threadIdx.x, team = thread / TEAM;
    values[thread] = value;
    __syncthreads();
    Sums sums = {0, 0};
    for (int other = team * TEAM; other < thread; ++other) sums.before += values[other];
    if (thread % TEAM == TEAM - 1) teams[team] = sums.before + value;
    __syncthreads();
    for (int other = 0; other < THREADS / TEAM; ++other) {
        sums.before += other < team ? teams[other] : 0;
        sums.all += teams[other];
    }
    return sums;
}

// Stores from `end` on, in order, each `pick(position)` that is not negative. Returns the new end.
template <class Pick> IDX_DEVICE i64 append(Array target, i64 end, i64 first, i64 last, Pick pick) {
    enum { ITEMS = 8 };
    for (i64 start = first; start < last; start += THREADS * ITEMS) {
        i64 entries[ITEMS], taken = 0;
        IDX_EACH(n, ITEMS) {
            const i64 position = start + threadIdx.x * ITEMS + n;
            const i64 entry = pick(position < last ? position : last - 1);
            entries[n] = position < last ? entry : -1;
            taken += entries[n] >= 0;
        }
        const Sums sums = scan_block(taken);
        i64 place = end + sums.before;
        IDX_EACH(n, ITEMS) if (entries[n] >= 0) target.set(place++, entries[n]);
        end += sums.all;
    }
    __syncthreads();
    return end;
}

// A stable radix sort, one bit at a time, that passes between `order` and `sorted_keys`.
IDX_KERNEL(THREADS) idx_repair(IDX_WORDS(1 + MAX_SLOTS * REPAIR_WORDS) words) {
    const Share share = find_slot(words.at + 1, REPAIR_WORDS);
    const i64 *const own = share.words, block = share.block, kind = words.at[0];
    if (block < 0) return;
    i64* const state = (i64*)own[REPAIR_STATE];
    const i64 ticket = state[0];
    if (state[1 + block] == ticket) return;

    const Array keys = {own[REPAIR_KEYS], kind}, offsets = {own[REPAIR_OFFSETS], kind};
    const Array order = {own[REPAIR_ORDER], kind}, sorted_keys = {own[REPAIR_SORTED_KEYS], kind};
    const i64 count = own[REPAIR_COUNT], bits = own[REPAIR_BITS], span = own[REPAIR_SPAN];
    const i64 low = block * span;
    const i64 high = low + span <= own[REPAIR_SEGMENTS] ? low + span : own[REPAIR_SEGMENTS] + 1;
    const auto holder = [=](i64 bit) {
        return Array{(bits - bit) % 2 ? sorted_keys.address : order.address, kind};
    };

    i64 below = 0;
    for (i64 entry = threadIdx.x; entry < count; entry += THREADS) below += keys[entry] < low;
    const i64 first = scan_block(below).all;
    const i64 last = append(holder(0), first, 0, count, [=](i64 entry) {
        const i64 key = keys[entry];
        return low <= key && key < high ? entry : -1;
    });
    for (i64 bit = 0; bit < bits; ++bit) {
        const Array source = holder(bit);
        for (i64 digit = 0, end = first; digit < 2; ++digit)
            end = append(holder(bit + 1), end, first, last, [=](i64 position) {
                const i64 entry = source[position];
                return ((keys[entry] - low) >> bit & 1) == digit ? entry : -1;
            });
    }
    for (i64 at = first + threadIdx.x; at < last; at += THREADS) sorted_keys.set(at, keys[order[at]]);
    __syncthreads();
    for (i64 segment = low + threadIdx.x; segment < high; segment += THREADS) {
        i64 begin = first;
        for (i64 end = last; begin < end;) {
            const i64 middle = (begin + end) / 2;
            if (sorted_keys[middle] < segment) begin = middle + 1; else end = middle;
        }
        offsets.set(segment, begin);
    }
    if (threadIdx.x) return;
    state[1 + block] = ticket;
    if (!block) *(i64*)own[REPAIR_NOTICE] = own[REPAIR_NUMBER];
}

IDX_KERNEL(THREADS) idx_check_offsets(IDX_WORDS(5) words) {
    const i64 page = words.at[0], site = words.at[1], length = words.at[2], count = words.at[3];
    const i64* offsets = (const i64*)words.at[4];
    const i64 at = idx_block() * THREADS + threadIdx.x;
    if (at >= length) return;
    const bool starts_well = at ? offsets[at] >= offsets[at - 1] : offsets[0] == 0;
    if (!starts_well || (at == length - 1 && offsets[at] != count))
        idx_report(page, site, offsets[at], count);
}

IDX_KERNEL(1) idx_guard(IDX_WORDS(2) words) {
    if (!*(const i64*)words.at[0]) return;
#ifndef __CUDACC__
    for (i64 sleeps = words.at[1]; sleeps; --sleeps) __builtin_amdgcn_s_sleep(127);
#endif
    idx_stop_device();
}
