/* The streamed GEMM kernel, which computes c -= a·b for matrices that are stored by rows.
 *
 * BLAS copies both factors before it multiplies, and waits for memory meanwhile. In the thin
 * products of an elimination, that takes up to a quarter of the time. This kernel packs only b, in
 * parts that fit the L2 cache. It streams a and c past each part, and prefetches them during the
 * arithmetic.
 *
 * streamed_gemms.h includes this file once for each instruction set and precision. _products.pyx
 * cuts a product into those parts.
 */

#define LANES (VECTOR_BYTES / (ptrdiff_t)sizeof(REAL))
#define LINE (CACHE_LINE_BYTES / (ptrdiff_t)sizeof(REAL))
#define TILE_COLUMNS (TILE_VECTORS * LANES)
#define ROOM_ROW (MAX_DEPTH + LINE)
#define LEADING(matrix) ((matrix).stride / (ptrdiff_t)sizeof(REAL))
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
TARGETED static void NAME(pack)(char *packed, Matrix part)
{
    const ptrdiff_t ldb = LEADING(part), depth = part.rows, columns = part.columns;
    const REAL *b = (const REAL *)part.data;
    for (ptrdiff_t k = 0; k < depth; k++, b += ldb)
        for (ptrdiff_t j = 0; j < columns; j += TILE_COLUMNS) {
            REAL *row = (REAL *)packed + j * depth + k * TILE_COLUMNS;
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

/* Subtract a·b from c, where b is packed and has at most MAX_DEPTH rows. */
TARGETED static void NAME(subtract_packed)(
    Matrix c, Matrix a, const char *packed, ptrdiff_t diagonal)
{
    const ptrdiff_t lda = LEADING(a), ldc = LEADING(c), depth = a.columns;
    const ptrdiff_t lines = (depth / LINE + 1) * TILE_ROWS;
    const ptrdiff_t tiles = QUOTIENT_UP(c.columns, TILE_COLUMNS);
    const ptrdiff_t at_a_time = QUOTIENT_UP(lines, TILE_ROWS * tiles);
    for (ptrdiff_t i = 0; i < c.rows; i += TILE_ROWS)
        NAME(subtract_sliver)(
            (REAL *)c.data + i * ldc, ldc, SMALLER(c.rows - i, TILE_ROWS), c.columns,
            (SLIVER){(const REAL *)a.data + i * lda, lda, lines, at_a_time, 0, NULL},
            (const REAL *)packed, depth, diagonal);
}

static const StreamedKernel NAME(kernel) = {
    NAME(pack), NAME(subtract_packed), TILE_COLUMNS, MAX_DEPTH, PACKED_BYTES};

#undef REAL
#undef LETTER
#undef NAME
#undef LANES
#undef LINE
#undef TILE_COLUMNS
#undef ROOM_ROW
#undef LEADING
#undef VECTOR
#undef SLIVER
