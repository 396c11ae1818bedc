/* streamed_gemm.h in both precisions, with a tile for each instruction set. */

#include <stddef.h>
#include <string.h>

#define CACHE_LINE_BYTES 64
#define MOST_PACKED_BYTES (512 * 1024)
#define MOST_DEPTH 384
#define ROWS_AHEAD 8
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#define LARGER(a, b) ((a) > (b) ? (a) : (b))
#define QUOTIENT_UP(a, b) (((a) + (b) - 1) / (b))
#define UNROLLED _Pragma("GCC unroll 8")
#define INLINED static inline __attribute__((always_inline))

#if defined(__x86_64__)
#define TARGETED __attribute__((target(INSTRUCTIONS)))
/* Without this, GCC loads all of a column of a at once, and runs out of registers. */
#define KEEP_ORDER(vector) __asm__ volatile("" : "+v"(vector))
#else
#define TARGETED
#define KEEP_ORDER(vector)
#endif

/* A tile of c takes 24 of the 32 registers, and the packed part of b half of a 1 MiB L2 cache. */
#define INSTRUCTIONS "avx512f"
#define VECTOR_BYTES 64
#define TILE_ROWS 8
#define TILE_VECTORS 3
#define PACKED_BYTES MOST_PACKED_BYTES

#define REAL float
#define NAME(name) name##_avx512_float
#include "streamed_gemm.h"
#define REAL double
#define NAME(name) name##_avx512_double
#include "streamed_gemm.h"

#undef INSTRUCTIONS
#undef VECTOR_BYTES
#undef TILE_ROWS
#undef TILE_VECTORS
#undef PACKED_BYTES

/* 12 of the 16 registers, and half of a 512 KiB cache. */
#define INSTRUCTIONS "avx2,fma"
#define VECTOR_BYTES 32
#define TILE_ROWS 4
#define TILE_VECTORS 3
#define PACKED_BYTES (256 * 1024)

#define REAL float
#define NAME(name) name##_avx2_float
#include "streamed_gemm.h"
#define REAL double
#define NAME(name) name##_avx2_double
#include "streamed_gemm.h"

#define subtract_streamed_float(with_avx512, ...) \
    (with_avx512 ? subtract_streamed_avx512_float : subtract_streamed_avx2_float)(__VA_ARGS__)
#define subtract_streamed_double(with_avx512, ...) \
    (with_avx512 ? subtract_streamed_avx512_double : subtract_streamed_avx2_double)(__VA_ARGS__)
