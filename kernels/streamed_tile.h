/* The innermost loop of streamed_gemm.h. It is bound by its count of instructions, so it is
 * unrolled, and reads a copy of a at constant offsets. */

/* Copy a sliver of a into `room`. If it has fewer than TILE_ROWS rows, repeat the last row. */
INLINED void NAME(copy_sliver)(SLIVER *a, ptrdiff_t rows, ptrdiff_t depth, REAL *room)
{
    for (ptrdiff_t i = 0; i < TILE_ROWS; i++)
        memcpy(room + i * ROOM_ROW, a->first + SMALLER(i, rows - 1) * a->lda, depth * sizeof(REAL));
    a->copy = room;
}

/* Add the next `terms` columns of a times as many rows of b to `sums`, and advance a and b. */
TARGETED INLINED void NAME(add_terms)(
    VECTOR sums[TILE_ROWS][TILE_VECTORS], const int vectors, const REAL **a, const VECTOR **b,
    const int terms)
{
    UNROLLED for (int k = 0; k < terms; k++) {
        VECTOR b_row[TILE_VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            if (TERMS_PREFETCHED)
                __builtin_prefetch(*b + (k + TERMS_PREFETCHED) * TILE_VECTORS + v, 0, 3);
            b_row[v] = (*b)[k * TILE_VECTORS + v];
        }
        UNROLLED for (int i = 0; i < TILE_ROWS; i++) {
            VECTOR entry = (*a)[i * ROOM_ROW + k] - (VECTOR){0};
            UNROLLED for (int v = 0; v < vectors; v++)
                MULTIPLY_ADD(sums[i][v], entry, b_row[v]);
        }
    }
    *a += terms;
    *b += terms * TILE_VECTORS;
    /* Without this barrier, GCC keeps an address for each offset, and runs out of registers. */
    __asm__("" : "+r"(*a), "+r"(*b));
}

/* Subtract the product's terms from k up to `depth` from a whole tile of c, `vectors` wide. */
TARGETED INLINED void NAME(subtract_tile)(
    REAL *c, ptrdiff_t ldc, const int vectors, SLIVER *a, const REAL *panel, ptrdiff_t k,
    ptrdiff_t depth)
{
    VECTOR sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[i][v] = (VECTOR){0};

    const REAL *a_column = a->copy + k;
    const VECTOR *b = (const VECTOR *)panel + k * TILE_VECTORS;
    ptrdiff_t groups = (depth - k) / TERMS_AT_A_TIME;
    for (int row = 0; row < TILE_ROWS && groups; row++, groups--) {
        UNROLLED for (int column = vectors * LANES - 1; column >= 0; column -= LINE)
            __builtin_prefetch(c + row * ldc + column, 1, 3);
        NAME(add_terms)(sums, vectors, &a_column, &b, TERMS_AT_A_TIME);
    }
    const ptrdiff_t lda = a->lda;
    const ptrdiff_t stop = SMALLER(a->lines / TILE_ROWS, a->next_line + a->lines_at_a_time);
    for (; a->next_line < stop && groups; a->next_line++, groups--) {
        const REAL *below = a->first + TILE_ROWS * lda + a->next_line * LINE;
        UNROLLED for (int i = 0; i < TILE_ROWS; i++)
            __builtin_prefetch(below + i * lda, 0, 2);
        NAME(add_terms)(sums, vectors, &a_column, &b, TERMS_AT_A_TIME);
    }
    for (; groups; groups--)
        NAME(add_terms)(sums, vectors, &a_column, &b, TERMS_AT_A_TIME);
    for (ptrdiff_t left = (depth - k) % TERMS_AT_A_TIME; left; left--)
        NAME(add_terms)(sums, vectors, &a_column, &b, 1);

    UNROLLED for (int i = 0; i < TILE_ROWS; i++)
        UNROLLED for (int v = 0; v < vectors; v++)
            ((VECTOR *)(c + i * ldc))[v] -= sums[i][v];
}
