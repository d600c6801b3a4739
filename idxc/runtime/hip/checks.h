// The two kernels that plans need beside torch's sort. They report as a fused kernel's checks do.

typedef long long i64;
template <int LENGTH> struct Words { i64 at[LENGTH]; };
#if !defined(IDX_WORDS) && defined(__CUDACC__)
#define IDX_WORDS(count) const __grid_constant__ Words<count>
#elif !defined(IDX_WORDS)
#define IDX_WORDS(count) const Words<count>
#endif

static __device__ i64 this_thread() {
    return ((i64)blockIdx.y * gridDim.x + blockIdx.x) * blockDim.x + threadIdx.x;
}

static __device__ void report(i64 page, i64 site, i64 value, i64 bound) {
    i64* errors = (i64*)page;
    errors[site] = value;
    errors[site + 1] = bound + 1;
    errors[0] = 1;
}

// `kind` is an integer type's size in bytes, or 0 for unsigned bytes.
static __device__ i64 integer_at(i64 array, i64 position, i64 kind) {
    return kind == 8   ? ((const i64*)array)[position]
           : kind == 4 ? ((const int*)array)[position]
           : kind == 2 ? ((const short*)array)[position]
           : kind == 1 ? ((const signed char*)array)[position]
                       : ((const unsigned char*)array)[position];
}

// KEY_WORDS, KEY_SLOTS and KEY_BLOCK of `GpuDriver`.
enum { INDEX, KEYS, ERRORS, SITE, STRIDE, COUNT, SEGMENTS, LOWEST, END, SLOT_WORDS };
enum { HEAD_WORDS = 3, SLOTS = 32, BLOCK = 1024, THREADS = 256 };

extern "C" __global__ void idx_check_keys(IDX_WORDS(HEAD_WORDS + SLOTS * SLOT_WORDS) words) {
    const i64 index_kind = words.at[0], key_kind = words.at[1], verify = words.at[2];
    const i64 block = (i64)blockIdx.y * gridDim.x + blockIdx.x;
    int at = HEAD_WORDS;
    i64 start = 0;
    for (int slot = 0; block >= words.at[at + END]; start = words.at[at + END], at += SLOT_WORDS)
        if (++slot == SLOTS) return;  // a grid of two dimensions has spare blocks
    const i64 page = words.at[at + ERRORS], site = words.at[at + SITE], keys = words.at[at + KEYS];
    const i64 count = words.at[at + COUNT], segments = words.at[at + SEGMENTS];
    const i64 first = (block - start) * BLOCK + threadIdx.x;
    i64 values[BLOCK / THREADS], kept[BLOCK / THREADS];
#pragma unroll
    for (int n = 0; n < BLOCK / THREADS; ++n) {
        const i64 entry = first + n * THREADS < count ? first + n * THREADS : count - 1;
        values[n] = integer_at(words.at[at + INDEX], entry * words.at[at + STRIDE], index_kind);
        kept[n] = verify ? integer_at(keys, entry, key_kind) : 0;
    }
#pragma unroll
    for (int n = 0; n < BLOCK / THREADS; ++n) {
        const i64 entry = first + n * THREADS, value = values[n];
        if (entry >= count) return;
        i64 key = value < 0 ? value + segments : value;
        if (value < words.at[at + LOWEST] || value >= segments) {
            key = segments;
            report(page, site, value, segments);
        }
        if (verify) {
            if (kept[n] != key) report(page, site + 2, entry, 0);
        } else if (key_kind == 8) {
            ((i64*)keys)[entry] = key;
        } else {
            ((int*)keys)[entry] = key;
        }
    }
}

extern "C" __global__ void idx_check_offsets(IDX_WORDS(5) words) {
    const i64 page = words.at[0], site = words.at[1], length = words.at[2], count = words.at[3];
    const i64* offsets = (const i64*)words.at[4];
    const i64 at = this_thread();
    if (at >= length) return;
    const bool starts_well = at ? offsets[at] >= offsets[at - 1] : offsets[0] == 0;
    if (!starts_well || (at == length - 1 && offsets[at] != count)) report(page, site, offsets[at], count);
}
