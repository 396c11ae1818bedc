// Prints the latency in seconds and the bandwidth in bytes per second between two ranks, from the
// quickest round trips of 8 bytes and of 1 MB. Each message is written before it is sent.
#include <mpi.h>
#include <stdio.h>
#include <string.h>

#ifndef TRIPS
#define TRIPS 200
#endif

enum { LARGE = 1 << 20 };

static char buffer[LARGE];

static double one_way_seconds(int rank, int bytes) {
    double least = 1e9;
    for (int trip = 0; trip < TRIPS; trip++) {
        memset(buffer, trip, bytes);
        MPI_Barrier(MPI_COMM_WORLD);
        double start = MPI_Wtime();
        for (int sender = 0; sender < 2; sender++) {
            if (rank == sender) MPI_Send(buffer, bytes, MPI_BYTE, 1 - rank, 0, MPI_COMM_WORLD);
            else MPI_Recv(buffer, bytes, MPI_BYTE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        }
        double seconds = (MPI_Wtime() - start) / 2;
        least = seconds < least ? seconds : least;
    }
    return least;
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double latency = one_way_seconds(rank, 8), large = one_way_seconds(rank, LARGE);
    if (rank == 0) printf("network %g %g\n", latency, LARGE / (large - latency));
    return MPI_Finalize();
}
