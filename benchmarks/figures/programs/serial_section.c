// An MPI program with a serial section between its OpenMP regions, which prints its own truth.
//
// Usage: serial_section [ROUNDS [SERIAL_SECONDS [PARALLEL_SECONDS]]]
//
// With the defaults and 4 threads, its parallel efficiency is 40%. Rank 0 prints one line of JSON,
// with that efficiency by the program's own clock and the place of the serial section.
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

// Multiplies until a moment on the wall clock. All of this counts as the line that uses the macro.
#define COMPUTE_UNTIL(end)                      \
    for (volatile double x = 1; now() < (end);) \
        for (int step = 0; step < 2000; step++) x *= 1.0000001

static int serial_line;

__attribute__((noinline)) static double prepare_alone(double seconds) {
    double start = now();
    serial_line = __LINE__ + 1;
    COMPUTE_UNTIL(start + seconds);
    return now() - start;
}

__attribute__((noinline)) static double solve_together(double seconds) {
    double useful = 0;
#pragma omp parallel reduction(+ : useful)
    {
        double start = now();
        COMPUTE_UNTIL(start + seconds);
        useful += now() - start;
    }
    return useful;
}

int main(int argc, char **argv) {
    int rounds = argc > 1 ? atoi(argv[1]) : 4, provided, rank;
    double serial_seconds = argc > 2 ? atof(argv[2]) : 0.4;
    double parallel_seconds = argc > 3 ? atof(argv[3]) : 0.1;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    double start = now(), own[3] = {omp_get_max_threads()}, all[3], seconds;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; round < rounds; round++) {
        double alone = prepare_alone(serial_seconds);
        own[1] += alone + solve_together(parallel_seconds), own[2] += (own[0] - 1) * alone;
        MPI_Barrier(MPI_COMM_WORLD);
    }
    double elapsed = now() - start;
    MPI_Reduce(own, all, 3, MPI_DOUBLE, MPI_SUM, 0, MPI_COMM_WORLD);
    MPI_Reduce(&elapsed, &seconds, 1, MPI_DOUBLE, MPI_MAX, 0, MPI_COMM_WORLD);
    MPI_Finalize();
    if (rank == 0)
        printf("{\"threads\": %.0f, \"parallel_efficiency\": %.4f, \"lost_seconds\": %.4f, "
               "\"function\": \"prepare_alone\", \"line\": %d}\n",
               own[0], all[1] / all[0] / seconds, all[2] / all[0], serial_line);
    return 0;
}
