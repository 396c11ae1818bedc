// Prints the nanoseconds per MPI call for several patterns of calls. Run it on one rank.
#include <mpi.h>
#include <stdio.h>
#include <time.h>

enum { CALLS = 300000, SPACED_CALLS = 2000, BURST_NS = 100000 };

static double now_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Request request;
    int sent = 0, received, flag, index;

    double began_ns = now_ns();
    for (int call = 0; call < CALLS; call++) MPI_Barrier(MPI_COMM_SELF);
    printf("Barrier: %f\n", (now_ns() - began_ns) / CALLS);

    began_ns = now_ns();
    for (int call = 0; call < CALLS; call += 3) {
        MPI_Irecv(&received, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
        MPI_Send(&sent, 1, MPI_INT, 0, 0, MPI_COMM_SELF);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    printf("Irecv, Send, Wait: %f\n", (now_ns() - began_ns) / CALLS);

    double calls_ns = 0;
    for (int call = 0; call < SPACED_CALLS; call++) {
        for (double end_ns = now_ns() + BURST_NS; (began_ns = now_ns()) < end_ns;) continue;
        MPI_Barrier(MPI_COMM_SELF);
        calls_ns += now_ns() - began_ns;
    }
    printf("Barrier after 0.1 ms of work: %f\n", calls_ns / SPACED_CALLS);

    static char from[1 << 16], to[1 << 16];
    began_ns = now_ns();
    for (int call = 0; call < CALLS / 10; call++)
        MPI_Allreduce(from, to, sizeof from, MPI_BYTE, MPI_BOR, MPI_COMM_SELF);
    printf("Allreduce of 64 kB: %f\n", (now_ns() - began_ns) / (CALLS / 10));

    MPI_Irecv(&received, 1, MPI_INT, 0, 0, MPI_COMM_SELF, &request);
    began_ns = now_ns();
    for (int call = 0; call < 10 * CALLS; call++)
        MPI_Testany(1, &request, &index, &flag, MPI_STATUS_IGNORE);
    printf("Testany that finds nothing: %f\n", (now_ns() - began_ns) / (10 * CALLS));
    MPI_Cancel(&request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
