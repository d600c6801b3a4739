// Looking ahead. The hardware prefetches only long sequential runs, and a block is many short ones.
// So the cache lines of the next block are listed, and the inner loop of this one fetches them.

#define MOST_LINES 4096
#define WHOLE_LINE 256  // positions in the list are in fixed point, to spread it evenly over a loop

typedef struct {
    i64 count, at, rate;
    const void *lines[MOST_LINES + 1];
} Lookahead;

INLINE void prefetch(const void *address) { __builtin_prefetch(address); }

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
    const void **next = ahead->lines + ahead->count;
    for (i64 i = first; i < end; i++) {
        const element *row = tensor + outer.at[i];
        for (i64 j = 0; j < inner.count; j += line) *next++ = row + inner.at[j];
        if (ends_apart) *next++ = row + last;
    }
    ahead->count = next - ahead->lines;
}

// Paces the list over so many turns of the inner loop, which fetches at most a line in each.
INLINE void pace(Lookahead *ahead, i64 turns) {
    ahead->lines[ahead->count] = ahead;
    ahead->rate = ahead->count ? least(WHOLE_LINE, ahead->count * WHOLE_LINE / most(turns, 1)) : 0;
}

INLINE void fetch_the_rest(Lookahead *ahead) {
    for (i64 i = ahead->at / WHOLE_LINE; i < ahead->count; i++) prefetch(ahead->lines[i]);
    ahead->count = ahead->at = 0;
}
