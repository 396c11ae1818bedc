/* This file instantiates the kernels of small_kernel.h for both precisions and instruction sets. */

#include <float.h>
#include <stdint.h>

#include "matrix.h"

/* A tile of 4 rows and 2 vectors has enough independent sums to keep two FMA units busy. */
#define SMALL_ROWS 4
/* A substitution works through b in parts of this size, which stay in the L1 cache. */
#define MAX_SUBSTITUTED_ROWS 64
#define SUBSTITUTED_BYTES 256
#define SEARCHED_ENTRIES 128

static inline Matrix from_row(Matrix a, ptrdiff_t i)
{
    a.data += i * a.stride;
    return a;
}

static inline void prefetch_next_columns(Matrix b)
{
    for (int i = 0; i < SMALL_ROWS; i++)
        for (int byte = 0; byte < SUBSTITUTED_BYTES; byte += CACHE_LINE_BYTES)
            __builtin_prefetch(b.data + i * b.stride + SUBSTITUTED_BYTES + byte, 1, 2);
}

typedef int32_t float_bits __attribute__((may_alias));
typedef int64_t double_bits __attribute__((may_alias));
#define JOINED(first, second) JOINED_AS_WRITTEN(first, second)
#define JOINED_AS_WRITTEN(first, second) first##second

#define SMALL_TARGET
#define SMALL_VECTOR_BYTES 16
#define REAL float
#define NAME(name) name##_portable_float
#include "small_kernel.h"
#define REAL double
#define NAME(name) name##_portable_double
#include "small_kernel.h"
#undef SMALL_TARGET
#undef SMALL_VECTOR_BYTES

#define IN_PRECISION(name, a) ((a).entry_bytes == sizeof(float) ? name##_float : name##_double)

#if defined(__x86_64__)
#define SMALL_TARGET __attribute__((target("avx2,fma")))
#define SMALL_VECTOR_BYTES 32
#define REAL float
#define NAME(name) name##_avx2_float
#include "small_kernel.h"
#define REAL double
#define NAME(name) name##_avx2_double
#include "small_kernel.h"
#define CHOSEN(name, a) \
    (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") \
        ? IN_PRECISION(name##_avx2, a) : IN_PRECISION(name##_portable, a))
#else
#define CHOSEN(name, a) IN_PRECISION(name##_portable, a)
#endif

#define subtract_small(c, a, b) CHOSEN(subtract_small, c)(c, a, b)
#define substitute_small(lower, b, is_unit) CHOSEN(substitute_small, b)(lower, b, is_unit)
#define index_of_largest(a) CHOSEN(index_of_largest, a)(a)
#define is_within(a, limit) CHOSEN(is_within, a)(a, limit)
#define eliminate_transposed(a) CHOSEN(eliminate_transposed, a)(a)
#define transpose_small(target, source) CHOSEN(transpose_small, target)(target, source)
