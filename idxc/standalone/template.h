#ifndef IDXC_${NAME}_H
#define IDXC_${NAME}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Holds the plans and the working memory of earlier calls. Give each thread its own. */
typedef struct ${name}_handle ${name}_handle;

typedef enum {
    ${NAME}_OK,
    ${NAME}_BAD_INDEX,
    ${NAME}_BAD_ARGUMENT, /* a size, a pointer, offsets or a divisor */
    ${NAME}_NO_MEMORY
} ${name}_status;

/* Each call uses this many threads, or OpenMP's default for 0. NULL if there is no memory. */
${name}_handle *${name}_create(int threads);
void ${name}_destroy(${name}_handle *);

/* Why the last call failed, or "". It lasts until the next call. */
const char *${name}_message(const ${name}_handle *);

/* The vector instructions in use: "avx512", "avx2", "baseline" or "native". The best that the
   machine has is chosen. To get the same bits on unlike machines, choose one that they share. */
const char *${name}_instructions(const ${name}_handle *);
${name}_status ${name}_use_instructions(${name}_handle *, const char *);

/* Each function takes its sizes, its inputs, and room for its results. Arrays are dense and row
   major, and f16 and bf16 are passed as their bits. A result that is not wanted may be NULL. After
   a failure the results mean nothing, and the handle can be used again.

   Where the data decides a size of a result, pass the value that you have made room for. The call
   puts the real one in its place, and fails if that needs more room. */
${functions}

#ifdef __cplusplus
}
#endif

#endif
