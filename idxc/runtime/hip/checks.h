// The two kernels that plans need beside torch's sort. They report as a fused kernel's checks do.

typedef long long i64;
template <int COUNT> struct Words { i64 at[COUNT]; };
#ifndef IDX_WORDS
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

extern "C" __global__ void idx_check_keys(IDX_WORDS(11) words) {
    const i64 page = words.at[0], site = words.at[1], count = words.at[2], segments = words.at[3];
    const i64 index = words.at[4], stride = words.at[5], index_kind = words.at[6];
    const i64 keys = words.at[7], key_kind = words.at[8], wrap = words.at[9], verify = words.at[10];
    const i64 entry = this_thread();
    if (entry >= count) return;
    const i64 kept = verify ? integer_at(keys, entry, key_kind) : 0;
    const i64 value = integer_at(index, entry * stride, index_kind);
    i64 key = wrap && value < 0 ? value + segments : value;
    if (key < 0 || key >= segments) {
        key = segments;
        report(page, site, value, segments);
    }
    if (verify) {
        if (kept != key) report(page, site + 2, entry, 0);
    } else if (key_kind == 8) {
        ((i64*)keys)[entry] = key;
    } else {
        ((int*)keys)[entry] = key;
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
