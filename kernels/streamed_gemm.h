/* The streamed GEMM kernel, which computes c -= a·b for matrices that are stored by rows.
 *
 * BLAS copies both factors before it multiplies, and waits for memory meanwhile. In the thin
 * products of an elimination, that takes up to a quarter of the time. This kernel packs only b, in
 * parts that fit the L2 cache. It streams a and c past each part, and prefetches them during the
 * arithmetic.
 *
 * streamed_gemms.h includes this file once for each instruction set and precision.
 */

#define LANES (VECTOR_BYTES / (ptrdiff_t)sizeof(REAL))
#define LINE (CACHE_LINE_BYTES / (ptrdiff_t)sizeof(REAL))
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define ROOM_ROW (MAX_DEPTH + LINE)
#define VECTOR NAME(vector)
#define SLIVER NAME(sliver)

typedef REAL VECTOR __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));

/* A sliver is TILE_ROWS rows of a, with the progress of prefetching the rows below them. */
typedef struct {
    const REAL *first;
    ptrdiff_t lda, lines, lines_at_a_time, next_line;
    const REAL *copy;
} SLIVER;

/* Copy b into `packed` as consecutive panels of TILE_COLUMNS columns, padded with zeros. */
TARGETED static void NAME(pack)(
    REAL *packed, const REAL *b, ptrdiff_t ldb, ptrdiff_t depth, ptrdiff_t columns)
{
    for (ptrdiff_t k = 0; k < depth; k++, b += ldb)
        for (ptrdiff_t j = 0; j < columns; j += TILE_COLUMNS) {
            REAL *row = packed + j * depth + k * TILE_COLUMNS;
            for (int column = 0; column < TILE_COLUMNS; column += LINE)
                __builtin_prefetch(b + 2 * ldb + j + column, 0, 2);
            if (columns - j >= TILE_COLUMNS) {
                memcpy(row, b + j, TILE_COLUMNS * sizeof(REAL));
            } else {
                memset(row, 0, TILE_COLUMNS * sizeof(REAL));
                memcpy(row, b + j, (columns - j) * sizeof(REAL));
            }
        }
}

#include "streamed_tile.h"

/* Call subtract_tile with a constant width, so that the compiler specialises it for each width. */
TARGETED static void NAME(subtract_any_tile)(
    REAL *c, ptrdiff_t ldc, int vectors, SLIVER *a, const REAL *panel, ptrdiff_t k, ptrdiff_t depth)
{
    UNROLLED for (int width = 1; width <= TILE_VECTORS; width++)
        if (vectors == width)
            NAME(subtract_tile)(c, ldc, width, a, panel, k, depth);
}

/* Subtract a sliver of a times the packed b from up to TILE_ROWS rows of c. From column `diagonal`
 * on, b has zeros above its diagonal. */
TARGETED static void NAME(subtract_sliver)(
    REAL *c, ptrdiff_t ldc, ptrdiff_t rows, ptrdiff_t columns, SLIVER a,
    const REAL *packed, ptrdiff_t depth, ptrdiff_t diagonal)
{
    REAL room[TILE_ROWS * ROOM_ROW] __attribute__((aligned(CACHE_LINE_BYTES)));
    NAME(copy_sliver)(&a, rows, depth, room);
    for (ptrdiff_t j = 0; j < columns; j += TILE_COLUMNS) {
        ptrdiff_t width = SMALLER(columns - j, TILE_COLUMNS), vectors = QUOTIENT_UP(width, LANES);
        ptrdiff_t first_term = SMALLER(LARGER(j - diagonal, 0), depth);
        if (rows == TILE_ROWS && width % LANES == 0) {
            NAME(subtract_any_tile)(c + j, ldc, vectors, &a, packed + j * depth, first_term, depth);
            continue;
        }
        REAL edge[TILE_ROWS][TILE_COLUMNS] = {{0}};
        NAME(subtract_any_tile)(
            &edge[0][0], TILE_COLUMNS, vectors, &a, packed + j * depth, first_term, depth);
        for (ptrdiff_t i = 0; i < rows; i++)
            for (ptrdiff_t column = 0; column < width; column++)
                c[i * ldc + j + column] += edge[i][column];
    }
}

/* Subtract a·b from c. `packed` is scratch space of PACKED_BYTES. */
TARGETED static void NAME(subtract_streamed)(
    ptrdiff_t rows, ptrdiff_t columns, ptrdiff_t inner, const REAL *a, ptrdiff_t lda,
    const REAL *b, ptrdiff_t ldb, ptrdiff_t diagonal, REAL *c, ptrdiff_t ldc, REAL *packed)
{
    /* A narrow b is packed at its whole width, so that a is read only once. */
    const ptrdiff_t capacity = PACKED_BYTES / sizeof(REAL) / TILE_COLUMNS;
    const ptrdiff_t panels = QUOTIENT_UP(columns, TILE_COLUMNS);
    const ptrdiff_t most_depth = inner > MAX_DEPTH && capacity / panels >= MAX_DEPTH / 2
        ? SMALLER(capacity / panels, MAX_DEPTH) : MAX_DEPTH;
    const ptrdiff_t passes = QUOTIENT_UP(inner, most_depth);
    for (ptrdiff_t pass = 0; pass < passes; pass++) {
        const ptrdiff_t k = inner * pass / passes, depth = inner * (pass + 1) / passes - k;
        const ptrdiff_t lines = (depth / LINE + 1) * TILE_ROWS;
        const ptrdiff_t parts = QUOTIENT_UP(panels, capacity / depth);
        for (ptrdiff_t part = 0; part < parts; part++) {
            ptrdiff_t left = panels * part / parts * TILE_COLUMNS;
            ptrdiff_t width = SMALLER(panels * (part + 1) / parts * TILE_COLUMNS, columns) - left;
            ptrdiff_t at_a_time = QUOTIENT_UP(lines, TILE_ROWS * QUOTIENT_UP(width, TILE_COLUMNS));
            NAME(pack)(packed, b + k * ldb + left, ldb, depth, width);
            for (ptrdiff_t i = 0; i < rows; i += TILE_ROWS)
                NAME(subtract_sliver)(
                    c + i * ldc + left, ldc, SMALLER(rows - i, TILE_ROWS), width,
                    (SLIVER){a + i * lda + k, lda, lines, at_a_time, 0, NULL},
                    packed, depth, diagonal + k - left);
        }
    }
}

#undef REAL
#undef LETTER
#undef NAME
#undef LANES
#undef LINE
#undef TILE_COLUMNS
#undef ROOM_ROW
#undef VECTOR
#undef SLIVER
