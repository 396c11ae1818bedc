/* c -= a·b for a narrow c, with AVX-512. All three are stored by rows.
 *
 * BLAS copies a before it multiplies. Each entry of a is used only once for each column of c, so
 * here that copy would wait for memory for a tenth of the time. This reads a where it lies, and
 * prefetches it behind the arithmetic.
 *
 * Include it once for each precision, with REAL and NAME(x) defined.
 */

#include <stddef.h>
#include <string.h>

#ifndef TILE_ROWS
#define TILE_ROWS 6    /* With 4 vectors a row, a tile of c takes 24 of the 32 registers. */
#define TILE_VECTORS 4
#define VECTOR_BYTES 64
#define PACKED_BYTES (512 * 1024) /* Half of the smallest L2 cache of such a CPU. */
#define MOST_DEPTH 384
#if defined(__x86_64__)
#define WITH_AVX512 __attribute__((target("avx512f")))
#else
#define WITH_AVX512
#endif
#define SMALLER(a, b) ((a) < (b) ? (a) : (b))
#endif

#define LANES (VECTOR_BYTES / (ptrdiff_t)sizeof(REAL))
#define TILE_COLUMNS (TILE_VECTORS * LANES)

typedef REAL NAME(vector) __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));

/* Panels of TILE_COLUMNS columns, one after another, padded with zeros. */
WITH_AVX512 static void NAME(pack)(
    REAL *packed, const REAL *b, ptrdiff_t ldb, ptrdiff_t depth, ptrdiff_t columns)
{
    for (ptrdiff_t k = 0; k < depth; k++)
        for (ptrdiff_t j = 0; j < columns; j += TILE_COLUMNS) {
            REAL *row = packed + j * depth + k * TILE_COLUMNS;
            if (columns - j >= TILE_COLUMNS) {
                memcpy(row, b + k * ldb + j, TILE_COLUMNS * sizeof(REAL));
            } else {
                memset(row, 0, TILE_COLUMNS * sizeof(REAL));
                memcpy(row, b + k * ldb + j, (columns - j) * sizeof(REAL));
            }
        }
}

/* One tile of c. `upcoming` is the first of two rows of a that a later tile will need. */
WITH_AVX512 static inline void NAME(subtract_tile)(
    REAL *c, ptrdiff_t ldc, ptrdiff_t rows, ptrdiff_t columns,
    const REAL *a, ptrdiff_t lda, const REAL *panel, ptrdiff_t depth, const REAL *upcoming)
{
    const REAL *a_rows[TILE_ROWS];
    NAME(vector) sums[TILE_ROWS][TILE_VECTORS];
    for (int i = 0; i < TILE_ROWS; i++) {
        a_rows[i] = a + SMALLER(i, rows - 1) * lda;
        for (int v = 0; v < TILE_VECTORS; v++) {
            sums[i][v] = (NAME(vector)){0};
            __builtin_prefetch(c + i * ldc + v * LANES, 1, 2);
        }
    }
    const NAME(vector) *b = (const NAME(vector) *)panel;
    for (ptrdiff_t k = 0; k < depth; k++, b += TILE_VECTORS) {
        __builtin_prefetch(upcoming + k, 0, 2);
        __builtin_prefetch(upcoming + lda + k, 0, 2);
        for (int i = 0; i < TILE_ROWS; i++)
            for (int v = 0; v < TILE_VECTORS; v++)
                sums[i][v] += a_rows[i][k] * b[v];
    }
    if (rows == TILE_ROWS && columns == TILE_COLUMNS) {
        for (int i = 0; i < TILE_ROWS; i++)
            for (int v = 0; v < TILE_VECTORS; v++)
                ((NAME(vector) *)(c + i * ldc))[v] -= sums[i][v];
        return;
    }
    REAL edge[TILE_ROWS][TILE_COLUMNS];
    for (int i = 0; i < TILE_ROWS; i++)
        for (int v = 0; v < TILE_VECTORS; v++)
            ((NAME(vector) *)edge[i])[v] = sums[i][v];
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = 0; j < columns; j++)
            c[i * ldc + j] -= edge[i][j];
}

/* `packed` has PACKED_BYTES. */
WITH_AVX512 static void NAME(subtract_narrow)(
    ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t inner, const REAL *a, ptrdiff_t lda,
    const REAL *b, ptrdiff_t ldb, REAL *c, ptrdiff_t ldc, REAL *packed)
{
    const ptrdiff_t capacity = PACKED_BYTES / sizeof(REAL), most_width = 16 * TILE_COLUMNS;
    for (ptrdiff_t left = 0; left < columns; left += most_width) {
        ptrdiff_t width = SMALLER(columns - left, most_width);
        ptrdiff_t panels = (width + TILE_COLUMNS - 1) / TILE_COLUMNS;
        ptrdiff_t most_depth = SMALLER(MOST_DEPTH, capacity / (panels * TILE_COLUMNS));
        ptrdiff_t passes = (inner + most_depth - 1) / most_depth;
        for (ptrdiff_t pass = 0; pass < passes; pass++) {
            ptrdiff_t k = inner * pass / passes, depth = inner * (pass + 1) / passes - k;
            NAME(pack)(packed, b + k * ldb + left, ldb, depth, width);
            for (ptrdiff_t i = 0; i < rows; i += TILE_ROWS)
                for (ptrdiff_t panel = 0; panel < panels; panel++) {
                    ptrdiff_t j = panel * TILE_COLUMNS;
                    ptrdiff_t upcoming_row = i + TILE_ROWS + 2 * panel % TILE_ROWS;
                    NAME(subtract_tile)(
                        c + i * ldc + left + j, ldc,
                        SMALLER(rows - i, TILE_ROWS), SMALLER(width - j, TILE_COLUMNS),
                        a + i * lda + k, lda, packed + j * depth, depth,
                        a + upcoming_row * lda + k);
                }
        }
    }
}

#undef LANES
#undef TILE_COLUMNS
