/* A dot product that is as accurate as one computed in twice the precision of a double.
 *
 * This is the algorithm Dot2 of Ogita, Rump and Oishi (doi:10.1137/030601818). The rounding error
 * of each product and of each sum is itself a double, so those errors are collected in a second
 * sum. The file must be compiled with -ffp-contract=off, since a fused sum would round differently.
 */

#include <stddef.h>

enum { DOT_LANES = 8 };

/* Add `term` to the sum `high`, and the rounding error of that addition to `low`. */
static inline __attribute__((always_inline)) void add_exactly(double *high, double *low, double term)
{
    double sum = *high + term, part_of_term = sum - *high;
    *low += (*high - (sum - part_of_term)) + (term - part_of_term);
    *high = sum;
}

static inline __attribute__((always_inline)) void
add_product_exactly(double *high, double *low, double a, double x)
{
    double product = a * x;
    *low += __builtin_fma(a, x, -product);
    add_exactly(high, low, product);
}

static inline __attribute__((always_inline)) void
add_dot_in_lanes(double *high, double *low, const double *a, const double *x, ptrdiff_t length)
{
    /* Separate sums let the compiler use vector instructions. */
    double highs[DOT_LANES] = {0}, lows[DOT_LANES] = {0};
    ptrdiff_t done = 0;
    for (; done + DOT_LANES <= length; done += DOT_LANES) {
#pragma GCC unroll 1
        for (int lane = 0; lane < DOT_LANES; lane++)
            add_product_exactly(&highs[lane], &lows[lane], a[done + lane], x[done + lane]);
    }
    double total_high = *high, total_low = *low;
    for (int lane = 0; done && lane < DOT_LANES; lane++) {
        total_low += lows[lane];
        add_exactly(&total_high, &total_low, highs[lane]);
    }
    for (; done < length; done++)
        add_product_exactly(&total_high, &total_low, a[done], x[done]);
    *high = total_high;
    *low = total_low;
}

#ifdef __x86_64__
__attribute__((target("fma"))) static void
add_dot_with_fma(double *high, double *low, const double *a, const double *x, ptrdiff_t length)
{
    add_dot_in_lanes(high, low, a, x, length);
}
#endif

/* Add the dot product of `a` and `x` to the number that is held as the sum `high` + `low`. */
static void
add_compensated_dot(double *high, double *low, const double *a, const double *x, ptrdiff_t length)
{
#ifdef __x86_64__
    if (__builtin_cpu_supports("fma")) {
        add_dot_with_fma(high, low, a, x, length);
        return;
    }
#endif
    add_dot_in_lanes(high, low, a, x, length);
}
