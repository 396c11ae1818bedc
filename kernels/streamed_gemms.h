/* This file instantiates the kernel of streamed_gemm.h for both precisions and instruction sets. */

#pragma once

#include <string.h>
#include <unistd.h>

#include "matrix.h"

#define TILE_ROWS 6
#define MAX_PACKED_BYTES (512 * 1024)

#if defined(__x86_64__)
#define TARGETED __attribute__((target(INSTRUCTIONS)))
/* Inline assembly keeps GCC from moving the sums between registers. */
#define MULTIPLY_ADD(sum, x, y) \
    __asm__ volatile("vfmadd231p" LETTER " %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y))
#else
#define TARGETED
#define MULTIPLY_ADD(sum, x, y) ((sum) += (x) * (y))
#endif

/* The functions of one instance, and the sizes to which its caller cuts a product. */
typedef struct {
    void (*pack)(char *packed, Matrix b);
    void (*subtract)(Matrix c, Matrix a, const char *packed, ptrdiff_t diagonal);
    ptrdiff_t tile_columns, max_depth, packed_bytes;
} StreamedKernel;

/* A tile of c takes 24 of the 32 registers, and the packed part of b half of a 1 MiB L2 cache. */
#define INSTRUCTIONS "avx512f"
#define VECTOR_BYTES 64
#define TILE_VECTORS 4
#define TERMS_AT_A_TIME 4
#define TERMS_PREFETCHED 8
#define MAX_DEPTH 384
#define PACKED_BYTES MAX_PACKED_BYTES

#define REAL float
#define LETTER "s"
#define NAME(name) name##_avx512_float
#include "streamed_gemm.h"
#define REAL double
#define LETTER "d"
#define NAME(name) name##_avx512_double
#include "streamed_gemm.h"

#undef INSTRUCTIONS
#undef VECTOR_BYTES
#undef TILE_VECTORS
#undef TERMS_AT_A_TIME
#undef TERMS_PREFETCHED
#undef MAX_DEPTH
#undef PACKED_BYTES

/* A tile of c takes 12 of the 16 registers, and the packed part of b half of a 512 KiB L2 cache.
 * The hardware prefetches b well enough. */
#define INSTRUCTIONS "avx2,fma"
#define VECTOR_BYTES 32
#define TILE_VECTORS 2
#define TERMS_AT_A_TIME 8
#define TERMS_PREFETCHED 0
#define MAX_DEPTH (2048 / (ptrdiff_t)sizeof(REAL))
#define PACKED_BYTES (256 * 1024)

#define REAL float
#define LETTER "s"
#define NAME(name) name##_avx2_float
#include "streamed_gemm.h"
#define REAL double
#define LETTER "d"
#define NAME(name) name##_avx2_double
#include "streamed_gemm.h"

/* Return the size of a core's L2 cache, or 0 if it is not known. */
static inline ptrdiff_t level_2_cache_bytes(void)
{
#ifdef _SC_LEVEL2_CACHE_SIZE
    return sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
    return 0;
#endif
}

static inline StreamedKernel streamed_kernel(int with_avx512, ptrdiff_t entry_bytes)
{
    if (entry_bytes == sizeof(float))
        return with_avx512 ? kernel_avx512_float : kernel_avx2_float;
    return with_avx512 ? kernel_avx512_double : kernel_avx2_double;
}
