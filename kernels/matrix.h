/* What the dense kernels share: a few macros, and a view of a matrix that is stored by rows. */

#pragma once

#include <stddef.h>

#define CACHE_LINE_BYTES 64
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define QUOTIENT_UP(a, b) (((a) + (b) - 1) / (b))
#define UNROLLED _Pragma("GCC unroll 16")
#define INLINED static inline __attribute__((always_inline))

/* The entries are floats or doubles. _matrix.pxd has the functions that make such views. */
typedef struct {
    char *data;
    ptrdiff_t rows, columns;
    /* The bytes from one row to the next, and in one entry. */
    ptrdiff_t stride, entry_bytes;
} Matrix;
