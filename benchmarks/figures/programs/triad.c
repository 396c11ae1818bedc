/* Print the bytes per second of STREAM's triad on all ranks together, as the median of 15 passes.
 *
 * As in STREAM, an element counts as 24 bytes, and each array is far larger than the caches.
 */

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { LENGTH = 40 * 1000 * 1000, PASSES = 15 };

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

int main(int argc, char **argv)
{
    int rank, ranks;
    double seconds[PASSES];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    double *restrict a = malloc(8L * LENGTH), *restrict b = malloc(8L * LENGTH);
    double *restrict c = malloc(8L * LENGTH);
    for (long i = 0; i < LENGTH; i++)
        a[i] = b[i] = c[i] = argc;
    for (int pass = 0; pass < PASSES; pass++) {
        MPI_Barrier(MPI_COMM_WORLD);
        double began = MPI_Wtime();
        for (long i = 0; i < LENGTH; i++)
            a[i] = b[i] + pass * c[i];
        MPI_Bcast(a, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD); /* This keeps the compiler from skipping. */
        MPI_Barrier(MPI_COMM_WORLD);
        seconds[pass] = MPI_Wtime() - began;
    }
    qsort(seconds, PASSES, sizeof *seconds, ascending);
    if (rank == 0)
        printf("result %g\n", 24.0 * LENGTH * ranks / seconds[PASSES / 2]);
    return MPI_Finalize();
}
