#include <fenv.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#define IDX_INLINE static inline __attribute__((always_inline, unused))
#define IDX_RARELY(condition) __builtin_expect(!!(condition), 0)

/* Places in a plan. The runtime builds again with int64_t for more than 2^31 of anything. */
#ifndef IDX_POSITION
#define IDX_POSITION int32_t
#endif
typedef IDX_POSITION idx_position;
