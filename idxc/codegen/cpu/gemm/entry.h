// The entry point.

// `layout` holds each tensor's offset, the paired role, the count and stride of the segments,
// each role's rank, and then the axes. C must have an element. Returns 1 if memory has run out.
int idxc_gemm(const i64 *layout, element *a, element *b, element *c, const void *order,
              const void *starts, int is_wide, int threads, element *bias) {
    const Plan plan = {order, starts, is_wide};
    const i64 *rest = layout + TENSORS;
    Problem problem = {.data = {a + layout[A], b + layout[B], c + layout[C]},
                       .bias = HAS_BIAS ? bias + layout[BIAS] : NULL,
                       .paired = (int)rest[0],
                       .segments = rest[1],
                       .segment_stride = rest[2]};
    const Axis *axis = (const Axis *)(rest + 7);
    for (int role = BATCH; role <= K; role++) {
        problem.roles[role] =
            (Role){axis, rest[3 + role], 1, role == problem.paired ? &plan : NULL};
        for (i64 i = 0; i < rest[3 + role]; i++) problem.roles[role].size *= axis++->size;
    }
    return multiply_around_zeros(problem, threads);
}
