// Usage: halo CALLS
// Each rank makes about this many MPI calls: it exchanges small messages with its two neighbours in
// a ring, and in every fourth step all ranks sum a number.
#include <mpi.h>
#include <stdlib.h>

int main(int argc, char **argv) {
    int rank, ranks;
    double edges[4][8] = {{0}}, sum = 0;
    MPI_Request requests[4];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int neighbours[2] = {(rank + ranks - 1) % ranks, (rank + 1) % ranks};
    for (long step = 0; step < atol(argv[1]) / 5.25; step++) {
        for (int side = 0; side < 2; side++)
            MPI_Irecv(edges[side], 8, MPI_DOUBLE, neighbours[side], side, MPI_COMM_WORLD,
                      &requests[side]);
        for (int side = 0; side < 2; side++)
            MPI_Isend(edges[2 + side], 8, MPI_DOUBLE, neighbours[side], 1 - side, MPI_COMM_WORLD,
                      &requests[2 + side]);
        MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        if (step % 4 == 0) MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
