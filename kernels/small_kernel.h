/* Kernels for blocks that fit the cache, where a call to BLAS costs more than its arithmetic.
 *
 * They copy nothing, and are vectorised along the rows. small_kernels.h includes this file once for
 * each instruction set and precision.
 */

#define LANES (SMALL_VECTOR_BYTES / (ptrdiff_t)sizeof(REAL))
#define BITS JOINED(REAL, _bits)
#define MAGNITUDE_MASK (sizeof(REAL) == sizeof(float) ? INT32_MAX : INT64_MAX)
#define SMALLEST_NORMAL (sizeof(REAL) == sizeof(float) ? FLT_MIN : DBL_MIN)
#define VECTOR NAME(small_vector)
#define ROW(matrix, i) ((REAL *)((matrix).data + (i) * (matrix).stride))

typedef REAL VECTOR
    __attribute__((vector_size(SMALL_VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));

/* The body of subtract_terms for `count` adjacent values of type TYPE, from column j on. */
#define SUBTRACT_TILE(TYPE, count) \
    do { \
        TYPE sums[SMALL_ROWS][2]; \
        UNROLLED for (int i = 0; i < rows; i++) \
            UNROLLED for (int v = 0; v < count; v++) \
                sums[i][v] = ((TYPE *)(ROW(c, i) + j))[v]; \
        for (ptrdiff_t k = 0; k < b.rows; k++) \
            UNROLLED for (int i = 0; i < rows; i++) \
                UNROLLED for (int v = 0; v < count; v++) \
                    sums[i][v] -= ROW(a, i)[k] * ((TYPE *)(ROW(b, k) + j))[v]; \
        UNROLLED for (int i = 0; i < rows; i++) \
            UNROLLED for (int v = 0; v < count; v++) { \
                if (reciprocals) { \
                    UNROLLED for (int k = 0; k < i; k++) \
                        sums[i][v] -= ROW(a, i)[b.rows + k] * sums[k][v]; \
                    sums[i][v] *= reciprocals[i]; \
                } \
                ((TYPE *)(ROW(c, i) + j))[v] = sums[i][v]; \
            } \
    } while (0)

/* Subtract a·b from the first `rows` rows of c. If the `reciprocals` of a diagonal are given, also
 * substitute with the lower triangle that follows a's first b.rows columns. */
SMALL_TARGET INLINED void NAME(subtract_terms)(
    Matrix c, const int rows, Matrix a, Matrix b, const REAL *reciprocals)
{
    ptrdiff_t j = 0;
    for (; j + 2 * LANES <= c.columns; j += 2 * LANES)
        SUBTRACT_TILE(VECTOR, 2);
    for (; j + LANES <= c.columns; j += LANES)
        SUBTRACT_TILE(VECTOR, 1);
    for (; j < c.columns; j++)
        SUBTRACT_TILE(REAL, 1);
}

/* Subtract a·b from c. */
SMALL_TARGET static inline void NAME(subtract_small)(Matrix c, Matrix a, Matrix b)
{
    ptrdiff_t i = 0;
    for (; i + SMALL_ROWS <= c.rows; i += SMALL_ROWS)
        NAME(subtract_terms)(from_row(c, i), SMALL_ROWS, from_row(a, i), b, NULL);
    for (; i < c.rows; i++)
        NAME(subtract_terms)(from_row(c, i), 1, from_row(a, i), b, NULL);
}

/* Overwrite b with L⁻¹·b by substitution, for the lower triangle L of `lower`. L has at most
 * MAX_SUBSTITUTED_ROWS rows. With `is_unit`, its diagonal is taken to be 1. */
SMALL_TARGET static inline void NAME(substitute_small)(Matrix lower, Matrix b, int is_unit)
{
    const ptrdiff_t width = SUBSTITUTED_BYTES / sizeof(REAL), columns = b.columns;
    REAL reciprocals[MAX_SUBSTITUTED_ROWS];
    for (ptrdiff_t i = 0; i < b.rows; i++)
        reciprocals[i] = is_unit ? 1 : 1 / ROW(lower, i)[i];
    for (ptrdiff_t j = 0; j < columns; j += width, b.data += SUBSTITUTED_BYTES) {
        Matrix done = b;
        done.columns = b.columns = SMALLER(width, columns - j);
        for (done.rows = 0; done.rows < b.rows;) {
            const ptrdiff_t i = done.rows;
            if (i + SMALL_ROWS <= b.rows) {
                prefetch_next_columns(from_row(b, i));
                NAME(subtract_terms)(
                    from_row(b, i), SMALL_ROWS, from_row(lower, i), done, reciprocals + i);
                done.rows += SMALL_ROWS;
            } else {
                NAME(subtract_terms)(from_row(b, i), 1, from_row(lower, i), done, reciprocals + i);
                done.rows++;
            }
        }
    }
}

/* Return the largest magnitude in a matrix's first row, or NaN if that row has one. */
SMALL_TARGET INLINED REAL NAME(largest_magnitude)(Matrix a)
{
    /* The bits of a magnitude are ordered like its value, and a compiler vectorises integers. */
    const BITS *bits = (const BITS *)a.data;
    union { BITS bits; REAL value; } largest = {0};
    for (ptrdiff_t j = 0; j < a.columns; j++)
        largest.bits = LARGER(largest.bits, bits[j] & (BITS)MAGNITUDE_MASK);
    return largest.value;
}

/* Return the column of the first entry of the largest magnitude in a matrix's first row. */
SMALL_TARGET static inline ptrdiff_t NAME(index_of_largest)(Matrix a)
{
    ptrdiff_t best_start = 0;
    REAL best = 0;
    for (ptrdiff_t start = 0; start < a.columns; start += SEARCHED_ENTRIES) {
        Matrix part = {.data = (char *)(ROW(a, 0) + start)};
        part.columns = SMALLER(SEARCHED_ENTRIES, a.columns - start);
        REAL largest = NAME(largest_magnitude)(part);
        if (largest > best)
            best = largest, best_start = start;
    }
    for (ptrdiff_t j = best_start; j < a.columns; j++)
        if (ROW(a, 0)[j] == best || ROW(a, 0)[j] == -best)
            return j;
    return 0;
}

/* Return whether no entry of a matrix exceeds `limit` in magnitude, and none is NaN. */
SMALL_TARGET static inline int NAME(is_within)(Matrix a, double limit)
{
    for (ptrdiff_t i = 0; i < a.rows; i++)
        if (!(NAME(largest_magnitude)(from_row(a, i)) <= limit))
            return 0;
    return 1;
}

/* Take one step of Gaussian elimination on the transpose of a matrix, whose first entry is the
 * pivot. The rest of the first row becomes the multipliers. As in LAPACK, a zero pivot is kept. */
SMALL_TARGET static inline void NAME(eliminate_transposed)(Matrix a)
{
    REAL *restrict multipliers = ROW(a, 0);
    const REAL pivot = multipliers[0], reciprocal = 1 / pivot;
    if (pivot >= SMALLEST_NORMAL || pivot <= -SMALLEST_NORMAL)
        for (ptrdiff_t j = 1; j < a.columns; j++)
            multipliers[j] *= reciprocal;
    else if (pivot != 0)  /* Its reciprocal would overflow. */
        for (ptrdiff_t j = 1; j < a.columns; j++)
            multipliers[j] /= pivot;
    for (ptrdiff_t i = 1; i < a.rows; i++) {
        REAL *restrict row = ROW(a, i);
        const REAL factor = row[0];
        for (ptrdiff_t j = 1; j < a.columns; j++)
            row[j] -= factor * multipliers[j];
    }
}

/* Copy the transpose of `source` into `target`. */
SMALL_TARGET static inline void NAME(transpose_small)(Matrix target, Matrix source)
{
    /* A compiler turns the copy of a constant square into shuffles of vectors. */
    const ptrdiff_t rows = target.rows / 4 * 4, columns = target.columns / 4 * 4;
    for (ptrdiff_t i = 0; i < rows; i += 4)
        for (ptrdiff_t j = 0; j < columns; j += 4) {
            REAL square[4][4];
            UNROLLED for (int k = 0; k < 16; k++)
                square[k % 4][k / 4] = ROW(source, j + k / 4)[i + k % 4];
            UNROLLED for (int k = 0; k < 16; k++)
                ROW(target, i + k / 4)[j + k % 4] = square[k / 4][k % 4];
        }
    for (ptrdiff_t i = columns < target.columns ? 0 : rows; i < target.rows; i++)
        for (ptrdiff_t j = i < rows ? columns : 0; j < target.columns; j++)
            ROW(target, i)[j] = ROW(source, j)[i];
}

#undef REAL
#undef BITS
#undef MAGNITUDE_MASK
#undef SMALLEST_NORMAL
#undef NAME
#undef LANES
#undef VECTOR
#undef ROW
#undef SUBTRACT_TILE
