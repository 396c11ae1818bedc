// Usage: waits late_sender|chain|imbalance SECONDS
// Each pattern loses time in a known way, in ten steps. The program works out the truth from its
// own clock, which all ranks of one host share, and each rank prints its part as JSON. For the time
// on an ideal network, each message carries the sender's time on such a network.
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int rank, ranks, guilty_line;
static double useful, ideal, last_return, late_sender, collective;

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// This is a macro so that the samples of its loop have the line that uses it.
#define WORK(seconds)                                     \
    for (double end = now() + (seconds); now() < end;)    \
        for (volatile int turn = 0; turn < 5000; turn++)
#define GUILTY_WORK(seconds) guilty_line = __LINE__; WORK(seconds)

static double enter_mpi(void) {
    double time = now();
    useful += time - last_return, ideal += time - last_return;
    return time;
}

static double later(double one, double other) { return one > other ? one : other; }

static void send_to(int target) {
    double times[2];
    times[0] = enter_mpi(), times[1] = ideal;
    MPI_Send(times, 2, MPI_DOUBLE, target, 0, MPI_COMM_WORLD);
    last_return = now();
}

static void receive_from(int source) {
    double times[2], entered = enter_mpi();
    MPI_Recv(times, 2, MPI_DOUBLE, source, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    last_return = now();
    late_sender += later(times[0] - entered, 0), ideal = later(ideal, times[1]);
}

static void meet(void) {
    double entered = enter_mpi(), times[2] = {entered, ideal};
    MPI_Allreduce(MPI_IN_PLACE, times, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    last_return = now();
    collective += times[0] - entered, ideal = times[1];
}

static void late_sender_step(double seconds) {
    WORK(seconds);
    if (rank == 0) { GUILTY_WORK(0.8 * seconds); }
    for (int target = 1; rank == 0 && target < ranks; target++) send_to(target);
    if (rank > 0) receive_from(0);
}

static void chain_step(double seconds) {
    if (rank > 0) receive_from(rank - 1);
    GUILTY_WORK(seconds);
    if (rank + 1 < ranks) send_to(rank + 1);
    meet();
}

// The even work is the longer and comes last, so only a comparison of the ranks finds the uneven.
static void imbalance_step(double seconds) {
    GUILTY_WORK(seconds * rank / (ranks - 1));
    WORK(1.5 * seconds);
    meet();
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    double began = ideal = last_return = now();
    MPI_Comm_rank(MPI_COMM_WORLD, &rank), MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    for (int step = 0; step < 10; step++) {
        if (!strcmp(argv[1], "late_sender")) late_sender_step(atof(argv[2]));
        if (!strcmp(argv[1], "chain")) chain_step(atof(argv[2]));
        if (!strcmp(argv[1], "imbalance")) imbalance_step(atof(argv[2]));
    }
    enter_mpi();
    printf("{\"useful\": %f, \"seconds\": %f, \"ideal\": %f, \"late_sender\": %f, "
           "\"collective\": %f, \"guilty_line\": %d}\n",
           useful, now() - began, ideal - began, late_sender, collective, guilty_line);
    return MPI_Finalize();
}
