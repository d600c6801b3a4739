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

// A launch's words start with the kinds of its slots' dtypes.
#define IDX_SLOTS(length) IDX_WORDS(MAX_DTYPES + MAX_SLOTS * length)

IDX_INLINE i64 key_of(i64 value, i64 segments, i64 lowest) {
    return value < lowest || value >= segments ? segments : value < 0 ? value + segments : value;
}

IDX_KERNEL(THREADS) idx_check_keys(IDX_SLOTS(CHECK_WORDS) words) {
    enum { ITEMS = CHECK_BLOCK / THREADS };
    const auto [own, block] = find_slot(words.at + MAX_DTYPES, CHECK_WORDS);
    if (block < 0) return;
    const Array keys = {own[CHECK_KEYS], words.at[1]};
    const i64 count = own[CHECK_COUNT], segments = own[CHECK_SEGMENTS], ticket = own[CHECK_TICKET];
    const i64 first = block * CHECK_BLOCK + threadIdx.x;
    i64* const state = (i64*)own[CHECK_STATE];
    if (first < own[CHECK_CLEARS]) state[first] = 0;
    i64 values[ITEMS], kept[ITEMS];
    IDX_EACH(n, ITEMS) {
        const i64 entry = first + n * THREADS < count ? first + n * THREADS : count - 1;
        values[n] = integer_at(own[CHECK_INDEX], entry * own[CHECK_STRIDE], words.at[0]);
        kept[n] = ticket ? keys[entry] : -1;
    }
    IDX_EACH(n, ITEMS) {
        const i64 entry = first + n * THREADS, key = key_of(values[n], segments, own[CHECK_LOWEST]);
        if (entry >= count) return;
        if (key != kept[n]) {
            keys.set(entry, key + own[CHECK_BASE]);
            if (ticket) *state = ticket;
        }
        if (key == segments && own[CHECK_SITE])
            idx_report(own[CHECK_ERRORS], own[CHECK_SITE], values[n], segments);
    }
}

// Several threads count for each item, each in its own part of a tile of keys.
IDX_KERNEL(THREADS) idx_rank(IDX_SLOTS(RANK_WORDS) words) {
    enum { PARTS = THREADS / RANK_BLOCK, PART = RANK_COLUMNS / PARTS };
    __shared__ int tile[RANK_COLUMNS], counts[THREADS];
    const Share share = find_slot(words.at + MAX_DTYPES, RANK_WORDS);
    if (share.block < 0) return;
    const i64 *const own = share.words, kind = words.at[0], segments = own[RANK_SEGMENTS];
    const i64 index = own[RANK_INDEX], stride = own[RANK_STRIDE], lowest = own[RANK_LOWEST];
    const int thread = threadIdx.x, count = own[RANK_COUNT], run = own[RANK_RUN];
    const int item = share.block * RANK_BLOCK + thread % RANK_BLOCK;
    const int first = share.block * RANK_BLOCK & -run;
    const int last = first + run < count ? first + run : count, position = item < count ? item : 0;
    const i64 value = item < count ? integer_at(index, item * stride, kind) : 0;
    const int key = item < count ? key_of(value, segments, lowest) : item - count;
    int before = 0;
    for (int start = first; start < last; start += RANK_COLUMNS) {
        const int filled = last - start < RANK_COLUMNS ? last - start : RANK_COLUMNS;
        for (int at = thread; at < filled; at += THREADS)
            tile[at] = key_of(integer_at(index, (start + at) * stride, kind), segments, lowest);
        __syncthreads();
        const int low = thread / RANK_BLOCK * PART, high = low + PART < filled ? low + PART : filled;
        for (int at = low; at < high; ++at) before += tile[at] < key + (start + at < position);
        __syncthreads();
    }
    counts[thread] = before;
    __syncthreads();
    i64* const state = (i64*)own[RANK_STATE];
    if (!share.block && thread < own[RANK_CLEARS]) state[thread] = 0;
    if (thread >= RANK_BLOCK || item >= own[RANK_ITEMS]) return;
    int place = first;
    IDX_EACH(n, PARTS) place += counts[thread + n * RANK_BLOCK];
    if (item >= count) {
        ((int*)own[RANK_OFFSETS])[key] = place;
        return;
    }
    ((int*)own[RANK_ORDER])[place] = item;
    ((int*)own[RANK_SORTED_KEYS])[place] = key;
    if (own[RANK_CLEARS]) ((int*)(state + own[RANK_CLEARS]))[item] = key;
    if (key == segments && own[RANK_SITE])
        idx_report(own[RANK_ERRORS], own[RANK_SITE], value, segments);
}

