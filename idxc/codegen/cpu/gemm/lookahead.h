// Looking ahead. The hardware prefetches only long sequential runs, and a block is many short ones.
// So the cache lines of the next block are listed, and the inner loop of this one fetches them.

#define MOST_LINES 4096
#define WHOLE_LINE 256  // positions in the list are in fixed point, to spread it evenly over a loop

#define LISTED_AT_ONCE (VECTOR_BYTES / 8)

typedef i64 addresses __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

typedef struct {
    i64 count, at, rate;
    const void *lines[MOST_LINES + LISTED_AT_ONCE];
} Lookahead;

INLINE void prefetch(const void *address) { __builtin_prefetch(address); }

// Wide vectors use up memory faster, and their tiles fill L1, so what they fetch stays in L2.
#define FETCH_STEPS (VECTOR_BYTES == 64 ? 1 : 4)  // of k, for each line
INLINE void fetch_early(const void *address) {
    __builtin_prefetch(address, 0, VECTOR_BYTES == 64 ? 2 : 3);
}

INLINE i64 spacing(Offsets offsets) {
    return offsets.count > 1 ? llabs(offsets.at[1] - offsets.at[0]) : INT64_MAX;
}

// Lists the lines that hold tensor[x + y], in memory's order: those from share `from` to `to`.
OUTLINE void list_lines(Lookahead *ahead, const element *tensor, Offsets x, Offsets y, i64 from,
                        i64 to, i64 shares) {
    const Offsets outer = spacing(x) > spacing(y) ? x : y, inner = spacing(x) > spacing(y) ? y : x;
    if (!inner.count || !inner.is_dense[0]) return;
    const i64 line = LINE_BYTES / sizeof(element), last = inner.at[inner.count - 1];
    const bool is_aligned =
        ((uintptr_t)(tensor + inner.at[0]) | spacing(outer) * sizeof(element)) % LINE_BYTES == 0;
    const bool ends_apart = !is_aligned && spacing(outer) != inner.count;
    const i64 first = outer.count * from / shares,
              room = (MOST_LINES - ahead->count) / (inner.count / line + 2);
    const i64 end = least(outer.count * to / shares, first + room);
    i64 in_row[TABLE_SIZE * sizeof(element) / LINE_BYTES + LISTED_AT_ONCE + 1], count = 0;
    for (i64 j = 0; j < inner.count; j += line) in_row[count++] = inner.at[j] * sizeof(element);
    if (ends_apart) in_row[count++] = last * sizeof(element);
    EACH(spare, LISTED_AT_ONCE) in_row[count + spare] = 0;
    const void **next = ahead->lines + ahead->count;
    for (i64 i = first; i < end; i++, next += count)
        for (i64 j = 0; j < count; j += LISTED_AT_ONCE)
            *(addresses *)(next + j) = *(addresses *)(in_row + j) + (i64)(tensor + outer.at[i]);
    ahead->count = next - ahead->lines;
}

// Paces the list over so many of the inner loop's fetches.
INLINE void pace(Lookahead *ahead, i64 fetches) {
    ahead->lines[ahead->count] = ahead;
    const i64 rate = ahead->count ? ahead->count * WHOLE_LINE / most(fetches, 1) : 0;
    ahead->rate = least(WHOLE_LINE, rate);
}

INLINE void fetch_the_rest(Lookahead *ahead) {
    for (i64 i = ahead->at / WHOLE_LINE; i < ahead->count; i++) fetch_early(ahead->lines[i]);
    ahead->count = ahead->at = 0;
}
