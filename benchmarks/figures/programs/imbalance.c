// Usage: imbalance SECONDS [poll]
// In each of ten steps, rank r works for (r + 1) * SECONDS, and then all ranks sum 100 numbers.
// With `poll`, the sum is a nonblocking MPI_Iallreduce, which is awaited by calling MPI_Test.
// Each rank prints the time that it worked, and the time that it ran.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, is_done;
    double numbers[100] = {0}, worked = 0;
    MPI_Request request;
    MPI_Init(&argc, &argv);
    double began = MPI_Wtime();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 10; step++) {
        double start = MPI_Wtime();
        while (MPI_Wtime() < start + (rank + 1) * atof(argv[1])) continue;
        worked += MPI_Wtime() - start;
        if (argc == 2) {
            MPI_Allreduce(MPI_IN_PLACE, numbers, 100, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
            continue;
        }
        MPI_Iallreduce(MPI_IN_PLACE, numbers, 100, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD, &request);
        do MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
        while (!is_done);
    }
    printf("%f %f\n", worked, MPI_Wtime() - began);
    return MPI_Finalize();
}
