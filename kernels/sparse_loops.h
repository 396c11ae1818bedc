/* The loops of conjugate gradients over the rows `first` to `last` - 1 of one rank.
 *
 * Memory bandwidth bounds them all, so each does as much as it can in one pass. The file must be
 * compiled with -fopenmp-simd, which lets the compiler reorder the sums.
 */

#include <stddef.h>
#include <stdint.h>

/* A matrix in compressed sparse rows. If `rows` is not NULL, it names the rows that are stored. */
typedef struct {
    const int32_t *rows, *starts, *columns;
    const double *values;
} Csr;

/* Two sums halve the chain of dependent additions, which would otherwise bound a short row. */
static inline double row_times(Csr a, ptrdiff_t row, const double *restrict v)
{
    double even = 0, odd = 0;
    ptrdiff_t k = a.starts[row], end = a.starts[row + 1];
    for (; k + 2 <= end; k += 2) {
        even += a.values[k] * v[a.columns[k]];
        odd += a.values[k + 1] * v[a.columns[k + 1]];
    }
    if (k < end)
        even += a.values[k] * v[a.columns[k]];
    return even + odd;
}

/* Set q = A·p, and return p·q. */
static double
multiply_rows(Csr a, const double *restrict p, double *restrict q, ptrdiff_t first, ptrdiff_t last)
{
    double pq = 0;
    for (ptrdiff_t row = first; row < last; row++) {
        q[row] = row_times(a, row, p);
        pq += p[row] * q[row];
    }
    return pq;
}

/* Add A·ghosts to q, and return what that adds to p·q. */
static double add_boundary_rows(
    Csr a, const double *ghosts, const double *p, double *q, ptrdiff_t first, ptrdiff_t last)
{
    double pq = 0;
    for (ptrdiff_t stored = first; stored < last; stored++) {
        double term = row_times(a, stored, ghosts);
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