IDX_KERNEL(THREADS) idx_merge(IDX_SLOTS(MERGE_WORDS) words) {
    enum { RUN = 1 << RUN_BITS };
    const auto [own, block] = find_slot(words.at + MAX_DTYPES, MERGE_WORDS);
    const int item = block * MERGE_BLOCK + threadIdx.x, count = own[MERGE_COUNT];
    if (block < 0 || item >= own[MERGE_ITEMS]) return;
    const int* const keys = (const int*)own[MERGE_RUN_KEYS];
    const int key = item < count ? keys[item] : item - count, position = item < count ? item : 0;
    int place = 0;
    for (int start = 0; start < count; start += MERGE_WAYS * RUN) {
        int before[MERGE_WAYS] = {};
        for (int step = RUN; step; step /= 2) IDX_EACH(n, MERGE_WAYS) {
            const int probe = start + n * RUN + before[n] + step - 1;
            const bool is_inside = before[n] < RUN && probe < count;
            const int other = keys[is_inside ? probe : 0];
            if (is_inside & (other < key + (probe < position))) before[n] += step;
        }
        IDX_EACH(n, MERGE_WAYS) place += before[n];
    }
    if (item >= count) {
        ((int*)own[MERGE_OFFSETS])[key] = place;
        return;
    }
    ((int*)own[MERGE_ORDER])[place] = ((const int*)own[MERGE_RUN_ORDER])[item];
    ((int*)own[MERGE_SORTED_KEYS])[place] = key;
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
IDX_KERNEL(THREADS) idx_repair(IDX_SLOTS(REPAIR_WORDS) words) {
    const Share share = find_slot(words.at + MAX_DTYPES, REPAIR_WORDS);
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

// Each item is an entry, which looks for its segment, and a segment, which narrows down the entries
// that would come its way.
IDX_KERNEL(THREADS) idx_expand_offsets(IDX_SLOTS(EXPAND_WORDS) words) {
    const Share share = find_slot(words.at + MAX_DTYPES, EXPAND_WORDS);
    const i64 *const own = share.words, given = words.at[0], kind = words.at[1];
    if (share.block < 0) return;
    const auto offset_at = [=](i64 at) {
        return integer_at(own[EXPAND_GIVEN], at * own[EXPAND_STRIDE], given);
    };
    const i64 at = share.block * EXPAND_BLOCK + threadIdx.x;
    const i64 length = own[EXPAND_LENGTH], count = own[EXPAND_COUNT];
    if (at < count) {
        i64 segment = 0;
        for (i64 high = length - 2; segment < high;) {
            const i64 middle = (segment + high + 1) >> 1;
            if (offset_at(middle) <= at) segment = middle; else high = middle - 1;
        }
        ((i64*)own[EXPAND_IDS])[at] = segment;
        if (own[EXPAND_BOUNDS]) {
            Array{own[EXPAND_ORDER], kind}.set(at, at);
            Array{own[EXPAND_KEYS], kind}.set(at, segment);
        }
    }
    if (at < own[EXPAND_BOUNDS]) {
        i64 begin = 0, end = count;
        for (i64 low = 0, high = length - 2; low < high;) {
            const i64 middle = (low + high + 1) >> 1, offset = offset_at(middle);
            const i64 split = offset < begin ? begin : offset > end ? end : offset;
            if (at >= middle) low = middle, begin = split; else high = middle - 1, end = split;
        }
        Array{own[EXPAND_OFFSETS], kind}.set(at, at < length - 1 ? begin : count);
    }
    if (at >= length) return;
    const i64 offset = offset_at(at);
    const bool starts_well = at ? offset >= offset_at(at - 1) : offset == 0;
    if (!starts_well || (at == length - 1 && offset != count))
        idx_report(own[EXPAND_ERRORS], own[EXPAND_SITE], offset, count);
}

// There is one more item than entries, which ends the last segment.
IDX_KERNEL(THREADS) idx_list_distinct(IDX_SLOTS(LIST_WORDS) words) {
    const auto [own, block] = find_slot(words.at + MAX_DTYPES, LIST_WORDS);
    const i64 at = block * LIST_BLOCK + threadIdx.x, kind = words.at[2];
    const i64 start = own[LIST_START], count = own[LIST_COUNT], base = own[LIST_BASE];
    if (block < 0 || at > count) return;
    const Array sorted = {own[LIST_SORTED_KEYS], words.at[0]}, changes = {own[LIST_CHANGES], kind};
    const i64 key = at < count ? sorted[start + at] - base : -1;
    const i64 previous = at ? sorted[start + at - 1] - base : -2;
    i64 segment = 0;
    if (at) {
        segment = (start + at > 1 ? changes[start + at - 2] : 0) - (start ? changes[start - 1] : 0);
        segment += key != previous;
    }
    if (key != previous) Array{own[LIST_OFFSETS], kind}.set(segment, at);
    if (at == count) {
        ((i64*)own[LIST_FOUND])[0] = segment;
        ((i64*)own[LIST_FOUND])[1] = previous;
        return;
    }
    const Array entries = {own[LIST_SORTED_ORDER], words.at[1]};
    Array{own[LIST_ORDER], kind}.set(at, entries[start + at] - own[LIST_FIRST]);
    Array{own[LIST_KEYS], kind}.set(at, segment);
    if (key != previous) ((i64*)own[LIST_ROWS])[segment] = key;
}

IDX_KERNEL(1) idx_guard(IDX_WORDS(2) words) {
    if (!*(const i64*)words.at[0]) return;
#ifndef __CUDACC__
    for (i64 sleeps = words.at[1]; sleeps; --sleeps) __builtin_amdgcn_s_sleep(127);
#endif
    idx_stop_device();
}
