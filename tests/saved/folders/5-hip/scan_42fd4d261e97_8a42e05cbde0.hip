// Running sums of bf16 along the middle of three axes, from its first element.
#include "idxc_dcfe4fe4e9dc.h"

typedef uint16_t Element;
typedef float Sum;
IDX_INLINE Sum widen(Element x) { return idx_bf16_to_f32(x); }
IDX_INLINE Element narrow(Sum x) { return idx_f32_to_bf16(x); }
enum { IS_REVERSED = 0 };

constexpr int TILE = 1024;
// `runtime/gpu/scan.py` describes the tiles, the chunks and these words.
enum { THREADS = 256, EACH = TILE / THREADS };
enum { FROM, TO, TOTALS, FROM_STRIDES, TO_STRIDES = FROM_STRIDES + 3, OUTER = TO_STRIDES + 3 };
enum { LENGTH = OUTER + 1, INNER, INNER_BITS, LENGTH_BITS, CHUNK, CHUNKS, STORES, WORDS };

IDX_KERNEL(THREADS) idx_scan(IDX_WORDS(WORDS) p) {
    __shared__ Sum sums[TILE];
    const int low = (int)p.at[INNER_BITS], high = low + (int)p.at[LENGTH_BITS];
    const int width = 1 << low, depth = 1 << (high - low);
    const i64 length = p.at[LENGTH], chunks = p.at[CHUNKS], across = (p.at[INNER] + width - 1) >> low;
    const i64 chunk = idx_block() / across % chunks, begin = chunk * p.at[CHUNK];
    const i64 end = begin + p.at[CHUNK] < length ? begin + p.at[CHUNK] : length;
    const i64 first_outer = idx_block() / across / chunks * (TILE >> high);
    if (first_outer >= p.at[OUTER]) return;

    const Element* from[EACH];  // null past an edge
    Element* to[EACH];
    Sum *totals[EACH], before[EACH] = {}, carry[EACH] = {};
    IDX_EACH(i, EACH) {
        const int place = i * THREADS + threadIdx.x;
        const i64 outer = first_outer + (place >> high);
        const i64 inner = idx_block() % across * width + (place & (width - 1));
        from[i] = nullptr;
        if (outer >= p.at[OUTER] || inner >= p.at[INNER]) continue;
        from[i] = (const Element*)p.at[FROM] + outer * p.at[FROM_STRIDES] + inner * p.at[FROM_STRIDES + 2];
        to[i] = (Element*)p.at[TO] + outer * p.at[TO_STRIDES] + inner * p.at[TO_STRIDES + 2];
        totals[i] = (Sum*)p.at[TOTALS] + (outer * p.at[INNER] + inner) * chunks;
        for (i64 earlier = 0; p.at[STORES] && earlier < chunk; ++earlier) before[i] += totals[i][earlier];
    }

    for (i64 start = begin; start < end; start += depth) {
        i64 at[EACH];  // negative past an edge
        IDX_EACH(i, EACH) {
            const int place = i * THREADS + threadIdx.x;
            const i64 along = start + (place >> low & (depth - 1));
            at[i] = !from[i] || along >= end ? -1 : IS_REVERSED ? length - 1 - along : along;
            sums[place] = at[i] < 0 ? (Sum)0 : widen(idx_read(from[i] + at[i] * p.at[FROM_STRIDES + 1]));
        }
        __syncthreads();
        for (int bit = low; bit < high; ++bit) {
            IDX_EACH(i, EACH) {
                const int place = i * THREADS + threadIdx.x;
                if (place >> bit & 1) sums[place] += sums[(place >> bit << bit) - width + (place & (width - 1))];
            }
            __syncthreads();
        }
        IDX_EACH(i, EACH) {
            const int place = i * THREADS + threadIdx.x;
            if (p.at[STORES] && at[i] >= 0)
                idx_write(to[i] + at[i] * p.at[TO_STRIDES + 1], narrow(before[i] + (carry[i] + sums[place])));
            carry[i] += sums[place | (depth - 1) << low];
        }
        __syncthreads();
    }

    IDX_EACH(i, EACH) {
        const bool is_first = ((i * THREADS + threadIdx.x) >> low & (depth - 1)) == 0;
        if (!p.at[STORES] && from[i] && is_first) totals[i][chunk] = carry[i];
    }
}

