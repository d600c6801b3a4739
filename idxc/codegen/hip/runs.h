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
