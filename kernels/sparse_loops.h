/* The loops of conjugate gradients over the rows `first` to `last` - 1 of one rank.
 *
 * Memory bandwidth bounds them all, so each does as much as it can in one pass. The file must be
 * compiled with -fopenmp-simd, which lets the compiler reorder the sums.
 */

#include <stddef.h>
#include <stdint.h>

enum { GROUP_ROWS = 4 };

/* A matrix in compressed sparse rows, of which `rows` names those that are stored. */
typedef struct {
    const int32_t *rows, *starts, *columns;
    const double *values;
} Csr;

/* A square matrix in groups of rows. `starts` indexes `values` by row, and `group_starts` indexes
 * `columns` by group.
 *
 * A group is banded if each row's columns are those of the row above plus one, as on most rows of a
 * structured mesh. It then stores only its first row's columns, and its values by diagonals, which
 * saves a quarter of the memory traffic. Any other group is in compressed sparse rows.
 */
typedef struct {
    const int32_t *starts, *group_starts, *columns;
    const double *values;
} Grouped;

#define INLINED static inline __attribute__((always_inline))

/* One core has too few loads in flight to reach its bandwidth without this. */
INLINED void prefetch_ahead(const void *address, size_t bytes)
{
    __builtin_prefetch((const void *)((uintptr_t)address + bytes));
}

/* Two sums halve the chain of dependent additions, which would otherwise bound a short row. */
INLINED double
row_times(const double *values, const int32_t *columns, ptrdiff_t length, const double *restrict v)
{
    double even = 0, odd = 0;
    ptrdiff_t k = 0;
    for (; k + 2 <= length; k += 2) {
        prefetch_ahead(values + k, 4096);
        even += values[k] * v[columns[k]];
        odd += values[k + 1] * v[columns[k + 1]];
    }
    if (k < length)
        even += values[k] * v[columns[k]];
    return even + odd;
}

INLINED void band_times(
    const double *values, const int32_t *columns, ptrdiff_t length, const double *restrict v,
    double *restrict product)
{
    double even[GROUP_ROWS] = {0}, odd[GROUP_ROWS] = {0};
    ptrdiff_t k = 0;
    prefetch_ahead(columns, 2048);
    prefetch_ahead(columns, 2048 + 64);
    prefetch_ahead(v + columns[length - 1], 1024);
    prefetch_ahead(product, 1024);
    for (; k + 2 <= length; k += 2, values += 2 * GROUP_ROWS) {
        const double *first = v + columns[k], *second = v + columns[k + 1];
        prefetch_ahead(values, 4096);
#pragma omp simd
        for (int i = 0; i < GROUP_ROWS; i++) {
            even[i] += values[i] * first[i];
            odd[i] += values[GROUP_ROWS + i] * second[i];
        }
    }
    for (int i = 0; k < length && i < GROUP_ROWS; i++)
        even[i] += values[i] * v[columns[k] + i];
    for (int i = 0; i < GROUP_ROWS; i++)
        product[i] = even[i] + odd[i];
}

INLINED double multiply_groups(
    Grouped a, const double *restrict p, double *restrict q, ptrdiff_t first, ptrdiff_t last)
{
    double pq = 0;
    for (ptrdiff_t top = first; top < last; top += GROUP_ROWS) {
        ptrdiff_t end = top + GROUP_ROWS < last ? top + GROUP_ROWS : last, start = a.starts[top];
        const int32_t *group = a.group_starts + top / GROUP_ROWS, *columns = a.columns + group[0];
        if (group[1] - group[0] < a.starts[end] - start)
            band_times(a.values + start, columns, group[1] - group[0], p, q + top);
        else
            for (ptrdiff_t row = top; row < end; row++) {
                ptrdiff_t own = a.starts[row], length = a.starts[row + 1] - own;
                q[row] = row_times(a.values + own, columns + (own - start), length, p);
            }
        for (ptrdiff_t row = top; row < end; row++)
            pq += p[row] * q[row];
    }
    return pq;
}

#if defined(__x86_64__)
/* AVX without fused multiply-add gives the same bits as the plain loop. */
__attribute__((target("avx"))) static double
multiply_groups_with_avx(Grouped a, const double *p, double *q, ptrdiff_t first, ptrdiff_t last)
{
    return multiply_groups(a, p, q, first, last);
}
#endif

/* Set q = A·p, and return p·q. `first` must begin a group, and `last` must end a group. */
static double multiply_rows(Grouped a, const double *p, double *q, ptrdiff_t first, ptrdiff_t last)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx"))
        return multiply_groups_with_avx(a, p, q, first, last);
#endif
    return multiply_groups(a, p, q, first, last);
}

/* Add A·ghosts to q, and return what that adds to p·q. */
static double add_boundary_rows(
    Csr a, const double *ghosts, const double *p, double *q, ptrdiff_t first, ptrdiff_t last)
{
    double pq = 0;
    for (ptrdiff_t stored = first; stored < last; stored++) {
        ptrdiff_t start = a.starts[stored], length = a.starts[stored + 1] - start;
        double term = row_times(a.values + start, a.columns + start, length, ghosts);
        q[a.rows[stored]] += term;
        pq += p[a.rows[stored]] * term;
    }
    return pq;
}

/* Set r -= alpha·q, and store r·z and r·r in `sums`, where z = inverse_diagonal·r. */
static void update_residual_rows(
    double alpha, const double *restrict q, const double *restrict inverse_diagonal,
    double *restrict r, double *sums, ptrdiff_t first, ptrdiff_t last)
{
    double rz = 0, rr = 0;
#pragma omp simd reduction(+ : rz, rr) simdlen(4)
    for (ptrdiff_t i = first; i < last; i++) {
        r[i] -= alpha * q[i];
        rz += r[i] * inverse_diagonal[i] * r[i];
        rr += r[i] * r[i];
    }
    sums[0] = rz;
    sums[1] = rr;
}

/* Set x += alpha·p, and then p = z + beta·p. */
static void update_direction_rows(
    double alpha, double beta, const double *restrict r, const double *restrict inverse_diagonal,
    double *restrict x, double *restrict p, ptrdiff_t first, ptrdiff_t last)
{
    for (ptrdiff_t i = first; i < last; i++) {
        x[i] += alpha * p[i];
        p[i] = inverse_diagonal[i] * r[i] + beta * p[i];
    }
}
