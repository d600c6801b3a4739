// Layouts. The problem is C[batch, m, n] = the sum over k of A[batch, m, k] * B[batch, k, n], where
// each of the four roles stands for any number of strided axes. Kernels see a role only as a table
// of offsets for the block in hand, so they are the same for every layout, and for a plan.
// A half type's sums may start from a bias, which has the axes of C.

enum { A, B, C, BIAS, TENSORS = BIAS + HAS_BIAS };
enum { BATCH, M, N, K, NO_ROLE };
static const int ROW_ROLE[] = {M, K, M, M}, COLUMN_ROLE[] = {K, N, N, N};

typedef struct {
    i64 size, stride[TENSORS];
} Axis;

typedef struct {
    const void *order, *offsets;
    bool is_wide;
} Plan;

typedef struct {
    const Axis *axes;  // outermost first, and at least one
    i64 rank, size;
    const Plan
        *plan;  // if set, the outermost axis is the plan's entries, taken in the plan's order
} Role;

INLINE i64 position(const Plan *plan, const void *array, i64 at) {
    return plan->is_wide ? ((const i64 *)array)[at] : ((const int32_t *)array)[at];
}

INLINE i64 inner_stride(const Role *role, int tensor) {
    return role->plan && role->rank == 1 ? INT64_MAX : role->axes[role->rank - 1].stride[tensor];
}

// Whether one stride, `inner_stride`, reaches the whole role.
INLINE bool is_uniform(const Role *role) { return role->rank == 1 && !role->plan; }

#define TABLE_SIZE 1024

// Part of a table. `is_dense` has a flag for each LANES offsets: whether they are consecutive.
typedef struct {
    const i64 *at;
    const bool *is_dense;
    i64 count;
} Offsets;

typedef struct {
    i64 first, count, at[TABLE_SIZE];
    bool is_dense[TABLE_SIZE / LANES];
} Table;

// `first` is a multiple of LANES.
INLINE Offsets part(Offsets whole, i64 first, i64 count) {
    return (Offsets){whole.at + first, whole.is_dense + first / LANES,
                     least(count, whole.count - first)};
}

INLINE Offsets held(const Table *table) {
    return (Offsets){table->at, table->is_dense, table->count};
}

OUTLINE Offsets find_dense(Table *table) {
    for (i64 start = 0; start < table->count; start += LANES) {
        i64 next = start + 1, end = least(start + LANES, table->count);
        while (next < end && table->at[next] == table->at[next - 1] + 1) next++;
        table->is_dense[start / LANES] = next == end;
    }
    return held(table);
}

// A table serves one role of one tensor, and is refilled only when the range moves.
OUTLINE Offsets offsets(Table *table, const Role *role, int tensor, i64 first, i64 count) {
    if (table->first == first && table->count == count) return held(table);
    table->first = first, table->count = count;
    const Plan *plan = role->plan;
    const Axis *inner = &role->axes[role->rank - 1];
    const i64 step = inner->stride[tensor];
    if (plan && role->rank == 1) {
        for (i64 i = 0; i < count; i++)
            table->at[i] = position(plan, plan->order, first + i) * step;
        return find_dense(table);
    }
    if (role->rank == 1) {
        for (i64 i = 0; i < count; i++) table->at[i] = (first + i) * step;
        for (i64 i = 0; i < count; i += LANES)
            table->is_dense[i / LANES] = step == 1 || i + 1 == count;
        return held(table);
    }
    for (i64 done = 0; done < count;) {
        i64 rest = first + done, start = 0,
            run = least(inner->size - rest % inner->size, count - done);
        for (i64 axis = role->rank - 1; axis > 0; axis--) {
            start += rest % role->axes[axis].size * role->axes[axis].stride[tensor];
            rest /= role->axes[axis].size;
        }
        start += (plan ? position(plan, plan->order, rest) : rest) * role->axes[0].stride[tensor];
        for (i64 i = 0; i < run; i++) table->at[done + i] = start + i * step;
        done += run;
    }
    return find_dense(table);
}

typedef struct {
    Role roles[4];
    element *data[3], *bias;
    int paired;  // the role with the plan's entries: M if B has the segments, K if C has them
    i64 segments, segment_stride;
    bool lifts[2];  // whether A and B are scaled out of the subnormals
} Problem;

// Where a segment starts in the paired role. With no plan, the one segment is the whole of K.
INLINE i64 segment_start(const Problem *problem, i64 segment) {
    if (problem->paired == NO_ROLE) return segment * problem->roles[K].size;
    const Role *role = &problem->roles[problem->paired];
    i64 start = position(role->plan, role->plan->offsets, segment);
    for (i64 axis = 1; axis < role->rank; axis++) start *= role->axes[axis].size;
    return start;
}
