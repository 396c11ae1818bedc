// Every rank runs nothing but independent fused multiply-adds, in the widest vectors that the
// compiler's target has. Rank 0 prints the sum of their Gflop/s.
#include <mpi.h>
#include <stdio.h>

#ifdef __AVX512F__
enum { LANES = 8 };
#elif defined(__AVX__)
enum { LANES = 4 };
#else
enum { LANES = 2 };
#endif
enum { SUMS = 12, ITERATIONS = 500000000 };

typedef double Vector __attribute__((vector_size(LANES * sizeof(double))));

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    volatile double opaque = 1e-9;
    Vector sums[SUMS], factor = 1 - opaque - (Vector){0}, term = opaque - (Vector){0};
    for (int i = 0; i < SUMS; i++) sums[i] = term * (double)i;
    MPI_Barrier(MPI_COMM_WORLD);
    double began = MPI_Wtime();
    for (int iteration = 0; iteration < ITERATIONS; iteration++)
#pragma GCC unroll 12
        for (int i = 0; i < SUMS; i++) sums[i] = sums[i] * factor + term;
    for (int i = 0; i < SUMS; i++)
        for (int lane = 0; lane < LANES; lane++) opaque += sums[i][lane];
    double own = 2e-9 * LANES * SUMS * ITERATIONS / (MPI_Wtime() - began), total;
    MPI_Reduce(&own, &total, 1, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    int rank;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) printf("gflops %f\n", total);
    MPI_Finalize();
}
