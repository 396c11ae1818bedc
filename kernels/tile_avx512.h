/* The innermost loop of streamed_gemm.h for AVX-512. It reads a in place, and spreads its
 * prefetches over the tile. */

#define ROWS_AHEAD 8

/* Missing rows are zeros. */
INLINED SLIVER NAME(prepare_sliver)(SLIVER a, ptrdiff_t rows, ptrdiff_t depth, REAL *room)
{
    if (rows == TILE_ROWS)
        return a;
    for (ptrdiff_t i = 0; i < TILE_ROWS; i++)
        for (ptrdiff_t k = 0; k < depth; k++)
            room[i * ROOM_ROW + k] = i < rows ? a.first[i * a.lda + k] : 0;
    return (SLIVER){room, ROOM_ROW, 0, 0, 0, NULL};
}

INLINED void NAME(prefetch_below)(SLIVER *a)
{
    const REAL *below = a->first + TILE_ROWS * a->lda;
    ptrdiff_t stop = SMALLER(a->lines, a->next_line + a->lines_at_a_time);
    for (size_t line = a->next_line; line < (size_t)stop; line++)
        __builtin_prefetch(below + line % TILE_ROWS * a->lda + line / TILE_ROWS * LINE, 0, 2);
    a->next_line = stop;
}

/* A whole tile of c, `vectors` wide, with the terms from k to `depth`. */
TARGETED INLINED void NAME(subtract_tile)(
    REAL *c, ptrdiff_t ldc, const int vectors, SLIVER *a, const REAL *panel, ptrdiff_t k,
    ptrdiff_t depth)
{
    VECTOR sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[i][v] = (VECTOR){0};

    const ptrdiff_t lda = a->lda;
    const REAL *a_column = a->first + k;
    const VECTOR *b = (const VECTOR *)panel + k * TILE_VECTORS;
    const ptrdiff_t stretch = (depth - k) / (TILE_ROWS + 1);
    for (int row = 0; row < TILE_ROWS; row++) {
        for (int column = 0; column < vectors * LANES; column += LINE)
            __builtin_prefetch(c + row * ldc + column, 1, 3);
        NAME(prefetch_below)(a);
        ptrdiff_t stop = row == TILE_ROWS - 1 ? depth : k + stretch;
        for (; k < stop; k++, a_column++, b += TILE_VECTORS) {
            for (int column = 0; column < vectors * LANES; column += LINE)
                __builtin_prefetch((const REAL *)b + ROWS_AHEAD * TILE_COLUMNS + column, 0, 3);
            VECTOR b_row[TILE_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++)
                b_row[v] = b[v];
            UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
                REAL entry = a_column[i * lda];
                UNROLLED for (int v = 0; v < vectors; v++) {
                    sums[i][v] += entry * b_row[v];
                    KEEP_ORDER(sums[i][v]);
                }
            }
        }
    }
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            ((VECTOR *)(c + i * ldc))[v] -= sums[i][v];
}
